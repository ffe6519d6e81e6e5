"""The state that a drafter keeps for each target, and the drafter's counters."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from paceline.backends.growth import Growth
from paceline.backends.segments import ints
from paceline.draft_service.scheduler import DraftJob, plan_job
from paceline.runner.model_runner import ModelRunner
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.drafters.draft_context import DraftContext, extend_all, usable_seeds
from paceline.spec_decode.drafters.translated_text import TranslatedText
from paceline.spec_decode.drafters.tree_runner import TextBatch
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.planner import DraftPlanner
from paceline.spec_decode.remote import wire
from paceline.spec_decode.translation import DRAFT_TOKENS_PER_TOKEN, Translation
from paceline.spec_decode.tree import Source, TreeBatch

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

    context: DraftContext
    sampler: RequestSampler
    num_tokens: int  # The length of the target's text. The context may hold a compressed version.
    used_at: float
    text: TranslatedText | None = None  # If the target has another tokenizer.
    was_reported_prefilling: bool = False  # In the last reply that named it.

    def commit(self, tokens: list[int]) -> list[int]:
        """Takes the target's new tokens, and returns those that the context is to be extended by."""
        self.num_tokens += len(tokens)
        if self.text is None:
            self.sampler.commit(tokens)
            return tokens
        num_before = len(self.text.tokens)
        if (num_kept := self.text.extend(tokens)) < num_before:
            # This fails just after the middle of the context was dropped. A doubled word then costs only drafts.
            self.context.remove_last(num_before - num_kept)
        return self.text.tokens[num_kept:]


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
    acceptance: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)
    round: Round | None = None

    def checked_round(self, request: wire.ArrayRequest, now: float) -> Round:
        """Raises `WireError` for the faults that the decoder cannot see."""
        request_ids = request.request_ids
        if len(set(request_ids)) < len(request_ids):
            raise wire.WireError("a round names a request twice")
        if {len(request.starts), len(request.tokens), len(request.max_depths), len(request.weights)} != {
            len(request_ids)
        }:
            raise wire.WireError("the lists of a round differ in length")
        wire.check_tokens(chain(*request.tokens), self.vocab_size)
        budget = Budget(
            row_costs=wire.unpack_costs(request.row_costs),
            max_tokens_per_request=request.max_tokens_per_request,
            tokens_per_second=request.tokens_per_second,
            wait_seconds=request.seconds,
            acceptance=self.acceptance,
            weights=dict(zip(request_ids, request.weights, strict=True)),
        )
        nodes = wire.unpack_trees(request.trees, len(request_ids), self.vocab_size)
        if self.translation:
            nodes = self.translation.to_draft.trees(nodes, nodes.is_node)
        return Round(request=request, nodes=nodes, budget=budget, started=now)

    def commit(self, round_: Round) -> None:
        """Appends a round's new tokens to the sessions that there are, and learns from them."""
        request = round_.request
        self.round = round_
        self.counts.orders["ahead" if request.is_predraft else "repair"] += 1
        contexts, new_tokens = [], []
        for session, tokens in zip(map(self.sessions.get, request.request_ids), request.tokens, strict=True):
            if session:
                session.used_at = round_.started
                contexts.append(session.context)
                new_tokens.append(session.commit(tokens))
        for trees, committed, num_left in extend_all(self.model, contexts, new_tokens):
            sources, accepted = self.acceptance.observe(trees.request_ids, trees.trees(), committed)
            for request_id in set(trees.request_ids) - self.sessions.keys():
                self.acceptance.release(request_id)
            first_choices = accepted[(sources == Source.MODEL.value) | (sources == Source.AGREED.value)]
            num_right = int(first_choices.sum())
            self.counts.first_choices.update(right=num_right, wrong=len(first_choices) - num_right)
            self.counts.rollbacks += num_left

    def start_job(self, round_: Round, num_free_pages: int) -> DraftJob | None:
        """Returns the round's job, or None if there is nothing to draft. Its texts must have their pages."""
        request, budget = round_.request, round_.budget
        held = [
            (row, id_, session) for row, id_ in enumerate(request.request_ids) if (session := self.sessions.get(id_))
        ]
        ready = [entry for entry in held if not entry[2].context.needs_prefill(MAX_INLINE_PREFILL)]
        rows, round_.ready = [row for row, _, _ in ready], [request_id for _, request_id, _ in ready]
        round_.prefilling = list({request_id for _, request_id, _ in held}.difference(round_.ready))
        contexts = round_.contexts = [session.context for _, _, session in ready]
        num_slots = sum([len(context.tokens) for context in contexts])
        if not (plan := plan_job(request, budget, self.planner, len(rows), num_slots)):
            return None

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
            is_wanted = plan.is_worth_expanding(budget.expected_gains(round_.ready, nodes)) & (
                nodes.depths < max_depths[:, None]
            )
        num_tree_slots = min(nodes.width + plan.max_slots, Growth.most_slots(0, self.planner.branches))
        max_new_pages = max(num_free_pages, 0) // len(rows)
        texts = round_.texts = TextBatch(
            [context.text(num_tree_slots, max_new_pages) for context in contexts],
            [session.sampler for _, _, session in ready],
            vocab_size,
        )
        seeds = usable_seeds(nodes, is_wanted, texts.num_tree_slots, vocab_size)
        branches = self.planner.branches
        return DraftJob(
            terms=request,
            started=round_.started,
            trees=DraftTrees(
                round_.ready, seeds, budget, branches=branches, max_slots=texts.num_tree_slots, max_depths=max_depths
            ),
            plan=plan,
            planner=self.planner,
            num_text_rows=sum(map(len, texts.uncomputed)),
            num_text_slots=num_slots,
        )

    def reply(self, job: DraftJob | None, now: float) -> wire.ArrayReply:
        """Returns the answer to the latest round request, with what its job has drafted so far."""
        round_ = self.round
        assert round_ is not None
        request = round_.request
        trees = job.drafts(request.max_tokens_per_request) if job else TreeBatch.empty(len(round_.ready))
        if self.translation:
            trees = wire.within_limit(self.translation.to_target.trees(trees, trees.is_node))
        for request_ids, is_prefilling in (round_.ready, False), (round_.prefilling, True):
            for session in filter(None, map(self.sessions.get, request_ids)):
                session.was_reported_prefilling = is_prefilling
        return wire.ArrayReply(
            request.round, now - round_.started, round_.prefilling, round_.ready, wire.pack_trees(trees)
        )

    @property
    def has_unreported_ready_session(self) -> bool:
        """Whether the latest round has drafted for a request that the target believes to be in prefill."""
        sessions = map(self.sessions.get, self.round.ready if self.round else ())
        return any(session and session.was_reported_prefilling for session in sessions)
