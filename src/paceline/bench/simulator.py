"""Targets and one drafter on a virtual clock.

The decisions are the production code's: the policy, the mode controller, and the drafter's agenda with its tree
growth. What is made up is the models: a pass is a time, and a text is a series of odds.
"""

import math
import random
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from paceline.backends.protocol import Ranking
from paceline.bench.remote_setup import Latencies
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.forecast import Forecast
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.policies import AdaptivePolicy, FixedPolicy, Load, Policy, Round, choose_drafts
from paceline.spec_decode.policy.predraft import Branches, Outlook
from paceline.spec_decode.remote.client.modes import REPAIR_SHARE, ModeController
from paceline.spec_decode.remote.server.scheduler import DraftScheduler, Job, rows_of, slots_of
from paceline.spec_decode.tree import TokenTree

# The shape of the odds. The runners-up share what the first choice leaves as they do for SmolLM2's 135M and 1.7B.
_RUNNERS_UP = (0.38, 0.17, 0.1)
_SURENESS = 2.0  # the lower, the more of the drafter's guesses are near certain or near hopeless
_STRETCH_TOKENS, _EVENNESS = 16, 8.0  # texts have easy and hard stretches
_CONTEXT = 10**9  # slots; so many that KV time stays the same while a text grows
_WARM_UP_ROUNDS = 12


@dataclass(frozen=True)
class Scenario:
    latencies: Latencies
    requests: int  # on each target
    targets: int = 1
    mode: str = "hybrid"
    fanout: int = 0
    draft_tokens: int | None = None


class Outcome(NamedTuple):
    tokens_per_second: float  # of one target
    accepted_length: float
    survival: float | None
    parallel_share: float | None
    drafter_busy_share: float


class _Text:
    """A token is the rank that the drafter gives it."""

    def __init__(self, acceptance: float, dice: random.Random) -> None:
        self.length = 0
        self._acceptance = acceptance
        self._dice = dice
        self._places: list[tuple[Ranking, int]] = []

    def at(self, position: int) -> tuple[Ranking, int]:
        """The drafter's odds, and the target's token."""
        while len(self._places) <= position:
            ease = self._draw(self._acceptance, _EVENNESS)
            for _ in range(_STRETCH_TOKENS):
                first = self._draw(ease, _SURENESS)
                odds = [first, *(min(first, share * (1 - first)) for share in _RUNNERS_UP)]
                (token,) = self._dice.choices(range(len(odds) + 1), [*odds, 1 - sum(odds)])
                self._places.append((list(enumerate(odds)), token))
        return self._places[position]

    def verify(self, draft: TokenTree) -> list[int]:
        future = [self.at(self.length + step)[1] for step in range(len(draft) + 1)]
        tokens = future[: len(draft.follow(future)) + 1]
        self.length += len(tokens)
        return tokens

    def _draw(self, mean: float, concentration: float) -> float:
        mean = min(max(mean, 0.001), 0.999)
        return self._dice.betavariate(mean * concentration, (1 - mean) * concentration)


class _Sleep(NamedTuple):
    until: float
    listens: bool = False  # a message ends it sooner


@dataclass(eq=False)
class _Actor:
    now: float = 0.0
    inbox: deque[tuple[float, Any]] = field(default_factory=deque)

    def mail(self) -> Iterator[Any]:
        while self.inbox and self.inbox[0][0] <= self.now:
            yield self.inbox.popleft()[1]

    def wake_time(self, sleep: _Sleep) -> float:
        return max(self.now, min(sleep.until, self.inbox[0][0]) if sleep.listens and self.inbox else sleep.until)


class _Order(NamedTuple):
    target: "_Target"
    round: int
    new_tokens: list[list[int]]
    verifying: dict[int, TokenTree] | None  # None for a repair
    budget: Budget
    seconds: float


class _Reply(NamedTuple):
    round: int
    branches: dict[int, Branches]
    arrived: float


