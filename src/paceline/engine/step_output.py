"""What the engine tells its caller after each step. It has tokens, and no text."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.backends.rounds.tree import Source
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.sampling.logprobs import TokenLogprob

DrafterSources = Mapping[str, Sequence[Source]]  # the sources of each drafter's tokens, by the name that users see

_NO_ROWS = np.empty((0, 1), np.int64)


class RoundTimes(NamedTuple):
    """What a round took, and what it is estimated to have spared. An engine with no drafter leaves them at 0."""

    seconds: float = 0.0
    # With no drafter, a request's tokens would have taken `plain_seconds` each, and `other_seconds` once.
    plain_seconds: float = 0.0
    other_seconds: float = 0.0  # for the prefills and refreshes that shared the pass


_NO_TIMES = RoundTimes()


@dataclass(slots=True)
class RowDetails:
    """What only a few rows of a step have. None means that the step has no news of that."""

    logprobs: list[TokenLogprob] | None = None  # of the row's tokens
    prompt_logprobs: list[TokenLogprob] | None = None
    cached_tokens: int | None = None
    partial: PartialMetrics | None = None  # running totals
    is_partial: bool = False  # whether the tokens were verified against only a part of the KV cache
    is_held: bool = False  # whether the tokens wait for a refresh, so that the row has only its draft to count
    num_predicted_tokens: int | None = None  # the verified draft tokens that came from the request's prediction
    drafters: DrafterSources | None = None  # of the request's tokens after this row
    error: str | None = None  # why the request has failed, after the row's tokens
    is_engines_fault: bool = False  # whether it may succeed if it is sent again


@dataclass(slots=True)
class StepOutput:
    """Has a row for each request that was due a token, and then one for each that the engine has failed.

    A request with no tokens to write, or whose tokens are held, has a row of padding. The engine has already removed a
    request that has reached its limit or an end token, or has failed. The caller finds the first two from the tokens.
    """

    request_ids: NDArray[np.integer]
    tokens: NDArray[np.integer]  # [rows, width], padded with NO_TOKEN
    sources: NDArray[np.integer]  # the same shape: the `Source` of each accepted draft token, and otherwise 0
    num_draft_tokens: NDArray[np.integer]  # the size of the tree that was verified
    details: dict[int, RowDetails]  # by row
    times: RoundTimes = _NO_TIMES

    @classmethod
    def empty(cls) -> "StepOutput":
        return cls(_NO_ROWS[:, 0], _NO_ROWS, _NO_ROWS, _NO_ROWS[:, 0], {})

    def without(self, rows: Set[int]) -> "StepOutput":
        if not rows:
            return self
        kept = np.delete(np.arange(len(self)), list(rows))
        details = {new: self.details[old] for new, old in enumerate(kept.tolist()) if old in self.details}
        arrays = self.request_ids[kept], self.tokens[kept], self.sources[kept], self.num_draft_tokens[kept]
        return StepOutput(*arrays, details, self.times)

    def with_failures(self, failures: Mapping[int, RowDetails]) -> "StepOutput":
        """Adds a row for each request, by id, that the engine has dropped through no fault of the request's."""
        if not failures:
            return self
        more_rows = (0, len(failures))
        return StepOutput(
            np.append(self.request_ids, list(failures)),
            np.pad(self.tokens, (more_rows, (0, 0)), constant_values=-1),
            np.pad(self.sources, (more_rows, (0, 0))),
            np.pad(self.num_draft_tokens, more_rows),
            {**self.details, **dict(enumerate(failures.values(), len(self)))},
            self.times,
        )

    def __len__(self) -> int:
        return len(self.request_ids)
