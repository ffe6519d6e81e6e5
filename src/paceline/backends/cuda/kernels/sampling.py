"""Logits plus the keyed noise of backends/noise.py."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024


def noisy_scores(logits: Tensor, vocab_size: int, sample_specs: Tensor, floors: Tensor | None) -> Tensor:
    """A draw is its row, its temperature and the halves of its key, in float64. Logits under its floor are left out."""
    out = logits.new_empty((len(sample_specs), vocab_size))
    tokens = min(triton.next_power_of_2(vocab_size), _TILE)
    grid = triton.cdiv(len(sample_specs), _TILE // tokens), triton.cdiv(vocab_size, tokens)
    _noisy_scores[grid](
        logits, sample_specs, floors, out, len(sample_specs), logits.stride(0), vocab_size, _TILE // tokens, tokens
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _noisy_scores(
    logits, sample_specs, floors, out, count, stride, vocab_size, DRAWS: tl.constexpr, TOKENS: tl.constexpr
):
    index = tl.minimum(tl.program_id(0).to(tl.int64) * DRAWS + tl.arange(0, DRAWS)[:, None], count - 1)
    sample_spec, token = sample_specs + 4 * index, tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[None, :]
    scores = tl.load(logits + tl.load(sample_spec).to(tl.int64) * stride + token, token < vocab_size, 0.0)
    floor = -float("inf") if floors is None else tl.load(floors + index)
    scores = tl.where(scores >= floor, scores, -float("inf"))  # which NaN is not
    temperature = tl.load(sample_spec + 1)
    if tl.max(temperature) > 0:
        low, high = (
            tl.load(sample_spec + 2).to(tl.int64).to(tl.uint32),
            tl.load(sample_spec + 3).to(tl.int64).to(tl.uint32),
        )
        bits = _mix(_mix(token.to(tl.uint32) ^ low) + high)
        noise = -tl.log(-tl.log((bits.to(tl.float64) + 0.5) / 4294967296.0))
        scores = (scores.to(tl.float64) + temperature * noise).to(tl.float32)
    tl.store(out + index * vocab_size + token, scores, token < vocab_size)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
