"""Runs a fleet on this machine, with a process for each replica and no Ray."""

import asyncio
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter

from prometheus_client import Metric
from starlette.requests import Request
from starlette.responses import Response

from paceline.fleet.file import FleetModel
from paceline.hosting.forks import ForkServer
from paceline.hosting.messages import DraftListen, Load
from paceline.hosting.process import EngineProcess
from paceline.server.metrics import with_label
from paceline.server.model_process import open_in_process
from paceline.server.options import ServerOptions
from paceline.server.pool import Pool
from paceline.server.reply import Json
from paceline.server.router import Router
from paceline.server.run import run_server
from paceline.server.service import Front, ModelEntry
from paceline.server.slot import RETRY_SECONDS, Slot

_SHARES_PER_GPU = 10_000


class Replicas:
    """A model's slots, as one deployment."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.entry = slots[0].entry

    async def respond(self, http_request: Request) -> Response:
        slot = min(self.slots, key=lambda one: (not one.loaded, one.num_open_requests, one.last_used))
        return await slot.respond(http_request)

    async def status(self) -> Json:
        return await self._first_loaded().status()

    async def metrics(self) -> list[Metric]:
        families = await asyncio.gather(*(slot.metrics() for slot in self.slots))
        return [one for index, own in enumerate(families) for one in with_label(own, "replica", str(index))]

    async def page_state(self, name: str) -> Json:
        return await self._first_loaded().page_state(name)

    def _first_loaded(self) -> Slot:
        return min(self.slots, key=lambda one: not one.loaded)


def run_locally(
    members: Sequence[FleetModel], forks: ForkServer, options: ServerOptions, listener: socket.socket
) -> None:
    front, pool = Front(options), Pool()

    def new_slot(name: str, load: Load) -> Slot:
        opener = partial(open_in_process, partial(EngineProcess, load, forks.launch), front)
        return Slot(ModelEntry.of((name,), load.model, load.options), opener, front, pool)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # During the loads it would leave the folder behind.
    # Only this user can open the folder, so the drafters' sockets in it need no keys.
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        loads = replica_loads(members, folder)
        models = {name: Replicas([new_slot(name, load) for load in own]) for name, own in loads.items()}
        slots = [slot for model in models.values() for slot in model.slots]
        run_server(Router(list(models.values()), front, is_fleet=True), slots, listener, _kept_loaded(members, models))


def replica_loads(members: Sequence[FleetModel], folder: str) -> dict[str, list[Load]]:
    """A drafter's replica keeps its address when it is replaced, so its targets simply connect again."""
    drafters = {member.drafted_by for member in members}
    addresses = {
        member.name: [f"ipc://{folder}/{number}-{index}" for index in range(member.replicas)]
        for number, member in enumerate(members)
    }
    used_shares: list[int] = []
    loads = {}
    for member in members:
        options = member.options
        if member.drafted_by:
            local_drafts = (name for name in options.draft if name != "none")
            options = replace(options, draft=(*addresses[member.drafted_by], *local_drafts))
        loads[member.name] = [
            Load(
                member.model,
                options,
                draft_listen=DraftListen(address) if member.name in drafters else None,
                gpus=_take_gpus(member.gpus, used_shares),
            )
            for address in addresses[member.name]
        ]
    return loads


def _take_gpus(gpus: float, used_shares: list[int]) -> tuple[int, ...]:
    """Gives a replica the first GPUs that have room for it, and notes that in `used_shares`."""
    shares = round(min(gpus, 1) * _SHARES_PER_GPU)
    taken: list[int] = []
    while len(taken) < gpus:
        index = next((i for i, used in enumerate(used_shares) if used + shares <= _SHARES_PER_GPU), len(used_shares))
        if index == len(used_shares):
            used_shares.append(0)
        used_shares[index] += shares
        taken.append(index)
    return tuple(taken)


@asynccontextmanager
async def _kept_loaded(members: Sequence[FleetModel], models: Mapping[str, Replicas]) -> AsyncIterator[None]:
    """Loads every replica, and replaces any that dies. A drafter comes first, so that no request lacks its drafts."""
    drafters = {member.name: [member.drafted_by] if member.drafted_by else [] for member in members}
    slots = [slot for name in TopologicalSorter(drafters).static_order() for slot in models[name].slots]
    for slot in slots:
        await slot.load()
    supervisors = [asyncio.create_task(_replace_when_dead(slot)) for slot in slots]
    try:
        yield
    finally:
        for supervisor in supervisors:
            supervisor.cancel()


async def _replace_when_dead(slot: Slot) -> None:
    while True:
        await slot.wait_until_unloaded()
        try:
            await slot.load()
        except Exception:  # The slot has logged it.
            await asyncio.sleep(RETRY_SECONDS)
