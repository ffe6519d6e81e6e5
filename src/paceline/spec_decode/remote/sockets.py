"""The ZeroMQ sockets: a target's connection to one drafter, and a drafter's listener."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeAlias

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import parse_monitor_message, recv_monitor_message

from paceline.errors import OptionError
from paceline.spec_decode.remote.keys import Keys
from paceline.spec_decode.remote.wire import MAX_MESSAGE_BYTES, Message, encode

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"

_MAX_MESSAGES_AT_ONCE = 4096  # Limits one call to `receive`, so that a flood cannot hold up a step for ever.
_RECEIVE_QUEUE = 64
_KEYS_REMEDY = "as --draft-key, give the drafter its drafter.key and the target the target.key made with it"
_WRONG_KEY = f"the keys do not match; {_KEYS_REMEDY}"
# Whichever side first finds that only one of them has a key hangs up. The other gets the event with no detail.
_FAILED_HANDSHAKES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Connection:
    """A target's DEALER socket to one drafter.

    After any problem, close it and make a new one. ZeroMQ's automatic reconnection gives up after some errors, and
    replays old messages.
    """

    def __init__(self, context: Context, address: str, keys: Keys | None) -> None:
        self._socket = _new_socket(context, zmq.DEALER, address)
        if keys:
            self._socket.curve_secretkey = keys.secret
            self._socket.curve_publickey = keys.public
            self._socket.curve_serverkey = keys.peer
        self._has_keys = keys is not None
        self._monitor = self._socket.get_monitor_socket(_FAILED_HANDSHAKES | zmq.EVENT_DISCONNECTED)
        self._socket.connect(address)
        self.pollable = self._socket, self._monitor

    def send(self, message: Message) -> bool:
        """Sends without blocking. Returns False if the queue is full or the message is too large."""
        frame = encode(message)
        try:
            if len(frame) <= MAX_MESSAGE_BYTES:
                self._socket.send(frame, zmq.NOBLOCK)
                return True
        except zmq.Again:
            pass
        return False

    def receive(self) -> Iterator[bytes]:
        """Yields the frames that have arrived, without blocking."""
        return (frames[0] for frames in _drain(self._socket))

    def problem(self) -> str | None:
        """Returns a message for the operator if the handshake has failed or the connection has been lost."""
        if not _is_readable(self._monitor):
            return None
        event = recv_monitor_message(self._monitor)["event"]
        if event == zmq.EVENT_DISCONNECTED:
            return "the connection was lost"
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return _WRONG_KEY
        cause = "has another key or none" if self._has_keys else "wants a key"
        return f"the handshake failed, so it {cause}, or is no drafter; {_KEYS_REMEDY}"

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()


class Listener:
    """A drafter's ROUTER socket, which tells targets apart by their ZeroMQ identities.

    Only one thread at a time may use it, but any thread may call `wake`.
    """

    def __init__(self, address: str, keys: Keys | None) -> None:
        with ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            self._socket = stack.enter_context(_new_socket(context, zmq.ROUTER, address))
            self._socket.router_mandatory = True
            if keys:
                authenticator = ThreadAuthenticator(context)
                authenticator.configure_curve_callback(credentials_provider=_KeyCheck(keys.peer))
                authenticator.start()
                stack.callback(authenticator.stop)
                self._socket.curve_server = True
                self._socket.curve_secretkey = keys.secret
            self._has_keys = keys is not None
            self._monitor = stack.enter_context(self._socket.get_monitor_socket(_FAILED_HANDSHAKES))
            self._monitor.linger = 0
            self._monitor.rcvhwm = 0  # A full queue would block ZeroMQ's thread, and none is read while a model loads.
            stack.callback(self._socket.disable_monitor)
            self._bind(address, stack)
            self._wake_receiver, self._wake_sender = map(stack.enter_context, socket.socketpair())
            self._wake_sender.setblocking(False)
            self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
            self._resources = stack.pop_all()

    def send(self, identity: bytes, message: Message) -> bool:
        """Sends without blocking, so a target whose queue is full loses the message. Returns False if it has gone."""
        try:
            self._socket.send_multipart([identity, encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN
        return True

    def receive(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields the sender's identity and the frame of each message that has arrived, without blocking."""
        return ((frames[0], frames[1]) for frames in _drain(self._socket))

    def failed_handshakes(self) -> Iterator[str]:
        """Yields a message for the operator for each peer that has failed ZeroMQ's own handshake, without blocking."""
        for event in map(parse_monitor_message, _drain(self._monitor)):
            if (
                event["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH
                or event["value"] == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
            ):
                yield _WRONG_KEY
            else:
                cause = "has no key" if self._has_keys else "has a key and this drafter has none"
                yield f"the handshake failed, so it {cause}, or it is no target; {_KEYS_REMEDY}"

    def wait(self, seconds: float) -> None:
        """Blocks until a message arrives, a handshake fails, `wake` is called or the time is up."""
        sources = [self._socket, self._monitor, self._wake_receiver.fileno()]
        readable, _, _ = zmq.select(sources, [], [], max(seconds, 0.001))
        if self._wake_receiver.fileno() in readable:
            self._wake_receiver.recv(4096)

    def wake(self) -> None:
        with suppress(OSError):  # The buffer is full of earlier wake-ups, or the listener is closed.
            self._wake_sender.send(b"!")

    def close(self) -> None:
        self._resources.close()

    def _bind(self, address: str, stack: ExitStack) -> None:
        try:
            if address.startswith("ipc://") and not address.startswith("ipc://@"):
                path = Path(address.removeprefix("ipc://"))
                _check_unused(path)
                self._socket.bind(address)
                stack.callback(path.unlink, missing_ok=True)
            else:
                self._socket.bind(_resolved(address))
        except (zmq.ZMQError, OSError) as error:
            raise OptionError(
                f"cannot listen on {address} ({error.strerror or error}); choose another --draft-listen"
            ) from error


class _KeyCheck:
    """Admits only the targets' key. CURVE alone would admit anyone who knows the drafter's public key."""

    def __init__(self, allowed: bytes) -> None:
        self._allowed = allowed

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._allowed


def _new_socket(context: Context, kind: int, address: str) -> Socket:
    new_socket = context.socket(kind)
    new_socket.linger = 0
    new_socket.maxmsgsize = MAX_MESSAGE_BYTES
    new_socket.ipv6 = "[" in address
    new_socket.rcvhwm = _RECEIVE_QUEUE
    new_socket.sndhwm = _MAX_MESSAGES_AT_ONCE
    # Heartbeats detect a host that vanished without closing the connection. The times are in milliseconds.
    new_socket.heartbeat_ivl = 1000
    new_socket.heartbeat_timeout = 5000
    return new_socket


def _is_readable(source: Socket) -> bool:
    return bool(int(source.getsockopt(zmq.EVENTS)) & 1)


def _drain(source: Socket) -> Iterator[list[bytes]]:
    for _ in range(_MAX_MESSAGES_AT_ONCE):
        if not _is_readable(source):
            return
        yield source.recv_multipart(zmq.NOBLOCK)


def _resolved(address: str) -> str:
    """Replaces a host name with its IP address, because ZeroMQ resolves names to connect but not to bind."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if address.startswith("ipc://") or host == "*" or host.startswith("["):
        return address
    return f"tcp://{socket.gethostbyname(host)}:{port}"


def _check_unused(path: Path) -> None:
    """Refuses an IPC path that is in use. Binding would delete a user's file or another server's socket."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            with suppress(ConnectionRefusedError):  # The socket was left by a server that crashed.
                probe.connect(str(path))
                raise OSError("another server listens there")
    elif path.exists() or path.is_symlink():
        raise OSError("a file is in the way")
