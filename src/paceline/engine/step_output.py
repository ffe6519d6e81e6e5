"""What the engine tells its caller after each step. It has tokens, and no text."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.sampling.logprobs import TokenLogprob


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
    details: Mapping[int, RowDetails]  # by row

    def __len__(self) -> int:
        return len(self.request_ids)

    @property
    def num_tokens(self) -> int:
        return int(np.count_nonzero(self.tokens >= 0))
