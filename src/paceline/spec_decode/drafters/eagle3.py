"""Drafts with an EAGLE-3 head or an MTP layer, from the hidden states of the target's forward passes."""

import time
from collections.abc import Mapping

from paceline.backends.handles import Activations
from paceline.backends.outcome import Outcome
from paceline.models.draft_head import AutoregressiveHead
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.drafters.head import HeadDrafter
from paceline.spec_decode.drafters.head_context import HeadContext
from paceline.spec_decode.drafters.tree_runner import TextBatch, TreeRunner, new_trees
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.planner import DraftPlan, DraftPlanner
from paceline.spec_decode.protocol import DraftBatch, DraftedAhead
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
        if time.monotonic() >= deadline or not (plan := self._plan(contexts, budget)):
            return TreeBatch.empty(len(batch))
        self._focus(contexts.values())
        ready = batch.take(list(contexts))
        max_new_pages = self._model.allocator.pool.available // len(contexts)
        texts = TextBatch(
            [context.text(plan.max_slots, max_new_pages) for context in contexts.values()],
            ready.samplers,
            self._model.config.decoder.vocab_size,
        )
        trees = new_trees(ready, texts, budget, self._planner)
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

    def draft_ahead(
        self, batch: DraftBatch, outcome: Outcome, hidden_states: Activations, budget: Budget, deadline: float
    ) -> DraftedAhead | None:
        contexts = self._whole_contexts(batch)
        if not (plan := self._plan(contexts, budget)):
            return None
        by_row = self._texts_ahead(contexts, outcome, hidden_states, min_tree_slots=0, max_tree_slots=plan.max_slots)
        if not by_row:
            return None
        vocab_size = self._model.config.decoder.vocab_size
        ready, outcome = batch.take(list(by_row)), outcome.take(list(by_row), vocab_size)
        texts = TextBatch(list(by_row.values()), ready.samplers, vocab_size, outcome)
        trees = new_trees(ready, texts, budget, self._planner)
        inputs = self._model.backend.take_outcome_rows(hidden_states, outcome)
        return self._runner.grow_ahead(trees, texts, self._planner, plan, deadline, inputs)

    def _plan(self, contexts: Mapping[int, HeadContext], budget: Budget) -> DraftPlan | None:
        """Returns None if drafting would not pay."""
        if not contexts or not budget.allows_drafts:
            return None
        plan = self._planner.plan(len(contexts), sum([context.num_slots for context in contexts.values()]), budget)
        return plan if plan.net_gain > 0 else None
