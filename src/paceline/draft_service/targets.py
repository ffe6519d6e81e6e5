"""The state that a drafter keeps for each target, and the drafter's counters."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from paceline.backends.growth import Growth
from paceline.backends.rounds.tree import Source, TreeBatch
from paceline.backends.segments import Floats, ints
from paceline.draft_service.scheduler import DraftJob, plan_job
from paceline.runner.model_runner import ModelRunner
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.drafters.draft_context import DraftContext, Matched, advance_all, usable_seeds
from paceline.spec_decode.drafters.translated_text import TranslatedText
from paceline.spec_decode.drafters.tree_runner import TextBatch
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.planner import DraftPlanner
from paceline.spec_decode.remote import wire
from paceline.spec_decode.translation import DRAFT_TOKENS_PER_TOKEN, Translation

MAX_INLINE_PREFILL = 32  # More uncomputed tokens than this are prefilled in chunks, apart from the draft's passes.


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

    seat: int  # Its row of the target's acceptance estimator.
    tokens: list[int]  # The target's.
    context: DraftContext
    sampler: RequestSampler
    used_at: float
    text: TranslatedText | None = None  # If the target has another tokenizer.


@dataclass(eq=False, kw_only=True)
class Round:
    """A target's latest round request, and what has become of it."""

    request: wire.ArrayRequest
    nodes: TreeBatch  # The request's trees, in the draft model's tokens.
    budget: Budget
    started: float
    # `Target.start_job` sets the others.
    prefilling: list[int] = field(default_factory=list)
    ready: list[int] = field(default_factory=list)  # The ids of the other requests, in the order of the job's trees.
    contexts: list[DraftContext] = field(default_factory=list)
    texts: TextBatch | None = None


