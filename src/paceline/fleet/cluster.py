"""Runs a fleet on a private Ray cluster, or on one that already exists."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from paceline.errors import ModelError, OptionError, PacelineError, first_line
from paceline.fleet import private_cluster
from paceline.fleet.file import FleetModel
from paceline.loader.discovery import open_target
from paceline.server.listener import base_url
from paceline.utils.progress import Reporter

_APPLICATION_NAME = "paceline"


def run_fleet(
    members: Sequence[FleetModel], address: str | None, host: str, port: int, api_keys: tuple[str, ...]
) -> None:
    """Deploys the fleet, serves until Ctrl-C or SIGTERM, and then removes it."""
    with _cluster(members, address):
        from ray import serve

        from paceline.fleet.application import LOGGING, application

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        if (status := serve.status()).proxies or status.applications:
            raise OptionError(
                f"Ray Serve already runs at {address}, so --host and --port would not count; "
                "stop it, or add the fleet to it with `serve run paceline.fleet:build_app`"
            )
        # SIGTERM is handled like Ctrl-C, because Ray's handler would not wait for open requests.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config=LOGGING)
            Reporter().notice(f"Loading {sum(member.replicas for member in members)} replicas")
            serve.run(application(members, api_keys), name=_APPLICATION_NAME)
            Reporter().notice(f"Serving at {base_url(host, port)}")
            threading.Event().wait()
        except KeyboardInterrupt:
            pass
        except RuntimeError as error:
            raise PacelineError(f"the fleet did not start: {_replica_error_message(error)}") from error
        finally:
            serve.delete(_APPLICATION_NAME)
            if address and not serve.status().applications:
                serve.shutdown()  # type: ignore[no-untyped-call]


@contextmanager
def _cluster(members: Sequence[FleetModel], address: str | None) -> Iterator[None]:
    """Connects to the Ray cluster at `address`, or starts a private one if there is no address."""
    if address is None:
        _check_models(members)
        private_cluster.start()
    import ray

    try:
        if address is None:
            _check_resources(members, ray.cluster_resources())
        else:
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                message = f"no Ray cluster answers at {address} ({first_line(error)}); check --address"
                raise OptionError(message) from error
        yield
    finally:
        ray.shutdown()


def _check_models(members: Sequence[FleetModel]) -> None:
    """Finds a bad model before Ray starts, because Ray would retry a failing replica several times."""
    for member in members:
        open_target(member.model, member.options)


def _check_resources(members: Sequence[FleetModel], resources: dict[str, float]) -> None:
    """Refuses a fleet that does not fit on the machine, because Ray would wait for the resources for ever."""
    for resource, field in ("CPU", "cpus"), ("GPU", "gpus"):
        requested = sum(member.replicas * getattr(member, field) for member in members)
        available = resources.get(resource, 0)
        if requested > available:
            raise ModelError(
                f"the fleet asks for {requested:g} {field} and this machine has {available:g}; "
                f"lower {field} or replicas"
            )


def _replica_error_message(error: RuntimeError) -> str:
    """Extracts the message from Ray's error, which quotes the replica's whole traceback."""
    return str(error).strip().splitlines()[-1].split("Error: ", 1)[-1]
