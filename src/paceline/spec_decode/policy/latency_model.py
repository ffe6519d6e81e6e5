"""Predicts the time of a forward pass from its number of rows and the KV that it attends to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.backends.segments import Segment

_KNEE = 8  # The exponent of the smooth maximum. The higher it is, the sharper the turn from memory- to compute-bound.
_PROBE_ROWS = 16  # One page, which every KV cache has.
_LEARNING_RATE = 0.15
_MAX_LOG_ERROR = 0.4  # Errors are clipped to this, so that one stall moves the model little.

_Rows = TypeVar("_Rows", float, NDArray[np.float64])


@dataclass
class LatencyModel:
    """A roofline model: a pass takes about the longer of loading the weights and multiplying every row by them.

    Attention adds a second roofline. A request's KV is loaded once for all of its rows, so a long context makes draft
    rows more expensive only when their arithmetic takes longer than that load.

    The times follow the measured passes, because they vary with the machine's other work. In every method,
    `num_slots` is the number of KV slots that the pass attends to, summed over its requests.
    """

    floor_seconds: float  # The time to load the weights, and so the time of the shortest pass.
    row_seconds: float  # The time to multiply one row by the weights.
    slot_share: float = 0.0  # The bytes of one token's KV, divided by the bytes of the weights.
    slot_row_seconds: float = 0.0  # The arithmetic time of one row attending to one token.

    @classmethod
    def measure(cls, time_pass: Callable[[int], float], slot_share: float = 0.0, slot_row_seconds: float = 0.0) -> Self:
        """Fits a model to a narrow and a wide pass. `time_pass` runs a given number of rows and returns the seconds."""
        floor_seconds = min(time_pass(1) for _ in range(2))
        wide_seconds = min(time_pass(_PROBE_ROWS) for _ in range(2))
        # If even the wide pass is memory-bound, all that is known is that a row costs little.
        compute_seconds = max(wide_seconds**_KNEE - floor_seconds**_KNEE, (floor_seconds / 2) ** _KNEE) ** (1 / _KNEE)
        return cls(floor_seconds, compute_seconds / _PROBE_ROWS, slot_share, slot_row_seconds)

    def seconds(self, num_rows: int, num_slots: int = 0, num_requests: int = 1) -> float:
        return self._linear_seconds(float(num_rows)) + self._attention_seconds(num_rows / num_requests, num_slots)

    def curve(self, num_rows: int, max_extra_rows: int, num_slots: int, num_requests: int = 1) -> NDArray[np.float64]:
        """Returns an array whose entry n is the time of a pass with `num_rows` + n rows."""
        counts = np.arange(num_rows, num_rows + max_extra_rows + 1, dtype=np.float64)
        return self._linear_seconds(counts) + self._attention_seconds(counts / num_requests, num_slots)

    def rows_within(self, seconds: float) -> int:
        """Returns the most rows that a pass can compute in this time at a short context. That may be 0."""
        spare = max(seconds, 0.0) ** _KNEE - self.floor_seconds**_KNEE
        return int(max(spare, 0.0) ** (1 / _KNEE) / self.row_seconds)

    def observe(self, num_rows: int, seconds: float, num_slots: int = 0, num_requests: int = 1) -> None:
        """Moves the model towards a measured pass. Each time is corrected in proportion to its share of that pass."""
        rows_per_request = num_rows / num_requests
        linear = self._linear_seconds(float(num_rows))
        attention = self._attention_seconds(rows_per_request, num_slots)
        predicted = linear + attention
        log_error = math.log(max(seconds, 1e-9) / predicted)
        correction = _LEARNING_RATE * min(max(log_error, -_MAX_LOG_ERROR), _MAX_LOG_ERROR)
        row_share = (num_rows * self.row_seconds / linear) ** _KNEE * linear / predicted
        slot_row_share = attention and (rows_per_request * num_slots * self.slot_row_seconds / attention) ** _KNEE
        slot_row_share *= attention / predicted
        self.floor_seconds *= math.exp(correction * (1 - row_share - slot_row_share))
        self.row_seconds *= math.exp(correction * row_share)
        self.slot_row_seconds *= math.exp(correction * slot_row_share)

    def observe_pass(self, segments: Sequence[Segment], seconds: float) -> None:
        num_rows = sum(len(segment.token_ids) for segment in segments)
        num_slots = sum(segment.seq_len for segment in segments)
        self.observe(num_rows, seconds, num_slots, len(segments))

    def _linear_seconds(self, num_rows: _Rows) -> _Rows:
        return _roofline(self.floor_seconds, num_rows * self.row_seconds)

    def _attention_seconds(self, rows_per_request: _Rows, num_slots: int) -> _Rows:
        return num_slots * _roofline(self.slot_share * self.floor_seconds, rows_per_request * self.slot_row_seconds)


def _roofline(memory_seconds: float, compute_seconds: _Rows) -> _Rows:
    """Returns a smooth maximum of the two times."""
    seconds: _Rows = (memory_seconds**_KNEE + compute_seconds**_KNEE) ** (1 / _KNEE)
    return seconds
