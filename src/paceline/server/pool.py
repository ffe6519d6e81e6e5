"""Decides which models give way when another must load."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager
from typing import Protocol

from paceline.hosting.messages import NeedsRoom, Room

MakeRoom = Callable[[NeedsRoom], Awaitable[Room]]
# Before its turn, a process reads its model's config and tokenizer and downloads its weights.
_MAX_STARTING = 4


class UnwantedError(Exception):
    """Another model would have to give way to this load, and no request waits for it any more."""


class Resident(Protocol):
    """A model that holds memory."""

    num_open_requests: int
    last_used: float
    is_unloading: bool

    def promised_bytes(self) -> int:
        """The host memory that it may still take, which the system counts as free."""

    def holding_new_requests(self) -> AbstractContextManager[None]: ...

    def unload(self, reason: str) -> None: ...


class Pool:
    """Models load one at a time, in the order in which they ask, so each sees the memory that the last one left."""

    def __init__(self, max_loaded: int | None = None) -> None:
        self.residents: list[Resident] = []  # in the order of their loading
        self._max_loaded = max_loaded
        self._starting = asyncio.Semaphore(_MAX_STARTING)
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()

    def note_change(self) -> None:
        """A model calls this when its last request has ended, and when it has left."""
        self._changed.set()

    @asynccontextmanager
    async def admission(self, is_wanted: Callable[[], bool]) -> AsyncIterator[MakeRoom]:
        """Spans one load. Its turn begins when it first asks for room, so a broken model unloads no other."""
        async with self._starting, AsyncExitStack() as stack:
            has_turn = False

            async def make_room(need: NeedsRoom) -> Room:
                nonlocal has_turn
                if not has_turn:
                    await stack.enter_async_context(self._turn)
                    has_turn = True
                if need.is_short:
                    await self._unload_one("another model needs its memory", is_wanted)
                elif len(self.residents) == self._max_loaded:
                    await self._unload_one("--max-loaded-models was reached", is_wanted)
                return Room(sum(one.promised_bytes() for one in self.residents), bool(self.residents))

            yield make_room

    async def _unload_one(self, reason: str, is_wanted: Callable[[], bool]) -> None:
        """Waits until one resident has left.

        If all are busy, the oldest takes no new requests meanwhile. So the wait ends with its open ones at the latest.
        """
        num_residents, held = len(self.residents), None
        with ExitStack() as stack:
            while 0 < len(self.residents) == num_residents:
                if not any(one.is_unloading for one in self.residents):
                    if not is_wanted():
                        raise UnwantedError
                    if idle := [one for one in self.residents if not one.num_open_requests]:
                        min(idle, key=lambda one: one.last_used).unload(reason)
                    elif held is None:
                        held = self.residents[0]
                        stack.enter_context(held.holding_new_requests())
                self._changed.clear()
                await self._changed.wait()
