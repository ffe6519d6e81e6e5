"""How a drafter's steps are shared between drafts and its own users. It reads no clock."""

import sys
from typing import NamedTuple

from paceline.engine.aux_workload import Demand
from paceline.spec_decode.policy.latency_model import LatencyModel

# How much longer a draft pass may get for the rows that ride along.
_URGENT_SLACK, _AHEAD_SLACK = 1.15, 1.4
_CHUNK_PASSES = 2.5  # the longest that a prompt may hold up a draft, in shortest passes
_MIN_CHUNK = 4


class Turn(NamedTuple):
    drafts: bool
    own_rows: int


class FairnessPolicy:
    def __init__(self, latency_model: LatencyModel, fairness: int) -> None:
        self._latency_model = latency_model
        self._fairness = fairness
        self._steps_passed_over = 0

    @property
    def chunk_rows(self) -> int:
        return max(_MIN_CHUNK, self._latency_model.rows_within(_CHUNK_PASSES * self._latency_model.floor_seconds))

    def turn(self, demand: Demand, draft_rows: int, *, is_urgent: bool, expects_orders: bool) -> Turn:
        if draft_rows and self._steps_passed_over < self._fairness:
            slack = _URGENT_SLACK if is_urgent else _AHEAD_SLACK
            free = self._latency_model.rows_within(slack * self._latency_model.seconds(draft_rows)) - draft_rows
            own_rows = free if free >= demand.decoding else 0
            is_served = own_rows >= demand.decoding and not demand.has_prompts
            self._steps_passed_over = 0 if is_served else self._steps_passed_over + 1
            return Turn(True, own_rows)
        self._steps_passed_over = 0
        if draft_rows and not (demand.decoding or demand.has_prompts):  # they left while they waited
            return Turn(True, 0)
        return Turn(False, demand.decoding + self.chunk_rows if draft_rows or expects_orders else sys.maxsize)
