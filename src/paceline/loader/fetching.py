"""Downloads the weights of a target and its drafter, or makes them up for `--load-format dummy`."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from paceline.backends.protocol import Backend
from paceline.config import EngineOptions
from paceline.loader.checkpoint import Checkpoint
from paceline.loader.head_checkpoint import HeadCheckpoint, HeadFiles, MtpCheckpoint
from paceline.loader.weights import DummyWeights
from paceline.models.weight_loader import TensorReader
from paceline.utils.progress import Reporter

Drafter = Checkpoint | HeadCheckpoint


class FetchedDrafter(NamedTuple):
    drafter: Drafter
    weights: TensorReader


@dataclass(frozen=True)
class FetchedTarget:
    """Its checkpoint has the formats that the files have shown."""

    checkpoint: Checkpoint
    weights: TensorReader
    options: EngineOptions
    backend: Backend

    @classmethod
    def fetch(cls, checkpoint: Checkpoint, options: EngineOptions, backend: Backend) -> Self:
        return cls(*_fetch_model(checkpoint, options, backend), options, backend)

    def fetch_drafter(self, drafter: Drafter) -> FetchedDrafter:
        if isinstance(drafter, Checkpoint):
            return FetchedDrafter(*_fetch_model(drafter, self.options, self.backend))
        if isinstance(drafter, HeadFiles):
            is_dummy = self.options.load_format == "dummy"
            return FetchedDrafter(drafter, DummyWeights(self.backend.device) if is_dummy else drafter.weights)
        # An MTP layer lies in the target's files, so its formats are known only now.
        return FetchedDrafter(MtpCheckpoint.of(self.checkpoint, self.options.draft_format()), self.weights)


def _fetch_model(checkpoint: Checkpoint, options: EngineOptions, backend: Backend) -> tuple[Checkpoint, TensorReader]:
    if options.load_format == "dummy":
        return checkpoint, DummyWeights(backend.device)
    return checkpoint.fetch(Reporter(options.quiet), keeps_fp8=backend.traits.keeps_fp8)
