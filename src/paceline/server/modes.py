"""The two ways in which `paceline serve` holds its models: one for good, or any number on demand."""

import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial

from paceline.hosting.forks import ForkServer
from paceline.hosting.messages import Load
from paceline.hosting.process import EngineProcess
from paceline.server.generation_service import GenerationService
from paceline.server.model_process import open_in_process
from paceline.server.options import ServerOptions
from paceline.server.pool import Pool
from paceline.server.router import Router
from paceline.server.run import run_server
from paceline.server.service import Front, ModelEntry
from paceline.server.slot import Slot
from paceline.utils.progress import Reporter


def serve_one(names: tuple[str, ...], process: EngineProcess, options: ServerOptions, listener: socket.socket) -> None:
    """The server listens once the model has loaded, and ends if it fails."""
    front = Front(options)
    opener = partial(open_in_process, lambda: process, front)
    entry = ModelEntry.of(names, process.load.model, process.load.options)
    slot = Slot(entry, opener, front, Pool(), reloads=False)

    @asynccontextmanager
    async def loaded() -> AsyncIterator[None]:
        service = await slot.load()
        if isinstance(service, GenerationService) and service.draft_address:
            Reporter(options.quiet).notice(f"Drafting for others at {service.draft_address}")
        yield

    run_server(Router([slot], front), [slot], listener, loaded())


def serve_on_demand(
    loads: Mapping[tuple[str, ...], Load],
    forks: ForkServer,
    options: ServerOptions,
    listener: socket.socket,
    max_loaded: int | None,
    idle_seconds: float | None,
) -> None:
    """The keys of `loads` are each model's names."""
    front, pool, slots = Front(options), Pool(max_loaded), []
    for names, load in loads.items():
        quiet = load.options.quiet or load.log_format == "json"  # Its notices would break up the log.
        num_sharing = min(len(loads), max_loaded or len(loads))
        shared_load = load._replace(options=replace(load.options, quiet=quiet), num_sharing=num_sharing)
        opener = partial(open_in_process, partial(EngineProcess, shared_load, forks.launch), front)
        entry = ModelEntry.of(names, load.model, load.options)
        slots.append(Slot(entry, opener, front, pool, idle_seconds=idle_seconds))
    run_server(Router(slots, front), slots, listener, nullcontext())
