"""The second stage of a step: gets token trees from the drafter, and keeps the nodes that are worth verifying."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from paceline.backends.protocol import Backend
from paceline.engine.batch import Accepted, Batch, Drafts
from paceline.engine.request import Request
from paceline.kv_cache.manager import KvCacheManager
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.policies import Load, Policy, Round, choose_drafts
from paceline.spec_decode.protocol import Drafter, DraftRequest, HiddenStateSpan
from paceline.spec_decode.tree import TokenTree, TreeBatch

_MAX_PROPOSED_NODES = 4096
_MAX_BACKOFF_STEPS = 1024

logger = logging.getLogger("paceline")


@dataclass(frozen=True, kw_only=True)
class Proposal(Drafts):
    """A step's drafts, with what the policy needs in order to learn from their outcome."""

    load: Load | None = None  # None if the drafter was not asked for a draft
    candidates: Mapping[int, TokenTree] = field(default_factory=dict)  # the drafter's trees, before pruning
    seconds: float = 0.0


class Speculator:
    """Connects the drafter and the policy to the step, and makes sure that a drafter can cost only speed.

    If the drafter raises or returns a malformed tree, the step goes on without drafts. Only the calls into the
    drafter are guarded in that way, so a fault in the engine's own code is never mistaken for one of the drafter's.
    """

    def __init__(
        self, drafter: Drafter | None, policy: Policy, *, kv_manager: KvCacheManager, backend: Backend, vocab_size: int
    ) -> None:
        self._drafter = drafter
        self._policy = policy
        self._kv_manager = kv_manager
        self._backend = backend
        self._vocab_size = vocab_size
        self._num_observed: dict[int, int] = {}  # how many of each request's tokens the drafter has been given
        self._step = 0
        self._last_backoff_step = 0  # after a failure, the drafter is left alone up to this step
        self._next_backoff_steps = 1

    @property
    def aux_layers(self) -> Sequence[int]:
        return self._drafter.aux_layers if self._drafter else ()

    @property
    def is_resting(self) -> bool:
        """Whether the drafter has failed, and will be left alone in the next step."""
        return self._step < self._last_backoff_step

    def propose(self, batch: Batch) -> Proposal:
        """Returns the trees to verify in this step, with KV slots reserved for them."""
        started = time.monotonic()
        self._step += 1
        wanting = {index: request for index, request in enumerate(batch.requests) if _wants_draft(request)}
        drafter = self._working_drafter
        # A request that shares a pass with an auxiliary workload must not hold that up with drafts of its own.
        if drafter is None or not wanting or batch.aux_segments:
            return Proposal(trees=TreeBatch.empty(len(batch.requests)), aux_layers=self.aux_layers)

        load = _load(batch)
        budget = self._policy.plan(load)
        draft_requests = {request.request_id: _draft_request(request) for request in wanting.values()}
        # A request that is still in prefill is shown to the drafter, but gets no draft yet.
        due_ids = [request.request_id for index, request in wanting.items() if batch.samples_token[index]]
        due = {request_id: draft_requests[request_id] for request_id in due_ids}
        candidates: dict[int, TokenTree] = {}
        with self._guarding_against_drafter():
            for request in wanting.values():
                self._send_new_tokens(drafter, request)
            if due:
                candidates = self._collect(drafter, due, budget, deadline=started + budget.wait_seconds)

        candidates = _allowed_by_grammars(candidates, due)
        max_depths = {request_id: due[request_id].max_depth for request_id in due}
        chosen = choose_drafts(candidates, max_depths, budget)
        trees = self._reserve_slots(chosen, list(wanting.values()))
        if self._working_drafter:
            with self._guarding_against_drafter():
                drafter.predraft(list(draft_requests.values()), trees, budget)
        return Proposal(
            trees=TreeBatch.of([trees.get(request.request_id, TokenTree()).nodes for request in batch.requests]),
            aux_layers=self.aux_layers,
            load=load if due else None,
            candidates=candidates,
            seconds=time.monotonic() - started,
        )

    def observe(self, accepted: Accepted) -> None:
        """Gives the drafter what it needs of a step before it can draft for the next."""
        if accepted.result.aux_hidden_states:
            self._update_hidden_states(accepted)

    def learn(self, proposal: Proposal, accepted: Accepted) -> None:
        """Tells the policy how a step went. The next step may have begun already."""
        if proposal.load is None:
            return
        num_accepted = {}
        for index, new_tokens in accepted.new_tokens.items():
            request = accepted.result.batch.requests[index]
            if _wants_draft(request) or proposal.trees.sizes[index]:
                num_accepted[request.request_id] = int((accepted.paths[index] >= 0).sum())
            if request.request_id in proposal.candidates:
                self._policy.acceptance.observe(request.request_id, proposal.candidates[request.request_id], new_tokens)
            if request.is_removed:
                self._policy.acceptance.release(request.request_id)
        num_draft_rows = int(proposal.trees.sizes.sum())
        self._policy.observe(Round(proposal.load, num_draft_rows, num_accepted, proposal.seconds, accepted.seconds))

    def release(self, request_id: int) -> None:
        """Forgets a request that has ended or was preempted."""
        self._policy.acceptance.release(request_id)
        if self._drafter is not None and self._num_observed.pop(request_id, None) is not None:
            try:
                self._drafter.release(request_id)
            except Exception as error:
                logger.warning("the drafter failed to release a request: %r", error)

    @property
    def _working_drafter(self) -> Drafter | None:
        return self._drafter if self._step > self._last_backoff_step else None

    @contextmanager
    def _guarding_against_drafter(self) -> Iterator[None]:
        """After an exception the drafter's state is in doubt, so it forgets every request and starts afresh.

        It is first left alone for a number of steps that doubles while it keeps failing.
        """
        try:
            yield
        except Exception as error:
            logger.warning("the drafter failed (%r); decoding without it for %d steps", error, self._next_backoff_steps)
            self._last_backoff_step = self._step + self._next_backoff_steps
            self._next_backoff_steps = min(2 * self._next_backoff_steps + 1, _MAX_BACKOFF_STEPS)
            for request_id in list(self._num_observed):
                self.release(request_id)

    def _send_new_tokens(self, drafter: Drafter, request: Request) -> None:
        num_known = self._num_observed.get(request.request_id, 0)
        self._num_observed[request.request_id] = len(request.tokens)
        drafter.observe(request.request_id, request.tokens[num_known:])

    def _collect(
        self, drafter: Drafter, due: Mapping[int, DraftRequest], budget: Budget, *, deadline: float
    ) -> dict[int, TokenTree]:
        drafter.submit(list(due.values()), budget)
        collected = drafter.collect(deadline)
        trees = {request_id: collected[request_id] for request_id in due if request_id in collected}
        if not all(len(tree) <= _MAX_PROPOSED_NODES and tree.is_valid(self._vocab_size) for tree in trees.values()):
            raise ValueError("a draft is not a valid token tree")
        self._next_backoff_steps = max(1, self._next_backoff_steps - 1)
        return trees

    def _reserve_slots(self, chosen: Mapping[int, TokenTree], wanting: Sequence[Request]) -> dict[int, TokenTree]:
        """Returns a tree for each request, cut to the KV slots that it can have. The likeliest drafts go first."""
        by_id = {request.request_id: request for request in wanting}
        trees = {request_id: TokenTree() for request_id in by_id}
        for request_id, tree in chosen.items():
            request = by_id[request_id]
            num_granted = self._kv_manager.reserve_draft(request.kv, len(request.tokens), len(tree))
            trees[request_id] = TokenTree(tree.nodes[:num_granted])
        return trees

    def _update_hidden_states(self, accepted: Accepted) -> None:
        """Gives the drafter the hidden states of the step's tokens whose next token is known."""
        drafter = self._working_drafter
        if drafter is None:
            return
        kept_rows: list[int] = []
        spans = []
        result, layout = accepted.result, accepted.result.layout
        for index, (request, start) in enumerate(zip(result.batch.requests, result.batch.starts.tolist(), strict=True)):
            # Even a prompt that wants no drafts enters the prefix cache, where a request that does may find it.
            is_wanted = request.sampler.params.speculative or start < request.prompt_length
            if not is_wanted or request.is_removed:
                continue
            path = accepted.paths[index][accepted.paths[index] >= 0] + layout.first_draft_rows[index]
            rows = [*range(layout.first_rows[index], layout.first_draft_rows[index]), *path.tolist()]
            if request_rows := rows[: len(request.tokens) - 1 - start]:
                self._num_observed.setdefault(request.request_id, 0)
                spans.append(
                    HiddenStateSpan(request.request_id, request.tokens, start, len(request_rows), request.kv.exact)
                )
                kept_rows += request_rows
        if spans:
            hidden_states = [self._backend.take_rows(states, kept_rows) for states in result.aux_hidden_states]
            with self._guarding_against_drafter():
                drafter.observe_hidden_states(hidden_states, spans)


def _wants_draft(request: Request) -> bool:
    return request.sampler.params.speculative and request.remaining > 1


def _draft_request(request: Request) -> DraftRequest:
    # The bonus token comes free, so a draft stops one token short of the answer's end.
    max_depth = request.remaining - 1
    return DraftRequest(request.request_id, request.sampler, max_depth, request.prediction)


def _load(batch: Batch) -> Load:
    num_rows = int((batch.ends - batch.starts).sum())
    num_slots = int(batch.num_visible_slots.sum())
    num_refresh_slots = sum(selection.num_refresh_only_slots for selection in batch.selections.values())
    return Load(batch.concurrency, num_rows, batch.num_spare_rows, num_slots, max(num_refresh_slots, 0))


def _allowed_by_grammars(trees: Mapping[int, TokenTree], due: Mapping[int, DraftRequest]) -> dict[int, TokenTree]:
    """Drops the nodes that a request's grammar forbids, which the target could never accept."""
    allowed = dict(trees)
    for request_id, tree in trees.items():
        if grammar := due[request_id].sampler.grammar:
            nodes = [node for node in range(len(tree)) if grammar.allows(tree.path_tokens(node))]
            allowed[request_id] = tree.select(nodes)
    return allowed
