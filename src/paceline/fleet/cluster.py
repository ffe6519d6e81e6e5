"""Runs a fleet until it is told to stop, on a Ray cluster of its own or on one that exists."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from paceline.errors import ModelError, OptionError, PacelineError, first_line
from paceline.fleet import private_cluster
from paceline.fleet.file import Member
from paceline.loader.loading import check_same_tokens, open_target
from paceline.server.run import url_of
from paceline.utils.progress import Reporter

_APPLICATION = "paceline"


def run_fleet(members: Sequence[Member], address: str | None, host: str, port: int, api_keys: tuple[str, ...]) -> None:
    with _cluster(members, address):
        from ray import serve

        from paceline.fleet.application import LOGGING, application

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        if (running := serve.status()).proxies or running.applications:
            raise OptionError(
                f"Ray Serve already runs at {address}, so --host and --port would not count; "
                "stop it, or add the fleet to it with `serve run paceline.fleet:build_app`"
            )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own would not wait for open requests
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config=LOGGING)
            Reporter().notice(f"Loading {sum(member.replicas for member in members)} replicas")
            serve.run(application(members, api_keys), name=_APPLICATION)
            Reporter().notice(f"Serving at {url_of(host, port)}")
            threading.Event().wait()
        except KeyboardInterrupt:
            pass
        except RuntimeError as error:
            raise PacelineError(f"the fleet did not start: {_cause(error)}") from error
        finally:
            serve.delete(_APPLICATION)
            if address and not serve.status().applications:
                serve.shutdown()  # type: ignore[no-untyped-call]


@contextmanager
def _cluster(members: Sequence[Member], address: str | None) -> Iterator[None]:
    if address is None:
        _check_models(members)
        private_cluster.start()
    import ray

    try:
        if address is None:
            _check_room(members, ray.cluster_resources())
        else:
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                message = f"no Ray cluster answers at {address} ({first_line(error)}); check --address"
                raise OptionError(message) from error
        yield
    finally:
        ray.shutdown()


def _check_models(members: Sequence[Member]) -> None:
    """Now, since Ray would try a replica several times before it gave up."""
    opened = {member.name: open_target(member.model, member.options) for member in members}
    for member in members:
        if member.drafted_by:
            check_same_tokens(opened[member.drafted_by], opened[member.name])


def _check_room(members: Sequence[Member], resources: dict[str, float]) -> None:
    """Ray would wait for ever."""
    for kind, field in ("CPU", "cpus"), ("GPU", "gpus"):
        if (asked := sum(one.replicas * getattr(one, field) for one in members)) > (found := resources.get(kind, 0)):
            raise ModelError(
                f"the fleet asks for {asked:g} {field} and this machine has {found:g}; lower {field} or replicas"
            )


def _cause(error: RuntimeError) -> str:
    """Ray quotes a replica's whole traceback."""
    return str(error).strip().splitlines()[-1].split("Error: ", 1)[-1]
