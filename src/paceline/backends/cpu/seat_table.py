"""The seat table of the native CPU back end, which wraps csrc/seat_table.h."""

from collections.abc import Callable, Sequence, Set

from paceline.backends.cpu import _kernels
from paceline.backends.cpu._kernels import KvCache, Matrix
from paceline.backends.cpu.arguments import native_samplers
from paceline.backends.growth import Growth
from paceline.backends.rounds.choice import Choice, Chosen
from paceline.backends.rounds.synchronous import Sample, SynchronousSeatTable, ready
from paceline.backends.rounds.table import Committed, TextEnds, Verification
from paceline.backends.rounds.tree import TreeBatch
from paceline.backends.segments import Ints, SegmentBatch


class CpuSeatTable(SynchronousSeatTable[Matrix, KvCache]):
    """Implements `SeatTable`, with one native call for each operation."""

    def __init__(self, device: _kernels.Device, sample: Sample[Matrix], num_seats: int, vocab_size: int) -> None:
        super().__init__(sample)
        self._device = device
        self._native = _kernels.SeatTable(num_seats, vocab_size)

    def seat(
        self, seat: int, tokens: Sequence[int], limit: int, end_tokens: Set[int], prediction: Sequence[int] = ()
    ) -> None:
        self._native.seat(seat, tokens, limit, list(end_tokens), prediction)

    def rewind(self, seat: int, length: int, limit: int) -> None:
        self._native.rewind(seat, length, limit)

    def look_up(self, seats: Ints, depth: int) -> None:
        self._native.look_up(seats, depth)

    def add_trees(self, seats: Ints, trees: TreeBatch, lengths: Ints) -> None:
        self._native.add_trees(seats, *trees.arrays, lengths)

    def candidates(self, seats: Ints) -> TreeBatch:
        return _trees(self._native.candidates(seats))

    def drop_candidates(self, seats: Ints) -> None:
        self._native.drop_candidates(seats)

    def choose(self, choice: Choice) -> Callable[[], Chosen]:
        seats, max_nodes, weights, corrections, row_costs, is_forced = choice
        trees, candidates, gains = self._native.choose(seats, max_nodes, weights, *corrections, row_costs, is_forced)
        return ready(Chosen(_trees(trees), _trees(candidates), gains))

    def tree_segments(self, texts: TextEnds, num_nodes: int) -> SegmentBatch:
        return _segments(self._native.tree_segments(texts, bool(num_nodes)), texts)

    def new_token_segments(self, texts: TextEnds, starts: Ints, vocab_size: int, *, has_logits: bool) -> SegmentBatch:
        return _segments(self._native.new_token_segments(texts, starts, vocab_size, has_logits), texts)

    def take_sampled_rows(self, x: Matrix, texts: TextEnds, starts: Ints) -> Matrix:
        return self._native.take_sampled_rows(self._device, x, texts.seats, starts)

    def block_segments(self, texts: TextEnds, mask_token: int, num_rows: int, num_logit_rows: int) -> SegmentBatch:
        return _segments(self._native.block_segments(texts, mask_token, num_rows, num_logit_rows), texts)

    def verify(
        self, logits: Matrix, verification: Verification, caches: Sequence[KvCache], window_caches: Sequence[KvCache]
    ) -> Callable[[], Committed]:
        seats, samplers, trees, root_rows, root_logit_rows, slots, masks = verification
        walk = seats, native_samplers(samplers), trees.tokens, trees.parents, root_rows, root_logit_rows, masks
        return ready(Committed(*self._native.verify(self._device, logits, *walk, slots, caches, window_caches)))

    def _lengths_of(self, seats: Ints) -> Ints:
        return self._native.lengths(seats)

    def _text_from(self, seat: int, start: int) -> list[int]:
        return self._native.tokens_from(seat, start)

    def _add_growth(self, seats: Ints, growth: Growth) -> None:
        nodes = growth.tokens, growth.parents, growth.seed_sources, growth.confidences
        self._native.add_growth(seats, *nodes, growth.branches)


def _trees(arrays: "_kernels.TreeArrays") -> TreeBatch:
    tokens, parents, sources, confidences, depths, sizes, is_node = arrays
    trees = TreeBatch(tokens, parents, sources, confidences)
    trees.depths, trees.sizes, trees.is_node = depths, sizes, is_node.view(bool)
    return trees


def _segments(arrays: "_kernels.SegmentArrays", texts: TextEnds) -> SegmentBatch:
    token_ids, positions, num_rows, num_logit_rows, seq_lens, tree_sizes, parents = arrays
    return SegmentBatch(
        token_ids=token_ids,
        positions=positions,
        num_rows=num_rows,
        num_logit_rows=num_logit_rows,
        seq_lens=seq_lens,
        tree_sizes=tree_sizes,
        parents=parents,
        tables=texts.tables,
    )
