"""The policies that set each round's budget.

A *plain* pass is one that decodes one token for each request and verifies no drafts.
"""

import math
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paceline.backends.segments import Floats, Ints
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.account import Account
from paceline.spec_decode.policy.budget import Budget

_ROUNDS_PER_PLAN = 8  # Until then, a step that is like the last gets the same budget.
_MIN_TOKENS_PER_REQUEST = 16
_MAX_TOKENS_IN_ALL = 1024  # Each request's limit is its share of these, since it must have KV slots for as many.
_SPEEDUP_DECAY = 0.95
_MAX_WAIT_PASSES = 2  # The target waits for drafts for at most this many plain passes.

# One request's drafts slow the whole batch, and a batch ends with its slowest request. So a request's tokens get more
# weight the further it lags, and a margin on the cost of time leaves out the drafts that would only break even.
_LEAD_SCALE = 5.0
_LEAD_DECAY = 0.98
_MIN_WEIGHT = 0.4
_MAX_SHIFTED_WEIGHT = 2.4  # in all. Only a few requests end a batch, so a large one is weighted almost evenly.
_BATCH_MARGIN = 0.2

# Only a plain pass shows what drafting is up against. It comes the less often the more it loses.
_MIN_PLAIN_INTERVAL = 8
_PLAIN_INTERVAL_PER_SPEEDUP = 200
# The host's share of a plain round shows only while the drafters rest, so they do that early on.
_FIRST_REST, _MIN_RESTS, _MAX_RESTS = 6, 2, 5
_MAX_SLOWDOWN = 3  # A pass that exceeds its prediction by more has been stalled, as by recording a graph.


class Load(NamedTuple):
    """The size of a scheduled step, before any drafts are added."""

    requests: int  # How many requests decode together, now or as soon as their prefill ends.
    rows: int
    spare_rows: int  # How many rows drafts may add.
    slots: int = 0  # How many KV slots the step attends to.
    refresh_slots: int = 0  # How many of those it attends to only because partial verification refreshes.
    goes_on: bool = False  # Whether the work that takes rows besides decoding goes on in the next step.

    @property
    def is_decode_only(self) -> bool:
        """Whether the step has no prefill and no refresh."""
        return self.rows == self.requests and not self.refresh_slots

    @property
    def is_typical(self) -> bool:
        """Whether it also shares its pass with no other work."""
        return self.is_decode_only and not self.goes_on

    def decoding(self, requests: int) -> "Load":
        """The load that is expected of the next step, in which this many requests decode."""
        spare_rows = self.spare_rows if self.goes_on else max(self.spare_rows + self.rows - requests, 0)
        return Load(requests, requests, spare_rows, self.slots - self.refresh_slots)


class Measurement(NamedTuple):
    """A finished round that was drafted for."""

    load: Load
    draft_rows: int  # How many rows the pass had for draft tokens.
    seats: Ints
    accepted: Ints  # How many draft tokens each seat accepted.
    draft_seconds: float  # How long the target spent on getting drafts.
    verify_seconds: float
    round_seconds: float  # From the end of the round before, with all of the host's time.
    was_waited_for: bool  # Whether the drafts' budget had any `wait_seconds`.
    has_prefilled: bool = False  # Whether a drafter has caught up with a text.


class Policy(ABC):
    """Decides how much speculation each step gets. It affects speed only, and must not read a clock."""

    def __init__(self, latency_model: LatencyModel, num_seats: int, max_tokens_per_request: int = 16) -> None:
        self.acceptance = AcceptanceEstimator(num_seats)  # The caller feeds it every round's candidates.
        self._latency_model = latency_model
        self._max_tokens = max_tokens_per_request
        self._weights = np.ones(num_seats)  # Every budget has this very array.
        self._num_rounds = 0
        self._budgets: dict[object, Budget] = {}  # Making one takes longer than the rest of a small round.

    def skips(self, last_load: Load) -> bool:
        """Counts a step, and says whether it is to go without the drafters."""
        self._num_rounds += 1
        if not self._num_rounds % _ROUNDS_PER_PLAN:
            self._budgets.clear()
        return False

    def plan(self, load: Load) -> Budget:
        """Returns a budget of at most `load.spare_rows` rows.

        A step drafts on the budget of the load that it expects, and chooses its nodes on that of the load that it gets.
        """
        shift = max(load.slots.bit_length() - 3, 0)
        key = *load[:3], shift, load.slots >> shift, load.refresh_slots >> shift, self._terms(load)
        if (budget := self._budgets.get(key)) is None:
            budget = self._budgets[key] = self._plan(load)
        return budget

    def observe(self, measurement: Measurement) -> None:
        load, num_rows = measurement.load, measurement.load.rows + measurement.draft_rows
        if load.is_decode_only:  # A prefill has other kernels, and its rows are not spread evenly.
            self._latency_model.observe(num_rows, measurement.verify_seconds, load.slots, load.requests)

    def observe_rest(self, load: Load, verify_seconds: float, round_seconds: float) -> None:
        """Takes a round that was skipped."""
        return

    def release(self, seat: int) -> None:
        """Forgets what was learned of the seat's request."""
        self.acceptance.release(seat)

    def _terms(self, load: Load) -> object:
        """What else a budget depends on."""
        return None

    @abstractmethod
    def _plan(self, load: Load) -> Budget: ...


