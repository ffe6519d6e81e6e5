"""The server's listening socket. This imports nothing heavy, so that a port in use is reported at once."""

import logging
import socket
from contextlib import ExitStack

from paceline.errors import OptionError
from paceline.utils.addresses import is_loopback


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


def warn_if_open(host: str, keys: tuple[str, ...]) -> None:
    """Warns if the server is reachable from other hosts without an API key."""
    if not keys and not is_loopback(host):
        logging.getLogger("paceline").warning("anyone who reaches this address can use the model; see --api-key")


def base_url(host: str, port: int) -> str:
    """Returns the base URL to give to an OpenAI client."""
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
