"""Chooses the nodes that a drafter's next forward pass expands, and when each target gets its reply.

It reads no clock, so the simulator can run it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from paceline.backends.segments import ROOT
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.growth import Leaf, drafting_may_help, select_leaves
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.predraft import DraftsByOutcome, PredraftPlanner, marginal_row_costs

_MAX_INLINE_PREFILL = 32  # More uncomputed tokens than this are prefilled in chunks, apart from the draft's passes.
_EFFICIENT_PASS = 1.15  # A pass that takes this many times as long as the shortest has the most rows for its time.
_PASSES_PER_PREDRAFT = 10  # A long verification is divided into this many draft passes.

_Target = TypeVar("_Target")  # Whatever identifies a target.


def is_prefilling(draft_tree: DraftTree) -> bool:
    return draft_tree.num_uncomputed > _MAX_INLINE_PREFILL


def count_rows(leaves: Sequence[Leaf]) -> int:
    """Returns the rows of a pass that expands these leaves. A root takes one for each uncomputed token."""
    return sum(leaf.draft_tree.num_uncomputed if leaf.node == ROOT else 1 for leaf in leaves)


def count_slots(leaves: Sequence[Leaf]) -> int:
    """Returns the KV slots of text that such a pass attends to."""
    return sum(draft_tree.num_tokens for draft_tree in {leaf.draft_tree for leaf in leaves})


@dataclass(eq=False, kw_only=True)
class DraftJob:
    """The work for one round request: either pre-drafts, or repairs that the target is waiting for."""

    round: int
    is_predraft: bool
    trees: list[DraftTree]
    planners: list[PredraftPlanner]  # One for each tree. A repair has none, and nor has a job with a fan-out of 0.
    budget: Budget
    forecast: Forecast
    started: float
    seconds: float  # The reply is due this long after `started`.
    num_passes: int = 0
    num_passes_at_last_reply: int = 0
    row_costs: list[float] = field(init=False)

    def __post_init__(self) -> None:
        self.row_costs = marginal_row_costs(self.budget, max(1, len(self.trees)))
        if not self.is_predraft:
            self.forecast.begin_round()

    @property
    def has_predrafts(self) -> bool:
        return any(planner.has_predrafts for planner in self.planners)

    def remove(self, draft_tree: DraftTree) -> None:
        """Takes out a request whose session has been closed."""
        self.trees = [other for other in self.trees if other is not draft_tree]
        self.planners = [planner for planner in self.planners if planner.draft_tree is not draft_tree]

    def drafts(self) -> dict[int, DraftsByOutcome]:
        """Returns what has been drafted so far, by request id."""
        max_tokens = self.budget.max_tokens_per_request
        if self.is_predraft:
            return {planner.draft_tree.request_id: planner.predrafts(max_tokens) for planner in self.planners}
        drafts: dict[int, DraftsByOutcome] = {}
        for draft_tree in self.trees:
            if draft_tree.is_root_expanded:
                gains = self.budget.expected_gains(draft_tree.request_id, draft_tree.token_tree)
                # Twice as many nodes as can be verified are sent, since the target ranks them by its own estimates.
                best = sorted(range(len(gains)), key=gains.__getitem__, reverse=True)[: 2 * max_tokens]
                drafts[draft_tree.request_id] = {(): draft_tree.token_tree.select(best)}
        return drafts


@dataclass
class StepPlan(Generic[_Target]):
    """The draft work of one step."""

    leaves: dict[_Target, list[Leaf]] = field(default_factory=dict)  # The nodes to expand.
    replies: dict[_Target, DraftJob] = field(default_factory=dict)  # The jobs whose drafts to send before the pass.
    has_repair: bool = False  # Whether a target is waiting for this pass.

    @property
    def all_leaves(self) -> list[Leaf]:
        return [leaf for leaves in self.leaves.values() for leaf in leaves]


class DraftScheduler(Generic[_Target]):
    """Batches the jobs of all targets. A target has at most one job, and its next round request replaces it."""

    def __init__(self, latency_model: LatencyModel) -> None:
        self.jobs: dict[_Target, DraftJob] = {}
        self._latency_model = latency_model

    def plan(self, now: float) -> StepPlan[_Target]:
        """Plans the next step and removes the finished jobs. Repairs go first, and pre-drafts get the rows left."""
        plan: StepPlan[_Target] = StepPlan()
        candidates = {target: self._candidate_leaves(job, now) for target, job in self.jobs.items()}
        for target, job in list(self.jobs.items()):
            has_time = now < job.started + job.seconds
            awaits_prefill = job.planners and has_time and any(map(is_prefilling, job.trees))
            is_half_over = now >= job.started + job.seconds / 2
            if not candidates[target] and not awaits_prefill:
                plan.replies[target] = self.jobs.pop(target)
            elif not job.is_predraft:
                plan.leaves[target] = candidates[target]
                plan.has_repair = True
            elif job.num_passes > job.num_passes_at_last_reply and is_half_over and job.has_predrafts:
                # The target may finish early, so it gets an interim reply after each further pass.
                plan.replies[target] = job
                job.num_passes_at_last_reply = job.num_passes
        self._add_predraft_leaves(plan, candidates)
        return plan

    def _add_predraft_leaves(self, plan: StepPlan[_Target], candidates: dict[_Target, list[Leaf]]) -> None:
        """Fills the pass with the best leaves of all pre-draft jobs."""
        ranked = [(leaf, target) for target, job in self.jobs.items() if job.planners for leaf in candidates[target]]
        if not ranked:
            return
        ranked.sort(key=lambda pair: -pair[0].expected_gain)
        pass_seconds = _EFFICIENT_PASS * self._latency_model.floor_seconds
        if not plan.has_repair:
            shortest_job_seconds = min(job.seconds for job in self.jobs.values() if job.planners)
            pass_seconds = max(pass_seconds, shortest_job_seconds / _PASSES_PER_PREDRAFT)
        num_free_rows = max(1, self._latency_model.rows_within(pass_seconds)) - count_rows(plan.all_leaves)
        for leaf, target in ranked:
            if num_free_rows <= 0:
                break
            plan.leaves.setdefault(target, []).append(leaf)
            num_free_rows -= count_rows([leaf])

    def _candidate_leaves(self, job: DraftJob, now: float) -> list[Leaf]:
        """Returns the leaves that a job would expand next.

        No pass may end after the reply is due, unless there would be nothing to send without it.
        """
        seconds_left = job.started + job.seconds - now
        if job.is_predraft:
            if seconds_left < _EFFICIENT_PASS * self._latency_model.floor_seconds and job.has_predrafts:
                return []
            planners = [planner for planner in job.planners if not is_prefilling(planner.draft_tree)]
            return [leaf for planner in planners for leaf in planner.leaves(job.row_costs)]
        trees = [draft_tree for draft_tree in job.trees if not is_prefilling(draft_tree)]
        if not job.num_passes and not drafting_may_help(trees, job.budget, self._latency_model, job.forecast):
            return []
        leaves = select_leaves(trees, job.budget, self._latency_model, job.forecast).leaves
        if job.num_passes and self._latency_model.seconds(count_rows(leaves), count_slots(leaves)) > seconds_left:
            return []
        return leaves
