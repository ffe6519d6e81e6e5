"""A discrete-event simulation of some targets and one remote drafter, for `paceline bench plan`.

The production code makes the decisions: the policy, the mode controller, the draft scheduler and the growth of trees.
Only the models are made up. A forward pass is a duration, and a text is a series of random probabilities.
The host's time is a duration too, since the simulator's own speed must not change its results.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from paceline.backends.growth import Expansion
from paceline.backends.rounds.choice import choose
from paceline.backends.rounds.tree import TreeBatch
from paceline.backends.sampling import Rankings
from paceline.backends.segments import NO_TOKEN, Ints, ints, padded_rows
from paceline.bench.made_up_texts import MadeUpTexts
from paceline.bench.remote_setup import Latencies
from paceline.draft_service.scheduler import DraftJob, DraftScheduler, plan_job
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.planner import DraftPlanner
from paceline.spec_decode.policy.policies import AdaptivePolicy, FixedPolicy, Load, Measurement, Policy
from paceline.spec_decode.remote.client.modes import CATCH_UP_LEADS, REPAIR_SHARE, ModeController
from paceline.spec_decode.remote.wire import RoundTerms

_CONTEXT_TOKENS = 10**9  # Every text starts this long, so that the time to load its KV stays constant while it grows.
_SPARE_ROWS_PER_REQUEST = 16
_WARM_UP_ROUNDS = 12
_MAX_SECONDS = 1e9  # for a repair under a fixed policy, which waits as long as it takes


class _HostTime(NamedTuple):
    """The time that Python takes."""

    fixed: float
    per_request: float

    def seconds(self, num_requests: int) -> float:
        return self.fixed + self.per_request * num_requests


# These are fitted to the hosts in benchmarks/modelled_gpu. A GPU hides the target's, unless its host must catch up.
_PLAIN_STEP = _HostTime(0.4e-3, 4e-6)
_READING = _HostTime(0.6e-3, 4e-6)  # from the end of a pass that has drafts until the drafter is asked
_QUEUING = _HostTime(1.0e-3, 3e-6)  # from taking the drafts until the next pass is queued
_ROUND_REQUEST = _HostTime(2.8e-3, 16e-6)  # for which a job leaves the drafter's device idle
_SHARED_PASS = _HostTime(0.3e-3, 3e-6)  # for each job in a pass, unless one job runs alone


@dataclass(frozen=True)
class Scenario:
    """The fleet to simulate. `mode`, `fanout` and `draft_tokens` are the target's flags."""

    latencies: Latencies
    requests: int  # The batch size of each target.
    targets: int = 1
    mode: str = "hybrid"
    fanout: int = 0
    draft_tokens: int | None = None  # With None, the adaptive policy chooses.
    is_local: bool = False  # Whether the drafter is in the target's process.

    def host_seconds(self, work: _HostTime, num_requests: int) -> float:
        """A local drafter's work on a GPU is queued while the last pass runs."""
        return 0.0 if self.is_local and self.latencies.is_asynchronous else work.seconds(num_requests)


class Outcome(NamedTuple):
    """The results of a simulation. The field names are keys in the benchmark's JSON."""

    tokens_per_second: float  # The mean over the targets.
    accepted_length: float  # The tokens that a request gains in a round, including the bonus token.
    survival: float | None  # How often a request had a pre-draft for the real outcome.
    parallel_share: float | None  # The fraction of rounds in parallel mode.
    drafter_busy_share: float


class _Sleep(NamedTuple):
    until: float
    wakes_on_message: bool = False


@dataclass(eq=False)
class _Actor:
    """A simulated server. Its `run` is a generator, which yields whenever virtual time has to pass."""

    now: float = 0.0
    inbox: deque[tuple[float, Any]] = field(default_factory=deque)  # Each message follows its time of arrival.

    def receive(self) -> Iterator[Any]:
        while self.inbox and self.inbox[0][0] <= self.now:
            yield self.inbox.popleft()[1]

    def wake_time(self, sleep: _Sleep) -> float:
        until = min(sleep.until, self.inbox[0][0]) if sleep.wakes_on_message and self.inbox else sleep.until
        return max(self.now, until)


class _RoundRequest(NamedTuple):
    target: "_Target"
    terms: RoundTerms
    request_ids: list[int]  # A request's id is its row in the target's batch.
    new_tokens: list[list[int]]
    verifying: TreeBatch
    budget: Budget


