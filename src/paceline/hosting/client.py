"""Talks to an engine's host from an event loop."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from paceline.engine.request_spec import RequestSpec
from paceline.engine.step_output import StepOutput
from paceline.hosting.channel import frame, read_message
from paceline.hosting.messages import Add, AskForStats, EngineStats, Failed, NotAdded, Remove

_STATS_SECONDS = 5.0  # Prometheus gives up a scrape after ten.

logger = logging.getLogger("paceline")


class EngineListener(Protocol):
    def on_step(self, step: StepOutput) -> None: ...

    def on_not_added(self, request_ids: Sequence[int]) -> None: ...

    def on_failure(self, failure: Failed) -> None:
        """Is called at most once, and not after the client has been closed."""


class EngineClient:
    """No method waits for a step. The host waits for the client only if that has left many steps unread."""

    def __init__(self, end: socket.socket) -> None:
        """The client takes over the socket, whose host must be ready."""
        self.failure: Failed | None = None
        self._socket = end
        self._stats = EngineStats()
        self._awaited_stats: deque[asyncio.Future[None]] = deque()

    async def connect(self, listener: EngineListener) -> None:
        self._listener = listener
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        self._reading = asyncio.create_task(self._read(reader))

    def close(self) -> None:
        """Makes the host stop, once its current step is done."""
        self._reading.cancel()
        with suppress(OSError):  # This takes effect at once, even if the loop never runs again.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._writer.transport.abort()

    def add(self, specs: Sequence[RequestSpec]) -> None:
        self._send(Add(specs))

    def remove(self, request_ids: Sequence[int]) -> None:
        """Steps that have these requests' tokens may still arrive."""
        self._send(Remove(request_ids))

    async def stats(self) -> EngineStats:
        """Returns the last ones if the host does not answer, since a monitor needs the other metrics most then."""
        if not self._reading.done():
            self._awaited_stats.append(answered := asyncio.get_running_loop().create_future())
            self._send(AskForStats())
            await asyncio.wait([answered, self._reading], timeout=_STATS_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return self._stats

    def _send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            while (message := await read_message(reader)) is not None:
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
            if not self.failure:
                logger.error("the engine failed: its process has ended")
        except asyncio.CancelledError:
            raise
        except BaseException:  # a panic in a Rust library is no Exception
            logger.exception("the engine's output could not be processed")
        self._fail(Failed())

    def _fail(self, failure: Failed) -> None:
        if not self.failure:
            self.failure = failure
            self._listener.on_failure(failure)
