"""Runs a fleet on a Ray cluster."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import ray
from ray import serve

from paceline.errors import OptionError, PacelineError, first_line
from paceline.fleet.application import LOGGING, application
from paceline.fleet.file import FleetModel
from paceline.server.listener import base_url
from paceline.utils.progress import Reporter

_APPLICATION_NAME = "paceline"


def run_on_ray(members: Sequence[FleetModel], address: str, host: str, port: int, api_keys: tuple[str, ...]) -> None:
    """Deploys the fleet, serves until Ctrl-C or SIGTERM, and then removes it."""
    with _connected(address):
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
            if not serve.status().applications:
                serve.shutdown()  # type: ignore[no-untyped-call]


@contextmanager
def _connected(address: str) -> Iterator[None]:
    try:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise OptionError(f"no Ray cluster answers at {address} ({first_line(error)}); check --address") from error
        yield
    finally:
        ray.shutdown()


def _replica_error_message(error: RuntimeError) -> str:
    """Extracts the message from Ray's error, which quotes the replica's whole traceback."""
    return str(error).strip().splitlines()[-1].split("Error: ", 1)[-1]
