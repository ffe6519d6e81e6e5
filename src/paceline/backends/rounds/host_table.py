"""The seat table in the host's memory. Its methods define those of every other."""

from collections.abc import Callable, Sequence, Set
from typing import Any, Protocol

import numpy as np

from paceline.backends.growth import Growth
from paceline.backends.handles import ActivationsT, HostIndices, KvCacheT, KvCacheT_contra
from paceline.backends.reference_sampler import follow
from paceline.backends.rounds.choice import Choice, Chosen, choose
from paceline.backends.rounds.hints import with_hints
from paceline.backends.rounds.lookup import branches, find_matches
from paceline.backends.rounds.synchronous import SynchronousSeatTable, ready
from paceline.backends.rounds.table import Committed, TextEnds, Verification
from paceline.backends.rounds.tree import Source, TreeBatch
from paceline.backends.sampling import Rankings, SampleBatch
from paceline.backends.segments import NO_TOKEN, ROOT, Ints, SegmentBatch, ints, padded_rows, ranges
from paceline.config import MAX_DRAFT_TOKENS


class HostOps(Protocol[ActivationsT, KvCacheT_contra]):
    """What the table needs of its back end."""

    def sample(
        self, logits: ActivationsT, vocab_size: int, batch: SampleBatch, count: int, spread: float
    ) -> Rankings: ...

    def take_rows(self, x: ActivationsT, rows: HostIndices) -> ActivationsT: ...

    def copy_slots(self, cache: KvCacheT_contra, sources: Ints, targets: Ints) -> None: ...