class _Drafter(_Actor):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.busy_seconds = 0.0
        self._scenario = scenario
        given = scenario.latencies
        self._cost = _cost(given.draft_seconds, given.draft_row_seconds, given.draft_kv_seconds)
        self._agenda: DraftScheduler[_Target] = DraftScheduler(self._cost)
        self._held: dict[_Target, tuple[list[DraftTree], AcceptanceEstimator, Forecast]] = {}

    def run(self) -> Iterator[_Sleep]:
        while True:
            for order in self.mail():
                self._agenda.jobs[order.target] = self._take(order)
            plan = self._agenda.plan(self.now)
            arrival = self.now + self._scenario.latencies.round_trip_seconds / 2
            for target, job in plan.replies.items():
                target.inbox.append((arrival, _Reply(job.round, job.branches(), arrival)))
            if not plan.leaves:
                yield _Sleep(math.inf, listens=True)
                continue
            seconds = self._cost.seconds(rows_of(plan.all_leaves), slots_of(plan.all_leaves))
            self.busy_seconds += seconds
            yield _Sleep(self.now + seconds)
            for target, leaves in plan.leaves.items():
                job = self._agenda.jobs[target]
                job.passes += 1
                for _, draft_tree, node in leaves:
                    position = draft_tree.length - _CONTEXT + len(draft_tree.tree.path_tokens(node))
                    children = draft_tree.expand(node, target.texts[draft_tree.request_id].at(position)[0])
                    job.forecast.record(job.budget.acceptance, draft_tree.request_id, children)

    def _take(self, order: _Order) -> Job:
        if order.target not in self._held:
            trees = [DraftTree(key, 2 * _CONTEXT, _CONTEXT, 1, _CONTEXT) for key in range(self._scenario.requests)]
            self._held[order.target] = trees, AcceptanceEstimator(), Forecast()
        trees, acceptance, forecast = self._held[order.target]
        for draft_tree, tokens in zip(trees, order.new_tokens, strict=True):
            acceptance.observe(draft_tree.request_id, draft_tree.tree, tokens)
            draft_tree.advance(tokens)
        outlooks, fanout = None, self._scenario.fanout
        if (verifying := order.verifying) is not None:
            places = [draft_tree.add_hints(verifying.get(draft_tree.request_id, TokenTree())) for draft_tree in trees]
            outlooks = [Outlook(*pair, acceptance, fanout) for pair in zip(trees, places, strict=True) if fanout]
        budget = replace(order.budget, acceptance=acceptance)
        return Job(order.round, trees, budget, forecast, self.now, order.seconds, outlooks)


