"""The second stage of a step: gets token trees from the drafter, and keeps the nodes that are worth verifying."""

import logging
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from paceline.backends.handles import Activations
from paceline.backends.outcome import Outcome
from paceline.backends.sampling import Verified
from paceline.backends.segments import PAGE_TOKENS, ROOT, ints
from paceline.engine.batch import Accepted, Batch, Drafts, ForwardResult
from paceline.engine.request import Request
from paceline.kv_cache.manager import KvCacheManager
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.holding import DecodeStep, HoldPolicy
from paceline.spec_decode.policy.policies import Load, Policy, Round
from paceline.spec_decode.protocol import DraftBatch, DraftedAhead, Drafter, HiddenStateSpan, needs_masks
from paceline.spec_decode.tree import TreeBatch

_MAX_PROPOSED_NODES = 4096
_MAX_BACKOFF_STEPS = 1024

logger = logging.getLogger("paceline")


@dataclass(frozen=True, kw_only=True)
class _Consultation:
    """What the drafter was asked in one step, and what it answered. Each array has a row for each of `rows`."""

    load: Load
    budget: Budget
    rows: list[int]  # the requests of the step that want drafts, even if they are still in prefill
    batch: DraftBatch
    candidates: TreeBatch  # before pruning
    chosen: TreeBatch
    was_due: bool  # whether any request was past its prefill
    ahead: DraftedAhead | None  # where the candidates came from, if they were drafted behind the step before


@dataclass(frozen=True, kw_only=True)
class Proposal(Drafts):
    """A step's drafts, with what the policy needs in order to learn from their outcome."""

    consultation: _Consultation | None = None
    seconds: float = 0.0


