"""Chooses how many tokens deferred verification holds back between two refreshes.

Every token still attends to the whole cache once, so holding saves reading KV and not arithmetic. It costs a second
pass through the weights for each token, and all the work that follows a token that has drifted.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paceline.config import MAX_HELD_TOKENS
from paceline.kv_cache.partial.deferred_view import HoldQuestion
from paceline.spec_decode.policy.latency_model import LatencyModel

_HOLDS = np.arange(4, MAX_HELD_TOKENS + 1, 4)
_MIN_GAIN = 1.1  # The prediction leaves out retrieval, and held tokens reach the client later and in bursts.
_LEARNING_RATE = 0.1
# The prediction is scaled by how much of it has come true. That starts at all of it, with the weight of so many tokens,
# and returns there slowly, so that holding is tried again.
_PRIOR_TOKENS = 200
_DECAY_PER_STEP = 0.998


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


class HoldPolicy:
    """Predicts the rate of a batch whose requests are all like the one that asks, and refresh in the same step.

    In a real batch they refresh in different steps, and their chains take rows from the others' drafts.
    """

    def __init__(self, new_latency_model: Callable[[], LatencyModel | None]) -> None:
        """The model must be the policy's own. That of the drafting policy takes streaming for a part of every pass."""
        self._new_latency_model = new_latency_model
        self._latency_model: LatencyModel | None = None
        self._num_requests = 1
        self._round = np.array([1.0, 1.0, 0.0])  # a request's rows and tokens in a step, and the seconds of drafting
        self._stream_seconds: float | None = None  # for one slot
        self._predicted_rate = 0.0  # of one request, under the last hold that was chosen
        self._num_pending_tokens = 0.0  # that it promises for the steps since the last confirmation
        self._outcome = np.zeros(2)  # decaying sums of the tokens that were confirmed, and of those that were promised

    def choose(self, question: HoldQuestion) -> int:
        """Returns 0 if full verification is the faster."""
        model = self._latency_model = self._latency_model or self._new_latency_model()
        if model is None:
            return 0
        batch, (rows, tokens, drafting) = self._num_requests, self._round
        streaming = batch * question.num_slots * (self._stream_seconds or 0) * question.is_offloaded
        full_step, partial_step = (
            drafting + model.seconds(round(batch * rows), batch * num_slots, batch)
            for num_slots in (question.num_slots, question.num_partial_slots)
        )
        num_steps = np.ceil(_HOLDS / tokens)
        refresh_rows = 1 + np.rint(num_steps * tokens).astype(np.int64)
        refresh = model.curve(batch * refresh_rows, batch * question.num_slots, batch) + streaming
        confirmed = (1 - (1 - question.drift) ** refresh_rows) / question.drift
        rates = confirmed / (num_steps * partial_step + refresh)
        fulfilled = (self._outcome[0] + _PRIOR_TOKENS) / (self._outcome[1] + _PRIOR_TOKENS)
        if rates.max() * min(fulfilled, 1) <= _MIN_GAIN * tokens / (full_step + streaming):
            return 0
        self._predicted_rate = rates.max()
        return int(_HOLDS[rates.argmax()])

    def observe(self, step: DecodeStep) -> None:
        if (model := self._latency_model) is None:
            return
        self._num_requests = step.num_requests
        self._compare_with_prediction(step)
        if step.mean_round:
            self._round += _LEARNING_RATE * (np.array([*step.mean_round, step.drafting_seconds]) - self._round)
        if step.num_streamed_slots:
            excess = step.verifying_seconds - model.seconds(step.num_rows, step.num_slots, step.num_requests)
            seconds = max(excess, 0) / step.num_streamed_slots
            before = seconds if self._stream_seconds is None else self._stream_seconds
            self._stream_seconds = before + _LEARNING_RATE * (seconds - before)
        else:
            model.observe(step.num_rows, step.verifying_seconds, step.num_slots, step.num_requests)

    def _compare_with_prediction(self, step: DecodeStep) -> None:
        self._outcome *= _DECAY_PER_STEP
        if step.num_held_tokens or step.confirms:
            seconds = step.drafting_seconds + step.verifying_seconds
            self._num_pending_tokens += self._predicted_rate * seconds * step.num_requests
        if step.confirms:
            self._outcome += step.num_tokens - step.num_held_tokens, self._num_pending_tokens
            self._num_pending_tokens = 0.0
