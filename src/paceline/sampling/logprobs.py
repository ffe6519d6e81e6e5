"""Log-probabilities of the model's raw distribution, before temperature, filters and penalties."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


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


def token_logprob(logits: NDArray[np.float32], token: int, num_top: int) -> TokenLogprob:
    """Scores `token`, and the `num_top` most likely tokens, under one row of logits."""
    max_logit = logits.max()
    normalizer = float(max_logit) + math.log(np.exp(logits - max_logit).sum(dtype=np.float64))
    num_top = min(num_top, len(logits))
    top_ids = np.argpartition(logits, -num_top)[-num_top:].tolist() if num_top else []
    top_ids.sort(key=lambda token_id: (-logits[token_id], token_id))
    return TokenLogprob(
        token_id=token,
        logprob=float(logits[token]) - normalizer,
        top={token_id: float(logits[token_id]) - normalizer for token_id in top_ids},
        rank=int((logits > logits[token]).sum()) + 1,
    )
