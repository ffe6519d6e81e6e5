"""Drafts with an EAGLE-3 head or an MTP layer, from the hidden states of the target's forward passes."""

import time

from paceline.models.draft_head import AutoregressiveHead
from paceline.spec_decode.drafters.head import HeadDrafter
from paceline.spec_decode.drafters.tree_runner import TextBatch, TreeRunner
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.planner import DraftPlanner
from paceline.spec_decode.protocol import DraftBatch
from paceline.spec_decode.tree import TreeBatch


class Eagle3Drafter(HeadDrafter):
    """Grows each tree level by level. The text's last row gives the root its children, so it must be uncomputed."""

    def __init__(
        self, head: AutoregressiveHead, latency_model: LatencyModel, context_ratio: float | None, branches: int
    ) -> None:
        super().__init__(head, context_ratio)
        self._runner = TreeRunner(head)
        branches = min(branches, head.config.decoder.vocab_size)
        self._planner = DraftPlanner(latency_model, branches, stops_early=not head.backend.traits.is_asynchronous)

    def warm_up(self, max_requests: int) -> None:
        super().warm_up(max_requests)
        self._runner.warm_up(max_requests, self._model.config.decoder.vocab_size, self._planner.branches)

    def propose(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        """Leaves the hints alone. A node's input is its parent's output, so no pass can expand both."""
        contexts = {row: context for row, context in self._whole_contexts(batch).items() if context.num_uncomputed}
        if not contexts or not budget.allows_drafts or time.monotonic() >= deadline:
            return TreeBatch.empty(len(batch))
        plan = self._planner.plan(len(contexts), sum([context.num_slots for context in contexts.values()]), budget)
        if plan.net_gain <= 0:
            return TreeBatch.empty(len(batch))
        self._focus(contexts.values())
        ready = batch.take(list(contexts))
        max_new_pages = self._model.allocator.pool.available // len(contexts)
        texts = TextBatch(
            [context.text(plan.max_slots, max_new_pages) for context in contexts.values()],
            ready.samplers,
            self._model.config.decoder.vocab_size,
        )
        trees = DraftTrees(
            ready.request_ids,
            TreeBatch.empty(len(ready)),
            budget,
            branches=self._planner.branches,
            max_slots=texts.num_tree_slots,
            max_depths=ready.max_depths.clip(max=budget.max_tokens_per_request),
        )
        inputs = self._gather([rows for context in contexts.values() for rows in context.inputs])
        self._runner.grow(
            trees,
            texts,
            self._planner,
            levels=plan.levels,
            width=plan.width,
            rule=plan.rule,
            deadline=deadline,
            hidden_states=inputs,
        )
        for context in contexts.values():
            context.mark_computed(context.num_uncomputed)
        self._planner.record(trees.growth)
        return TreeBatch.gather(len(batch), [(list(contexts), trees.trees())])