class Speculator:
    """Connects the drafter and the policy to the step, and makes sure that a drafter can cost only speed.

    If the drafter raises or returns a malformed tree, the step goes on without drafts. Only the calls into the
    drafter are guarded in that way, so a fault in the engine's own code is never mistaken for one of the drafter's.
    """

    def __init__(
        self,
        drafter: Drafter | None,
        policy: Policy,
        *,
        kv_manager: KvCacheManager,
        vocab_size: int,
        is_asynchronous: bool,
        hold_policy: HoldPolicy,
    ) -> None:
        self._hold_policy = hold_policy
        self._drafter = drafter
        self._policy = policy
        self._kv_manager = kv_manager
        self._vocab_size = vocab_size
        self._is_asynchronous = is_asynchronous
        self._hidden_states: Activations | None = None  # of the running pass
        self._undelivered: tuple[Activations, list[HiddenStateSpan]] | None = None  # of the last committed one
        self._ahead: DraftedAhead | None = None  # the next step's trees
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

    def warm_up(self, max_requests: int) -> None:
        if self._drafter:
            self._drafter.warm_up(max_requests)

    def propose(self, batch: Batch) -> Proposal:
        """Returns the trees to verify in this step, with KV slots reserved for them."""
        started = time.monotonic()
        self._step += 1
        drafter, ahead, self._ahead = self._working_drafter, self._ahead, None
        # A request that shares a pass with an auxiliary workload must not hold that up with drafts of its own.
        rows = self._wanting_drafts(batch.requests) if drafter and not batch.aux_segments else []
        chains = self._unconfirmed_chains(batch)
        if drafter is None or not rows or self._policy.skips(load := _load(batch, chains)):
            return Proposal(trees=TreeBatch.gather(len(batch.requests), chains), aux_layers=self.aux_layers)

        requests = [batch.requests[row] for row in rows]
        draft_batch = _draft_batch(requests)
        budget = self._policy.plan(load)
        # A request that is still in prefill is shown to the drafter, but gets no draft yet.
        due = batch.samples_token[rows].nonzero()[0].tolist()
        candidates = TreeBatch.empty(len(rows))
        due_batch, deadline, ahead_seconds = draft_batch.take(due), started + budget.wait_seconds, 0.0
        if ahead and set(ahead.request_ids).isdisjoint(due_batch.request_ids):
            ahead = None
        with self._guarding_against_drafter():
            if not ahead:
                self._deliver_hidden_states(drafter)
            drafter.observe(self._unobserved_tokens(requests))
            if ahead:
                # A request that has just joined goes without for a round, since it would need passes of its own.
                trees, ahead_seconds = ahead.wait()
                trees = _in_order(trees, ahead.request_ids, due_batch.request_ids)
                proposed = drafter.complete(due_batch, trees, budget, deadline)
            elif due:
                proposed = drafter.propose(due_batch, budget, deadline)
            if due:
                candidates = TreeBatch.gather(len(rows), [(due, self._checked(proposed, len(due)))])

        candidates = _allowed_by_grammars(candidates, draft_batch)
        chosen = self._reserve_slots(
            budget.choose(draft_batch.request_ids, candidates, draft_batch.max_depths), requests
        )
        consultation = _Consultation(
            load=load,
            budget=budget,
            rows=rows,
            batch=draft_batch,
            candidates=candidates,
            chosen=chosen,
            was_due=bool(due),
            ahead=ahead,
        )
        if not self._is_asynchronous:  # The host is about to compute the pass, and can send nothing meanwhile.
            self._predraft(consultation)
        return Proposal(
            trees=TreeBatch.gather(len(batch.requests), [(rows, chosen), *chains]),
            aux_layers=self.aux_layers,
            consultation=consultation,
            seconds=time.monotonic() - started + ahead_seconds,
        )

    def overlap(self, proposal: Proposal, result: ForwardResult, verification: Callable[[], Verified] | None) -> None:
        """Does what can be done once the pass is queued, so that it does not lie between two passes."""
        if self._is_asynchronous and proposal.consultation:
            self._predraft(proposal.consultation)
        if result.aux_hidden_states and (drafter := self._working_drafter):
            with self._guarding_against_drafter():
                self._deliver_hidden_states(drafter)
                self._hidden_states = drafter.combine_hidden_states(result.aux_hidden_states)
        if (asked := proposal.consultation) and verification and self._drafter and self._drafter.drafts_ahead:
            if asked.ahead:
                with self._guarding_against_drafter():
                    asked.ahead.learn()
            self._draft_ahead(asked, result, verification)

    def observe(self, accepted: Accepted) -> None:
        """Notes which of a step's hidden states the drafter needs.

        They are delivered when it is next asked for drafts, or else during the next pass, where they delay nothing.
        """
        for index in accepted.confirmed:
            self._forget_drifted_tokens(accepted.result.batch.requests[index])
        hidden_states, self._hidden_states = self._hidden_states, None
        if hidden_states is not None and self._working_drafter and (spans := _spans(accepted, self._num_observed)):
            self._num_observed = dict.fromkeys([span.request_id for span in spans], 0) | self._num_observed
            self._undelivered = hidden_states, spans

    def learn(self, proposal: Proposal, accepted: Accepted) -> None:
        """Tells the policy how a step went. The next step may have begun already."""
        if accepted.result.batch.selections and (step := _decode_step(proposal, accepted)):
            self._hold_policy.observe(step)
        asked = proposal.consultation
        if asked is None or not asked.was_due:
            return
        request_ids, acceptance = asked.batch.request_ids, self._policy.acceptance
        if asked.candidates.width:
            acceptance.observe(request_ids, asked.candidates, accepted.tokens[asked.rows])
            for request in [request for request in accepted.result.batch.requests if request.is_removed]:
                acceptance.release(request.request_id)
        counts = (accepted.paths >= 0).sum(1).tolist()
        rows = zip(request_ids, asked.rows, strict=True)
        num_accepted = {request_id: counts[row] for request_id, row in rows if row in accepted.new_tokens}
        num_draft_rows = int(asked.chosen.sizes.sum())
        seconds = proposal.seconds, accepted.seconds
        self._policy.observe(Round(asked.load, num_draft_rows, num_accepted, *seconds, asked.ahead is not None))

    def release(self, request_id: int) -> None:
        """Forgets a request that has ended or was preempted."""
        self._policy.acceptance.release(request_id)
        if self._drafter is not None and self._undelivered:
            with self._guarding_against_drafter():
                self._deliver_hidden_states(self._drafter)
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

    def _wanting_drafts(self, requests: Sequence[Request]) -> list[int]:
        """A drafter cannot take back the first tokens that it is given, so those must not be held ones."""
        return [
            row
            for row, request in enumerate(requests)
            if request.sampler.params.speculative
            and request.remaining > 1
            and not request.unconfirmed
            and (not request.held_sources or self._num_observed.get(request.request_id))
        ]

    def _unconfirmed_chains(self, batch: Batch) -> list[tuple[Sequence[int], TreeBatch]]:
        """The drafts of the requests that have had their held tokens taken back, as parts for `TreeBatch.gather`."""
        rows = [row for row in batch.selections if batch.requests[row].unconfirmed and batch.samples_token[row]]
        if not rows:
            return []
        requests = [batch.requests[row] for row in rows]
        chains = TreeBatch.empty(len(rows), max(len(request.unconfirmed) for request in requests))
        for row, request in enumerate(requests):
            size = len(request.unconfirmed)
            chains.tokens[row, :size], chains.sources[row, :size] = zip(*request.unconfirmed, strict=True)
            chains.parents[row, :size] = np.arange(size) + ROOT
        return [(rows, self._reserve_slots(chains, requests))]

    def _forget_drifted_tokens(self, request: Request) -> None:
        """The drafter has seen held tokens. Of the confirmed ones, only the last can differ from those."""
        if self._drafter and request.request_id in self._num_observed:
            with self._guarding_against_drafter():
                self._truncate(self._drafter, request.request_id, len(request.tokens) - 1)

    def _truncate(self, drafter: Drafter, request_id: int, num_tokens: int) -> None:
        self._num_observed[request_id] = min(self._num_observed[request_id], num_tokens)
        drafter.truncate(request_id, num_tokens)

    def _deliver_hidden_states(self, drafter: Drafter) -> None:
        undelivered, self._undelivered = self._undelivered, None
        if undelivered:
            drafter.observe_hidden_states(*undelivered)

    def _unobserved_tokens(self, requests: Sequence[Request]) -> dict[int, list[int]]:
        num_observed = self._num_observed
        tokens = {request.request_id: request.tokens[num_observed.get(request.request_id, 0) :] for request in requests}
        num_observed |= {request.request_id: len(request.tokens) for request in requests}
        return tokens

    def _checked(self, trees: TreeBatch, num_requests: int) -> TreeBatch:
        if not (trees.is_valid(self._vocab_size) and len(trees) == num_requests and trees.width <= _MAX_PROPOSED_NODES):
            raise ValueError("a draft is not a valid token tree")
        self._next_backoff_steps = max(1, self._next_backoff_steps - 1)
        return trees

    def _predraft(self, asked: _Consultation) -> None:
        if drafter := self._working_drafter:
            with self._guarding_against_drafter():
                drafter.predraft(asked.batch, asked.chosen, asked.budget)

    def _draft_ahead(self, asked: _Consultation, result: ForwardResult, verification: Callable[[], Verified]) -> None:
        """Has the drafter queue the next step's trees, if that step is expected to want any."""
        batch = result.batch
        rows = self._wanting_drafts_next(batch, asked.rows)
        # A step's tokens wait for the drafts that share their download. So a step that only ends prefills has none.
        if not (drafter := self._working_drafter) or not (batch.ends - batch.starts == 1)[rows].any():
            return
        requests = [batch.requests[row] for row in rows]
        budget = self._policy.plan_ahead(asked.load.decoding if batch.samples_token.all() else asked.load)
        num_grammars = sum([request.sampler.grammar is not None for request in requests])
        if needs_masks(num_grammars, len(rows)) or not (budget.allows_drafts and budget.wait_seconds):
            return
        max_tokens = result.trees.depths.max(1, initial=0)[rows] + 1
        root_rows = result.layout.first_draft_rows[rows] - 1
        outcome = Outcome(verification, ints(rows), max_tokens, root_rows, self._vocab_size)
        deadline = time.monotonic() + budget.wait_seconds
        with self._guarding_against_drafter():
            # The held tokens that this step verifies will come back as part of the outcome.
            if confirming := [request for request in requests if request.unconfirmed]:
                for request in confirming:
                    self._truncate(drafter, request.request_id, len(request.tokens))
                drafter.observe(self._unobserved_tokens(confirming))
            next_batch = _draft_batch(requests, num_tokens_due=1)
            self._ahead = drafter.draft_ahead(next_batch, outcome, self._hidden_states, budget, deadline)  # type: ignore[arg-type]

    def _wanting_drafts_next(self, batch: Batch, wanting_now: Sequence[int]) -> list[int]:
        """Besides those that want drafts now, the requests that confirm their held tokens will."""
        confirming = [
            row
            for row in batch.selections
            if (request := batch.requests[row]).unconfirmed
            and request.sampler.params.speculative
            and self._num_observed.get(request.request_id)
        ]
        is_due = batch.samples_token.tolist()
        return [row for row in sorted([*wanting_now, *confirming]) if is_due[row] and batch.requests[row].remaining > 2]

    def _reserve_slots(self, chosen: TreeBatch, requests: Sequence[Request]) -> TreeBatch:
        """Returns the trees, each cut to the KV slots that its request can have."""
        sizes = chosen.sizes.tolist()
        granted = [
            size
            if not size or len(request.tokens) + size <= len(request.kv.pages) * PAGE_TOKENS
            else self._kv_manager.reserve_draft(request.kv, len(request.tokens), size)
            for request, size in zip(requests, sizes, strict=True)
        ]
        return chosen if granted == sizes else chosen.pruned(np.arange(chosen.width) < ints(granted)[:, None])


