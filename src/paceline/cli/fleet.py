"""The `paceline fleet` command."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.serve import ApiKeys, Host, warn_if_open
from paceline.errors import PacelineError
from paceline.utils.api_keys import server_keys
from paceline.utils.imports import import_quickly


def fleet(
    file: Annotated[Path, typer.Argument(help="YAML file that lists the models, their replicas and their drafters.")],
    *,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on.")] = 8000,
    api_key: ApiKeys = None,
    address: Annotated[
        str | None,
        typer.Option(
            help="HOST:PORT of a running Ray cluster, or auto to find one. Default: start a private cluster on "
            "this machine."
        ),
    ] = None,
) -> None:
    """Serve several models behind one endpoint, on Ray Serve.

    Small models can serve their own clients and draft for the large ones at the same time.
    """
    keys = server_keys(api_key or ())
    if not (find_spec("ray") and find_spec("aiohttp")):  # aiohttp shows that Ray was installed with Serve.
        raise PacelineError("a fleet needs Ray Serve; pip install 'paceline[ray]'")
    from paceline.fleet.file import read_fleet

    members = read_fleet(file)

    import_quickly("paceline.fleet.cluster")
    from paceline.fleet.cluster import run_fleet
    from paceline.server.listener import bind

    if address is None:  # A port that is in use is reported before Ray's slow start.
        bind(host, port, client_timeout=1).close()
    warn_if_open(host, keys)
    run_fleet(members, address, host, port, keys)
