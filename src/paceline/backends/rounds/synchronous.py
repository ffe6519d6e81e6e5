"""What the seat tables in the host's memory share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from paceline.backends.growth import SPREAD, DraftTexts, Grower, Growth, StopRule
from paceline.backends.handles import ActivationsT, KvCacheT
from paceline.backends.rounds.blocks import Block
from paceline.backends.rounds.table import TextEnds
from paceline.backends.rounds.tree import TreeBatch
from paceline.backends.sampling import Rankings, SampleBatch, SamplerState
from paceline.backends.segments import Ints

_Result = TypeVar("_Result")
Sample: TypeAlias = Callable[[ActivationsT, int, SampleBatch, int, float], Rankings]  # as in `SamplingOps`


class SynchronousSeatTable(ABC, Generic[ActivationsT, KvCacheT]):
    """A base for a `SeatTable` that does each operation at once, but allows for a caller that is a round behind."""

    def __init__(self, sample: Sample[ActivationsT]) -> None:
        self._sample = sample

    def warm_up(self, logits: ActivationsT, caches: Sequence[KvCacheT], max_nodes: int) -> None:
        pass

    @abstractmethod
    def add_trees(self, seats: Ints, trees: TreeBatch, lengths: Ints) -> None: ...

    def grow(
        self,
        grower: Grower,
        growth: Growth,
        texts: TextEnds,
        samplers: Sequence[SamplerState],
        vocab_size: int,
        root_outputs: Sequence[Any],
        levels: int,
        width: int,
        rule: StopRule | None,
        *,
        reads_back: bool,
    ) -> Callable[[], list[int]]:
        texts = self._exact(texts)
        samplers = self._up_to_date(texts.seats, texts.max_lengths, samplers)
        computed = DraftTexts(texts.tables, samplers, texts.num_slots, texts.ends, vocab_size)
        level_rows = grower.grow(growth, computed, root_outputs, levels, width, rule)
        self._add_growth(texts.seats, growth)
        return ready(level_rows)

    def add_block(
        self, logits: ActivationsT, seats: Ints, samplers: Sequence[SamplerState], block: Block
    ) -> Callable[[], Rankings]:
        lengths = self._lengths_of(seats)
        batch = block.sample_batch(self._up_to_date(seats, lengths, samplers))
        rankings = self._sample(logits, block.vocab_size, batch, block.branches, SPREAD)
        self.add_trees(seats, block.best_trees(rankings), lengths)
        return ready(rankings)

    @abstractmethod
    def _lengths_of(self, seats: Ints) -> Ints: ...

    @abstractmethod
    def _text_from(self, seat: int, start: int) -> list[int]: ...

    @abstractmethod
    def _add_growth(self, seats: Ints, growth: Growth) -> None: ...

    def _exact(self, texts: TextEnds) -> TextEnds:
        lengths = self._lengths_of(texts.seats)
        shortfalls = texts.max_lengths - lengths
        return TextEnds(texts.seats, lengths, texts.tables, texts.num_slots - shortfalls, texts.ends - shortfalls)

    def _up_to_date(self, seats: Ints, lengths: Ints, samplers: Sequence[SamplerState]) -> list[SamplerState]:
        return [
            sampler.advanced(self._text_from(seat, sampler.position)) if sampler.position < length else sampler
            for seat, length, sampler in zip(seats.tolist(), lengths.tolist(), samplers, strict=True)
        ]


def ready(result: _Result) -> Callable[[], _Result]:
    """Returns a function that has nothing to wait for."""
    return lambda: result
