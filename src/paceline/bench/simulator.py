"""A discrete-event simulation of some targets and one remote drafter, for `paceline bench plan`.

The production code makes the decisions: the policy, the mode controller, the draft scheduler and the growth of trees.
Only the models are made up. A forward pass is a duration, and a text is a series of random probabilities.
"""

import math
import random
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from paceline.bench.remote_setup import Latencies
from paceline.spec_decode.draft_tree import DraftTree, Ranking
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.policies import AdaptivePolicy, FixedPolicy, Load, Policy, Round, choose_drafts
from paceline.spec_decode.policy.predraft import DraftsByOutcome, PredraftPlanner
from paceline.spec_decode.remote.client.modes import REPAIR_SHARE, ModeController
from paceline.spec_decode.remote.server.scheduler import DraftJob, DraftScheduler, count_rows, count_slots
from paceline.spec_decode.tree import TokenTree

# The drafter's second, third and fourth choices get these shares of the probability that its first choice leaves.
# The shares are those of SmolLM2's 135M drafting for its 1.7B.
_RUNNER_UP_SHARES = (0.38, 0.17, 0.1)
# A text has easy and hard stretches. Beta distributions give each stretch's mean acceptance, and then each token's. The
# lower a concentration is, the more of its draws are near 0 or near 1.
_STRETCH_TOKENS = 16
_STRETCH_CONCENTRATION = 8.0
_TOKEN_CONCENTRATION = 2.0
_CONTEXT_TOKENS = 10**9  # Every text starts this long, so that the time to load its KV stays constant while it grows.
_SPARE_ROWS_PER_REQUEST = 16
_WARM_UP_ROUNDS = 12


@dataclass(frozen=True)
class Scenario:
    """The fleet to simulate. The last three fields are `--draft-mode`, `--draft-fanout` and `--draft-tokens`."""

    latencies: Latencies
    requests: int  # The batch size of each target.
    targets: int = 1
    mode: str = "hybrid"
    fanout: int = 0
    draft_tokens: int | None = None  # With None, the adaptive policy chooses.


class Outcome(NamedTuple):
    """The results of a simulation. The field names are keys in the benchmark's JSON."""

    tokens_per_second: float  # The mean over the targets.
    accepted_length: float  # The tokens that a request gains in a round, including the bonus token.
    survival: float | None  # How often a request had a pre-draft for the real outcome.
    parallel_share: float | None  # The fraction of rounds in parallel mode.
    drafter_busy_share: float


class _Position(NamedTuple):
    ranking: Ranking  # The drafter's choices, with the probability that each is right.
    token: int  # The target's token.


class _Text:
    """One request's made-up output. A token's id is its rank among the drafter's choices at that position."""

    def __init__(self, acceptance: float, rng: random.Random) -> None:
        self._num_committed = 0
        self._acceptance = acceptance
        self._rng = rng
        self._positions: list[_Position] = []

    def at(self, position: int) -> _Position:
        while len(self._positions) <= position:
            stretch_acceptance = self._sample_beta(self._acceptance, _STRETCH_CONCENTRATION)
            for _ in range(_STRETCH_TOKENS):
                first = self._sample_beta(stretch_acceptance, _TOKEN_CONCENTRATION)
                probs = [first, *(min(first, share * (1 - first)) for share in _RUNNER_UP_SHARES)]
                (token,) = self._rng.choices(range(len(probs) + 1), [*probs, 1 - sum(probs)])
                self._positions.append(_Position(list(enumerate(probs)), token))
        return self._positions[position]

    def verify(self, draft: TokenTree) -> list[int]:
        """Commits and returns the accepted tokens of a draft, and the bonus token."""
        future = [self.at(self._num_committed + offset).token for offset in range(len(draft) + 1)]
        tokens = future[: len(draft.follow(future)) + 1]
        self._num_committed += len(tokens)
        return tokens

    def _sample_beta(self, mean: float, concentration: float) -> float:
        mean = min(max(mean, 0.001), 0.999)
        return self._rng.betavariate(mean * concentration, (1 - mean) * concentration)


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
    round: int
    is_predraft: bool
    new_tokens: list[list[int]]  # A request's id is its index here.
    verifying: dict[int, TokenTree]
    budget: Budget
    seconds: float


class _RoundReply(NamedTuple):
    round: int
    drafts: dict[int, DraftsByOutcome]
    arrived_at: float


