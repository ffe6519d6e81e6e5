"""Opens the listening socket, runs uvicorn on it, and drains open requests at shutdown."""

import asyncio
import gc
import socket
import sys
import time
from contextlib import ExitStack
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from paceline.errors import ModelError, OptionError
from paceline.server.app import Service, create_app
from paceline.server.middleware import ABORT_CONNECTION
from paceline.server.options import ServerOptions

# Clients and load balancers drop idle connections sooner than this, so they never reuse one that is being closed.
_KEEP_ALIVE_SECONDS = 120
# At shutdown, requests that did not finish get this long to send their errors.
_FINAL_SEND_SECONDS = 2
# The engine waits at most this long for the GIL while another thread is busy with a request.
_GIL_SWITCH_SECONDS = 0.001


def bind(host: str, port: int, client_timeout: float) -> socket.socket:
    """Binds a socket without listening, so that clients are refused rather than kept waiting while the model loads."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, socket_type, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # It frees the buffers of a client that has stopped reading.
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * client_timeout))
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host} port {port} ({error}); choose another --host or --port") from error
    return listener


def listen(listener: socket.socket) -> None:
    try:
        listener.listen()
    except OSError as error:  # Another server may have bound the same port, and finished loading first.
        raise OptionError(
            f"cannot listen on port {listener.getsockname()[1]} ({error}); choose another --port"
        ) from error


def tune_interpreter_for_serving() -> None:
    """Tunes the garbage collector and the GIL for a process that only serves. Call it once the model has loaded."""
    gc.collect()
    gc.freeze()  # Otherwise each full collection walks all of torch and transformers, and stalls every stream.
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)


def base_url(host: str, port: int) -> str:
    """Returns the base URL to give to an OpenAI client."""
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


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
        self._tp_group = service.tp_group
        self._preparer = service.preparer
        self._shutdown_timeout = options.shutdown_timeout
        self._skip_draining = False

    async def on_tick(self, counter: int) -> bool:
        """Ends the server if the engine fails or a rank is lost. It cannot recover, so a supervisor must restart it."""
        try:
            self._tp_group.check()
        except ModelError as error:
            self._dispatcher.fail_all(str(error))
            return True
        return self._dispatcher.has_engine_failed or await super().on_tick(counter)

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
