"""Runs uvicorn on the listening socket, and drains open requests at shutdown."""

import asyncio
import gc
import socket
import sys
import time
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from paceline.server.app import Service, create_app
from paceline.server.middleware import ABORT_CONNECTION
from paceline.server.options import ServerOptions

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


class Server(uvicorn.Server):
    """A uvicorn server that drains its requests at shutdown, and exits if it can serve no more."""

    def __init__(self, service: Service, options: ServerOptions) -> None:
        config = uvicorn.Config(
            create_app(service, options),
            loop="asyncio",  # The server behaves the same whether or not uvloop is installed.
            http=_Connection,  # h11 bounds the size of headers.
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,  # The access log would record paths and queries, which the client wrote.
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2 * _FINAL_SEND_SECONDS,
        )
        super().__init__(config)
        self._dispatcher = service.dispatcher
        self._engine = service.engine
        self._preparer = service.preparer
        self._shutdown_timeout = options.shutdown_timeout
        self._skip_draining = False

    async def on_tick(self, counter: int) -> bool:
        """Ends the server if the engine fails or a rank is lost. It cannot recover, so a supervisor must restart it."""
        return self._engine.failure is not None or await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts a graceful shutdown, and a second stops waiting for open requests."""
        self._skip_draining = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Keeps listening while open requests finish, so that health checks and new requests get a 503."""
        self._dispatcher.unavailable_reason = "the server is shutting down"
        self._preparer.close()
        deadline = time.monotonic() + self._shutdown_timeout
        while self._dispatcher.num_open_requests and time.monotonic() < deadline and not self._skip_draining:
            await asyncio.sleep(0.05)
        self._dispatcher.fail_all("the server shut down before the answer was finished")
        asyncio.get_running_loop().call_later(_FINAL_SEND_SECONDS, self._drop_clients)
        await super().shutdown(sockets)

    def _drop_clients(self) -> None:
        """The requests of stalled clients then end as if those had left. uvicorn would cancel them with a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
