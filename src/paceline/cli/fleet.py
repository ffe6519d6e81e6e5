"""The `paceline fleet` command."""

from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.serve import ApiKeys, Host
from paceline.errors import PacelineError
from paceline.hosting.forks import ForkServer
from paceline.server.listener import bind, warn_if_open
from paceline.server.options import ServerOptions
from paceline.utils.api_keys import server_keys
from paceline.utils.imports import import_quickly
from paceline.utils.logs import configure_logging


def fleet(
    file: Annotated[Path, typer.Argument(help="YAML file that lists the models, their replicas and their drafters.")],
    *,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on.")] = 8000,
    api_key: ApiKeys = None,
    address: Annotated[
        str | None,
        typer.Option(
            help="Run on Ray Serve, on the cluster at this HOST:PORT, or auto to find one. Default: run on this "
            "machine, with no Ray."
        ),
    ] = None,
) -> None:
    """Serve several models behind one endpoint, on this machine or on a Ray cluster.

    Small models can serve their own clients and draft for the large ones at the same time.
    """
    keys = server_keys(api_key or ())
    from paceline.fleet.file import read_fleet

    members = read_fleet(file)
    if address is None:
        options = ServerOptions(api_keys=keys)
        configure_logging("text", quiet=False)
        with bind(host, port, options.client_timeout) as listener, closing(ForkServer()) as forks:
            import_quickly("paceline.fleet.local")
            from paceline.fleet.local import run_locally

            run_locally(members, forks, options, listener)
        return
    if not (find_spec("ray") and find_spec("aiohttp")):  # aiohttp shows that Ray was installed with Serve.
        raise PacelineError("--address needs Ray Serve; pip install 'paceline[ray]'")
    import_quickly("paceline.fleet.cluster")
    from paceline.fleet.cluster import run_on_ray

    warn_if_open(host, keys)
    run_on_ray(members, address, host, port, keys)