class _RoundReply(NamedTuple):
    round: int
    drafts: TreeBatch
    arrived_at: float


@dataclass
class _TargetState:
    """What the drafter keeps for one target."""

    planner: DraftPlanner
    lengths: Ints  # of each request's output
    acceptance: AcceptanceEstimator
    grown: dict[int, DraftTrees] = field(default_factory=dict)  # the latest trees that each request was in


class _Drafter(_Actor):
    """Stands in for `DraftService`."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.busy_seconds = 0.0
        self._scenario = scenario
        times = scenario.latencies
        self._latency_model = _latency_model(times.draft_seconds, times.draft_row_seconds, times.draft_kv_seconds)
        self._scheduler: DraftScheduler[_Target] = DraftScheduler(self._latency_model)
        self._states: dict[_Target, _TargetState] = {}

    def run(self) -> Iterator[_Sleep]:
        jobs = self._scheduler.jobs
        while True:
            for request in self.receive():
                yield self._work(self._scenario.host_seconds(_ROUND_REQUEST, len(request.request_ids)))
                jobs.pop(request.target, None)
                if job := self._start_job(request):
                    jobs[request.target] = job
                else:
                    self._reply(request.target, request.terms, TreeBatch.empty(len(request.request_ids)))
            plan = self._scheduler.plan(self.now)
            for target, job in plan.replies.items():
                self._reply(target, job.terms, job.drafts())
            if not plan.expansions:
                yield _Sleep(math.inf, wakes_on_message=True)
                continue
            batch_sizes = [len(set(expansion.requests.tolist())) for expansion in plan.expansions.values()]
            host_seconds = sum(map(_SHARED_PASS.seconds, batch_sizes)) if len(jobs) > 1 else 0.0
            yield self._work(
                self._latency_model.seconds(plan.num_rows, sum(batch_sizes) * _CONTEXT_TOKENS) + host_seconds
            )
            for target, expansion in plan.expansions.items():
                self._attach(target, jobs[target].trees, expansion)
                jobs[target].finish_passes(1)

    def _work(self, seconds: float) -> _Sleep:
        self.busy_seconds += seconds
        return _Sleep(self.now + seconds)

    def _reply(self, target: "_Target", terms: RoundTerms, drafts: TreeBatch) -> None:
        arrival = self.now + self._scenario.latencies.round_trip_seconds / 2
        target.inbox.append((arrival, _RoundReply(terms.round, drafts, arrival)))

    def _attach(self, target: "_Target", trees: DraftTrees, expansion: Expansion) -> None:
        state = self._states[target]
        if trees.is_started:
            trees.growth.assign_slots(expansion)
        state.grown |= dict.fromkeys(trees.seats.tolist(), trees)
        requests = trees.seats[expansion.requests]
        probs = target.texts.probs(requests, state.lengths[requests] + trees.growth.depths[expansion])
        trees.attach(expansion, Rankings(np.indices(probs.shape)[1], probs.astype(np.float32)))

    def _start_job(self, request: _RoundRequest) -> DraftJob | None:
        if request.target not in self._states:
            planner = DraftPlanner(self._latency_model, stops_early=not self._scenario.latencies.is_asynchronous)
            count = self._scenario.requests
            self._states[request.target] = _TargetState(planner, np.zeros(count, np.int64), AcceptanceEstimator(count))
        state, request_ids = self._states[request.target], request.request_ids
        num_text_rows = self._commit(state, request_ids, request.new_tokens)
        budget = replace(request.budget, acceptance=state.acceptance, tokens_per_second=request.terms.cost_of_time)
        num_slots = len(request_ids) * _CONTEXT_TOKENS
        if not (plan := plan_job(request.terms, budget, state.planner, len(request_ids), num_slots)):
            return None
        max_slots = request.verifying.sizes + plan.max_slots
        max_depths = np.full(
            len(request_ids), _CONTEXT_TOKENS if request.terms.is_predraft else budget.max_tokens_per_request
        )
        return DraftJob(
            terms=request.terms,
            started=self.now - self._scenario.host_seconds(_ROUND_REQUEST, len(request_ids)),
            trees=DraftTrees(
                ints(request_ids),
                request.verifying,
                budget,
                branches=state.planner.branches,
                max_slots=max_slots,
                max_depths=max_depths,
            ),
            plan=plan,
            planner=state.planner,
            num_text_rows=num_text_rows,
            num_text_slots=num_slots,
        )

    def _commit(self, state: _TargetState, request_ids: list[int], new_tokens: list[list[int]]) -> int:
        """Learns from new tokens, and returns how many rows the next first pass needs for the texts."""
        num_rows = ints(list(map(len, new_tokens)))
        state.lengths[request_ids] += num_rows
        latest = {request_id: state.grown.pop(request_id, None) for request_id in request_ids}
        by_id = dict(zip(request_ids, new_tokens, strict=True))
        for trees in dict.fromkeys(filter(None, latest.values())):
            tokens = padded_rows(
                [by_id[id_] if latest.get(id_) is trees else [] for id_ in trees.seats.tolist()], NO_TOKEN
            )
            state.planner.record(trees.growth)
            state.acceptance.observe(trees.seats, trees.growth.trees(), tokens)
            if self._scenario.latencies.is_asynchronous:  # A GPU computes the accepted tokens again.
                continue
            num_matched = dict(zip(trees.seats.tolist(), (trees.matched_slots(tokens) >= 0).sum(1), strict=True))
            num_rows -= [num_matched.get(request_id, 0) for request_id in request_ids]
        return int(num_rows.clip(1).sum())


class _Target(_Actor):
    """Stands in for an engine with a `RemoteDrafter`, whose batch is always full and always decoding.

    `now` is the host's time. A pass's outcome is drawn when the pass begins, and the drafter hears of it after its end.
    """

    def __init__(self, scenario: Scenario, drafter: _Drafter, rng: np.random.Generator) -> None:
        super().__init__()
        times = scenario.latencies
        self.texts = MadeUpTexts(scenario.requests, times.acceptance, rng)
        self.modes = ModeController(scenario.mode)
        self.pass_ends_at = 0.0
        self.num_rounds = 0
        self.num_tokens = 0
        self.num_predrafts_needed = 0
        self.num_predrafts_survived = 0
        self._scenario = scenario
        self._drafter = drafter
        self._latency_model = _latency_model(times.verify_seconds, times.verify_row_seconds, times.verify_kv_seconds)
        estimate = replace(self._latency_model)  # The policy updates its model, and must not change the true times.
        self._policy: Policy = (
            AdaptivePolicy(estimate, scenario.requests)
            if scenario.draft_tokens is None
            else FixedPolicy(estimate, scenario.requests, scenario.draft_tokens)
        )
        self._request_ids = list(range(scenario.requests))
        self._lengths = np.zeros(scenario.requests, np.int64)
        self._unsent_tokens: list[list[int]] = [[] for _ in self._request_ids]
        self._repaired: list[int] = []
        self._round = 0
        self._round_sent_at = 0.0
        self._is_round_outstanding = False
        self._reply: _RoundReply | None = None

    def run(self) -> Iterator[_Sleep]:
        request_ids, batch_size = self._request_ids, self._scenario.requests
        load = Load(
            requests=batch_size,
            rows=batch_size,
            spare_rows=_SPARE_ROWS_PER_REQUEST * batch_size,
            slots=batch_size * _CONTEXT_TOKENS,
        )
        predraft_budget, seats, scenario = None, ints(request_ids), self._scenario
        is_asynchronous = scenario.latencies.is_asynchronous
        reading, queuing = (scenario.host_seconds(work, batch_size) for work in (_READING, _QUEUING))
        lead = queuing * is_asynchronous
        while True:
            last_ended = self.pass_ends_at = max(self.pass_ends_at, self.now)
            if self._policy.skips(load):
                queued_at = (self.now if is_asynchronous else last_ended) + _PLAIN_STEP.seconds(batch_size)
                yield _Sleep(max(queued_at, last_ended))
                self.pass_ends_at = self.now + self._latency_model.seconds(batch_size, load.slots)
                self._policy.observe_rest(load, self.pass_ends_at - self.now, self.pass_ends_at - last_ended)
                self._verify(TreeBatch.empty(batch_size), TreeBatch.empty(batch_size))
                self._is_round_outstanding = False
                self.num_rounds += 1
                continue
            budget = self._policy.plan(load)
            self.modes.begin_round(batch_size, budget.step_seconds, is_adaptive=budget.tokens_per_second > 0)
            is_drafting = budget.allows_drafts and self.modes.is_drafting
            is_parallel = bool(scenario.fanout) and self.modes.expects_parallel(CATCH_UP_LEADS * lead)
            is_behind = is_asynchronous and (is_parallel or not (is_drafting and budget.wait_seconds))
            yield _Sleep(last_ended - lead if is_behind else last_ended + reading)
            proposed, self._repaired = TreeBatch.empty(batch_size), []
            predraft_budget = budget if budget.allows_drafts else predraft_budget
            if is_drafting:
                proposed = yield from self._collect_drafts(budget, is_behind=is_behind)
            choice = budget.choice(seats, 0 * seats + budget.max_tokens_per_request, budget.row_costs, seats < 0)
            chosen = choose(proposed, choice, 0 * seats + _CONTEXT_TOKENS).trees
            num_draft_rows = int(chosen.sizes.sum())
            started = max(self.now + queuing, last_ended)
            draft_seconds = started - last_ended
            verify_seconds = self._latency_model.seconds(batch_size + num_draft_rows, load.slots)
            self.pass_ends_at = started + verify_seconds
            yield _Sleep(started + reading * is_behind)
            self._is_round_outstanding = False
            if predraft_budget and scenario.fanout and self.modes.is_drafting:
                seconds = started + budget.step_seconds(num_draft_rows) - lead - self.now
                self._send_round(request_ids, chosen, predraft_budget, seconds, is_predraft=True)

            gains = self._verify(proposed, chosen)
            times = draft_seconds, verify_seconds, self.pass_ends_at - last_ended
            self._policy.observe(Measurement(load, num_draft_rows, seats, gains - 1, *times, budget.wait_seconds > 0))
            if len(drafted := gains[proposed.sizes > 0]):
                self.modes.observe_gain(float(drafted.mean()), num_draft_rows / len(drafted))
            if self._repaired:
                self.modes.observe_repair_gain(float(gains[self._repaired].mean()))
            self.num_rounds += 1

    def _verify(self, proposed: TreeBatch, chosen: TreeBatch) -> Ints:
        """Commits the accepted tokens and the bonus token of each request, and returns how many those are."""
        offsets = np.arange(chosen.width + 1)
        future = self.texts.tokens(ints(self._request_ids)[:, None], self._lengths[:, None] + offsets)
        gains: Ints = 1 + chosen.matches(future).sum(1)
        self._policy.acceptance.observe(
            ints(self._request_ids), proposed, np.where(offsets < gains[:, None], future, NO_TOKEN)
        )
        for unsent, tokens, gain in zip(self._unsent_tokens, future.tolist(), gains.tolist(), strict=True):
            unsent += tokens[:gain]
        self._lengths += gains
        self.num_tokens += int(gains.sum())
        return gains

    def _collect_drafts(self, budget: Budget, *, is_behind: bool) -> Generator[_Sleep, None, TreeBatch]:
        deadline, batch_size = self.now + budget.wait_seconds, self._scenario.requests
        drafts = TreeBatch.empty(batch_size)
        if self._is_round_outstanding:
            arrived_at = yield from self._await_reply(self.now)
            if arrived_at is None and self.modes.awaits_late_predrafts(is_behind=is_behind):
                arrived_at = yield from self._await_reply(deadline)
            if arrived_at is not None and self._reply:
                self.modes.observe_predraft(arrived_at - self._round_sent_at)
                drafts = self._reply.drafts.after(padded_rows(self._unsent_tokens, NO_TOKEN))
            self.num_predrafts_survived += int(np.count_nonzero(drafts.sizes))
            self.num_predrafts_needed += batch_size
        rolled_back = np.flatnonzero(drafts.sizes == 0).tolist()
        rollback_ratio = len(rolled_back) / batch_size
        mode = self.modes.choose(rollback_ratio, may_wait=not is_behind)
        if mode == "ordinary" and rolled_back and self.now < deadline:
            self._repaired = rolled_back
            share, no_hints = budget.share(rollback_ratio, 1.0), TreeBatch.empty(len(rolled_back))
            self._send_round(
                rolled_back, no_hints, share, min(REPAIR_SHARE * budget.wait_seconds, _MAX_SECONDS), is_predraft=False
            )
            yield from self._await_reply(deadline)
            self.modes.observe_repair(self.now - self._round_sent_at)
            if self._reply:
                drafts = TreeBatch.gather(batch_size, [(self._request_ids, drafts), (rolled_back, self._reply.drafts)])
        return drafts

    def _send_round(
        self, request_ids: Sequence[int], verifying: TreeBatch, budget: Budget, seconds: float, *, is_predraft: bool
    ) -> None:
        round_trip = self._scenario.latencies.round_trip_seconds
        self._round += 1
        self._round_sent_at = self.now
        self._is_round_outstanding = True
        self._reply = None
        terms = RoundTerms(
            round=self._round,
            is_predraft=is_predraft,
            seconds=max(seconds - round_trip, 0.0),
            fanout=self._scenario.fanout,
            max_tokens_per_request=budget.max_tokens_per_request,
            tokens_per_second=budget.tokens_per_second,
        )
        new_tokens = [self._unsent_tokens[request_id] for request_id in request_ids]
        request = _RoundRequest(self, terms, list(request_ids), new_tokens, verifying, budget)
        self._drafter.inbox.append((self.now + round_trip / 2, request))
        for request_id in request_ids:
            self._unsent_tokens[request_id] = []

    def _await_reply(self, deadline: float) -> Generator[_Sleep, None, float | None]:
        """Waits for a reply for the outstanding round. Keeps the latest, and returns when the first one arrived."""
        while True:
            replies = [reply for reply in self.receive() if reply.round == self._round]
            if replies or self.now >= deadline:
                break
            yield _Sleep(deadline, wakes_on_message=True)
        self._reply = replies[-1] if replies else None
        return replies[0].arrived_at if replies else None


class _Totals(NamedTuple):
    """The clock, the drafter's busy time, and the counters summed over all targets."""

    seconds: float
    drafter_busy_seconds: float
    tokens: float
    rounds: float
    predrafts_needed: float
    predrafts_survived: float
    ordinary_rounds: float
    parallel_rounds: float


