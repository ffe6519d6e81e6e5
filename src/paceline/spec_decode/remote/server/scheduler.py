"""A drafter's open orders, and which guesses its next pass expands. It reads no clock, so a simulator can drive it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.growth import Leaf, leaves_that_pay, may_pay
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.predraft import Branches, Outlook, row_prices_each
from paceline.spec_decode.tree import ROOT

_SHORT_BACKLOG = 32  # more than this is read apart, in chunks
_NEARLY_FREE = 1.15  # a pass this much longer than the shortest has the most rows for its time
_PASSES_AHEAD = 10  # a long wait is split into this many passes

_Target = TypeVar("_Target")


def is_reading(draft_tree: DraftTree) -> bool:
    return draft_tree.num_uncomputed > _SHORT_BACKLOG


def rows_of(leaves: Sequence[Leaf]) -> int:
    return sum(leaf.draft_tree.num_uncomputed if leaf.node == ROOT else 1 for leaf in leaves)


def slots_of(leaves: Sequence[Leaf]) -> int:
    return sum(draft_tree.length for draft_tree in {leaf.draft_tree for leaf in leaves})


@dataclass(eq=False)
class Job:
    """One order. A repair has a target waiting for it; a job ahead has `outlooks` instead."""

    round: int
    trees: list[DraftTree]
    budget: Budget
    forecast: Forecast
    started: float
    seconds: float
    outlooks: list[Outlook] | None = None
    passes: int = 0
    passes_sent: int = 0  # as of the last reply
    prices: list[float] = field(init=False)

    def __post_init__(self) -> None:
        self.prices = row_prices_each(self.budget, max(1, len(self.trees)))
        if self.outlooks is None:
            self.forecast.begin_round()

    def drop(self, draft_tree: DraftTree) -> None:
        self.trees = [other for other in self.trees if other is not draft_tree]
        self.outlooks = self.outlooks and [other for other in self.outlooks if other.draft_tree is not draft_tree]

    def branches(self) -> dict[int, Branches]:
        limit = self.budget.max_tokens_each
        if self.outlooks is not None:
            return {outlook.draft_tree.request_id: outlook.branches(limit) for outlook in self.outlooks}
        drafts: dict[int, Branches] = {}
        for draft_tree in self.trees:
            if ROOT in draft_tree.slots:
                accept_probs = self.budget.expected_gain(draft_tree.request_id, draft_tree.tree)
                # Twice what may be verified, since the target's own record of acceptance has the last word.
                best = sorted(range(len(accept_probs)), key=accept_probs.__getitem__, reverse=True)[: 2 * limit]
                drafts[draft_tree.request_id] = {(): draft_tree.tree.select(best)}
        return drafts


@dataclass
class Plan(Generic[_Target]):
    leaves: dict[_Target, list[Leaf]] = field(default_factory=dict)
    replies: dict[_Target, Job] = field(default_factory=dict)  # to send before the pass
    is_urgent: bool = False  # a target waits for this pass

    @property
    def all_leaves(self) -> list[Leaf]:
        return [leaf for leaves in self.leaves.values() for leaf in leaves]


class DraftScheduler(Generic[_Target]):
    def __init__(self, latency_model: LatencyModel) -> None:
        self.jobs: dict[_Target, Job] = {}
        self._latency_model = latency_model

    def plan(self, now: float) -> Plan[_Target]:
        """Repairs go first, and work ahead gets the rows that they leave free."""
        plan: Plan[_Target] = Plan()
        wanted = {target: self._wanted(job, now) for target, job in self.jobs.items()}
        for target, job in list(self.jobs.items()):
            has_time = now < job.started + job.seconds
            if not wanted[target] and not (job.outlooks and has_time and any(map(is_reading, job.trees))):
                plan.replies[target] = self.jobs.pop(target)
            elif job.outlooks is None:
                plan.leaves[target], plan.is_urgent = wanted[target], True
            elif job.passes > job.passes_sent and now >= job.started + job.seconds / 2 and _has_drafts(job):
                plan.replies[target], job.passes_sent = job, job.passes  # in case the target is early

        ahead = [(leaf, target) for target, job in self.jobs.items() if job.outlooks for leaf in wanted[target]]
        if ahead:
            ahead.sort(key=lambda pair: -pair[0].expected_gain)
            shortest = min(job.seconds for job in self.jobs.values() if job.outlooks)
            seconds = max(
                _NEARLY_FREE * self._latency_model.floor_seconds, 0 if plan.is_urgent else shortest / _PASSES_AHEAD
            )
            spare = max(1, self._latency_model.rows_within(seconds)) - rows_of(plan.all_leaves)
            for leaf, target in ahead:
                if spare <= 0:
                    break
                plan.leaves.setdefault(target, []).append(leaf)
                spare -= rows_of([leaf])
        return plan

    def _wanted(self, job: Job, now: float) -> list[Leaf]:
        """No pass may end after the reply is due, unless there is nothing to send without it."""
        left = job.started + job.seconds - now
        if job.outlooks is not None:
            if left < _NEARLY_FREE * self._latency_model.floor_seconds and _has_drafts(job):
                return []
            return [leaf for one in job.outlooks if not is_reading(one.draft_tree) for leaf in one.leaves(job.prices)]
        trees = [draft_tree for draft_tree in job.trees if not is_reading(draft_tree)]
        if not job.passes and not may_pay(trees, job.budget, self._latency_model, job.forecast):
            return []
        leaves, _ = leaves_that_pay(trees, job.budget, self._latency_model, job.forecast)
        return [] if job.passes and self._latency_model.seconds(rows_of(leaves), slots_of(leaves)) > left else leaves


def _has_drafts(job: Job) -> bool:
    return any(outlook.has_branches for outlook in job.outlooks or ())
