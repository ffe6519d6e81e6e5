"""Measures drift: how often a partial step chose a token that the full model would not have chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import add


@dataclass(frozen=True)
class PartialMetrics:
    """Counts of partial verification. A token of a partial step is checked if a refresh computes it again."""

    num_partial_steps: int = 0
    num_refreshes: int = 0
    num_checked_tokens: int = 0
    num_drifted_tokens: int = 0

    @property
    def drift(self) -> float | None:
        """The share of the checked tokens that the full model would have chosen differently, if any were checked."""
        return self.num_drifted_tokens / self.num_checked_tokens if self.num_checked_tokens else None

    def __add__(self, other: "PartialMetrics") -> "PartialMetrics":
        return PartialMetrics(*map(add, vars(self).values(), vars(other).values()))


def partial_figures(counts: PartialMetrics) -> dict[str, float | None]:
    """The counts and the drift, as HTTP responses and batch results give them."""
    return {**vars(counts), "drift": counts.drift}


class DriftTracker:
    """Remembers a request's unchecked tokens, until a step has exact logits for them.

    The noise is keyed by position, so sampling again gives another token only if the logits differ enough to matter.
    """

    def __init__(self) -> None:
        self.metrics = PartialMetrics()
        self._unchecked: dict[int, bytes] = {}  # as in `KvSelection.rechecks`

    def first_unchecked(self, default: int) -> int:
        return min(self._unchecked, default=default)

    def remember(self, first_position: int, masks: Sequence[bytes]) -> None:
        self._unchecked.update(enumerate(masks, first_position))

    def unchecked_before(self, end: int) -> dict[int, bytes]:
        return {position: mask for position, mask in self._unchecked.items() if position < end}

    def check(self, rechecks: Mapping[int, bytes], samples: Sequence[int], tokens: Sequence[int]) -> None:
        """Compares the samples from exact logits with the tokens that the request has."""
        num_drifted = 0
        for position, sample in zip(rechecks, samples, strict=True):
            del self._unchecked[position]
            num_drifted += sample != tokens[position + 1]
        self.metrics += PartialMetrics(num_checked_tokens=len(rechecks), num_drifted_tokens=num_drifted)
