"""Measures decode rates, and interleaves contenders so that they are measured under the same conditions."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

_SLICE_SECONDS = 1.0

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Arrival:
    """When the tokens of one streamed answer arrived, by time.perf_counter()."""

    first_time: float
    last_time: float
    num_later_tokens: int  # the tokens after those of the first step


@dataclass(frozen=True)
class Decoded:
    """The tokens and time after the first step, which leaves out the prefill. The field names are JSON keys."""

    tokens: int
    seconds: float

    @classmethod
    def from_arrivals(cls, arrivals: Sequence[Arrival]) -> "Decoded":
        """Combines concurrent answers. The time runs from the earliest first token to the latest last token."""
        span = max(arrival.last_time for arrival in arrivals) - min(arrival.first_time for arrival in arrivals)
        return cls(sum(arrival.num_later_tokens for arrival in arrivals), span)

    @classmethod
    def total(cls, parts: Iterable["Decoded"]) -> "Decoded":
        """Adds up measurements that were made one after another."""
        listed = list(parts)
        return cls(sum(part.tokens for part in listed), sum(part.seconds for part in listed))

    @property
    def rate(self) -> float:
        """Tokens per second."""
        return self.tokens / self.seconds if self.tokens else 0.0


def alternate(runs: Mapping[_Key, Iterator[int]]) -> Iterator[_Key]:
    """Drives all runs to their end in short time slices, so that drift in the machine's speed affects all alike.

    Each run yields its progress, and the run that is furthest behind gets the next slice. After each slice, this
    generator yields the key of the run that had it.
    """
    progress = dict.fromkeys(runs, 0)
    while progress:
        key = min(progress, key=progress.__getitem__)
        slice_end = time.perf_counter() + _SLICE_SECONDS
        for count in runs[key]:
            progress[key] = count
            if len(progress) > 1 and time.perf_counter() >= slice_end:
                break
        else:
            del progress[key]
        yield key
