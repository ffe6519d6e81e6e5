"""Messages over one end of a socket pair, each pickled after its length.

Only the two processes that share the pair can write to it, which is what makes pickle safe here.
"""

import asyncio
import pickle
import socket
import threading
from contextlib import suppress

_LENGTH_BYTES = 8


def _frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(payload).to_bytes(_LENGTH_BYTES) + payload


class AsyncChannel:
    """The end that is on an event loop. Sending never waits."""

    def __init__(self, end: socket.socket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._socket, self._reader, self._writer = end, reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> "AsyncChannel":
        """The channel takes over the socket."""
        return cls(end, *await asyncio.open_unix_connection(sock=end))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(_frame(message))

    async def receive(self) -> object:
        """Returns None once the other side has gone."""
        try:
            payload = await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES)))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return pickle.loads(payload)

    def close(self) -> None:
        with suppress(OSError):  # This takes effect at once, even if the loop never runs again.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._writer.transport.abort()


class Channel:
    """A blocking end. Any thread may send, and one may receive."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        """A message to a side that has gone is dropped, since `receive` reports that."""
        data = _frame(message)
        try:
            with self._send_lock:
                self._socket.sendall(data)
        except ConnectionError:
            pass

    def can_receive(self) -> bool:
        """Whether a message has begun to arrive, or the other side has gone."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def receive(self) -> object:
        """Returns None once the other side has gone. It reads nothing past the message."""
        try:
            payload = self._read(int.from_bytes(self._read(_LENGTH_BYTES)))
        except (EOFError, ConnectionError):
            return None
        return pickle.loads(payload)

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += part
        return data
