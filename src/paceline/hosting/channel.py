"""Messages over one end of a socket pair, each pickled after its length.

Only the two processes that share the pair can write to it, which is what makes pickle safe here.
"""

import asyncio
import pickle
import socket
import threading

_LENGTH_BYTES = 8


def frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(payload).to_bytes(_LENGTH_BYTES) + payload


async def read_message(reader: asyncio.StreamReader) -> object:
    """Returns None once the other side has gone."""
    try:
        payload = await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES)))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
    return pickle.loads(payload)


class Channel:
    """A blocking end. Any thread may send, and one may receive."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        """A message to a side that has gone is dropped, since `receive` reports that."""
        data = frame(message)
        try:
            with self._send_lock:
                self._socket.sendall(data)
        except ConnectionError:
            pass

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