class _Target(_Actor):
    def __init__(self, scenario: Scenario, drafter: _Drafter, dice: random.Random) -> None:
        super().__init__()
        given, tokens = scenario.latencies, scenario.draft_tokens
        self.texts = [_Text(given.acceptance, random.Random(dice.random())) for _ in range(scenario.requests)]
        self.modes = ModeController(scenario.mode)
        self.rounds = self.tokens = self.survived = self.asked = 0
        self._scenario = scenario
        self._drafter = drafter
        self._cost = _cost(given.verify_seconds, given.verify_row_seconds, given.verify_kv_seconds)
        self._policy: Policy = (
            AdaptivePolicy(replace(self._cost)) if tokens is None else FixedPolicy(tokens, replace(self._cost))
        )
        self._unsent: list[list[int]] = [[] for _ in self.texts]
        self._round, self._ordered_at = 0, 0.0
        self._reply: _Reply | None = None
        self._is_outstanding = False

    def run(self) -> Iterator[_Sleep]:
        count = len(self.texts)
        load, prices = Load(count, count, 16 * count, count * _CONTEXT), None
        while True:
            started, budget = self.now, self._policy.plan(load)
            self.modes.begin_round(count, budget.step_seconds, is_adaptive=budget.tokens_per_second > 0)
            may_draft = len(budget.row_prices) > 1
            prices = budget if may_draft else prices
            proposed = (yield from self._gather(budget)) if may_draft and self.modes.is_drafting else {}
            chosen = choose_drafts(proposed, dict.fromkeys(proposed, _CONTEXT), budget)
            rows, waited = sum(map(len, chosen.values())), self.now - started
            self._is_outstanding = False
            if prices and self.modes.is_drafting:
                self._order(chosen, prices, budget.step_seconds(rows))
            seconds = self._cost.seconds(count + rows, load.slots)
            yield _Sleep(self.now + seconds)

            committed = [text.verify(chosen.get(key, TokenTree())) for key, text in enumerate(self.texts)]
            for key, tokens in enumerate(committed):
                self._unsent[key] += tokens
                self._policy.acceptance.observe(key, proposed.get(key, TokenTree()), tokens)
            accepted = {key: len(tokens) - 1 for key, tokens in enumerate(committed)}
            self._policy.observe(Round(load, rows, accepted, waited, seconds))
            if proposed:
                self.modes.observe_gain(1 + sum(accepted.values()) / len(proposed), rows / len(proposed))
            self.rounds, self.tokens = self.rounds + 1, self.tokens + sum(map(len, committed))

    def _gather(self, budget: Budget) -> Generator[_Sleep, None, dict[int, TokenTree]]:
        deadline = self.now + budget.wait_seconds
        drafts: dict[int, TokenTree] = {}
        if self._scenario.fanout and self._is_outstanding:
            first = yield from self._await_reply(self.now)
            if first is None and self.modes.awaits_late_predrafts():
                first = yield from self._await_reply(deadline)
            if first is not None:
                self.modes.observe_ahead(first - self._ordered_at)
            drafts = self._drafts()
            self.survived, self.asked = self.survived + len(drafts), self.asked + len(self.texts)
        rollback_ratio = 1 - len(drafts) / len(self.texts)
        if self.modes.choose(rollback_ratio) == "ordinary" and rollback_ratio and self.now < deadline:
            self._order(None, budget, REPAIR_SHARE * budget.wait_seconds)
            yield from self._await_reply(deadline)
            self.modes.observe_repair(self.now - self._ordered_at)
            drafts |= self._drafts()
        return drafts

    def _order(self, verifying: dict[int, TokenTree] | None, budget: Budget, seconds: float) -> None:
        trip = self._scenario.latencies.round_trip_seconds
        self._round, self._ordered_at, self._reply, self._is_outstanding = self._round + 1, self.now, None, True
        order = _Order(self, self._round, self._unsent, verifying, budget, max(seconds - trip, 0.0))
        self._drafter.inbox.append((self.now + trip / 2, order))
        self._unsent = [[] for _ in self.texts]

    def _await_reply(self, deadline: float) -> Generator[_Sleep, None, float | None]:
        """When the first reply to the outstanding order came, if one did."""
        while not (replies := [reply for reply in self.mail() if reply.round == self._round]) and self.now < deadline:
            yield _Sleep(deadline, listens=True)
        self._reply = replies[-1] if replies else None
        return replies[0].arrived if replies else None

    def _drafts(self) -> dict[int, TokenTree]:
        branches = self._reply.branches.items() if self._reply else ()
        return {key: tree for key, own in branches if (tree := own.get(tuple(self._unsent[key])))}


def simulate(scenario: Scenario, rounds: int, seed: int = 0) -> Outcome:
    """Measures the first target's `rounds` rounds, after a few in which the estimates settle."""
    drafter, dice = _Drafter(scenario), random.Random(seed)
    targets = [_Target(scenario, drafter, dice) for _ in range(scenario.targets)]
    processes: dict[_Actor, Iterator[_Sleep]] = {drafter: drafter.run(), **{one: one.run() for one in targets}}
    sleeps = {actor: _Sleep(dice.random() * scenario.latencies.verify_seconds) for actor in processes}

    def totals_at(goal: int) -> list[float]:
        while targets[0].rounds < goal:
            actor = min(sleeps, key=lambda one: one.wake_time(sleeps[one]))
            actor.now = actor.wake_time(sleeps[actor])
            sleeps[actor] = next(processes[actor])
        each = [(one.tokens, one.rounds, one.survived, one.asked, *one.modes.rounds.values()) for one in targets]
        return [targets[0].now, drafter.busy_seconds, *map(sum, zip(*each, strict=True))]

    before, after = totals_at(_WARM_UP_ROUNDS), totals_at(_WARM_UP_ROUNDS + rounds)
    seconds, busy, tokens, steps, survived, asked, ordinary, parallel = (
        b - a for a, b in zip(before, after, strict=True)
    )
    return Outcome(
        tokens / seconds / scenario.targets,
        tokens / steps / scenario.requests,
        survived / asked if asked else None,
        parallel / (ordinary + parallel) if ordinary + parallel else None,
        min(busy / seconds, 1.0),
    )


def _cost(seconds: float, row_seconds: float, kv_seconds: float) -> LatencyModel:
    return LatencyModel(seconds, row_seconds, kv_seconds / seconds / _CONTEXT)