class HostSeatTable(SynchronousSeatTable[ActivationsT, KvCacheT]):
    """Implements `SeatTable` in numpy, for the reference back end."""

    def __init__(self, ops: HostOps[ActivationsT, KvCacheT], num_seats: int, max_length: int, vocab_size: int) -> None:
        super().__init__(ops.sample)
        self._ops = ops
        self._vocab_size = vocab_size
        self._tokens = np.zeros((num_seats, max_length), np.int32)
        self._lengths, self._limits = np.zeros((2, num_seats), np.int64)
        self._is_end_token = np.zeros((num_seats, vocab_size), bool)
        self._predictions: dict[int, Ints] = {}
        self._sampled_rows = np.zeros((num_seats, MAX_DRAFT_TOKENS + 1), np.int64)  # of the last tokens
        self._candidates: dict[int, TreeBatch] = {}
        self._chosen: dict[int, TreeBatch] = {}

    def seat(
        self, seat: int, tokens: Sequence[int], limit: int, end_tokens: Set[int], prediction: Sequence[int] = ()
    ) -> None:
        self._tokens[seat, : len(tokens)] = tokens
        self._is_end_token[seat] = False
        self._is_end_token[seat, [token for token in end_tokens if token < self._vocab_size]] = True
        self._predictions[seat] = ints(prediction)
        self.rewind(seat, len(tokens), limit)

    def rewind(self, seat: int, length: int, limit: int) -> None:
        self._lengths[seat], self._limits[seat] = length, limit
        self._candidates.pop(seat, None)

    def look_up(self, seats: Ints, depth: int) -> None:
        for seat in seats.tolist():
            text: Any = self._tokens[seat, : self._lengths[seat]]
            for source, corpus in (Source.LOOKUP, text), (Source.PREDICTION, self._predictions[seat]):
                nodes = branches(find_matches(text, corpus, depth, is_periodic=corpus is text), source)
                self._add([seat], TreeBatch.of([nodes]))

    def add_trees(self, seats: Ints, trees: TreeBatch, lengths: Ints) -> None:
        self._add(seats.tolist(), trees.after(padded_rows(self._tokens_from(seats, lengths), NO_TOKEN)))

    def candidates(self, seats: Ints) -> TreeBatch:
        return _gathered(self._candidates, seats)

    def drop_candidates(self, seats: Ints) -> None:
        for seat in seats.tolist():
            self._candidates.pop(seat, None)

    def choose(self, choice: Choice) -> Callable[[], Chosen]:
        seats = choice.seats
        # The bonus token comes free, so a draft stops one token short of the limit.
        chosen = choose(self.candidates(seats), choice, self._limits[seats] - self._lengths[seats] - 1)
        self._chosen = {seat: chosen.trees.take([row]) for row, seat in enumerate(seats.tolist())}
        return ready(chosen)

    def tree_segments(self, texts: TextEnds, num_nodes: int) -> SegmentBatch:
        trees = _gathered(self._chosen if num_nodes else {}, texts.seats)
        texts = self._exact(texts)
        return self._segments(texts, self._tokens_from(texts.seats, texts.max_lengths - 1), trees, trees.sizes + 1)

    def new_token_segments(self, texts: TextEnds, starts: Ints, vocab_size: int, *, has_logits: bool) -> SegmentBatch:
        texts, no_trees = self._exact(texts), TreeBatch.empty(len(starts))
        tokens = self._tokens_from(texts.seats, np.minimum(starts, texts.max_lengths - 1))
        segments = self._segments(texts, tokens, no_trees, no_trees.sizes + has_logits)
        segments.token_ids[segments.token_ids >= vocab_size] = 0
        return segments

    def take_sampled_rows(self, x: ActivationsT, texts: TextEnds, starts: Ints) -> ActivationsT:
        counts = np.maximum(self._lengths[texts.seats] - starts, 1)
        return self._ops.take_rows(x, self._sampled_rows.take(ranges(texts.seats * (MAX_DRAFT_TOKENS + 1), counts)))

    def block_segments(self, texts: TextEnds, mask_token: int, num_rows: int, num_logit_rows: int) -> SegmentBatch:
        texts, no_trees, masks = self._exact(texts), TreeBatch.empty(len(texts.seats)), [mask_token] * (num_rows - 1)
        blocks = [last + masks for last in self._tokens_from(texts.seats, texts.max_lengths - 1)]
        texts = texts._replace(num_slots=texts.num_slots + len(masks), ends=texts.ends + len(masks))
        return self._segments(texts, blocks, no_trees, no_trees.sizes + num_logit_rows)

    def verify(
        self,
        logits: ActivationsT,
        verification: Verification,
        caches: Sequence[KvCacheT],
        window_caches: Sequence[KvCacheT],
    ) -> Callable[[], Committed]:
        seats, slots = verification.seats, verification.slots
        batch = sample_batch(verification)
        tokens, paths = follow(batch, self._sample(logits, self._vocab_size, batch, 1, 0.0).tokens[:, 0])
        for own_caches in caches, window_caches:
            if own_caches and len((moves := (slots if own_caches is caches else slots.windowed()).moves(paths))[0]):
                for cache in own_caches:
                    self._ops.copy_slots(cache, *moves)

        places, lengths = np.arange(tokens.shape[1]), self._lengths[seats]
        is_end = self._is_end_token[seats[:, None], tokens] & (tokens >= 0)
        is_kept = (tokens >= 0) & (is_end.cumsum(1) == is_end) & (places < (self._limits[seats] - lengths)[:, None])
        rows, kept_places = is_kept.nonzero()
        self._tokens[seats[rows], lengths[rows] + kept_places] = tokens[is_kept]
        self._lengths[seats] = lengths = lengths + is_kept.sum(1)
        self._limits[seats] = limits = np.where((is_end & is_kept).any(1), lengths, self._limits[seats])
        self._sampled_rows[seats, 0] = verification.root_rows
        self._sampled_rows[seats, 1 : len(places)] = verification.root_rows[:, None] + 1 + paths
        self.drop_candidates(seats)
        kept_paths = np.where(is_kept[:, :-1], paths, ROOT)
        return ready(Committed(np.where(is_kept, tokens, NO_TOKEN), kept_paths, limits - lengths))

    def _add(self, seats: Sequence[int], trees: TreeBatch) -> None:
        merged = with_hints(trees, self.candidates(ints(seats)))
        for row, seat in enumerate(seats):
            tree = merged.take([row])
            self._candidates[seat] = tree.pruned(tree.is_node)

    def _add_growth(self, seats: Ints, growth: Growth) -> None:
        self._add(seats.tolist(), growth.trees())

    def _lengths_of(self, seats: Ints) -> Ints:
        return self._lengths[seats]

    def _text_from(self, seat: int, start: int) -> list[int]:
        tokens: list[int] = self._tokens[seat, start : self._lengths[seat]].tolist()
        return tokens

    def _tokens_from(self, seats: Ints, starts: Ints) -> list[list[int]]:
        return [self._text_from(seat, start) for seat, start in zip(seats, starts, strict=True)]

    def _segments(self, texts: TextEnds, tokens: list[list[int]], trees: TreeBatch, logit_rows: Ints) -> SegmentBatch:
        return SegmentBatch.of_trees(
            tokens,
            texts.ends,
            (trees.tokens, trees.parents, trees.depths),
            num_visible_slots=texts.num_slots,
            num_logit_rows=logit_rows,
            tables=texts.tables,
        )


def sample_batch(verification: Verification) -> SampleBatch:
    """Asks for the token after ROOT and after each node."""
    trees = verification.trees
    counts = trees.sizes + 1
    requests = np.arange(len(counts)).repeat(counts)
    places = ranges(0 * counts, counts)  # ROOT's is 0
    depths = np.zeros_like(places)
    depths[places > 0] = trees.depths[trees.is_node]
    masks: dict[int, bytes] = {}
    for index, own_masks in verification.masks.items():
        masks.update(enumerate(own_masks, int(counts[:index].sum())))
    rows = verification.root_logit_rows[requests] + places
    return SampleBatch(verification.samplers, trees.tokens, trees.parents, rows, requests, places + ROOT, depths, masks)


def _gathered(trees: dict[int, TreeBatch], seats: Ints) -> TreeBatch:
    parts = [([row], trees[seat]) for row, seat in enumerate(seats.tolist()) if seat in trees]
    gathered = TreeBatch.gather(len(seats), parts)
    return gathered.pruned(gathered.is_node)
