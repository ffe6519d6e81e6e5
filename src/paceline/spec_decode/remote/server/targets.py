"""The state that a drafter keeps for each target, and the drafter's counters."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from paceline.backends.segments import ROOT
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.predraft import PredraftPlanner
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.server.scheduler import DraftJob
from paceline.spec_decode.tree import Source, TokenTree


@dataclass
class ServiceCounts:
    """The totals behind the drafter's Prometheus series. The keys of each `Counter` are label values."""

    # Round requests, for repairs or for pre-drafts.
    orders: Counter[str] = field(default_factory=lambda: Counter(repair=0, ahead=0))
    # Steps, by whether they held draft rows, both kinds of row, or local rows.
    steps: Counter[str] = field(default_factory=lambda: Counter(drafts=0, shared=0, own=0))
    # Sessions that ended or were declined, by the reason.
    ended: Counter[str] = field(default_factory=lambda: Counter(closed=0, expired=0, overloaded=0, unknown=0))
    # The draft model's first choices, by whether the target then committed the same token.
    first_choices: Counter[str] = field(default_factory=lambda: Counter(right=0, wrong=0))
    rollbacks: int = 0
    refusals: int = 0
    rows: int = 0
    busy_seconds: float = 0.0


@dataclass(eq=False)
class DraftSession:
    """The drafter's copy of one of a target's requests."""

    context: DraftContext
    sampler: RequestSampler
    num_tokens: int  # The length of the target's text. The context may hold a compressed version.
    used_at: float


@dataclass(eq=False)
class Target:
    """One connected target. Acceptance is estimated for each target separately, since their models may differ."""

    vocab_size: int
    counts: ServiceCounts
    sessions: dict[int, DraftSession] = field(default_factory=dict)  # By request id.
    acceptance: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)
    forecast: Forecast = field(default_factory=Forecast)

    def validate(self, request: wire.RoundRequest) -> None:
        """Raises `WireError` for the faults that the decoder cannot see."""
        if len({item.request_id for item in request.items}) < len(request.items):
            raise wire.WireError("a round names a request twice")
        for item in request.items:
            wire.check_tokens(item.tokens, self.vocab_size)
            wire.checked_tree(item.nodes, self.vocab_size)

    def start_job(self, request: wire.RoundRequest, now: float) -> DraftJob:
        """Brings the sessions up to date with a round request, and returns its job. Skips items with no session."""
        items = [item for item in request.items if item.request_id in self.sessions]
        trees = []
        planners = []
        for item in items:
            session = self.sessions[item.request_id]
            self._commit(session, item.tokens)
            session.used_at = now
            draft_tree = session.context.draft_tree
            draft_tree.max_depth = item.max_depth
            added_nodes = session.context.add_hints(TokenTree(item.nodes))
            trees.append(draft_tree)
            if request.is_predraft and request.fanout:
                planners.append(PredraftPlanner(draft_tree, added_nodes, self.acceptance, request.fanout))
        self.counts.orders["ahead" if request.is_predraft else "repair"] += 1
        budget = Budget(
            row_costs=np.array(request.row_costs),
            max_tokens_per_request=request.max_tokens_per_request,
            tokens_per_second=request.tokens_per_second,
            wait_seconds=request.seconds,
            acceptance=self.acceptance,
            weights={item.request_id: item.weight for item in items},
        )
        return DraftJob(
            round=request.round,
            is_predraft=request.is_predraft,
            trees=trees,
            planners=planners,
            budget=budget,
            forecast=self.forecast,
            started=now,
            seconds=request.seconds,
        )

    def _commit(self, session: DraftSession, tokens: list[int]) -> None:
        """Learns from the target's new tokens, and appends them. That rolls back the nodes that they do not follow."""
        if not tokens:
            return
        draft_tree = session.context.draft_tree
        old_tree = draft_tree.token_tree
        self.acceptance.observe(draft_tree.request_id, old_tree, tokens)
        for parent, token in zip([ROOT, *old_tree.follow(tokens)], tokens, strict=False):
            for node in (old_tree.nodes[index] for index in old_tree.children(parent)):
                if node.source in (Source.MODEL, Source.AGREED):
                    self.counts.first_choices["right" if node.token == token else "wrong"] += 1
        session.sampler.commit(tokens)
        session.num_tokens += len(tokens)
        session.context.extend(tokens)
        self.counts.rollbacks += bool(old_tree) and draft_tree.num_uncomputed > 0
