"""What a forward pass costs, by its rows and the KV that it reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.backends.protocol import Segment

_KNEE = 8  # how sharply memory time gives way to arithmetic time
_PROBE_ROWS = 16  # one page, which every cache has
_LEARNING_RATE = 0.15
_LARGEST_ERROR = 0.4  # in log terms, so that one stall moves little

_Rows = TypeVar("_Rows", float, NDArray[np.float64])


@dataclass
class LatencyModel:
    """A roofline: a pass takes about the longer of reading the weights and of multiplying every row by them.

    Attention comes on top, with a roofline of its own: a request's KV is read once for all its rows, so it makes
    draft rows dearer only once their arithmetic outlasts that.
    The times follow the measured passes, since they drift with the machine's other work.
    """

    floor_seconds: float
    row_seconds: float
    slot_share: float = 0.0  # one token's KV over the weights, in bytes
    slot_row_seconds: float = 0.0  # of one row's attending to one token

    @classmethod
    def measure(cls, time_pass: Callable[[int], float], slot_share: float = 0.0, slot_row_seconds: float = 0.0) -> Self:
        floor, wide = (min(time_pass(count) for _ in range(2)) for count in (1, _PROBE_ROWS))
        # If even the wide pass is bound by memory, all that is known is that a row costs little.
        row = max(wide**_KNEE - floor**_KNEE, (floor / 2) ** _KNEE) ** (1 / _KNEE) / _PROBE_ROWS
        return cls(floor, row, slot_share, slot_row_seconds)

    def seconds(self, rows: int, slots: int = 0, requests: int = 1) -> float:
        return self._weights(float(rows)) + self._attention(rows / requests, slots)

    def curve(self, rows: int, more: int, slots: int, requests: int = 1) -> NDArray[np.float64]:
        """Seconds for `rows`, `rows` + 1, ... `rows` + `more`."""
        counts = np.arange(rows, rows + more + 1, dtype=np.float64)
        return self._weights(counts) + self._attention(counts / requests, slots)

    def rows_within(self, seconds: float) -> int:
        """The most rows that a pass of this long can have at a short context, which may be none."""
        spare = max(seconds, 0.0) ** _KNEE - self.floor_seconds**_KNEE
        return int(max(spare, 0.0) ** (1 / _KNEE) / self.row_seconds)

    def observe(self, rows: int, seconds: float, slots: int = 0, requests: int = 1) -> None:
        """Each time takes the blame for the error by its share of the pass."""
        weights, attention = self._weights(float(rows)), self._attention(rows / requests, slots)
        predicted = weights + attention
        step = _LEARNING_RATE * min(max(math.log(max(seconds, 1e-9) / predicted), -_LARGEST_ERROR), _LARGEST_ERROR)
        row_share = (rows * self.row_seconds / weights) ** _KNEE * weights / predicted
        slot_row_share = attention and (rows / requests * slots * self.slot_row_seconds / attention) ** _KNEE
        slot_row_share *= attention / predicted
        self.floor_seconds *= math.exp(step * (1 - row_share - slot_row_share))
        self.row_seconds *= math.exp(step * row_share)
        self.slot_row_seconds *= math.exp(step * slot_row_share)

    def observe_pass(self, segments: Sequence[Segment], seconds: float) -> None:
        rows, slots = sum(len(part.token_ids) for part in segments), sum(part.seq_len for part in segments)
        self.observe(rows, seconds, slots, len(segments))

    def _weights(self, rows: _Rows) -> _Rows:
        return _roofline(self.floor_seconds, rows * self.row_seconds)

    def _attention(self, rows_each: _Rows, slots: int) -> _Rows:
        return slots * _roofline(self.slot_share * self.floor_seconds, rows_each * self.slot_row_seconds)


def _roofline(memory_seconds: float, arithmetic_seconds: _Rows) -> _Rows:
    seconds: _Rows = (memory_seconds**_KNEE + arithmetic_seconds**_KNEE) ** (1 / _KNEE)
    return seconds
