"""Lets other work share the engine's forward passes. The draft service of remote drafting is such a workload."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from paceline.backends.handles import Activations
from paceline.backends.segments import SegmentBatch

logger = logging.getLogger("paceline")


@dataclass(frozen=True)
class Demand:
    """What the engine's requests need from the next step."""

    decoding: int = 0  # the number of requests that need just one row
    has_prompts: bool = False  # whether some request needs prefill
    pages: int = 0  # the pages that they need beyond those that they hold


@dataclass(frozen=True)
class AuxBatch:
    """What an auxiliary workload adds to one step."""

    segments: SegmentBatch | None = None  # these come first in the forward pass, and so in its logits
    max_request_rows: int = sys.maxsize  # the most rows that the engine's requests may add


class AuxWorkload(Protocol):
    """Work that is not a request, but runs on the engine's model and takes pages from the engine's pool.

    It must leave available the pages that the engine's requests are about to need.
    """

    shares_steps: bool = True  # if not, the engine calls neither `begin` nor `finish`

    def begin(self, demand: Demand) -> AuxBatch:
        """Chooses the workload's rows. The engine calls this before it schedules each step."""

    def finish(self, logits: Activations, segments: SegmentBatch) -> None:
        """Takes the results of the forward pass. `segments` are all those of the pass, the workload's first."""

    def wait(self) -> bool:
        """Sleeps until the workload has work or `wake` is called, and returns whether it wants a step."""

    def wake(self) -> None:
        """Ends a `wait`. Any thread may call this."""

    def close(self) -> None:
        """Releases what the workload holds, once the engine has stopped or the workload has failed."""


class NoAuxWorkload:
    """The workload of an engine that serves only its requests. Its `wait` is where the idle engine sleeps."""

    shares_steps = False

    def __init__(self) -> None:
        self._woken = threading.Event()

    def begin(self, demand: Demand) -> AuxBatch:
        return AuxBatch()

    def finish(self, logits: Activations, segments: SegmentBatch) -> None:
        pass

    def wait(self) -> bool:
        self._woken.wait()
        self._woken.clear()
        return False

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        pass


class GuardedWorkload:
    """Closes a workload that raises an exception, so that the engine goes on with its own requests."""

    def __init__(self, workload: AuxWorkload, name: str) -> None:
        self.shares_steps = workload.shares_steps
        self._workload = workload
        self._name = name

    def begin(self, demand: Demand) -> AuxBatch:
        with self._closing_on_failure():
            return self._workload.begin(demand)
        return AuxBatch()

    def finish(self, logits: Activations, segments: SegmentBatch) -> None:
        with self._closing_on_failure():
            self._workload.finish(logits, segments)

    def wait(self) -> bool:
        with self._closing_on_failure():
            return self._workload.wait()
        return False

    def wake(self) -> None:
        self._workload.wake()

    def close(self) -> None:
        self._workload.close()

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            logger.exception("%s failed, and stays off until the server is restarted", self._name)
            failed, self._workload = self._workload, NoAuxWorkload()
            self.shares_steps = False
            failed.close()
