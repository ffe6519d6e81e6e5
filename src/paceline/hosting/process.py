"""Starts and ends an engine's process. This imports nothing heavy, so that the engine's own imports begin at once."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from paceline.errors import PacelineError
from paceline.hosting.channel import Channel
from paceline.hosting.messages import Load


class Child(Protocol):
    """What is needed of `subprocess.Popen`."""

    @property
    def pid(self) -> int: ...

    def wait(self) -> int: ...

    def kill(self) -> None: ...


class EngineProcess:
    """A process that loads a model and hosts its engine. It ends when this process does, however that ends."""

    def __init__(self, load: Load, launch: Callable[[list[socket.socket]], Child] | None = None) -> None:
        """`launch` starts the process with its ends of the two socket pairs. By default it is spawned."""
        self.load = load
        self.has_loaded = False
        self._status = 0
        self._has_overstayed = False
        self.socket, their_socket = socket.socketpair()
        # A byte on this pair lets the child close in good order. Its closing ends the child, whatever that is doing.
        self._lifeline, their_lifeline = socket.socketpair()
        with their_socket, their_lifeline:
            self._child = (launch or spawn)([their_socket, their_lifeline])
        Channel(self.socket).send(load)

    @property
    def pid(self) -> int:
        return self._child.pid

    def stop(self) -> None:
        """A loaded engine ends once its channel is closed too, after writing its disk cache. A load ends at once."""
        if self.has_loaded:
            with suppress(ConnectionError):
                self._lifeline.send(b".")
        else:
            self._lifeline.close()

    def wait(self) -> None:
        with self._lifeline:
            self._status = self._child.wait()

    def kill(self) -> None:
        """For a process that has not ended after `stop`."""
        self._has_overstayed = True
        self._child.kill()

    def crash(self) -> PacelineError | None:
        """After `wait`, returns an error if a signal has ended the process. It reports any other cause by itself."""
        if self._status == -signal.SIGKILL and self._has_overstayed:
            return PacelineError("the engine's process did not end when it was told to, and was killed")
        if self._status == -signal.SIGKILL:
            return PacelineError(
                "the engine's process was killed, perhaps for lack of memory; if so, try quantization int8, or a lower "
                "kv_cache_memory_bytes"
            )
        if self._status < 0:
            return PacelineError(f"the engine's process has ended ({signal.strsignal(-self._status)})")
        return None


def spawn(ends: list[socket.socket]) -> "subprocess.Popen[bytes]":
    """Runs this package's `__main__` with these sockets."""
    for end in ends:
        end.set_inheritable(True)
    # A terminal and systemd signal every process, but the engine must go on while the server drains its requests.
    # The child inherits this mask, so it is safe from its first instruction.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "paceline.hosting", *(str(end.fileno()) for end in ends)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            close_fds=False,  # An option may name a file that the shell opened, such as /dev/fd/63.
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