class FixedPolicy(Policy):
    """Verifies as many of each request's likeliest nodes as it may, whatever they cost, and waits for them."""

    def _plan(self, load: Load) -> Budget:
        max_rows = min(self._max_tokens * load.requests, load.spare_rows)
        pass_seconds = self._latency_model.curve(load.rows + np.arange(max_rows + 1), load.slots, load.requests)
        return Budget(
            row_costs=np.zeros(len(pass_seconds)),
            max_tokens_per_request=self._max_tokens,
            tokens_per_second=0.0,
            wait_seconds=math.inf,
            acceptance=self.acceptance,
            weights=self._weights,
            pass_seconds=pass_seconds,
            plain_seconds=self._latency_model.seconds(load.requests, load.slots - load.refresh_slots, load.requests),
        )


class _Record:
    """What has been measured of batches of about one size."""

    def __init__(self) -> None:
        self.waiting = Account(allowance=0.01, stake=1.5)  # for the rounds that give the drafters time
        self.asking = Account(allowance=0.005, stake=0.5)  # for those that take only what is at hand, as by lookup
        self.tokens = self.passes = 4.0  # Decaying sums of each request's tokens, and of the time in plain rounds.
        self.pass_scale = 1.0  # A plain pass's measured time, over its predicted time.
        self.host_seconds: deque[float] = deque(maxlen=_MAX_RESTS)  # That plain rounds took besides their pass.
        self.num_rounds = self.last_plain_round = 0

    def observe_plain_pass(self, scale: float) -> None:
        self.pass_scale *= math.sqrt(min(max(scale / self.pass_scale, 0.5), 1.5))
        self.last_plain_round = self.num_rounds


