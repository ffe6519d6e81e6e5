"""Chooses the nodes that a drafter's next forward pass expands, and when each target gets its reply.

It reads no clock, so the simulator can run it.
"""

import math
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from paceline.backends.growth import MAX_LEVEL_ROWS, WIDTHS, Expansion
from paceline.backends.rounds.tree import TreeBatch, keep_best
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.planner import DraftPlan, DraftPlanner
from paceline.spec_decode.remote.wire import MAX_NODES, RoundTerms

_EFFICIENT_PASS = 1.15  # A pass that takes this many times as long as the shortest has the most rows for its time.
_LEVELS_PER_CALL = 8  # A GPU is idle for about half a level between two calls, so a call may have this many.
_PASSES_PER_PREDRAFT = 10  # A long verification is divided into this many draft passes.
_SPARE_LEVELS = 1.5  # A CPU's pre-drafts get KV slots for this many times the levels that are expected to fit.
_FIRST_REPLY_AT = 0.4  # The target may finish early, so from this share of the time on it gets interim replies.
# The target ranks nodes by its own estimates. So nodes down to these shares of `DraftPlan.min_prob` are still expanded
# for a pre-draft, and sent.
_EXPANDED_SHARE = 0.8
_SENT_SHARE = 0.4
_MIN_SENT_GAIN = 1e-6

_Target = TypeVar("_Target")  # Whatever identifies a target.


def plan_job(
    terms: RoundTerms, budget: Budget, planner: DraftPlanner, num_requests: int, num_slots: int
) -> DraftPlan | None:
    """Plans a round request's trees, for texts of `num_slots` KV slots in all. Returns None if none would pay."""
    if not (num_requests and budget.allows_drafts) or (terms.is_predraft and not terms.fanout):
        return None
    if (plan := planner.plan(num_requests, num_slots, budget)).net_gain <= 0:
        return None
    if not terms.is_predraft:
        return plan
    level_rows = np.array([rows for width in WIDTHS if (rows := num_requests * width) <= MAX_LEVEL_ROWS or width == 1])
    level_seconds = planner.level_model.curve(level_rows, num_slots, num_requests)
    max_seconds = max(_EFFICIENT_PASS * level_seconds[0], terms.seconds / _PASSES_PER_PREDRAFT)
    index = np.count_nonzero(level_seconds <= max_seconds) - 1
    levels = max(math.ceil((_SPARE_LEVELS if plan.rule else 1) * terms.seconds / level_seconds[index]) - 1, 1)
    max_slots = min(levels * WIDTHS[index], terms.fanout * budget.max_tokens_per_request)
    return plan._replace(levels=levels, width=WIDTHS[index], rule=None, max_slots=max_slots)


@dataclass(eq=False, kw_only=True)
class DraftJob:
    """The work for one round request: either pre-drafts, or repairs that the target is waiting for."""

    terms: RoundTerms
    started: float  # When the round request came.
    trees: DraftTrees
    plan: DraftPlan
    planner: DraftPlanner
    num_text_rows: int  # The uncomputed tokens of its texts, which the first pass computes.
    num_text_slots: int
    num_passes: int = 0
    num_passes_at_last_reply: int = 0

    @property
    def level_seconds(self) -> float:
        num_requests = len(self.trees.seeds)
        width = 1 if self.plan.rule else self.plan.width
        return self.planner.level_model.seconds(num_requests * width, self.num_text_slots, num_requests)

    def seconds_left(self, now: float) -> float:
        return self.started + self.terms.seconds - now

    def next_expansion(self, now: float) -> Expansion | None:
        """No pass may end after the reply is due, unless there would be nothing to send without it."""
        if not self.trees.is_started:
            return self.trees.first_expansion
        is_needed = self.terms.is_predraft and self.num_passes == 1
        if self.num_passes > self.plan.levels or not (is_needed or self.level_seconds < self.seconds_left(now)):
            return None
        expansion = self.trees.growth.select(self.plan.width, self.plan.rule)
        return expansion if len(expansion.nodes) else None

    def num_rows(self, expansion: Expansion) -> int:
        return len(expansion.nodes) + (0 if self.trees.is_started else self.num_text_rows - len(self.trees.seeds))

    def levels_in_one_go(self, now: float, *, is_asynchronous: bool) -> int:
        """Returns how many levels to run without a look at the clock or the socket, if there is no other work."""
        levels_left = self.plan.levels - max(self.num_passes - 1, 0)
        levels_in_time = self.seconds_left(now) / self.level_seconds
        if not self.terms.is_predraft:
            return min(levels_left, max(int(levels_in_time) - (not self.trees.is_started), 0))
        # The outcomes are chosen after the first pass. After that, each reply halves the time that is left.
        at_once = min(int(levels_in_time), _LEVELS_PER_CALL) * is_asynchronous
        return min(levels_left, max(math.ceil(levels_in_time / 2), at_once, 1)) if self.trees.is_started else 0

    def finish_passes(self, count: int) -> None:
        """Call once the trees have the results of some passes."""
        if self.terms.is_predraft and not self.num_passes:
            self.trees.focus_on_outcomes(self.terms.fanout, _EXPANDED_SHARE * self.plan.min_prob)
        self.num_passes += count

    def drafts(self) -> TreeBatch:
        """Returns what is worth sending of the trees so far."""
        trees = self.trees.growth.trees()
        gains = self.trees.growth.probs[:, : trees.width]
        if not self.terms.is_predraft:
            return trees.pruned(keep_best(gains, 2 * self.terms.max_tokens_per_request) > _MIN_SENT_GAIN)
        floors = self.trees.growth.floors[:, : trees.width] * (_SENT_SHARE / _EXPANDED_SHARE)
        floors[:, : self.trees.seeds.width] = 0
        is_sent = gains > floors.clip(_MIN_SENT_GAIN)
        if is_sent.sum(1).max() > MAX_NODES:
            is_sent = keep_best(gains * is_sent, MAX_NODES) > 0
        return trees.pruned(is_sent)


