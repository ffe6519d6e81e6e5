"""Virtual time. Several hosts take turns in one thread, and each has a clock that runs only during its turns."""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar
from unittest import mock

from benchmarks.modelled_gpu.constants import ENGINE_SLOWDOWN, PROBE_SECONDS

_PROBE_INTERVAL = 5e-3  # seconds of this thread's time
_NUM_PROBES = 9  # the latest, whose median gives this machine's speed


def probe() -> float:
    """Returns the seconds that a little Python takes here."""
    started = time.thread_time()
    sum([i * i % 7 for i in range(1000)])
    return time.thread_time() - started


class Host:
    """The clock of one process. It adds up the Python that the process runs, and the time that it waits.

    Python's time is this thread's CPU time, scaled to the measured host. A shared core's speed changes from moment to
    moment, so the probe is repeated throughout.
    With a `python_share` of 0, Python is free, and the same case always takes the same time.
    """

    _running: ClassVar["Host | None"] = None

    def __init__(self, python_share: float = 1.0) -> None:
        self.waited_seconds = 0.0
        self._python_share = python_share
        self._scale = 0.0
        self._probes = deque((probe() for _ in range(_NUM_PROBES)), _NUM_PROBES)
        self._next_probe_at = 0.0
        self._seconds = 0.0
        self._resumed_at: float | None = None
        self._pauses: list[bool] = []  # whether the clock was running at each of the nested ones

    def now(self) -> float:
        if self._resumed_at is None or not self._python_share:  # Reading the thread's time is a system call.
            return self._seconds
        return self._seconds + self._scale * (time.thread_time() - self._resumed_at)

    @property
    def is_paused(self) -> bool:
        return self._resumed_at is None

    @property
    def busy_seconds(self) -> float:
        return self.now() - self.waited_seconds

    def spend(self, seconds: float) -> None:
        self._seconds += seconds

    def wait_until(self, moment: float) -> None:
        if (seconds := moment - self.now()) > 0:
            self._seconds += seconds
            self.waited_seconds += seconds

    def __enter__(self) -> None:
        """Stops the clock, for work that belongs to the model. It is a plain method since its own time counts."""
        self._pauses.append(self._resumed_at is not None)
        self._seconds, self._resumed_at = self.now(), None

    def __exit__(self, *error: object) -> None:
        if self._pauses.pop():
            self._resume()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Gives this host a turn. Any other that is running must have stopped its clock."""
        other, Host._running = Host._running, self
        self._resume()
        try:
            yield
        finally:
            self._seconds, self._resumed_at = self.now(), None
            Host._running = other

    def _resume(self) -> None:
        if not self._python_share:
            self._resumed_at = 0.0
            return
        if time.thread_time() >= self._next_probe_at:
            self._probes.append(probe())
            self._scale = self._python_share * ENGINE_SLOWDOWN * PROBE_SECONDS / statistics.median(self._probes)
            self._next_probe_at = time.thread_time() + _PROBE_INTERVAL
        self._resumed_at = time.thread_time()


class RealTimeHost(Host):
    """A host whose clock is the real one, so that it can serve a real GPU's process."""

    def __init__(self) -> None:
        super().__init__(python_share=0)  # Nothing is scaled, so nothing is probed.

    def now(self) -> float:
        return time.monotonic()

    def spend(self, seconds: float) -> None:
        self.wait_until(self.now() + seconds)

    def wait_until(self, moment: float) -> None:
        while self.now() < moment:  # A sleep would overshoot by more than a launch takes.
            pass


@contextmanager
def virtual_time() -> Iterator[None]:
    """Makes the engine read the clock of the host that is running."""
    real_time = time.monotonic

    def now() -> float:
        return Host._running.now() if Host._running else real_time()

    with mock.patch.multiple(time, monotonic=now, perf_counter=now):
        yield
