"""The listening socket, and the process's life from there to a drained exit."""

import asyncio
import gc
import socket
import sys
import time
from contextlib import ExitStack
from types import FrameType

import uvicorn

from paceline.errors import ModelError, OptionError
from paceline.server.app import Service, create_app
from paceline.server.options import ServerOptions

_KEEP_ALIVE_SECONDS = 120  # longer than clients and load balancers keep theirs, so they never reuse a closing one
_LAST_WORDS_SECONDS = 2
_GIL_TURN_SECONDS = 0.001  # the longest that the engine waits for a thread that is busy with a request


def bind(host: str, port: int, client_timeout: float) -> socket.socket:
    """Not yet listening, so that clients are refused rather than kept waiting while the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # frees the buffers of a connection that is never read again
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * client_timeout))
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host} port {port} ({error}); choose another --host or --port") from error
    return listener


def listen(listener: socket.socket) -> None:
    try:
        listener.listen()
    except OSError as error:  # another server may have bound the port too, and loaded sooner
        raise OptionError(
            f"cannot listen on port {listener.getsockname()[1]} ({error}); choose another --port"
        ) from error


def favour_the_engine() -> None:
    """For a process that only serves, once it has loaded."""
    gc.collect()
    gc.freeze()  # or each full collection walks through all of torch and transformers, and stalls every stream
    sys.setswitchinterval(_GIL_TURN_SECONDS)


def url_of(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server(uvicorn.Server):
    def __init__(self, service: Service, options: ServerOptions) -> None:
        config = uvicorn.Config(
            create_app(service, options),
            loop="asyncio",  # the same whatever else is installed
            http="h11",  # it bounds the size of headers
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,  # it would write out paths and queries, which are the client's text
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._dispatcher = service.dispatcher
        self._peers = service.tp_group
        self._shutdown_timeout = options.shutdown_timeout
        self._is_hurried = False

    async def on_tick(self, counter: int) -> bool:
        """A model that has lost a rank cannot recover, so the server ends for its supervisor to start it again."""
        try:
            self._peers.check()
        except ModelError as error:
            self._dispatcher.fail_all(str(error))
            return True
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._is_hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Keeps listening while open requests finish, so that health checks and new requests learn why."""
        self._dispatcher.refusal = "the server is shutting down"
        deadline = time.monotonic() + self._shutdown_timeout
        while self._dispatcher.open_answers and time.monotonic() < deadline and not self._is_hurried:
            await asyncio.sleep(0.05)
        self._dispatcher.fail_all("the server shut down before the answer was finished")
        await super().shutdown(sockets)