@dataclass
class _TargetState:
    """What the drafter keeps for one target."""

    trees: list[DraftTree]
    acceptance: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)
    forecast: Forecast = field(default_factory=Forecast)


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
        while True:
            for request in self.receive():
                self._scheduler.jobs[request.target] = self._start_job(request)
            plan = self._scheduler.plan(self.now)
            arrival = self.now + self._scenario.latencies.round_trip_seconds / 2
            for target, job in plan.replies.items():
                target.inbox.append((arrival, _RoundReply(job.round, job.drafts(), arrival)))
            if not plan.leaves:
                yield _Sleep(math.inf, wakes_on_message=True)
                continue
            seconds = self._latency_model.seconds(count_rows(plan.all_leaves), count_slots(plan.all_leaves))
            self.busy_seconds += seconds
            yield _Sleep(self.now + seconds)
            for target, leaves in plan.leaves.items():
                job = self._scheduler.jobs[target]
                job.num_passes += 1
                for _, draft_tree, node in leaves:
                    position = draft_tree.num_tokens - _CONTEXT_TOKENS + len(draft_tree.token_tree.path_tokens(node))
                    children = draft_tree.expand(node, target.texts[draft_tree.request_id].at(position).ranking)
                    job.forecast.record(job.budget.acceptance, draft_tree.request_id, children)

    def _start_job(self, request: _RoundRequest) -> DraftJob:
        if request.target not in self._states:
            self._states[request.target] = _TargetState(list(map(_new_tree, range(self._scenario.requests))))
        state = self._states[request.target]
        for draft_tree, tokens in zip(state.trees, request.new_tokens, strict=True):
            state.acceptance.observe(draft_tree.request_id, draft_tree.token_tree, tokens)
            draft_tree.advance(tokens)
        planners = []
        for draft_tree in state.trees:
            verifying = draft_tree.add_hints(request.verifying.get(draft_tree.request_id, TokenTree()))
            if request.is_predraft and self._scenario.fanout:
                planners.append(PredraftPlanner(draft_tree, verifying, state.acceptance, self._scenario.fanout))
        return DraftJob(
            round=request.round,
            is_predraft=request.is_predraft,
            trees=state.trees,
            planners=planners,
            budget=replace(request.budget, acceptance=state.acceptance),
            forecast=state.forecast,
            started=self.now,
            seconds=request.seconds,
        )


