"""Forks engines from one process that has imported torch, so that each starts at once and they share those pages.

multiprocessing's fork server would unblock the signals that an engine must not take, and close the shell's files.
"""

import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

from paceline.hosting.process import Child, spawn

_NUM_SOCKETS = 3  # of a request for a fork: the child's channel, its lifeline, and the one for the reports


class ForkServer:
    """The front's side. The server's process starts at once, and again if it is found dead."""

    def __init__(self) -> None:
        self._server: Child | None = None
        if sys.platform == "linux":  # On macOS, a forked child may not use the libraries that torch has loaded.
            self._start()

    def launch(self, ends: list[socket.socket]) -> Child:
        """This does not wait for the server, which may still be importing."""
        if not self._server:
            return spawn(ends)
        reports, their_reports = socket.socketpair()
        with their_reports:
            descriptors = [one.fileno() for one in (*ends, their_reports)]
            try:
                socket.send_fds(self._requests, [b"."], descriptors)
            except ConnectionError:
                self.close()
                self._start()
                socket.send_fds(self._requests, [b"."], descriptors)
        return _Fork(reports)

    def close(self) -> None:
        if self._server:
            self._requests.close()
            self._server.kill()
            self._server.wait()

    def _start(self) -> None:
        self._requests, their_requests = socket.socketpair()
        with their_requests:
            self._server = spawn([their_requests])


class _Fork:
    """The server reports its child's id, and later its exit status. The child too keeps that socket open."""

    def __init__(self, reports: socket.socket) -> None:
        with reports:
            self._reports = reports.makefile()

    @cached_property
    def pid(self) -> int:
        return int(self._reports.readline() or 0)

    def wait(self) -> int:
        with self._reports:
            return int((self.pid and self._reports.readline()) or 1)  # A server that has died reports nothing.

    def kill(self) -> None:
        if pid := vars(self).get("pid"):  # A child that was never forked finds its lifeline closed.
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def serve_forks(requests: socket.socket, run: Callable[[socket.socket, socket.socket], NoReturn]) -> None:
    """Calls `run` in a new child for each request, until the front has gone. This process must start no thread."""
    reports: dict[int, socket.socket] = {}

    def reap(*_: object) -> None:
        while reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with reports.pop(ended[0]) as report, suppress(ConnectionError):
                report.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))

    signal.signal(signal.SIGCHLD, reap)
    while True:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        if not (descriptors := socket.recv_fds(requests, 1, _NUM_SOCKETS)[1]):
            return
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})  # A child may end before it is in `reports`.
        end, lifeline, report = (socket.socket(fileno=one) for one in descriptors)
        report.set_inheritable(False)
        if not (pid := os.fork()):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
            for other in requests, *reports.values():
                other.close()
            run(end, lifeline)
        reports[pid] = report
        with end, lifeline, suppress(ConnectionError):
            report.sendall(b"%d\n" % pid)
