"""Drafts with a DFlash head: one pass gives a distribution for each position, and those are made into a tree."""

import time

import numpy as np

from paceline.backends.growth import SPREAD
from paceline.backends.sampling import Rankings, SampleBatch
from paceline.backends.segments import ROOT, SegmentBatch, ints, ranges
from paceline.models.dflash import DFlashModel
from paceline.spec_decode.drafters.head import HeadDrafter
from paceline.spec_decode.drafters.tree_runner import Text
from paceline.spec_decode.policy.block_trees import BlockPlanner, Positions
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.protocol import DraftBatch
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
        contexts = self._whole_contexts(batch)
        if not contexts or not budget.allows_drafts or (started := time.monotonic()) >= deadline:
            return TreeBatch.empty(len(batch))
        depth = self._planner.plan(len(contexts), sum([context.num_slots for context in contexts.values()]), budget)
        if not (depth := min(depth, int(batch.max_depths.max()))):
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
        positions = Positions.of(self._rank(segments, ready, depth), ready.request_ids, budget.acceptance)
        self._latency_model.observe_pass(segments, time.monotonic() - started)
        self._planner.record(positions)
        trees = positions.best_trees(budget.max_tokens_per_request, ready.max_depths)
        return TreeBatch.gather(len(batch), [(rows, trees)])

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

    def _rank(self, segments: SegmentBatch, batch: DraftBatch, depth: int) -> Rankings:
        """Samples each position with the target's noise for it.

        The tokens between the text and a position are unknown. So masks stand in for them in the penalties, and a
        grammar steers only the first position.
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
            masks={row: grammar.mask([]) for row, grammar in grammars.items()},
        )
        return self._model.backend.sample(logits, config.decoder.vocab_size, samples, self._branches, SPREAD)
