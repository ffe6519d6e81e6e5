"""A second kind of client, whose rows go into the engine's own passes."""

import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from paceline.backends.protocol import Activations, Segment


@dataclass(frozen=True)
class Demand:
    """What the engine's own requests want of the next step."""

    decoding: int = 0
    has_prompts: bool = False
    pages: int = 0  # beyond those they hold


@dataclass(frozen=True)
class AuxBatch:
    segments: Sequence[Segment] = ()
    own_rows: int = sys.maxsize  # the most that the engine's own requests may add


class AuxWorkload(Protocol):
    """It shares the engine's pages, and must leave those that are in demand."""

    def begin(self, demand: Demand) -> AuxBatch: ...

    def finish(self, logits: Activations, segments: Sequence[Segment]) -> None:
        """After a pass over `segments`, of which the visit's are the first."""

    def wait(self) -> bool:
        """Sleeps while the guest has no work, until `wake` at the latest. True if it wants a step."""

    def wake(self) -> None:
        """From any thread."""

    def close(self) -> None: ...


class NoAuxWorkload:
    def __init__(self) -> None:
        self._woken = threading.Event()

    def begin(self, demand: Demand) -> AuxBatch:
        return AuxBatch()

    def finish(self, logits: Activations, segments: Sequence[Segment]) -> None:
        """There were no rows."""

    def wait(self) -> bool:
        self._woken.wait()
        self._woken.clear()
        return False

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        """It holds nothing."""
