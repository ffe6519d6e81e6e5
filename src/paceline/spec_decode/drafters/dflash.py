"""Drafts with a DFlash head: one pass gives a distribution for each position, and those are made into a tree."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from paceline.backends.growth import SPREAD
from paceline.backends.handles import Activations
from paceline.backends.outcome import Outcome
from paceline.backends.sampling import Rankings, SampleBatch
from paceline.backends.segments import ROOT, SegmentBatch, ints, ranges
from paceline.models.dflash import DFlashModel
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.drafters.head import HeadDrafter
from paceline.spec_decode.drafters.head_context import HeadContext
from paceline.spec_decode.drafters.tree_runner import Text
from paceline.spec_decode.policy.block_trees import BlockPlanner, Positions
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import DraftBatch, DraftedAhead
from paceline.spec_decode.tree import TreeBatch


class DFlashDrafter(HeadDrafter):
    """Shortens the block where its last rows would not pay, as they seldom do on a CPU or in a large batch."""

    _model: DFlashModel

    def __init__(
        self, head: DFlashModel, latency_model: LatencyModel, context_ratio: float | None, branches: int
    ) -> None:
        super().__init__(head, context_ratio)
        self._branches = min(branches, head.config.draft_vocab_size)
        self._latency_model = latency_model
        self._planner = BlockPlanner(latency_model, head.config.max_depth, self._branches)

    def propose(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        """Leaves the hints alone, since a block's rows are masks."""
        contexts, started = self._whole_contexts(batch), time.monotonic()
        if started >= deadline or not (depth := self._plan(contexts, batch, budget)):
            return TreeBatch.empty(len(batch))
        self._prefill(list(contexts.values()), num_rows_left=0)
        num_rows = self._model.config.block_rows(depth)
        pool = self._model.allocator.pool
        texts = {row: context.text(num_rows, pool.available) for row, context in contexts.items()}
        if not (rows := [row for row, text in texts.items() if text.num_tree_slots == num_rows]):
            return TreeBatch.empty(len(batch))

        self._focus(contexts.values())
        ready = batch.take(rows)
        segments = self._blocks([texts[row] for row in rows], [contexts[row].last_token for row in rows], depth)
        positions = Positions.of(self._rank(segments, ready, depth)(), ready.request_ids, budget.acceptance)
        self._learn(segments, time.monotonic() - started, positions)
        trees = positions.best_trees(budget.max_tokens_per_request, ready.max_depths)
        return TreeBatch.gather(len(batch), [(rows, trees)])

    def draft_ahead(
        self, batch: DraftBatch, outcome: Outcome, hidden_states: Activations, budget: Budget, deadline: float
    ) -> DraftedAhead | None:
        model, contexts = self._model, self._whole_contexts(batch)
        if not (depth := self._plan(contexts, batch, budget)):
            return None
        num_rows = model.config.block_rows(depth)
        by_row = self._texts_ahead(contexts, outcome, hidden_states, min_tree_slots=num_rows, max_tree_slots=num_rows)
        if not by_row:
            return None
        ready, outcome = batch.take(list(by_row)), outcome.take(list(by_row), model.config.decoder.vocab_size)
        texts, started = list(by_row.values()), model.backend.mark_time()
        model.prefill(_placeholder_rows(texts), model.backend.take_outcome_rows(hidden_states, outcome))
        segments = self._blocks(texts, [0] * len(texts), depth)
        segments.following = outcome  # Its last token is the anchor.
        rankings, ended = self._rank(segments, ready, depth), model.backend.mark_time()

        @cache
        def positions() -> Positions:
            return Positions.of(rankings(), ready.request_ids, budget.acceptance)

        def wait() -> tuple[TreeBatch, float]:
            trees = positions().best_trees(budget.max_tokens_per_request, ready.max_depths)
            return trees, model.backend.seconds_between(started, ended)

        def learn() -> None:
            self._learn(segments, model.backend.seconds_between(started, ended), positions())

        return DraftedAhead(ready.request_ids, wait, learn)

    def _plan(self, contexts: Mapping[int, HeadContext], batch: DraftBatch, budget: Budget) -> int:
        """Returns the number of positions to draft, which is 0 if none would pay."""
        if not contexts or not budget.allows_drafts:
            return 0
        depth = self._planner.plan(len(contexts), sum([context.num_slots for context in contexts.values()]), budget)
        return min(depth, int(batch.max_depths.max()))

    def _learn(self, segments: SegmentBatch, seconds: float, positions: Positions) -> None:
        self._latency_model.observe_pass(segments, seconds)
        self._planner.record(positions)

    def _blocks(self, texts: list[Text], anchors: list[int], depth: int) -> SegmentBatch:
        config, ones = self._model.config, np.ones(len(texts), np.int64)
        num_rows = config.block_rows(depth)
        token_ids = np.full((len(texts), num_rows), config.mask_token_id)
        token_ids[:, 0] = anchors
        return SegmentBatch(
            token_ids=token_ids.ravel(),
            positions=ranges(ints([text.end for text in texts]), num_rows * ones),
            num_rows=num_rows * ones,
            num_logit_rows=depth * ones,
            seq_lens=ints([text.num_slots for text in texts]) + num_rows,
            tree_sizes=0 * ones,
            parents=np.empty((len(texts), 0), np.int64),
            tables=[text.table for text in texts],
        )

    def _rank(self, segments: SegmentBatch, batch: DraftBatch, depth: int) -> Callable[[], Rankings]:
        """Queues the blocks, and samples each position with the target's noise for it.

        The tokens between the text and a position are unknown. So masks stand in for them in the penalties, and a
        grammar steers only the first position. After an outcome it steers none, since it has not seen those tokens.
        """
        config, (logits,) = self._model.config, self._model.expand(segments)
        requests, depths = np.divmod(np.arange(len(batch) * depth), depth)
        grammars = {row * depth: sampler.grammar for row, sampler in enumerate(batch.samplers) if sampler.grammar}
        samples = SampleBatch(
            states=batch.samplers,
            tokens=np.full((len(batch), depth), config.mask_token_id),
            parents=(depths + ROOT).reshape(len(batch), depth),
            rows=np.arange(len(depths)),
            requests=requests,
            nodes=depths + ROOT,
            depths=depths,
            masks={row: grammar.mask([]) for row, grammar in grammars.items() if not segments.following},
            following=segments.following,
        )
        return self._model.backend.start_sample(logits, config.decoder.vocab_size, samples, self._branches, SPREAD)


def _placeholder_rows(texts: Sequence[Text]) -> SegmentBatch:
    """Returns the texts' placeholders as rows. Their KV depends on the hidden states alone, and not on any token."""
    no_nodes = TreeBatch.empty(len(texts))
    return SegmentBatch.of_trees(
        [text.uncomputed for text in texts],
        ints([text.end for text in texts]),
        (no_nodes.tokens, no_nodes.parents, no_nodes.depths),
        num_visible_slots=ints([text.num_slots for text in texts]),
        num_logit_rows=no_nodes.sizes,
        tables=[text.table for text in texts],
    )