@dataclass
class StepPlan(Generic[_Target]):
    """The draft work of one step."""

    expansions: dict[_Target, Expansion] = field(default_factory=dict)
    num_rows: int = 0
    replies: dict[_Target, DraftJob] = field(default_factory=dict)  # The jobs whose drafts to send before the pass.
    has_repair: bool = False  # Whether a target is waiting for this pass.


class DraftScheduler(Generic[_Target]):
    """Batches the jobs of all targets. A target has at most one job, and its next round request replaces it."""

    def __init__(self, latency_model: LatencyModel) -> None:
        self.jobs: dict[_Target, DraftJob] = {}
        self._latency_model = latency_model

    def plan(self, now: float) -> StepPlan[_Target]:
        """Plans the next step and removes the finished jobs. Repairs go first, and pre-drafts get the rows left."""
        plan: StepPlan[_Target] = StepPlan()
        predrafts = {}
        for target, job in list(self.jobs.items()):
            if (expansion := job.next_expansion(now)) is None:
                del self.jobs[target]
                is_due = True
            elif job.terms.is_predraft:
                predrafts[target] = expansion
                is_due = job.num_passes > 1 and now >= job.started + _FIRST_REPLY_AT * job.terms.seconds
            else:
                self._add(plan, target, expansion)
                plan.has_repair, is_due = True, False
            if is_due and job.num_passes > job.num_passes_at_last_reply:
                plan.replies[target] = job
                job.num_passes_at_last_reply = job.num_passes
        if len(self.jobs) > 1 and predrafts:
            predrafts = self._fitted(predrafts, plan)
        for target, expansion in predrafts.items():
            self._add(plan, target, expansion)
        return plan

    def _add(self, plan: StepPlan[_Target], target: _Target, expansion: Expansion) -> None:
        plan.expansions[target] = expansion
        plan.num_rows += self.jobs[target].num_rows(expansion)

    def _fitted(self, predrafts: dict[_Target, Expansion], plan: StepPlan[_Target]) -> dict[_Target, Expansion]:
        """Cuts the pre-draft jobs' nodes to the rows that the pass has left. First passes go first, and go whole."""
        pass_seconds = _EFFICIENT_PASS * self._latency_model.floor_seconds
        if not plan.has_repair:
            shortest_job_seconds = min(self.jobs[target].terms.seconds for target in predrafts)
            pass_seconds = max(pass_seconds, shortest_job_seconds / _PASSES_PER_PREDRAFT)
        num_free_rows = max(1, self._latency_model.rows_within(pass_seconds)) - plan.num_rows
        fitted, gains = {}, {}
        for target, expansion in predrafts.items():
            job = self.jobs[target]
            if job.trees.is_started:
                gains[target] = job.trees.growth.probs[expansion]
            elif num_free_rows > 0:
                fitted[target] = expansion
                num_free_rows -= job.num_rows(expansion)
        if gains and num_free_rows > 0:
            min_gain = np.sort(np.concatenate(list(gains.values())))[-num_free_rows:][0]
            for target, (requests, nodes) in predrafts.items():
                if target in gains and (is_kept := gains[target] >= min_gain).any():
                    fitted[target] = Expansion(requests[is_kept], nodes[is_kept])
        return fitted
