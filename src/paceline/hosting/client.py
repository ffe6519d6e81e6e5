"""Talks to an engine's host from an event loop."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from paceline.engine.request_spec import RequestSpec
from paceline.engine.step_output import StepOutput
from paceline.hosting.channel import AsyncChannel
from paceline.hosting.messages import Add, AskForStats, EngineStats, Failed, NotAdded, Remove, UseDrafters

_STATS_SECONDS = 5.0  # Prometheus gives up a scrape after ten.

logger = logging.getLogger("paceline")


class EngineListener(Protocol):
    def on_step(self, step: StepOutput) -> None: ...

    def on_not_added(self, request_ids: Sequence[int]) -> None: ...

    def on_failure(self, failure: Failed) -> None:
        """Is called at most once, and not after the client has been closed."""


class EngineClient:
    """No method waits for a step. The host waits for the client only if that has left many steps unread."""

    def __init__(self, channel: AsyncChannel) -> None:
        """The host must be ready."""
        self._channel = channel
        self._failure: asyncio.Future[Failed] = asyncio.get_running_loop().create_future()
        self._stats = EngineStats()
        self._awaited_stats: deque[asyncio.Future[None]] = deque()

    def listen(self, listener: EngineListener) -> None:
        self._listener = listener
        self._reading = asyncio.create_task(self._read())

    def close(self) -> None:
        """Call this before the channel is closed, which would look like the loss of the host."""
        self._reading.cancel()

    async def wait_for_failure(self) -> Failed:
        return await asyncio.shield(self._failure)

    def use_drafters(self, addresses: Sequence[str]) -> None:
        self._channel.send(UseDrafters(addresses))

    def add(self, specs: Sequence[RequestSpec]) -> None:
        self._channel.send(Add(specs))

    def remove(self, request_ids: Sequence[int]) -> None:
        """Steps that have these requests' tokens may still arrive."""
        self._channel.send(Remove(request_ids))

    async def stats(self) -> EngineStats:
        """Returns the last ones if the host does not answer, since a monitor needs the other metrics most then."""
        if not self._reading.done():
            self._awaited_stats.append(answered := asyncio.get_running_loop().create_future())
            self._channel.send(AskForStats())
            await asyncio.wait([answered, self._reading], timeout=_STATS_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return self._stats

    async def _read(self) -> None:
        try:
            while (message := await self._channel.receive()) is not None:
                match message:
                    case StepOutput():
                        self._listener.on_step(message)
                    case EngineStats():
                        self._stats = message
                        self._awaited_stats.popleft().set_result(None)
                    case NotAdded(request_ids):
                        self._listener.on_not_added(request_ids)
                    case Failed():
                        self._fail(message)
            if not self._failure.done():
                logger.error("the engine failed: its process has ended")
        except asyncio.CancelledError:
            raise
        except BaseException:  # a panic in a Rust library is no Exception
            logger.exception("the engine's output could not be processed")
        self._fail(Failed())

    def _fail(self, failure: Failed) -> None:
        if not self._failure.done():
            self._failure.set_result(failure)
            self._listener.on_failure(failure)
