"""Chooses between a view of the KV cache and full verification, and how many tokens deferred verification holds.

Every token still attends to the whole cache once, so a view saves reading KV and not arithmetic. It costs a second pass
through the weights for each token, and with holding also all the work that follows a token that has drifted.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paceline.config import MAX_HELD_TOKENS
from paceline.kv_cache.partial.protocol import ViewQuestion
from paceline.runner.latency_model import LatencyModel
from paceline.spec_decode.policy.account import Account

_MIN_GAIN = 1.06  # of a view, which changes the text or delays it, and whose smaller trees show only slowly
_LEARNING_RATE = 0.1
_FULL_ROUNDS = 6  # that are measured at a time
_FIRST_VIEW_ROUNDS, _VIEW_ROUNDS = 8, 600  # before that; the second is times the view's speedup
_PRIOR_ROUNDS = 48  # A few full rounds say little about their tokens. So many are taken to give what the view's do.
_MAX_SLOWDOWN = 3  # A round that takes longer than so many of its kind has been stalled.

_HOLDS = np.arange(4, MAX_HELD_TOKENS - 4, 4)  # A refresh confirms no more, and the last round overshoots.
_MIN_PREDICTED_GAIN = 1.1  # The prediction leaves out retrieval and the host.
_ROUNDS_BEFORE_HOLDING = 24  # The first ones yield less.
_ROUNDS_PER_PREDICTION = 8
# Drift is measured only while tokens are held, so the first guess is a hopeful one. An offloaded request holds tokens
# at any drift, and starts from a typical one.
_HOPED_DRIFT, _TYPICAL_DRIFT = 0.01, 0.04
_PRIOR_CHECKS = 50  # the weight of a guess, in tokens
_CHECKS_DECAY = 0.998


class DecodeStep(NamedTuple):
    """A measured step in which no request was in prefill."""

    num_requests: int
    num_rows: int
    num_slots: int
    num_full_slots: int  # that it would have attended to with no view
    num_streamed_slots: int  # those that were fetched from the offload store
    num_tokens: int
    num_held_tokens: int  # those of them that await a refresh
    drafting_seconds: float
    verifying_seconds: float
    seconds: float  # from the end of the step before
    has_view: bool  # whether it did anything but full verification
    confirms: bool  # whether it verified any held tokens
    mean_round: tuple[float, float] | None  # the rows and the tokens of a request that did not, if there was one
    checks: tuple[int, int] = (0, 0)  # the held tokens that it found to have drifted, and all that it checked


class _MeanRound:
    """A request's rows and tokens in a step, the step's seconds of drafting, and its time in plain passes."""

    def __init__(self) -> None:
        self.values = np.array([1.0, 1.0, 0.0, 1.0])
        self.count = 0

    def add(self, *values: float) -> None:
        self.count += 1
        self.values += max(1 / self.count, _LEARNING_RATE) * (values - self.values)


class _Record:
    """What has been measured of batches of about one size and length."""

    def __init__(self) -> None:
        self.account = Account(allowance=0.01, stake=1.5)
        self.full, self.view = _MeanRound(), _MeanRound()
        self.num_view_rounds_left, self.num_full_rounds_left = _FIRST_VIEW_ROUNDS, _FULL_ROUNDS
        self._unsettled = np.zeros(4)  # rounds, their tokens, the tokens that were emitted, and the time

    def observe(self, step: DecodeStep, passes: float) -> None:
        mean = self.view if step.has_view else self.full
        passes = min(passes, _MAX_SLOWDOWN * mean.values[3]) if mean.count else passes
        if step.mean_round:
            mean.add(*step.mean_round, step.drafting_seconds, passes)
        if not step.has_view:
            self.account.add()
            self.num_full_rounds_left -= 1
            if not self.num_full_rounds_left:
                speedup = max(self.full.values[3] / self.view.values[3], 1) if self.view.count else 1
                self.num_view_rounds_left, self.num_full_rounds_left = round(_VIEW_ROUNDS * speedup), _FULL_ROUNDS
            return
        self.num_view_rounds_left -= 1
        tokens = step.mean_round[1] * step.num_requests if step.mean_round else 0
        self._unsettled += bool(tokens), tokens, step.num_tokens - step.num_held_tokens, passes
        if self.full.count and self._unsettled[1] and (step.confirms or not step.num_held_tokens):
            rounds, tokens, emitted, passes = self._unsettled.tolist()
            weight = min(self.full.count, 2 / _LEARNING_RATE) * step.num_requests
            full_tokens = (self.full.values[1] / self.view.values[1] * weight + _PRIOR_ROUNDS) / (
                weight + _PRIOR_ROUNDS
            )
            self.account.add(rounds * emitted / tokens / full_tokens / _MIN_GAIN - passes / self.full.values[3])
        if step.confirms or not step.num_held_tokens:
            self._unsettled[:] = 0


class ViewPolicy:
    """Allows views while the batch is measured to be faster with them. Now and then it measures full steps again."""

    def __init__(self, new_latency_model: Callable[[], LatencyModel | None]) -> None:
        """The model must be the policy's own. That of the drafting policy takes streaming for a part of every pass."""
        self._new_latency_model = new_latency_model
        self._models: tuple[LatencyModel, LatencyModel] | None = None  # one learns, and one relates like loads
        self._records: defaultdict[tuple[int, int], _Record] = defaultdict(_Record)
        self._record = _Record()  # of the last step
        self._num_requests = 1
        self._num_steps = 0
        self._holds: dict[ViewQuestion, int] = {}  # the latest predictions
        self._stream_seconds: float | None = None  # for one slot
        self._checks = np.zeros(2)  # decaying sums of `DecodeStep.checks`

    @property
    def is_in_use(self) -> bool:
        """Whether a request has asked, so that steps are worth observing."""
        return self._models is not None

    def choose(self, question: ViewQuestion) -> int:
        """Returns the tokens until the next refresh, or 0 for full verification."""
        if not self._models and (model := self._new_latency_model()):
            self._models = model, replace(model)
        is_allowed = question.is_offloaded or (self._record.account.is_open and self._record.num_view_rounds_left > 0)
        if not (is_allowed and self._models) or question.interval:
            return question.interval * is_allowed
        if (hold := self._holds.get(question)) is None:
            hold = self._holds[question] = self._best_hold(question, self._models[0])
        return hold

    def observe(self, step: DecodeStep) -> None:
        if not self._models:
            return
        (model, first_model), count = self._models, step.num_requests
        self._num_requests, self._num_steps = count, self._num_steps + 1
        if not self._num_steps % _ROUNDS_PER_PREDICTION:
            self._holds.clear()
        self._checks = self._checks * _CHECKS_DECAY + step.checks
        self._record = self._records[count.bit_length(), (step.num_full_slots // count).bit_length()]
        self._record.observe(step, step.seconds / first_model.seconds(count, step.num_full_slots, count))
        if step.num_streamed_slots:
            excess = step.verifying_seconds - model.seconds(step.num_rows, step.num_slots, count)
            seconds = max(excess, 0) / step.num_streamed_slots
            before = seconds if self._stream_seconds is None else self._stream_seconds
            self._stream_seconds = before + _LEARNING_RATE * (seconds - before)
        else:
            model.observe(step.num_rows, step.verifying_seconds, step.num_slots, count)

    def _best_hold(self, question: ViewQuestion, model: LatencyModel) -> int:
        """Predicts for a batch whose requests are all like the one that asks, and refresh in the same step."""
        batch, full, partial = self._num_requests, self._record.full, self._record.view
        if full.count < _ROUNDS_BEFORE_HOLDING:
            if not question.is_offloaded:  # Streaming makes full steps too slow to be worth measuring.
                return 0
            full = partial if partial.count else full
        streaming = batch * question.num_slots * (self._stream_seconds or 0) * question.is_offloaded
        rows, tokens, drafting, _ = full.values
        full_step = drafting + model.seconds(round(batch * rows), batch * question.num_slots, batch) + streaming
        min_rate = _MIN_PREDICTED_GAIN * tokens / full_step
        rows, tokens, drafting, _ = (partial if partial.count else full).values
        partial_step = drafting + model.seconds(round(batch * rows), batch * question.num_partial_slots, batch)
        num_steps = np.ceil(_HOLDS / tokens)
        refresh_rows = 1 + np.rint(num_steps * tokens).astype(np.int64)
        refresh = model.curve(batch * refresh_rows, batch * question.num_slots, batch) + streaming
        drift = self._drift(question)
        rates = (1 - (1 - drift) ** refresh_rows) / drift / (num_steps * partial_step + refresh)
        return int(_HOLDS[rates.argmax()]) if rates.max() > min_rate or question.is_offloaded else 0

    def _drift(self, question: ViewQuestion) -> float:
        """A request's drift is taken to be that of recent requests, until its own checks say otherwise."""
        drift = _TYPICAL_DRIFT if question.is_offloaded else _HOPED_DRIFT
        own = question.checks.num_drifted_tokens, question.checks.num_checked_tokens
        for num_drifted, num_checked in self._checks.tolist(), own:
            drift = (num_drifted + drift * _PRIOR_CHECKS) / (num_checked + _PRIOR_CHECKS)
        return drift
