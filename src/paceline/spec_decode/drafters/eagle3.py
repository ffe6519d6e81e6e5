"""Drafts with an EAGLE-3 head or an MTP layer, from the hidden states of the target's forward passes."""

import time
from collections.abc import Sequence

from paceline.models.draft_head import AutoregressiveHead
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.drafters.head import HeadDrafter
from paceline.spec_decode.drafters.tree_runner import TreeRunner, new_trees
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.planner import DraftPlanner
from paceline.spec_decode.protocol import DraftBatch, DraftRequest


class Eagle3Drafter(HeadDrafter):
    """Grows each tree level by level. The last of a text's new rows gives the root its children."""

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

    def needs_host(self, requests: Sequence[DraftRequest]) -> bool:
        return self._runner.needs_host([request.sampler for request in requests])

    def draft(self, batch: DraftBatch, budget: Budget, deadline: float) -> None:
        """Expands no hints. A node's input is its parent's output, so no pass can expand both."""
        count, planner = len(batch.seats), self._planner
        has_time = budget.allows_drafts and time.monotonic() < deadline
        if not has_time or (plan := planner.plan(count, self._num_slots * count, budget)).net_gain <= 0:
            self._keep_up(batch)
        elif new := self._new_rows(batch, range(plan.max_slots + 1), has_logits=True):
            trees = new_trees(new.batch, new.texts, budget, planner)
            learn_times = self._runner.grow(
                trees,
                new.texts,
                planner,
                plan,
                deadline=deadline,
                first_pass=new.segments,
                hidden_states=new.inputs,
                into=new.batch,
            )

            def learn() -> None:
                if learn_times():
                    planner.record(trees.growth)

            self._learn = learn
