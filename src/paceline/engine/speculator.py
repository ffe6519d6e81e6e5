"""Has the drafters fill the seat table with candidates, and the device choose the ones that are worth verifying."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller

import numpy as np

from paceline.backends.handles import TimeMark
from paceline.backends.protocol import Backend
from paceline.backends.rounds.choice import Chosen
from paceline.backends.rounds.table import SeatTable
from paceline.backends.rounds.tree import Bools, Source, TreeBatch
from paceline.backends.segments import NO_TOKEN, ROOT
from paceline.engine.batch import Accepted, Batch, Round
from paceline.engine.request import Request
from paceline.engine.speedup import SpeedupMeter
from paceline.engine.step_output import DrafterSources, RowDetails, StepOutput
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.policies import Load, Measurement, Policy
from paceline.spec_decode.policy.round_size import RoundSizer
from paceline.spec_decode.policy.views import DecodeStep, ViewPolicy
from paceline.spec_decode.protocol import DraftBatch, Drafter, PassRows, Verifying

_MAX_BACKOFF_STEPS = 1024
# A longer time between steps is a pause, as when a caller is slow to read a stream. It says nothing about drafting.
_MAX_GAP_SECONDS = 0.005
_SHARED_LOAD = Load(1, 1, 0, goes_on=True)  # stands for a pass that has only an auxiliary workload's rows

logger = logging.getLogger("paceline")


@dataclass(slots=True)
class Proposal:
    """A step's drafts, with what the policy needs in order to learn from their outcome."""

    num_nodes: int = 0  # the most that the trees have in all, which on an asynchronous back end is the pass's size
    num_forced: int = 0  # how many of those are held tokens, which no drafter has proposed
    wait: Callable[[], Chosen] | None = None
    chosen: Chosen | None = None  # once it is announced
    load: Load | None = None
    budget: Budget | None = None  # unless the drafters are left alone
    started: TimeMark | None = None  # of the drafting, if there was any
    was_waited_for: bool = False  # whether the drafters were given time
    has_prefilled: bool = False
    is_skipping: bool = False  # whether the drafters are left alone


