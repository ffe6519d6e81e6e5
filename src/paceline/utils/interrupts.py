"""Holds Ctrl-C back from code that cannot be left at any line, such as the bookkeeping of seats and pages."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class _Gate:
    """A handler of SIGINT that stands in front of another."""

    def __init__(self) -> None:
        self.previous = signal.getsignal(signal.SIGINT)
        self.is_open = self.is_waiting = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_waiting = True
        if self.is_open:
            self.deliver()

    def deliver(self) -> None:
        if self.is_waiting and callable(self.previous):
            self.is_waiting = False
            self.previous(signal.SIGINT, None)


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends."""
    if not (_takes_signals() and callable((gate := _Gate()).previous)):
        yield
        return
    signal.signal(signal.SIGINT, gate)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, gate.previous)
        gate.deliver()


@contextmanager
def allowing_interrupts() -> Iterator[None]:
    """Lifts `deferring_interrupts` for work that may take long, and that can be dropped at any point."""
    if not (_takes_signals() and isinstance(gate := signal.getsignal(signal.SIGINT), _Gate)):
        yield
        return
    try:
        gate.is_open = True
        gate.deliver()
        yield
    finally:
        gate.is_open = False


def _takes_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
