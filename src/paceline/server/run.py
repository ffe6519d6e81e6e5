"""Runs uvicorn on the listening socket, and drains open requests at shutdown."""

import asyncio
import gc
import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from paceline.server.app import create_app
from paceline.server.listener import base_url, listen, warn_if_open
from paceline.server.middleware import ABORT_CONNECTION
from paceline.server.router import Router
from paceline.server.slot import Slot
from paceline.utils.progress import Reporter

_SHUT_DOWN = "the server shut down before the answer was finished"
# Clients and load balancers drop idle connections sooner than this, so they never reuse one that is being closed.
_KEEP_ALIVE_SECONDS = 120
# At shutdown, requests that did not finish get this long to send their errors.
_FINAL_SEND_SECONDS = 2
# The streams wait at most this long for the GIL while another thread is busy with a request.
_GIL_SWITCH_SECONDS = 0.001
# A step's outputs are freed as soon as they are sent. At the default of 700, the collector would first walk them all.
_OBJECTS_PER_COLLECTION = 20_000


def tune_interpreter_for_serving() -> None:
    """Tunes the garbage collector and the GIL for a process that only serves. Call it once the model has loaded."""
    gc.freeze()  # Otherwise each full collection walks all that was imported, and stalls every stream.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)


class _Connection(H11Protocol):
    """Lets a request drop its client, which ASGI has no message for."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, ABORT_CONNECTION: transport.abort}


def run_server(
    router: Router, slots: Sequence[Slot], listener: socket.socket, running: AbstractAsyncContextManager[None]
) -> None:
    """Serves within `running`, which loads what must be loaded first. Raises the error of a slot that is lost."""
    options = router.front.options
    server = Server(router, slots)

    async def serve() -> None:
        try:
            async with running:
                tune_interpreter_for_serving()
                listen(listener)
                warn_if_open(listener.getsockname()[0], options.api_keys)
                Reporter(options.quiet).notice(f"Serving at {base_url(*listener.getsockname()[:2])}")
                await server.serve([listener])
        finally:
            await asyncio.gather(*(slot.close(_SHUT_DOWN) for slot in slots))

    asyncio.run(serve())
    for slot in slots:
        if slot.failure and not slot.reloads:
            raise slot.failure
    if router.front.preparer.is_busy:  # Python would wait for that thread at exit, and overrun --shutdown-timeout.
        os._exit(0)


class Server(uvicorn.Server):
    """A uvicorn server that drains its requests at shutdown, and exits if it can serve no more."""

    def __init__(self, router: Router, slots: Sequence[Slot]) -> None:
        config = uvicorn.Config(
            create_app(router),
            loop="asyncio",  # The server behaves the same whether or not uvloop is installed.
            http=_Connection,  # h11 bounds the size of headers.
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # The access log would record paths and queries, which the client wrote.
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2 * _FINAL_SEND_SECONDS,
        )
        super().__init__(config)
        self._slots = slots
        self._front = router.front
        self._skip_draining = False

    async def on_tick(self, counter: int) -> bool:
        """Ends the server if its one model has failed, so that a supervisor restarts it."""
        return any(not (slot.loaded or slot.reloads) for slot in self._slots) or await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts a graceful shutdown, and a second stops waiting for open requests."""
        self._skip_draining = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Keeps listening while open requests finish, so that health checks and new requests get a 503."""
        self._front.preparer.close()
        deadline = time.monotonic() + self._front.options.shutdown_timeout
        while any(slot.num_open_requests for slot in self._slots) and time.monotonic() < deadline:
            if self._skip_draining:
                break
            await asyncio.sleep(0.05)
        for slot in self._slots:
            if slot.loaded:
                slot.loaded.service.fail_all(_SHUT_DOWN)
        asyncio.get_running_loop().call_later(_FINAL_SEND_SECONDS, self._drop_clients)
        await super().shutdown(sockets)

    def _drop_clients(self) -> None:
        """The requests of stalled clients then end as if those had left. uvicorn would cancel them with a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