class Speculator:
    """Connects the drafters and the policy to the step, and makes sure that a drafter can cost only speed.

    If a drafter raises, the steps go on without drafts for a while. Only the calls into the drafters are guarded in
    that way, so a fault in the engine's own code is never mistaken for one of theirs.
    """

    def __init__(
        self,
        drafters: Sequence[Drafter],
        policy: Policy,
        *,
        local_sources: DrafterSources,
        table: SeatTable,
        backend: Backend,
        vocab_size: int,
        view_policy: ViewPolicy,
        meter: SpeedupMeter,
    ) -> None:
        """Each of the `drafters` finds the candidates of those before it in the table."""
        self.drafters = drafters
        self.meter = meter
        self._local_sources = local_sources
        self._accepted_by_source = np.zeros(max(Source) + 1, np.int64)
        self._has_remote_drafter = any(drafter.is_remote for drafter in drafters)
        self._policy = policy
        self._table = table
        self._backend = backend
        self._vocab_size = vocab_size
        self._view_policy = view_policy
        self._sizer = RoundSizer() if backend.traits.is_asynchronous else None
        self._proposal = Proposal()  # of this step
        self._due: Sequence[Request] = ()  # the requests that the last pass gives a token
        self._load = Load(1, 1, 0)  # that is expected of the next step
        self._known: set[Request] = set()  # the requests that the drafters may hold something for
        self._last_read_at = 0.0
        self._step_ended_at = 0.0
        self._paused_seconds = 0.0  # since the last round was read
        self._step = 0
        self._last_backoff_step = 0  # after a failure, the drafters are left alone up to this step
        self._next_backoff_steps = 1

    @property
    def is_resting(self) -> bool:
        """Whether a drafter has failed, and will be left alone in the next step."""
        return self._step < self._last_backoff_step

    def num_accepted_tokens(self, drafter: Drafter) -> int:
        """A token that two drafters proposed counts for both."""
        return int(self._accepted_by_source[list(drafter.sources)].sum())

    def draft(self, concurrency: int, catch_up: Callable[[], None]) -> int:
        """Queues the drafts that follow the last pass. Returns the most nodes of one request that may be verified."""
        self._step += 1
        if (gap := time.monotonic() - self._step_ended_at) > _MAX_GAP_SECONDS:
            self._paused_seconds += gap
        proposal = self._proposal = Proposal()
        due, self._due = self._due, ()
        proposal.is_skipping = not self._working_drafters or self._policy.skips(self._load)
        if proposal.is_skipping or not due:
            return 0
        if self._backend.traits.is_asynchronous:
            needs_host: list[bool] = []
            if not self._call(lambda drafter: needs_host.append(drafter.needs_host(due))):
                return 0
            if any(needs_host):
                catch_up()
        # The bonus token comes free, so a request needs room for two more before a draft is of any use.
        if not (requests := [one for one in due if one.is_live and one.remaining > 1 + (one.kv.pending > 0)]):
            return 0
        budget = self._policy.plan(self._load.decoding(concurrency))
        proposal.started, proposal.was_waited_for = self._backend.mark_time(), budget.wait_seconds > 0
        batch, deadline = self._draft_batch(requests), time.monotonic() + budget.wait_seconds
        if self._call(lambda drafter: drafter.draft(batch, budget, deadline)):
            self._next_backoff_steps = max(1, self._next_backoff_steps - 1)
            proposal.has_prefilled = any(drafter.has_prefilled for drafter in self.drafters)
            if batch.is_caught_up:
                _drop_what_grammars_forbid(batch)
            return budget.max_tokens_per_request if budget.allows_drafts else 0
        self._table.drop_candidates(batch.seats)
        return 0

    def choose(self, batch: Batch) -> Proposal:
        """Queues the choice of the trees that the batch's pass verifies."""
        proposal, is_forced = self._proposal, np.zeros(len(batch.requests), bool)
        self._known.update(request for request in batch.admitted if request.sampler.params.speculative)
        for request in batch.admitted:
            self._policy.acceptance.assign(request.seat, request.adapter)
        num_forced = proposal.num_forced = self._add_unconfirmed(batch, is_forced) if batch.selections else 0
        if not (batch.requests and (self.drafters or num_forced)):
            return proposal
        load = self._load = proposal.load = _load(batch, num_forced)
        if proposal.is_skipping and not num_forced and not batch.num_prompts:
            return proposal
        budget = proposal.budget = self._policy.plan(load)
        if proposal.started is not None or num_forced:
            max_nodes = sum(batch.max_nodes.tolist()) - num_forced
            row_costs = budget.row_costs[: max_nodes + 1]
            if self._sizer:
                row_costs = self._sizer.row_costs(row_costs, len(batch.requests), is_fixed=not budget.tokens_per_second)
            proposal.num_nodes = len(row_costs) - 1 + num_forced
            proposal.wait = self._table.choose(budget.choice(batch.seats, batch.max_nodes, row_costs, is_forced))
        return proposal

    def announce(self, batch: Batch, proposal: Proposal, queued_at: float) -> TreeBatch:
        """Waits for the chosen trees, tells the drafters of them, and returns them."""
        chosen = proposal.chosen = proposal.wait() if proposal.wait else None
        trees = chosen.trees if chosen else TreeBatch.empty(len(batch.requests))
        if chosen and not self._sizer:
            proposal.num_nodes = sum(trees.sizes.tolist())
        if proposal.started is not None:
            self._call(methodcaller("learn"))
        if not (self._has_remote_drafter and (budget := proposal.budget)) or batch.aux_segments:
            return trees
        confirming = [index for index, one in batch.selections.items() if one.unconfirmed is not None]
        rows = [
            row
            for row, request in enumerate(batch.requests)
            if request.is_live and request.sampler.params.speculative and request.remaining > 1
            if row not in confirming
        ]
        if rows:
            is_all = len(rows) == len(trees)
            has_model_draft = (chosen.candidates if chosen else trees).sources >= Source.MODEL.value
            verifying = Verifying(
                batch=self._draft_batch([batch.requests[row] for row in rows]),
                trees=trees if is_all else trees.take(rows),
                has_model_draft=np.any(has_model_draft if is_all else has_model_draft[rows], axis=1),
                seconds=budget.step_seconds(proposal.num_nodes),
                queued_at=queued_at,
                started_at=max(queued_at, self._last_read_at),
            )
            self._call(lambda drafter: drafter.announce(verifying, budget))
        return trees

    def observe(self, round_: Round) -> None:
        """Gives the drafters the hidden states of a pass that has just been queued."""
        if not self._working_drafters:
            return
        batch, hidden_states = round_.target_pass.batch, round_.target_pass.output.aux_hidden_states
        self._due = [request for request in round_.requests if request.sampler.params.speculative]
        if hidden_states:
            self._known.update(batch.requests[: batch.num_prompts])
            rows = PassRows(batch.requests, batch.num_prompts, batch.num_tokens, round_.layout.root_rows)
            self._call(lambda drafter: drafter.observe(hidden_states, rows))

    def learn(self, proposal: Proposal, accepted: Accepted) -> float:
        """Tells the policies how a round went, gives its output its times, and returns the seconds of its drafting."""
        round_, seconds = accepted.round, 0.0
        round_seconds, self._last_read_at = accepted.read_at - self._last_read_at, accepted.read_at
        if proposal.started is not None:
            seconds = self._backend.seconds_between(proposal.started, round_.target_pass.started)
        if self._paused_seconds:  # A GPU works through a pause.
            round_seconds = max(round_seconds - self._paused_seconds, seconds + accepted.seconds)
            self._paused_seconds = 0.0
        if self.drafters:
            self._measure(proposal, accepted, seconds, round_seconds)
        if self._view_policy.is_in_use and (step := _decode_step(accepted, seconds, round_seconds)):
            self._view_policy.observe(step)
        if proposal.is_skipping and proposal.load:
            self._policy.observe_rest(proposal.load, accepted.seconds, round_seconds)
        if proposal.started is None or not (proposal.load and proposal.chosen and round_.due):
            return seconds
        seats, tokens, (_, candidates, gains) = round_.verification.seats, accepted.tokens, proposal.chosen
        if self._sizer and proposal.budget and proposal.budget.allows_drafts:
            self._sizer.observe(gains)
        counts, num_rows = accepted.counts, proposal.num_nodes
        if forced := _confirming_rows(round_):
            tokens, counts = tokens.copy(), counts.copy()
            tokens[forced], counts[forced] = NO_TOKEN, 0
            num_rows -= int(round_.verification.trees.sizes[forced].sum())
        if candidates.width:
            is_all = len(seats) == len(candidates)
            self._policy.acceptance.observe(seats, candidates if is_all else candidates.take(round_.due), tokens)
        num_accepted = np.maximum(counts - 1, 0)
        times = seconds, accepted.seconds, round_seconds, proposal.was_waited_for, proposal.has_prefilled
        self._policy.observe(Measurement(proposal.load, num_rows, seats, num_accepted, *times))
        return seconds

    def end_step(self) -> None:
        self._step_ended_at = time.monotonic()

    def take_back(self, request: Request, tokens: list[int]) -> None:
        self._call(lambda drafter: drafter.take_back(request, tokens))

    def release(self, request: Request) -> None:
        """Forgets a request that is about to lose its seat."""
        self._policy.release(request.seat)
        self._forget(request)

    def _measure(self, proposal: Proposal, accepted: Accepted, draft_seconds: float, round_seconds: float) -> None:
        output, was_asked = accepted.output, proposal.started is not None
        draft_rows = max(proposal.num_nodes - proposal.num_forced, 0)
        times = draft_seconds if was_asked else None, accepted.seconds, round_seconds
        output.times = self.meter.observe(proposal.load or _SHARED_LOAD, draft_rows, *times)
        prefilled = [row for row, details in output.details.items() if details.cached_tokens is not None]
        if prefilled or self._has_remote_drafter:
            self._name_drafters(output, prefilled)
        decoded = np.delete(output.tokens, prefilled, 0) if prefilled else output.tokens
        self.meter.count(output.times, len(decoded), int(np.count_nonzero(decoded >= 0)))
        if was_asked or proposal.num_forced:
            self._accepted_by_source += np.bincount(output.sources.ravel(), minlength=len(self._accepted_by_source))
            if self._has_remote_drafter:
                self._call(lambda drafter: drafter.credit(output.request_ids, output.sources))

    def _name_drafters(self, output: StepOutput, prefilled: list[int]) -> None:
        """A request's first row names its drafters, and so does a later one if a remote drafter has taken it on."""
        for row in prefilled:
            output.details[row].drafters = self._local_sources
        for drafter in self.drafters:
            for row, name in drafter.take_new_names(output.request_ids).items():
                output.details.setdefault(row, RowDetails()).drafters = {**self._local_sources, name: drafter.sources}

    @property
    def _working_drafters(self) -> Sequence[Drafter]:
        return self.drafters if self._step > self._last_backoff_step else ()

    def _call(self, method: Callable[[Drafter], None]) -> bool:
        """Returns whether no drafter raised.

        After an exception their state is in doubt, so they forget every request and start afresh. They are first left
        alone for a number of steps that doubles while they keep failing.
        """
        try:
            for drafter in self._working_drafters:
                method(drafter)
        except Exception as error:
            logger.warning("the drafter failed (%r); decoding without it for %d steps", error, self._next_backoff_steps)
            self._last_backoff_step = self._step + self._next_backoff_steps
            self._next_backoff_steps = min(2 * self._next_backoff_steps + 1, _MAX_BACKOFF_STEPS)
            for request in list(self._known):
                self._forget(request)
            return False
        return True

    def _forget(self, request: Request) -> None:
        for drafter in self.drafters if request in self._known else ():
            try:
                drafter.release(request)
            except Exception as error:
                logger.warning("the drafter failed to release a request: %r", error)
        self._known.discard(request)

    def _draft_batch(self, requests: Sequence[Request]) -> DraftBatch:
        self._known.update(requests)
        columns = np.array([(one.seat, len(one.tokens), one.kv.pending, one.remaining) for one in requests])
        seats, lengths, max_pending, remaining = np.ascontiguousarray(columns.T)
        is_caught_up = not requests[0].kv.pending  # A round is read for all of its requests at once.
        max_depths = remaining - (1 if is_caught_up else 2)
        return DraftBatch(
            self._table, self._vocab_size, requests, seats, lengths, max_pending, max_depths, is_caught_up
        )

    def _add_unconfirmed(self, batch: Batch, is_forced: Bools) -> int:
        """Makes the held tokens that were taken back the only candidates of their seats. Returns how many they are."""
        chains = {
            index: one.unconfirmed[: batch.max_nodes[index]]
            for index, one in batch.selections.items()
            if one.unconfirmed is not None
        }
        if not (width := max(map(len, chains.values()), default=0)):
            return 0
        trees, rows = TreeBatch.empty(len(chains), width), list(chains)
        for row, chain in enumerate(chains.values()):
            for place, (token, source) in enumerate(chain):
                trees.tokens[row, place], trees.sources[row, place] = token, source
            trees.parents[row, : len(chain)] = np.arange(len(chain)) + ROOT
        self._table.add_trees(batch.seats[rows], trees, batch.max_ends[rows])
        is_forced[rows] = True
        return int(trees.sizes.sum())


