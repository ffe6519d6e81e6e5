"""Starts and ends an engine's process. This imports nothing heavy, so that the engine's own imports begin at once."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from paceline.errors import PacelineError
from paceline.hosting.channel import Channel
from paceline.hosting.messages import Load, Ready


class EngineProcess:
    """A child process that loads a model and hosts its engine. It ends when this process does, however that ends."""

    def __init__(self, load: Load) -> None:
        self._is_ready = False
        self.socket, their_socket = socket.socketpair()
        # A byte on this pair lets the child close in good order. Its closing ends the child, whatever that is doing.
        self._lifeline, their_lifeline = socket.socketpair()
        with their_socket, their_lifeline:
            self._process = _spawn([their_socket, their_lifeline])
        self.pid = self._process.pid
        Channel(self.socket).send(load)

    def wait_until_ready(self) -> Ready:
        """Raises the error that kept the model from loading, as if it had been loaded here."""
        answer = Channel(self.socket).receive()
        if isinstance(answer, Exception):
            raise answer
        if not isinstance(answer, Ready):
            raise self._unexpected_end(self._process.wait())
        self._is_ready = True
        return answer

    def close(self) -> None:
        """Waits until the engine has written its disk cache and ended its workers. Ctrl-C cuts that short."""
        with ExitStack() as stack:
            stack.callback(self._process.wait)
            stack.callback(self._process.kill)
            stack.callback(self._lifeline.close)
            self.socket.close()
            if self._is_ready:
                with suppress(ConnectionError):
                    self._lifeline.send(b".")
            else:
                self._lifeline.close()
            self._process.wait()

    def check(self) -> None:
        """Raises an error if the process has been killed or has crashed."""
        if status := self._process.poll():
            raise self._unexpected_end(status)

    @staticmethod
    def _unexpected_end(status: int) -> PacelineError:
        if status == -signal.SIGKILL:
            return PacelineError(
                "the engine's process was killed, perhaps for lack of memory; if so, try quantization int8, or a lower "
                "kv_cache_memory_bytes"
            )
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        return PacelineError(f"the engine's process has ended ({cause}); see the log above")


def _spawn(ends: list[socket.socket]) -> "subprocess.Popen[bytes]":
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