def _draft_batch(requests: Sequence[Request], num_tokens_due: int = 0) -> DraftBatch:
    """Each request will get at least `num_tokens_due` tokens before its draft is verified."""
    return DraftBatch(
        request_ids=[request.request_id for request in requests],
        samplers=[request.sampler for request in requests],
        # The bonus token comes free, so a draft stops one token short of the answer's end.
        max_depths=ints([request.remaining - num_tokens_due - 1 for request in requests]),
        hints=TreeBatch.empty(len(requests)),
        salts={request.request_id: request.salt for request in requests},
        predictions={request.request_id: request.prediction for request in requests if request.prediction},
    )


def _in_order(trees: TreeBatch, owners: Sequence[int], request_ids: Sequence[int]) -> TreeBatch:
    """Returns a tree for each of `request_ids`, which is empty unless the request is one of the trees' `owners`."""
    if owners == request_ids:
        return trees
    places = {request_id: place for place, request_id in enumerate(owners)}
    found = {row: places[request_id] for row, request_id in enumerate(request_ids) if request_id in places}
    return TreeBatch.gather(len(request_ids), [(list(found), trees.take(list(found.values())))])


def _spans(accepted: Accepted, known: Container[int]) -> list[HiddenStateSpan]:
    """Finds the rows of the step's tokens whose next token is known."""
    batch, layout = accepted.result.batch, accepted.result.layout
    path_rows = (accepted.paths + layout.first_draft_rows[:, None]).tolist()
    columns = (
        batch.starts.tolist(),
        layout.first_rows.tolist(),
        layout.first_draft_rows.tolist(),
        path_rows,
        (accepted.paths >= 0).sum(1).tolist(),
    )
    spans = []
    for request, start, first_row, first_draft_row, path, depth in zip(batch.requests, *columns, strict=True):
        # Even a prompt that wants no drafts enters the prefix cache, where a request that does may find it.
        is_wanted = request.sampler.params.speculative or start < request.prompt_length
        rows = [*range(first_row, first_draft_row), *path[:depth]][: max(len(request.tokens) - 1 - start, 0)]
        if is_wanted and rows and not request.is_removed and (not request.held_sources or request.request_id in known):
            # Preemption may take held tokens back before the span is delivered.
            tokens = request.tokens.copy() if request.held_sources else request.tokens
            spans.append(HiddenStateSpan(request.request_id, tokens, start, rows, request.kv.exact, request.kv.salt))
    return spans