def _load(batch: Batch, num_forced: int) -> Load:
    num_rows = sum(batch.num_tokens.tolist()) + num_forced
    num_slots = sum(batch.num_visible_slots(batch.max_ends).tolist())
    num_refresh_slots = sum([selection.num_refresh_only_slots for selection in batch.selections.values()])
    goes_on = bool(batch.aux_segments or (batch.num_prompts and not batch.samples_token.all()))
    # A request that shares passes with an auxiliary workload must not hold that up with drafts of its own.
    num_spare_rows = 0 if batch.aux_segments else batch.num_spare_rows
    return Load(batch.concurrency, num_rows, num_spare_rows, num_slots, max(num_refresh_slots, 0), goes_on)


def _confirming_rows(round_: Round) -> list[int]:
    selections = enumerate(map(round_.selections.get, round_.due)) if round_.selections else ()
    return [row for row, selection in selections if selection and selection.unconfirmed is not None]


def _decode_step(accepted: Accepted, drafting_seconds: float, seconds: float) -> DecodeStep | None:
    round_, selections = accepted.round, accepted.round.selections
    batch, sizes, num_tokens = round_.target_pass.batch, round_.verification.trees.sizes, accepted.counts
    has_prefill = not all(index in selections and selections[index].rechecks for index in range(batch.num_prompts))
    if has_prefill or len(round_.due) < len(round_.target_pass.segments):
        return None
    confirmed = _confirming_rows(round_)
    others = [row for row in round_.due if row not in confirmed]
    held = [row for row, selection in selections.items() if selection.holds_tokens]
    num_agreed = (accepted.paths[confirmed] >= 0).sum(1)
    num_drifted = int((num_agreed < sizes[confirmed]).sum())
    num_slots = round_.verification.slots.starts + sizes
    return DecodeStep(
        num_requests=len(sizes),
        num_rows=int((batch.num_tokens + sizes).sum()),
        num_slots=int(num_slots.sum()),
        num_full_slots=int(batch.max_ends.sum()),
        num_streamed_slots=int(num_slots[list(batch.source_layers)].sum()),
        num_tokens=max(int(num_tokens.sum()), len(sizes)),
        num_held_tokens=int(num_tokens[held].sum()),
        drafting_seconds=drafting_seconds,
        verifying_seconds=accepted.seconds,
        seconds=seconds,
        has_view=any(one.kind != "full" or one.rechecks or one.unconfirmed is not None for one in selections.values()),
        confirms=bool(confirmed),
        mean_round=(1 + sizes[others].mean(), max(num_tokens[others].mean(), 1)) if others else None,
        checks=(num_drifted, int(num_agreed.sum()) + num_drifted),
    )


def _drop_what_grammars_forbid(batch: DraftBatch) -> None:
    """The target could never accept such a node. If the host is behind, it is verified in vain."""
    grammars = {row: one.sampler.grammar for row, one in enumerate(batch.requests) if one.sampler.grammar}
    if not grammars or not (trees := batch.table.candidates(seats := batch.seats[list(grammars)])).width:
        return
    is_allowed = trees.is_node.copy()
    for row, grammar in enumerate(grammars.values()):
        is_allowed[row] = [path[-1] >= 0 and grammar.allows(path) for path in trees.path_tokens(row)]
    batch.table.drop_candidates(seats)
    batch.table.add_trees(seats, trees.pruned(is_allowed), batch.lengths[list(grammars)])
