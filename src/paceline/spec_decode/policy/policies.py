"""The policies that set each round's budget.

A *plain* pass is one that decodes one token for each request and verifies no drafts.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget

_SPEEDUP_DECAY = 0.95
_MAX_WAIT_PASSES = 2  # The target waits for drafts for at most this many plain passes.

# One request's drafts slow the whole batch, and a batch ends with its slowest request. So a request's tokens get more
# weight the further it lags, and a margin on the cost of time leaves out the drafts that would only break even.
_LEAD_SCALE = 5.0
_LEAD_DECAY = 0.98
_MIN_WEIGHT = 0.4
_MAX_SHIFTED_WEIGHT = 2.4  # in all. Only a few requests end a batch, so a large one is weighted almost evenly.
_BATCH_MARGIN = 0.2

# Passes of one width do not show what a narrower pass would cost. So a batch whose speedup is doubtful runs a plain
# pass at intervals.
_DOUBTFUL_SPEEDUP = 1.3
_PLAIN_INTERVAL = 6

# The credit is the time that speculation has saved, in plain passes. The target waits for drafts only while it is
# positive.
_INITIAL_CREDIT = 4.0
_MAX_CREDIT = 8.0
_CREDIT_PER_ROUND = 0.015  # Lets a drafter be tried again. It is the most that a useless one costs in the long run.

# Even with no waiting, it takes the host's time to ask a drafter, which shows beside the short passes of a GPU. So a
# few fruitless rounds without credit are followed by a pause, in which the drafter is not asked at all.
_FRUITLESS_ROUNDS = 3  # A remote drafter's pre-drafts need several rounds in a row to have their chance.
_MAX_ASKING_SHARE = 0.005  # of the time, in the long run
_MAX_PAUSE_STEPS = 128


@dataclass(frozen=True)
class Load:
    """The size of a scheduled step, before any drafts are added."""

    requests: int  # How many requests decode together, now or as soon as their prefill ends.
    rows: int
    spare_rows: int  # How many rows drafts may add.
    slots: int = 0  # How many KV slots the step attends to.
    refresh_slots: int = 0  # How many of those it attends to only because partial verification refreshes.

    @property
    def is_decode_only(self) -> bool:
        """Whether the step has no prefill and no refresh, and so is typical of decoding."""
        return self.rows == self.requests and not self.refresh_slots

    @property
    def decoding(self) -> "Load":
        """The load of the same requests once their prefills and refreshes are done."""
        spare_rows = max(self.spare_rows + self.rows - self.requests, 0)
        return Load(self.requests, self.requests, spare_rows, self.slots - self.refresh_slots)


@dataclass(frozen=True)
class Round:
    """The measurements of one finished step."""

    load: Load
    draft_rows: int  # How many draft tokens were verified.
    accepted: Mapping[int, int]  # How many were accepted, by request id.
    draft_seconds: float  # How long the target spent on getting drafts.
    verify_seconds: float
    was_drafted_ahead: bool = False  # Whether the drafts were made under the budget of `plan_ahead`.


class Policy(Protocol):
    """Decides how much speculation each step gets. It affects speed only, and must not read a clock."""

    acceptance: AcceptanceEstimator  # The caller feeds it every proposed draft, and releases finished requests.

    def skips(self, load: Load) -> bool:
        """Whether a step is to go without the drafter. Called for each step that could have drafts, before `plan`."""

    def plan(self, load: Load) -> Budget:
        """Returns the budget for a step. Called before drafting. It must allow at most `load.spare_rows` rows."""

    def plan_ahead(self, load: Load) -> Budget:
        """Predicts the next result of `plan`, for a drafter that drafts ahead. It changes nothing."""

    def observe(self, round_: Round) -> None:
        """Learns from a step that asked for drafts. Called once its tokens are committed."""


class FixedPolicy:
    """Verifies the likeliest `num_tokens` nodes of each request, whatever they cost, and waits as long as it takes."""

    def __init__(self, num_tokens: int, latency_model: LatencyModel) -> None:
        self.acceptance = AcceptanceEstimator()
        self._num_tokens = num_tokens
        self._latency_model = latency_model

    def skips(self, load: Load) -> bool:
        return False

    def plan(self, load: Load) -> Budget:
        max_rows = min(self._num_tokens * load.requests, load.spare_rows)
        pass_seconds = self._latency_model.curve(load.rows + np.arange(max_rows + 1), load.slots, load.requests)
        return Budget(
            row_costs=np.zeros(len(pass_seconds)),
            max_tokens_per_request=self._num_tokens,
            tokens_per_second=0.0,
            wait_seconds=math.inf,
            acceptance=self.acceptance,
            pass_seconds=pass_seconds,
            plain_seconds=self._latency_model.seconds(load.requests, load.slots - load.refresh_slots, load.requests),
        )

    def plan_ahead(self, load: Load) -> Budget:
        return self.plan(load)

    def observe(self, round_: Round) -> None:
        load = round_.load
        self._latency_model.observe(load.rows + round_.draft_rows, round_.verify_seconds, load.slots, load.requests)


@dataclass
class _Speedup:
    """Decaying sums over recent rounds, whose ratio is the speedup over plain decoding."""

    tokens: float = 4.0  # Tokens gained per request.
    passes: float = 4.0  # Time taken, in plain passes.


class _Pause:
    """Spaces out the rounds of a drafter that has no credit, by what they cost."""

    def __init__(self) -> None:
        self._wasted_passes: list[float] = []  # of each fruitless round since the last pause
        self._num_steps_left = 0
        self._num_requests = 0

    def covers(self, load: Load) -> bool:
        """Counts a step. New requests must be shown to the drafter, and a much smaller batch may gain from it."""
        if 2 * load.requests <= self._num_requests:
            self._num_steps_left = 0
        if not self._num_steps_left or not load.is_decode_only:
            return False
        self._num_steps_left -= 1
        return True

    def observe(self, load: Load, wasted_passes: float) -> None:
        self._wasted_passes = [*self._wasted_passes, wasted_passes] if wasted_passes > 0 else []
        if len(self._wasted_passes) == _FRUITLESS_ROUNDS:
            # With the median, one stall of the host causes no pause.
            num_steps = int(_FRUITLESS_ROUNDS * (statistics.median(self._wasted_passes) / _MAX_ASKING_SHARE - 1))
            self._num_steps_left = min(max(num_steps, 0), _MAX_PAUSE_STEPS)
            self._num_requests = load.requests
            self._wasted_passes = []


class AdaptivePolicy:
    """Maximizes tokens per second.

    A second costs the tokens that a batch of this size has lately generated in a second. A draft token is verified if
    its acceptance probability exceeds the cost of the time that its row adds.
    """

    def __init__(self, latency_model: LatencyModel, max_tokens_per_request: int = 16) -> None:
        self.acceptance = AcceptanceEstimator()
        self._latency_model = latency_model
        self._max_tokens_per_request = max_tokens_per_request
        self._speedups: dict[int, _Speedup] = {}  # By the number of requests.
        self._credit = _INITIAL_CREDIT
        self._pause = _Pause()
        self._num_rounds = 0
        self._leads: dict[int, float] = {}  # How many more tokens each request has lately gained than the batch's mean.

    def skips(self, load: Load) -> bool:
        if not self._pause.covers(load):
            return False
        self._credit += _CREDIT_PER_ROUND
        return True

    def plan(self, load: Load) -> Budget:
        budget = self.plan_ahead(load)
        self._num_rounds += 1
        return budget

    def plan_ahead(self, load: Load) -> Budget:
        curve = self._latency_model.curve
        draft_rows = np.arange(min(self._max_tokens_per_request * load.requests, load.spare_rows) + 1)
        decode_seconds = curve(load.requests + draft_rows, load.slots - load.refresh_slots, load.requests)
        pass_seconds = (
            decode_seconds if load.is_decode_only else curve(load.rows + draft_rows, load.slots, load.requests)
        )
        plain_seconds = float(decode_seconds[0])
        speedup = self._speedups.get(load.requests, _Speedup())
        tokens_per_second = load.requests / plain_seconds * max(1.0, speedup.tokens / speedup.passes)

        is_doubtful = load.requests > 1 and speedup.tokens < _DOUBTFUL_SPEEDUP * speedup.passes
        if is_doubtful and (self._num_rounds + 1) % _PLAIN_INTERVAL == 0:
            row_costs = np.zeros(1)
            wait_seconds = 0.0
            weights = {}
        else:
            tokens_per_second *= 1 + _BATCH_MARGIN * (1 - 1 / load.requests)
            extra_seconds = pass_seconds - pass_seconds[0] if load.refresh_slots else decode_seconds - plain_seconds
            row_costs = tokens_per_second * extra_seconds
            wait_seconds = _MAX_WAIT_PASSES * plain_seconds if self._credit > 0 else 0.0
            weights = self._weights()
        return Budget(
            row_costs=row_costs,
            max_tokens_per_request=self._max_tokens_per_request,
            tokens_per_second=tokens_per_second,
            wait_seconds=wait_seconds,
            acceptance=self.acceptance,
            weights=weights,
            pass_seconds=pass_seconds,
            plain_seconds=plain_seconds,
        )

    def observe(self, round_: Round) -> None:
        load = round_.load
        num_rows = load.rows + round_.draft_rows
        self._latency_model.observe(num_rows, round_.verify_seconds, load.slots, load.requests)
        if not load.is_decode_only:
            return
        plain_seconds = self._latency_model.seconds(load.rows, load.slots, load.requests)
        # Drafting time is capped: far past the deadline, the drafter was prefilling, which later rounds profit from.
        # Without credit it is not charged at all. Nothing was waited for then, and on a fast model the planning alone
        # would use up _CREDIT_PER_ROUND. Drafting ahead began while there was credit, so it is always charged.
        is_charged = self._credit > 0 or round_.was_drafted_ahead
        draft_passes = min(round_.draft_seconds / plain_seconds, 2 * _MAX_WAIT_PASSES) if is_charged else 0.0
        passes = self._latency_model.seconds(num_rows, load.slots, load.requests) / plain_seconds + draft_passes
        mean_accepted = sum(round_.accepted.values()) / load.requests
        self._leads = {
            request_id: self._leads.get(request_id, 0.0) * _LEAD_DECAY + num_accepted - mean_accepted
            for request_id, num_accepted in round_.accepted.items()
        }
        tokens = 1 + mean_accepted
        if self._credit <= 0:
            self._pause.observe(load, passes + round_.draft_seconds / plain_seconds - tokens)
        speedup = self._speedups.setdefault(load.requests, _Speedup())
        speedup.tokens = speedup.tokens * _SPEEDUP_DECAY + tokens
        speedup.passes = speedup.passes * _SPEEDUP_DECAY + passes
        self._credit = min(max(self._credit + tokens - passes + _CREDIT_PER_ROUND, -_MAX_CREDIT), _MAX_CREDIT)

    def _weights(self) -> dict[int, float]:
        """Returns a weight for each request. The one that lags most has the highest, and the mean is 1."""
        min_lead = min(self._leads.values(), default=0.0)
        priorities = {request_id: math.exp((min_lead - lead) / _LEAD_SCALE) for request_id, lead in self._leads.items()}
        min_weight = max(_MIN_WEIGHT, 1 - _MAX_SHIFTED_WEIGHT / max(len(priorities), 1))
        scale = (1 - min_weight) * len(priorities) / max(sum(priorities.values()), 1.0)
        return {request_id: min_weight + priority * scale for request_id, priority in priorities.items()}