class AdaptivePolicy(Policy):
    """Maximizes tokens per second.

    A second costs the tokens that a batch of this size has lately generated in a second. A draft token is verified if
    its acceptance probability exceeds the cost of the time that its row adds. That time is a prediction, so whether
    to draft at all goes by the measured time of whole rounds.
    """

    def __init__(self, latency_model: LatencyModel, num_seats: int, max_tokens_per_request: int = 16) -> None:
        super().__init__(latency_model, num_seats, max_tokens_per_request)
        self._first_model = replace(latency_model)  # Relates like loads. Wide passes do not move it.
        self._records: defaultdict[int, _Record] = defaultdict(_Record)  # By the bits in the number of requests.
        self._is_plain = False  # Whether this step is to measure a plain pass.
        self._leads = np.zeros(num_seats)  # How many more tokens each request has lately gained than the batch's mean.

    def skips(self, last_load: Load) -> bool:
        super().skips(last_load)
        record = self._records[last_load.requests.bit_length()]
        record.num_rounds += 1
        speedup, age = max(record.tokens / record.passes, 1), record.num_rounds - record.last_plain_round
        is_typical = last_load.is_typical
        self._is_plain = is_typical and age > _MIN_PLAIN_INTERVAL + _PLAIN_INTERVAL_PER_SPEEDUP * (speedup - 1)
        if self._is_plain:
            record.last_plain_round = record.num_rounds
        lacks_rests = is_typical and record.num_rounds > _FIRST_REST and len(record.host_seconds) < _MIN_RESTS
        return lacks_rests or not (record.waiting.is_open or record.asking.is_open)

    def observe(self, measurement: Measurement) -> None:
        super().observe(measurement)
        load, draft_rows, seats, accepted, draft_seconds, verify_seconds, seconds, was_waited_for, _ = measurement
        record, model = self._records[load.requests.bit_length()], self._latency_model
        plain = self._first_model.seconds(load.requests, load.slots - load.refresh_slots, load.requests)
        predicted = model.seconds(load.rows + draft_rows, load.slots, load.requests)
        mean_accepted = sum(accepted.tolist()) / load.requests
        if load.is_typical:
            if draft_rows:  # The model would blame a slow wide pass on what every pass takes, and not on its rows.
                model.observe(load.rows, min(plain * record.pass_scale, verify_seconds), load.slots, load.requests)
            else:
                record.observe_plain_pass(verify_seconds / plain)
            host = statistics.median(record.host_seconds or [max(seconds - draft_seconds - verify_seconds, 0)])
            plain = host + (min(plain * record.pass_scale, verify_seconds) if draft_rows else verify_seconds)
            passes = min(seconds, host + draft_seconds + _MAX_SLOWDOWN * predicted) / plain
            self._weigh(seats, accepted - mean_accepted)
        else:  # No plain round is like this one, so the cost of its draft rows can only be predicted.
            row_seconds = predicted - model.seconds(load.rows, load.slots, load.requests)
            passes = 1 + (draft_seconds + row_seconds) / (plain := plain * record.pass_scale)
        invested = max(draft_seconds / plain - (0 if measurement.has_prefilled else _MAX_WAIT_PASSES), 0)
        passes = max(passes - invested, min(passes, 1))
        if load.is_typical:
            record.tokens = record.tokens * _SPEEDUP_DECAY + 1 + mean_accepted
            record.passes = record.passes * _SPEEDUP_DECAY + passes
        saved = 1 + mean_accepted - passes
        if was_waited_for:
            record.waiting.add(saved, invested)
            record.asking.add()
        else:
            record.waiting.add(max(saved, 0) / 4)  # If drafts that are at hand pay, those that take time may too.
            record.asking.add(saved)

    def observe_rest(self, load: Load, verify_seconds: float, round_seconds: float) -> None:
        record = self._records[load.requests.bit_length()]
        record.waiting.add()
        record.asking.add()
        if load.is_typical:
            record.observe_plain_pass(verify_seconds / self._first_model.seconds(load.rows, load.slots, load.requests))
            record.host_seconds.append(max(round_seconds - verify_seconds, 0))

    def release(self, seat: int) -> None:
        super().release(seat)
        self._leads[seat], self._weights[seat] = 0, 1

    def _terms(self, load: Load) -> object:
        return self._is_plain, self._records[load.requests.bit_length()].waiting.is_open

    def _plan(self, load: Load) -> Budget:
        curve, record = self._latency_model.curve, self._records[load.requests.bit_length()]
        max_tokens = min(self._max_tokens, max(_MAX_TOKENS_IN_ALL // load.requests, _MIN_TOKENS_PER_REQUEST))
        draft_rows = np.arange(min(max_tokens * load.requests, load.spare_rows) + 1)
        decode_seconds = curve(load.requests + draft_rows, load.slots - load.refresh_slots, load.requests)
        pass_seconds = (
            decode_seconds if load.is_decode_only else curve(load.rows + draft_rows, load.slots, load.requests)
        )
        plain_seconds = float(decode_seconds[0])
        tokens_per_second = load.requests / plain_seconds * max(1.0, record.tokens / record.passes)
        tokens_per_second *= 1 + _BATCH_MARGIN * (1 - 1 / load.requests)
        extra_seconds = pass_seconds - pass_seconds[0] if load.refresh_slots else decode_seconds - plain_seconds
        return Budget(
            row_costs=np.zeros(1) if self._is_plain else tokens_per_second * extra_seconds,
            max_tokens_per_request=max_tokens,
            tokens_per_second=tokens_per_second,
            wait_seconds=_MAX_WAIT_PASSES * plain_seconds * (record.waiting.is_open and not self._is_plain),
            acceptance=self.acceptance,
            weights=self._weights,
            pass_seconds=pass_seconds,
            plain_seconds=plain_seconds,
        )

    def _weigh(self, seats: Ints, new_leads: Floats) -> None:
        """The request that lags most gets the highest weight, and the mean is 1."""
        if len(seats) == 1:
            self._weights[seats[0]] = 1
            return
        leads = self._leads[seats] = self._leads[seats] * _LEAD_DECAY + new_leads
        priorities = np.exp((leads.min() - leads) / _LEAD_SCALE)
        min_weight = max(_MIN_WEIGHT, 1 - _MAX_SHIFTED_WEIGHT / len(seats))
        self._weights[seats] = min_weight + priorities * ((1 - min_weight) * len(seats) / priorities.sum())
