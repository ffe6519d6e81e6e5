"""Lets `paceline serve` run its engine's side on a thread, which spares a test the import of torch."""

import os
import threading

from paceline.hosting.__main__ import host
from paceline.hosting.channel import Channel
from paceline.hosting.child import Progress


class _ThreadAsProcess(threading.Thread):
    pid = os.getpid()

    def __init__(self, ends):
        super().__init__(daemon=True)
        self._end, self._status = ends[0].dup(), 1
        self.start()

    def run(self):
        (progress := Progress()).may_close.set()
        with self._end:
            host(Channel(self._end), progress)
            self._status = 0

    def wait(self):
        self.join()
        return self._status

    kill = wait


def keep_engines_in_this_process(patch):
    patch.setattr("paceline.hosting.process.spawn", _ThreadAsProcess)
