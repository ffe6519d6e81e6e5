"""Runs the drafter and the policy for the step loop, and sees to it that no drafter can harm a request."""

import logging
import time
from collections.abc import Callable, Sequence

from paceline.backends.protocol import Activations, Backend
from paceline.engine.request import Request, ScheduledRequest
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.policies import Load, Policy, Round, choose_drafts
from paceline.spec_decode.protocol import Drafter, DraftRequest, HiddenStateSpan
from paceline.spec_decode.tree import TokenTree

_MAX_PROPOSED_NODES = 4096
_MAX_REST = 1024

logger = logging.getLogger("paceline")


class Speculator:
    def __init__(self, drafter: Drafter | None, policy: Policy, vocab_size: int) -> None:
        self._drafter = drafter
        self._policy = policy
        self._vocab_size = vocab_size
        self._observed: dict[int, int] = {}  # how many of each request's tokens the drafter has
        self._proposed: dict[int, TokenTree] = {}
        self._draft_seconds = 0.0
        self._rest_rounds = 0
        self._next_rest = 1

    @property
    def aux_layers(self) -> Sequence[int]:
        return self._drafter.aux_layers if self._drafter else ()

    @property
    def is_resting(self) -> bool:
        """After the drafter failed."""
        return self._rest_rounds > 0

    def draft(
        self, batch: Sequence[ScheduledRequest], load: Load, attach: Callable[[ScheduledRequest, TokenTree], None]
    ) -> None:
        """Attaches the trees that are worth verifying in this step."""
        started = time.monotonic()
        self._proposed, self._draft_seconds = {}, 0.0
        self._rest_rounds -= 1
        works = {work.request.request_id: work for work in batch if _wants_draft(work.request)}
        if self._drafter is None or not works or self._rest_rounds >= 0:
            return
        budget = self._policy.plan(load)
        orders = [_order(work.request) for work in works.values()]
        due = [order for order in orders if works[order.request_id].samples]
        try:
            for work in works.values():
                self._observe(self._drafter, work.request)
            if due:
                self._proposed = self._propose(self._drafter, due, budget, started + budget.wait_seconds)
            depths = {order.request_id: order.max_depth for order in due}
            for request_id, tree in choose_drafts(self._proposed, depths, budget).items():
                attach(works[request_id], tree)
            self._drafter.predraft(orders, {key: work.draft for key, work in works.items()}, budget)
        except Exception as error:
            self._rest_after(error)
        self._draft_seconds = time.monotonic() - started if due else 0.0

    def learn(self, batch: Sequence[ScheduledRequest], load: Load, verify_seconds: float) -> None:
        """Call once the step's tokens are committed."""
        if not self._draft_seconds:
            return
        accepted = {}
        for work in batch:
            request_id, committed = work.request.request_id, work.request.tokens[work.end :]
            if _wants_draft(work.request) or work.draft:
                accepted[request_id] = len(work.draft.follow(committed))
            if request_id in self._proposed:
                self._policy.acceptance.observe(request_id, self._proposed[request_id], committed)
        draft_rows = sum(len(work.draft) for work in batch)
        self._policy.observe(Round(load, draft_rows, accepted, self._draft_seconds, verify_seconds))

    def update_hidden_states(
        self, backend: Backend, tapped: Sequence[Activations], first_row: int, batch: Sequence[ScheduledRequest]
    ) -> None:
        """Gives the drafter the features of the step's committed tokens. The batch's rows begin at `first_row`."""
        if self._drafter is None or self._rest_rounds >= 0:
            return
        rows: list[int] = []
        spans = []
        for work in batch:
            request = work.request
            # Even a prompt that wants no drafts enters the prefix cache, where a later one may find it.
            wanted = request.sampler.params.speculative or work.start < request.prompt_length
            if wanted and not request.kv.failure and (own := work.committed_rows()):
                self._observed.setdefault(request.request_id, 0)
                spans.append(
                    HiddenStateSpan(request.request_id, request.tokens, work.start, len(own), request.kv.exact)
                )
                rows += [first_row + row for row in own]
            first_row += work.end - work.start + len(work.draft)
        try:
            if spans:
                self._drafter.observe_hidden_states([backend.take_rows(states, rows) for states in tapped], spans)
        except Exception as error:
            self._rest_after(error)

    def release(self, request_id: int) -> None:
        self._policy.acceptance.release(request_id)
        if self._drafter is not None and self._observed.pop(request_id, None) is not None:
            try:
                self._drafter.release(request_id)
            except Exception as error:
                logger.warning("the drafter failed to release a request: %r", error)

    def _observe(self, drafter: Drafter, request: Request) -> None:
        known = self._observed.get(request.request_id, 0)
        self._observed[request.request_id] = len(request.tokens)
        drafter.observe(request.request_id, request.tokens[known:])

    def _propose(
        self, drafter: Drafter, orders: list[DraftRequest], budget: Budget, deadline: float
    ) -> dict[int, TokenTree]:
        drafter.submit(orders, budget)
        collected = drafter.collect(deadline)
        trees = {order.request_id: collected[order.request_id] for order in orders if order.request_id in collected}
        if not all(len(tree) <= _MAX_PROPOSED_NODES and tree.is_valid(self._vocab_size) for tree in trees.values()):
            raise ValueError("a draft is not a valid token tree")
        for order in orders:
            if (grammar := order.sampler.grammar) and (tree := trees.get(order.request_id)):
                possible = [index for index in range(len(tree)) if grammar.allows(tree.path_tokens(index))]
                trees[order.request_id] = tree.select(possible)
        self._next_rest = max(1, self._next_rest - 1)
        return trees

    def _rest_after(self, error: Exception) -> None:
        """The drafter's state is in doubt, so it starts afresh, after a pause that doubles while it keeps failing."""
        logger.warning("the drafter failed (%r); decoding without it for %d steps", error, self._next_rest)
        self._rest_rounds, self._next_rest = self._next_rest, min(2 * self._next_rest + 1, _MAX_REST)
        for request_id in list(self._observed):
            self.release(request_id)


def _wants_draft(request: Request) -> bool:
    return request.sampler.params.speculative and request.output_state.remaining > 1


def _order(request: Request) -> DraftRequest:
    # The token after the draft comes free, so a draft stops one short of the answer's end.
    return DraftRequest(request.request_id, request.sampler, request.output_state.remaining - 1, request.prediction)