class _Target(_Actor):
    """Stands in for an engine with a `RemoteDrafter`, whose batch is always full and always decoding."""

    def __init__(self, scenario: Scenario, drafter: _Drafter, rng: random.Random) -> None:
        super().__init__()
        times = scenario.latencies
        self.texts = [_Text(times.acceptance, random.Random(rng.random())) for _ in range(scenario.requests)]
        self.modes = ModeController(scenario.mode)
        self.num_rounds = 0
        self.num_tokens = 0
        self.num_predrafts_needed = 0
        self.num_predrafts_survived = 0
        self._scenario = scenario
        self._drafter = drafter
        self._latency_model = _latency_model(times.verify_seconds, times.verify_row_seconds, times.verify_kv_seconds)
        estimate = replace(self._latency_model)  # The policy updates its model, and must not change the true times.
        self._policy: Policy = (
            AdaptivePolicy(estimate) if scenario.draft_tokens is None else FixedPolicy(scenario.draft_tokens, estimate)
        )
        self._unsent_tokens: list[list[int]] = [[] for _ in self.texts]
        self._round = 0
        self._round_sent_at = 0.0
        self._is_round_outstanding = False
        self._reply: _RoundReply | None = None

    def run(self) -> Iterator[_Sleep]:
        batch_size = len(self.texts)
        load = Load(
            requests=batch_size,
            rows=batch_size,
            spare_rows=_SPARE_ROWS_PER_REQUEST * batch_size,
            slots=batch_size * _CONTEXT_TOKENS,
        )
        predraft_budget = None
        while True:
            started = self.now
            budget = self._policy.plan(load)
            self.modes.begin_round(batch_size, budget.step_seconds, is_adaptive=budget.tokens_per_second > 0)
            proposed: dict[int, TokenTree] = {}
            if budget.allows_drafts:
                predraft_budget = budget
                if self.modes.is_drafting:
                    proposed = yield from self._collect_drafts(budget)
            chosen = choose_drafts(proposed, dict.fromkeys(proposed, _CONTEXT_TOKENS), budget)
            num_draft_rows = sum(map(len, chosen.values()))
            draft_seconds = self.now - started
            self._is_round_outstanding = False
            if predraft_budget and self.modes.is_drafting:
                self._send_round(chosen, predraft_budget, budget.step_seconds(num_draft_rows), is_predraft=True)
            verify_seconds = self._latency_model.seconds(batch_size + num_draft_rows, load.slots)
            yield _Sleep(self.now + verify_seconds)

            accepted = {}
            for request_id, text in enumerate(self.texts):
                tokens = text.verify(chosen.get(request_id, TokenTree()))
                self._unsent_tokens[request_id] += tokens
                self._policy.acceptance.observe(request_id, proposed.get(request_id, TokenTree()), tokens)
                accepted[request_id] = len(tokens) - 1
                self.num_tokens += len(tokens)
            self._policy.observe(Round(load, num_draft_rows, accepted, draft_seconds, verify_seconds))
            if proposed:
                self.modes.observe_gain(1 + sum(accepted.values()) / len(proposed), num_draft_rows / len(proposed))
            self.num_rounds += 1

    def _collect_drafts(self, budget: Budget) -> Generator[_Sleep, None, dict[int, TokenTree]]:
        deadline = self.now + budget.wait_seconds
        drafts: dict[int, TokenTree] = {}
        if self._scenario.fanout and self._is_round_outstanding:
            arrived_at = yield from self._await_reply(self.now)
            if arrived_at is None and self.modes.awaits_late_predrafts():
                arrived_at = yield from self._await_reply(deadline)
            if arrived_at is not None:
                self.modes.observe_predraft(arrived_at - self._round_sent_at)
            drafts = self._drafts_in_reply()
            self.num_predrafts_survived += len(drafts)
            self.num_predrafts_needed += len(self.texts)
        rollback_ratio = 1 - len(drafts) / len(self.texts)
        if self.modes.choose(rollback_ratio) == "ordinary" and rollback_ratio and self.now < deadline:
            self._send_round({}, budget, REPAIR_SHARE * budget.wait_seconds, is_predraft=False)
            yield from self._await_reply(deadline)
            self.modes.observe_repair(self.now - self._round_sent_at)
            drafts |= self._drafts_in_reply()
        return drafts

    def _send_round(
        self, verifying: dict[int, TokenTree], budget: Budget, seconds: float, *, is_predraft: bool
    ) -> None:
        round_trip = self._scenario.latencies.round_trip_seconds
        self._round += 1
        self._round_sent_at = self.now
        self._is_round_outstanding = True
        self._reply = None
        request = _RoundRequest(
            target=self,
            round=self._round,
            is_predraft=is_predraft,
            new_tokens=self._unsent_tokens,
            verifying=verifying,
            budget=budget,
            seconds=max(seconds - round_trip, 0.0),
        )
        self._drafter.inbox.append((self.now + round_trip / 2, request))
        self._unsent_tokens = [[] for _ in self.texts]

    def _await_reply(self, deadline: float) -> Generator[_Sleep, None, float | None]:
        """Waits for a reply for the outstanding round. Keeps the latest, and returns when the first one arrived."""
        while True:
            replies = [reply for reply in self.receive() if reply.round == self._round]
            if replies or self.now >= deadline:
                break
            yield _Sleep(deadline, wakes_on_message=True)
        self._reply = replies[-1] if replies else None
        return replies[0].arrived_at if replies else None

    def _drafts_in_reply(self) -> dict[int, TokenTree]:
        drafts = self._reply.drafts if self._reply else {}
        return {
            request_id: tree
            for request_id, by_outcome in drafts.items()
            if (tree := by_outcome.get(tuple(self._unsent_tokens[request_id])))
        }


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
    rng = random.Random(seed)
    drafter = _Drafter(scenario)
    targets = [_Target(scenario, drafter, rng) for _ in range(scenario.targets)]
    processes: dict[_Actor, Iterator[_Sleep]] = {drafter: drafter.run(), **{target: target.run() for target in targets}}
    sleeps = {actor: _Sleep(rng.random() * scenario.latencies.verify_seconds) for actor in processes}

    def run_until(num_rounds: int) -> _Totals:
        while targets[0].num_rounds < num_rounds:
            actor = min(sleeps, key=lambda sleeper: sleeper.wake_time(sleeps[sleeper]))
            actor.now = actor.wake_time(sleeps[actor])
            sleeps[actor] = next(processes[actor])
        return _Totals(
            seconds=targets[0].now,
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


def _new_tree(request_id: int) -> DraftTree:
    """Returns the tree of a request whose prefill is done but for the last token. No limit ever stops its growth."""
    return DraftTree(
        request_id,
        max_slots=2 * _CONTEXT_TOKENS,
        num_tokens=_CONTEXT_TOKENS,
        num_uncomputed=1,
        max_depth=_CONTEXT_TOKENS,
    )


def _latency_model(seconds: float, row_seconds: float, kv_seconds: float) -> LatencyModel:
    """`kv_seconds` is the time to load one request's KV."""
    return LatencyModel(seconds, row_seconds, slot_share=kv_seconds / seconds / _CONTEXT_TOKENS)
