"""Chooses how many tokens deferred verification holds back between two refreshes.

Every token still attends to the whole cache once, so holding saves reading KV and not arithmetic. It costs a second
pass through the weights for each token, and all the work that follows a token that has drifted.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paceline.config import MAX_HELD_TOKENS
from paceline.kv_cache.partial.deferred_view import HoldQuestion
from paceline.runner.latency_model import LatencyModel

_HOLDS = np.arange(4, MAX_HELD_TOKENS + 1, 4)
_MIN_GAIN = 1.1  # The prediction leaves out retrieval, and held tokens reach the client later and in bursts.
_LEARNING_RATE = 0.1
_MIN_FULL_ROUNDS = 24  # that are measured before any token is held, since the first ones yield less
# The prediction is scaled by how much of it has come true. That starts at all of it, with the weight of so many tokens,
# and returns there slowly, so that holding is tried again.
_PRIOR_TOKENS = 200
_DECAY_PER_STEP = 0.998
# Drift is measured only while tokens are held, so the first guess is a hopeful one. An offloaded request holds tokens
# at any drift, and starts from a typical one.
_HOPED_DRIFT = 0.01
_TYPICAL_DRIFT = 0.04
_PRIOR_CHECKS = 50  # the weight of a guess, in tokens


class DecodeStep(NamedTuple):
    """A measured step in which no request was in prefill."""

    num_requests: int
    num_rows: int
    num_slots: int
    num_streamed_slots: int  # those that were fetched from the offload store
    num_tokens: int
    num_held_tokens: int  # those of them that await a refresh
    drafting_seconds: float
    verifying_seconds: float
    confirms: bool  # whether it verified any held tokens
    mean_round: tuple[float, float] | None  # the rows and the tokens of a request that did not, if there was one
    checks: tuple[int, int] = (0, 0)  # the held tokens that it found to have drifted, and all that it checked


class _MeanRound:
    """A request's rows and tokens in a step, and the step's seconds of drafting."""

    def __init__(self) -> None:
        self.values = np.array([1.0, 1.0, 0.0])
        self.count = 0

    def add(self, rows: float, tokens: float, drafting_seconds: float) -> None:
        self.count += 1
        self.values += max(1 / self.count, _LEARNING_RATE) * (np.array([rows, tokens, drafting_seconds]) - self.values)


class HoldPolicy:
    """Predicts the rate of a batch whose requests are all like the one that asks, and refresh in the same step.

    In a real batch they refresh in different steps, and their chains take rows from the others' drafts.
    """

    def __init__(self, new_latency_model: Callable[[], LatencyModel | None]) -> None:
        """The model must be the policy's own. That of the drafting policy takes streaming for a part of every pass."""
        self._new_latency_model = new_latency_model
        self._latency_model: LatencyModel | None = None
        self._num_requests = 1
        # Rows cost little beside a whole context, so a full step has larger trees and gives more tokens.
        self._full_round, self._partial_round = _MeanRound(), _MeanRound()
        self._full_round_requests = 1  # the batch that its measurement began with
        self._stream_seconds: float | None = None  # for one slot
        self._predicted_rate = 0.0  # of one request, under the last hold that was chosen
        self._outcome = np.zeros(2)  # decaying sums of the tokens that were confirmed, and of those that were promised
        self._pending = np.zeros(2)  # the same for the steps since the last confirmation
        self._checks = np.zeros(2)  # decaying sums of `DecodeStep.checks`

    def choose(self, question: HoldQuestion) -> int:
        """Returns 0 if full verification is the faster."""
        model = self._latency_model = self._latency_model or self._new_latency_model()
        if model is None:
            return 0
        batch, full, partial = self._num_requests, self._full_round, self._partial_round
        if full.count < _MIN_FULL_ROUNDS:
            if not question.is_offloaded:  # Streaming makes full steps too slow to be worth measuring.
                return 0
            full = partial if partial.count else full
        streaming = batch * question.num_slots * (self._stream_seconds or 0) * question.is_offloaded
        rows, tokens, drafting = full.values
        full_rate = tokens / (
            drafting + model.seconds(round(batch * rows), batch * question.num_slots, batch) + streaming
        )
        rows, tokens, drafting = (partial if partial.count else full).values
        partial_step = drafting + model.seconds(round(batch * rows), batch * question.num_partial_slots, batch)
        num_steps = np.ceil(_HOLDS / tokens)
        refresh_rows = 1 + np.rint(num_steps * tokens).astype(np.int64)
        refresh = model.curve(batch * refresh_rows, batch * question.num_slots, batch) + streaming
        drift = self._drift(question)
        rates = (1 - (1 - drift) ** refresh_rows) / drift / (num_steps * partial_step + refresh)
        fulfilled = (self._outcome[0] + _PRIOR_TOKENS) / (self._outcome[1] + _PRIOR_TOKENS)
        if rates.max() * min(fulfilled, 1) <= _MIN_GAIN * full_rate:
            return 0
        self._predicted_rate = rates.max()
        return int(_HOLDS[rates.argmax()])

    def observe(self, step: DecodeStep) -> None:
        if (model := self._latency_model) is None:
            return
        self._num_requests = step.num_requests
        self._checks = self._checks * _DECAY_PER_STEP + step.checks
        self._compare_with_prediction(step)
        if not self._full_round_requests / 2 < step.num_requests < self._full_round_requests * 2:
            self._full_round, self._full_round_requests = _MeanRound(), step.num_requests
        if step.mean_round:
            mean = self._partial_round if step.num_held_tokens else self._full_round
            mean.add(*step.mean_round, step.drafting_seconds)
        if step.num_streamed_slots:
            excess = step.verifying_seconds - model.seconds(step.num_rows, step.num_slots, step.num_requests)
            seconds = max(excess, 0) / step.num_streamed_slots
            before = seconds if self._stream_seconds is None else self._stream_seconds
            self._stream_seconds = before + _LEARNING_RATE * (seconds - before)
        else:
            model.observe(step.num_rows, step.verifying_seconds, step.num_slots, step.num_requests)

    def _drift(self, question: HoldQuestion) -> float:
        """A request's drift is taken to be that of recent requests, until its own checks say otherwise."""
        drift = _TYPICAL_DRIFT if question.is_offloaded else _HOPED_DRIFT
        own = question.checks.num_drifted_tokens, question.checks.num_checked_tokens
        for num_drifted, num_checked in self._checks.tolist(), own:
            drift = (num_drifted + drift * _PRIOR_CHECKS) / (num_checked + _PRIOR_CHECKS)
        return drift

    def _compare_with_prediction(self, step: DecodeStep) -> None:
        self._outcome *= _DECAY_PER_STEP
        if step.num_held_tokens or step.confirms:
            seconds = step.drafting_seconds + step.verifying_seconds
            self._pending += step.num_tokens - step.num_held_tokens, self._predicted_rate * seconds * step.num_requests
        if step.confirms:
            self._outcome += self._pending
            self._pending[:] = 0
