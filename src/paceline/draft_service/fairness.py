"""Shares a drafter's steps between draft work and its local requests. It reads no clock."""

import sys
from typing import NamedTuple

from paceline.engine.aux_workload import Demand
from paceline.runner.latency_model import LatencyModel

# Local rows may join a draft pass if they lengthen it by no more than this factor.
_MAX_REPAIR_SLOWDOWN = 1.15
_MAX_PREDRAFT_SLOWDOWN = 1.4
_MAX_CHUNK_PASSES = 2.5  # A prefill chunk may delay a draft by this many times the shortest pass.
_MIN_CHUNK_ROWS = 4


class StepAllocation(NamedTuple):
    runs_drafts: bool
    max_local_rows: int


class FairnessPolicy:
    """Puts draft work first, but gives local requests a step after `max_skipped_steps` in a row (the paper's K)."""

    def __init__(self, latency_model: LatencyModel, max_skipped_steps: int) -> None:
        self._latency_model = latency_model
        self._max_skipped_steps = max_skipped_steps
        self._num_skipped_steps = 0

    @property
    def chunk_rows(self) -> int:
        """The size of a prefill chunk that is short enough not to stall a draft."""
        seconds = _MAX_CHUNK_PASSES * self._latency_model.floor_seconds
        return max(_MIN_CHUNK_ROWS, self._latency_model.rows_within(seconds))

    def allocate(
        self, demand: Demand, num_draft_rows: int, *, has_repair: bool, expects_rounds: bool
    ) -> StepAllocation:
        """Decides who gets the next step. `expects_rounds` says that a target may ask for drafts at any moment."""
        if num_draft_rows and self._num_skipped_steps < self._max_skipped_steps:
            slowdown = _MAX_REPAIR_SLOWDOWN if has_repair else _MAX_PREDRAFT_SLOWDOWN
            max_seconds = slowdown * self._latency_model.seconds(num_draft_rows)
            num_free_rows = self._latency_model.rows_within(max_seconds) - num_draft_rows
            max_local_rows = num_free_rows if num_free_rows >= demand.decoding else 0
            serves_all_local = max_local_rows >= demand.decoding and not demand.has_prompts
            self._num_skipped_steps = 0 if serves_all_local else self._num_skipped_steps + 1
            return StepAllocation(runs_drafts=True, max_local_rows=max_local_rows)
        self._num_skipped_steps = 0
        if num_draft_rows and not (demand.decoding or demand.has_prompts):  # The local requests left while they waited.
            return StepAllocation(runs_drafts=True, max_local_rows=0)
        if num_draft_rows or expects_rounds:
            return StepAllocation(runs_drafts=False, max_local_rows=demand.decoding + self.chunk_rows)
        return StepAllocation(runs_drafts=False, max_local_rows=sys.maxsize)
