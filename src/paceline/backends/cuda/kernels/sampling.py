"""Adds the keyed Gumbel noise of backends/noise.py to logits."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024


def noisy_scores(logits: Tensor, vocab_size: int, specs: Tensor, floors: Tensor | None) -> Tensor:
    """Returns a row of scores for each row of `specs`. A logit below that row's floor scores minus infinity.

    A row of `specs` holds four float64s: the row of logits, the temperature, and the low and high halves of the key.
    """
    out = logits.new_empty((len(specs), vocab_size))
    tokens = min(triton.next_power_of_2(vocab_size), _TILE)
    grid = triton.cdiv(len(specs), _TILE // tokens), triton.cdiv(vocab_size, tokens)
    _noisy_scores[grid](logits, specs, floors, out, len(specs), logits.stride(0), vocab_size, _TILE // tokens, tokens)
    return out


@triton.jit(do_not_specialize=["count"])
def _noisy_scores(logits, specs, floors, out, count, stride, vocab_size, SPECS: tl.constexpr, TOKENS: tl.constexpr):
    index = tl.minimum(tl.program_id(0).to(tl.int64) * SPECS + tl.arange(0, SPECS)[:, None], count - 1)
    spec = specs + 4 * index
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[None, :]
    scores = tl.load(logits + tl.load(spec).to(tl.int64) * stride + token, token < vocab_size, 0.0)
    floor = -float("inf") if floors is None else tl.load(floors + index)
    scores = tl.where(scores >= floor, scores, -float("inf"))  # this also rules out NaN
    temperature = tl.load(spec + 1)
    if tl.max(temperature) > 0:
        low = tl.load(spec + 2).to(tl.int64).to(tl.uint32)
        high = tl.load(spec + 3).to(tl.int64).to(tl.uint32)
        bits = _mix(_mix(token.to(tl.uint32) ^ low) + high)
        noise = -tl.log(-tl.log((bits.to(tl.float64) + 0.5) / 4294967296.0))
        scores = (scores.to(tl.float64) + temperature * noise).to(tl.float32)
    tl.store(out + index * vocab_size + token, scores, token < vocab_size)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
