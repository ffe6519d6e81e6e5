"""How much to draft and to verify. Pure logic over measurements, with no clock, so a simulator can drive it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.tree import TokenTree

_MAX_TOKENS_EACH = 16
_MEMORY = 0.95
_PATIENCE_PASSES = 2
# One request's drafts slow the whole batch, and a batch ends with its slowest. So tokens count for more the further
# a request lags, and drafts that would only break even are left out.
_LEAD_SCALE, _LEAD_MEMORY, _MIN_WEIGHT = 5.0, 0.98, 0.4
_BATCH_MARGIN = 0.2
# Passes of one width cannot tell what a narrower one would cost, so a batch that gains little runs plain now and then.
_DOUBTFUL_GAIN, _PLAIN_INTERVAL = 1.3, 6
# Waiting for drafts is paid from an account of the time that drafts have saved, counted in plain passes.
_OPENING_CREDIT, _MAX_CREDIT = 4.0, 8.0
_ALLOWANCE = 0.02  # added each round: the most that a useless drafter costs in the long run


@dataclass(frozen=True)
class Load:
    requests: int  # that decode together, now or as soon as their prompts are read
    rows: int  # in this step, before drafts
    spare_rows: int
    slots: int = 0  # of KV that the step reads
    refresh_slots: int = 0  # of those, the ones that only a refresh reads

    @property
    def is_usual(self) -> bool:
        """It neither reads a prompt nor refreshes, so it shows what decoding is like."""
        return self.rows == self.requests and not self.refresh_slots


@dataclass(frozen=True)
class Round:
    load: Load
    draft_rows: int
    accepted: Mapping[int, int]  # by request
    draft_seconds: float
    verify_seconds: float


class Policy(Protocol):
    acceptance: AcceptanceEstimator

    def plan(self, load: Load) -> Budget: ...

    def observe(self, round_: Round) -> None: ...


class FixedPolicy:
    """Verifies each request's likeliest `tokens`, whatever they cost."""

    def __init__(self, tokens: int, latency_model: LatencyModel) -> None:
        self.acceptance = AcceptanceEstimator()
        self._tokens = tokens
        self._latency_model = latency_model

    def plan(self, load: Load) -> Budget:
        most_rows = min(self._tokens * load.requests, load.spare_rows)
        seconds = self._latency_model.curve(load.rows, most_rows, load.slots, load.requests)
        plain = self._latency_model.seconds(load.requests, load.slots - load.refresh_slots, load.requests)
        return Budget(np.zeros(len(seconds)), self._tokens, 0.0, math.inf, self.acceptance, {}, seconds, plain)

    def observe(self, round_: Round) -> None:
        load = round_.load
        self._latency_model.observe(load.rows + round_.draft_rows, round_.verify_seconds, load.slots, load.requests)


@dataclass
class _Yield:
    """Tokens for each request, and time in plain passes, summed over recent rounds."""

    tokens: float = 4.0
    passes: float = 4.0


class AdaptivePolicy:
    """Maximizes tokens a second: time is priced at the rate that this many requests have lately reached, and a
    draft token is worth its chance of acceptance.
    """

    def __init__(self, latency_model: LatencyModel) -> None:
        self.acceptance = AcceptanceEstimator()
        self._latency_model = latency_model
        self._yields: dict[int, _Yield] = {}
        self._credit = _OPENING_CREDIT
        self._rounds = 0
        self._leads: dict[int, float] = {}  # tokens gained lately, beyond the batch's mean

    def plan(self, load: Load) -> Budget:
        most_rows = min(_MAX_TOKENS_EACH * load.requests, load.spare_rows)
        seconds = self._latency_model.curve(load.requests, most_rows, load.slots - load.refresh_slots, load.requests)
        this_step = (
            seconds if load.is_usual else self._latency_model.curve(load.rows, most_rows, load.slots, load.requests)
        )
        recent = self._yields.get(load.requests, _Yield())
        rate = load.requests / seconds[0] * max(1.0, recent.tokens / recent.passes)
        self._rounds += 1
        if load.requests > 1 and recent.tokens < _DOUBTFUL_GAIN * recent.passes and self._rounds % _PLAIN_INTERVAL == 0:
            return Budget(np.zeros(1), _MAX_TOKENS_EACH, rate, 0.0, self.acceptance, {}, this_step, seconds[0])
        rate *= 1 + _BATCH_MARGIN * (1 - 1 / load.requests)
        wait = _PATIENCE_PASSES * seconds[0] if self._credit > 0 else 0.0
        prices = rate * (this_step - this_step[0] if load.refresh_slots else seconds - seconds[0])
        return Budget(prices, _MAX_TOKENS_EACH, rate, wait, self.acceptance, self._weights(), this_step, seconds[0])

    def observe(self, round_: Round) -> None:
        load = round_.load
        self._latency_model.observe(load.rows + round_.draft_rows, round_.verify_seconds, load.slots, load.requests)
        if not load.is_usual:
            return
        plain = self._latency_model.seconds(load.rows, load.slots, load.requests)
        # Far past the deadline, a drafter was catching up on a prompt: an investment, not this round's cost.
        # With no credit nothing was waited for, and on a fast model the planning alone would eat the allowance.
        drafting = min(round_.draft_seconds / plain, 2 * _PATIENCE_PASSES) if self._credit > 0 else 0.0
        passes = (
            self._latency_model.seconds(load.rows + round_.draft_rows, load.slots, load.requests) / plain + drafting
        )
        gained = sum(round_.accepted.values()) / load.requests
        self._leads = {
            request_id: self._leads.get(request_id, 0.0) * _LEAD_MEMORY + accepted - gained
            for request_id, accepted in round_.accepted.items()
        }
        tokens = 1 + gained
        recent = self._yields.setdefault(load.requests, _Yield())
        recent.tokens = recent.tokens * _MEMORY + tokens
        recent.passes = recent.passes * _MEMORY + passes
        self._credit = min(max(self._credit + tokens - passes + _ALLOWANCE, -_MAX_CREDIT), _MAX_CREDIT)

    def _weights(self) -> dict[int, float]:
        last = min(self._leads.values(), default=0.0)
        needs = {request_id: math.exp((last - lead) / _LEAD_SCALE) for request_id, lead in self._leads.items()}
        spare = (1 - _MIN_WEIGHT) * len(needs) / max(sum(needs.values()), 1.0)  # so that the mean is 1
        return {request_id: _MIN_WEIGHT + need * spare for request_id, need in needs.items()}


def choose_drafts(proposed: Mapping[int, TokenTree], depths: Mapping[int, int], budget: Budget) -> dict[int, TokenTree]:
    """Spends the batch's rows on the likeliest nodes of all requests, as far as they pay."""
    candidates: list[tuple[float, int, int]] = []
    for request_id, tree in proposed.items():
        nodes = zip(budget.expected_gain(request_id, tree), tree.depths(), strict=True)
        allowed = [
            (-accept_prob, request_id, index)
            for index, (accept_prob, depth) in enumerate(nodes)
            if depth <= depths[request_id]
        ]
        candidates += sorted(allowed)[: budget.max_tokens_each]
    candidates.sort()
    count = int(budget.gains(np.array([-candidate[0] for candidate in candidates])).argmax())
    chosen: dict[int, list[int]] = {}
    for _, request_id, index in candidates[:count]:
        chosen.setdefault(request_id, []).append(index)
    return {request_id: proposed[request_id].select(indices) for request_id, indices in chosen.items()}