def _decode_step(proposal: Proposal, accepted: Accepted) -> DecodeStep | None:
    batch, segments = accepted.result.batch, accepted.result.segments
    if (batch.ends - batch.starts).max() > 1 or len(accepted.new_tokens) < len(segments):
        return None
    others = [index for index in accepted.new_tokens if index not in accepted.confirmed]
    num_rows, num_tokens = accepted.result.layout.num_rows[others], (accepted.tokens[others] >= 0).sum(1)
    confirmed = list(accepted.confirmed)
    num_agreed = (accepted.paths[confirmed] >= 0).sum(1)
    num_drifted = int((num_agreed < accepted.result.trees.sizes[confirmed]).sum())
    return DecodeStep(
        num_requests=len(segments),
        num_rows=len(segments.token_ids),
        num_slots=int(segments.seq_lens.sum()),
        num_streamed_slots=int(segments.seq_lens[list(segments.source_layers)].sum()),
        num_tokens=max(int((accepted.tokens >= 0).sum()), len(segments)),
        num_held_tokens=sum(len(accepted.new_tokens[index]) for index in accepted.held),
        drafting_seconds=proposal.seconds,
        verifying_seconds=accepted.seconds,
        confirms=bool(accepted.confirmed),
        mean_round=(num_rows.mean(), max(num_tokens.mean(), 1)) if others else None,
        checks=(num_drifted, int(num_agreed.sum()) + num_drifted),
    )


def _load(batch: Batch, chains: Sequence[tuple[Sequence[int], TreeBatch]]) -> Load:
    num_rows = int((batch.ends - batch.starts).sum()) + sum([int(trees.sizes.sum()) for _, trees in chains])
    num_slots = int(batch.num_visible_slots.sum())
    num_refresh_slots = sum(selection.num_refresh_only_slots for selection in batch.selections.values())
    return Load(batch.concurrency, num_rows, batch.num_spare_rows, num_slots, max(num_refresh_slots, 0))


def _allowed_by_grammars(trees: TreeBatch, batch: DraftBatch) -> TreeBatch:
    """Drops the nodes that a request's grammar forbids, which the target could never accept."""
    grammars = {row: sampler.grammar for row, sampler in enumerate(batch.samplers) if sampler.grammar}
    if not grammars or not trees.width:
        return trees
    is_allowed = trees.is_node.copy()
    for row, grammar in grammars.items():
        is_allowed[row] = [path[-1] >= 0 and grammar.allows(path) for path in trees.path_tokens(row)]
    return trees.pruned(is_allowed)