@dataclass(eq=False, kw_only=True)
class Target:
    """One connected target. Acceptance is estimated for each target separately, since their models may differ."""

    vocab_size: int
    translation: Translation | None  # If the target has another tokenizer. All messages are in the target's tokens.
    model: ModelRunner
    planner: DraftPlanner
    counts: ServiceCounts
    sessions: dict[int, DraftSession] = field(default_factory=dict)  # By request id.
    max_sessions: int
    round: Round | None = None
    reported_prefilling: set[int] = field(default_factory=set)  # The requests that the target believes to be so.
    _unlearned: list[Matched] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.acceptance = AcceptanceEstimator(self.max_sessions)
        self.free_seats = list(reversed(range(self.max_sessions)))
        # A target keeps its budget for several rounds, and the planner keeps its plan for as long as it gets the same.
        self._budget = lru_cache(2)(partial(_budget, self.acceptance, np.ones(self.max_sessions)))

    def checked_round(self, request: wire.ArrayRequest, now: float) -> Round:
        """Raises `WireError` for the faults that the decoder cannot see."""
        request_ids = request.request_ids
        if len(set(request_ids)) < len(request_ids):
            raise wire.WireError("a round names a request twice")
        lengths = {len(request.starts), len(request.tokens), len(request.max_depths), len(request.weights)}
        if lengths != {len(request_ids)}:
            raise wire.WireError("the lists of a round differ in length")
        wire.check_tokens(chain(*request.tokens), self.vocab_size)
        budget = self._budget(request.row_costs, request.max_tokens_per_request, request.cost_of_time)
        nodes = wire.unpack_trees(request.trees, len(request_ids), self.vocab_size)
        if self.translation:
            nodes = self.translation.to_draft.trees(nodes, nodes.is_node)
        return Round(request=request, nodes=nodes, budget=budget, started=now)

    def commit(self, round_: Round) -> None:
        """Appends a round's new tokens to the sessions that there are."""
        self.learn()
        request = round_.request
        self.round = round_
        self.counts.orders["ahead" if request.is_predraft else "repair"] += 1
        contexts = []
        for session, tokens in zip(map(self.sessions.get, request.request_ids), request.tokens, strict=True):
            if session:
                session.used_at = round_.started
                session.tokens += tokens
                if session.text:
                    session.context.truncate(session.text.extend())
                else:
                    session.sampler.commit(tokens)
                contexts.append(session.context)
        self._unlearned = advance_all(self.model, contexts)

    def learn(self) -> None:
        """Holds the last trees against the tokens that followed. That can wait until the target has its next drafts."""
        while self._unlearned:
            trees, committed = self._unlearned.pop()
            self.planner.record(trees.growth)
            sources, accepted = self.acceptance.observe(trees.seats, trees.growth.trees(), committed)
            first_choices = accepted[(sources == Source.MODEL.value) | (sources == Source.AGREED.value)]
            num_right = int(first_choices.sum())
            self.counts.first_choices.update(right=num_right, wrong=len(first_choices) - num_right)
            self.counts.rollbacks += int(((trees.matched_slots(committed) < 0) & (committed >= 0)).any(1).sum())

    def start_job(self, round_: Round, prefilling: Set[int], num_free_pages: int) -> DraftJob | None:
        """Returns the round's job, or None if there is nothing to draft. Its texts must have their pages."""
        request, budget, ready = round_.request, round_.budget, self.sessions.keys() - prefilling
        rows = [row for row, request_id in enumerate(request.request_ids) if request_id in ready]
        round_.ready = [request.request_ids[row] for row in rows]
        round_.prefilling = [request_id for request_id in request.request_ids if request_id in prefilling]
        sessions = [self.sessions[request_id] for request_id in round_.ready]
        contexts = round_.contexts = [session.context for session in sessions]
        num_slots = sum([context.num_tokens for context in contexts])
        if not (plan := plan_job(request, budget, self.planner, len(rows), num_slots)):
            return None

        seats = ints([session.seat for session in sessions])
        budget.weights[seats] = np.take(request.weights, rows)
        nodes = round_.nodes if len(rows) == len(round_.nodes) else round_.nodes.take(rows)
        max_depths = ints(request.max_depths)[rows]
        vocab_size = min(self.vocab_size, self.model.vocab_size)
        if self.translation:
            max_depths, vocab_size = DRAFT_TOKENS_PER_TOKEN * max_depths, self.translation.to_draft.dest.size
        is_wanted = nodes.is_node
        if not request.is_predraft:
            max_depths = max_depths.clip(max=budget.max_tokens_per_request)
            if self.model.backend.traits.is_asynchronous:  # To expand hints takes one more download.
                nodes = TreeBatch.empty(len(rows))
            is_wanted = plan.is_worth_expanding(budget.expected_gains(seats, nodes))
            is_wanted &= nodes.depths < max_depths[:, None]
        num_tree_slots = min(nodes.width + plan.max_slots, Growth.most_slots(0, self.planner.branches))
        max_new_pages = max(num_free_pages, 0) // len(rows)
        ends = [context.end(num_tree_slots, max_new_pages) for context in contexts]
        texts = round_.texts = TextBatch(ends, [session.sampler for session in sessions], vocab_size)
        seeds = usable_seeds(nodes, is_wanted, texts.num_tree_slots, vocab_size)
        branches, max_slots = self.planner.branches, texts.num_tree_slots
        return DraftJob(
            terms=request,
            started=round_.started,
            trees=DraftTrees(seats, seeds, budget, branches=branches, max_slots=max_slots, max_depths=max_depths),
            plan=plan,
            planner=self.planner,
            num_text_rows=sum(map(len, texts.uncomputed)),
            num_text_slots=num_slots,
        )

    def reply(self, job: DraftJob | None, now: float) -> wire.ArrayReply:
        """Returns the answer to the latest round request, with what its job has drafted so far."""
        round_ = self.round
        assert round_ is not None
        trees = job.drafts() if job else TreeBatch.empty(len(round_.ready))
        if self.translation:
            trees = wire.within_limit(self.translation.to_target.trees(trees, trees.is_node))
        self.reported_prefilling = self.reported_prefilling.difference(round_.ready).union(round_.prefilling)
        seconds = now - round_.started
        return wire.ArrayReply(round_.request.round, seconds, round_.prefilling, round_.ready, wire.pack_trees(trees))

    @property
    def has_unreported_ready_session(self) -> bool:
        """Whether the latest round has drafted for a request that the target believes to be in prefill."""
        return bool(self.round and not self.reported_prefilling.isdisjoint(self.round.ready))


def _budget(acceptance: AcceptanceEstimator, weights: Floats, costs: bytes, max_tokens: int, rate: float) -> Budget:
    return Budget(wire.unpack_costs(costs), max_tokens, rate, wait_seconds=0.0, acceptance=acceptance, weights=weights)