def simulate(scenario: Scenario, rounds: int, seed: int = 0) -> Outcome:
    """Measures the fleet while its first target runs `rounds` rounds, after a warm-up in which the estimates settle."""
    rng = np.random.default_rng(seed)
    drafter = _Drafter(scenario)
    targets = [_Target(scenario, drafter, own_rng) for own_rng in rng.spawn(scenario.targets)]
    processes: dict[_Actor, Iterator[_Sleep]] = {drafter: drafter.run(), **{target: target.run() for target in targets}}
    sleeps = {actor: _Sleep(rng.random() * scenario.latencies.verify_seconds) for actor in processes}

    def run_until(num_rounds: int) -> _Totals:
        while targets[0].num_rounds < num_rounds:
            actor = min(sleeps, key=lambda sleeper: sleeper.wake_time(sleeps[sleeper]))
            actor.now = actor.wake_time(sleeps[actor])
            sleeps[actor] = next(processes[actor])
        return _Totals(
            seconds=targets[0].pass_ends_at,
            drafter_busy_seconds=drafter.busy_seconds,
            tokens=sum(target.num_tokens for target in targets),
            rounds=sum(target.num_rounds for target in targets),
            predrafts_needed=sum(target.num_predrafts_needed for target in targets),
            predrafts_survived=sum(target.num_predrafts_survived for target in targets),
            ordinary_rounds=sum(target.modes.rounds["ordinary"] for target in targets),
            parallel_rounds=sum(target.modes.rounds["parallel"] for target in targets),
        )

    before = run_until(_WARM_UP_ROUNDS)
    after = run_until(_WARM_UP_ROUNDS + rounds)
    measured = _Totals(*(end - start for start, end in zip(before, after, strict=True)))
    rounds_with_mode = measured.ordinary_rounds + measured.parallel_rounds
    return Outcome(
        tokens_per_second=measured.tokens / measured.seconds / scenario.targets,
        accepted_length=measured.tokens / measured.rounds / scenario.requests,
        survival=measured.predrafts_survived / measured.predrafts_needed if measured.predrafts_needed else None,
        parallel_share=measured.parallel_rounds / rounds_with_mode if rounds_with_mode else None,
        drafter_busy_share=min(measured.drafter_busy_seconds / measured.seconds, 1.0),
    )


def _latency_model(seconds: float, row_seconds: float, kv_seconds: float) -> LatencyModel:
    """`kv_seconds` is the time to load one request's KV."""
    return LatencyModel(seconds, row_seconds, slot_share=kv_seconds / seconds / _CONTEXT_TOKENS)
