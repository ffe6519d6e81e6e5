"""Log-probabilities of the model's raw distribution, before temperature, filters and penalties."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.backends.sampling import Logprobs


@dataclass(frozen=True)
class TokenLogprob:
    """The log-probability of one token, and of the most likely tokens at its position."""

    token_id: int
    logprob: float
    top: dict[int, float]  # log-probabilities by token id, the most likely first
    rank: int  # 1 if this is the most likely token


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def token_logprobs(scored: Logprobs, token_ids: Sequence[int], nums_top: Sequence[int]) -> list[TokenLogprob]:
    """Unpacks a back end's result. Each row keeps only as many of the most likely tokens as its request asked for."""
    order = np.lexsort((scored.top_tokens, -scored.top_logprobs))
    top_tokens = np.take_along_axis(scored.top_tokens, order, 1).tolist()
    top_logprobs = np.take_along_axis(scored.top_logprobs, order, 1).tolist()
    tops = [
        dict(zip(tokens[:num_top], logprobs, strict=False))
        for tokens, logprobs, num_top in zip(top_tokens, top_logprobs, nums_top, strict=True)
    ]
    return list(map(TokenLogprob, token_ids, scored.logprobs.tolist(), tops, scored.ranks.tolist()))
