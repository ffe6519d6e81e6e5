"""RMSNorm and gated activations. Each writes its result in the dtype that the next matrix product takes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import block_of, narrowed
from paceline.backends.protocol import Activation

_TILE = 2048


class RmsNorm(NamedTuple):
    """This back end's Norm."""

    weight: Tensor
    epsilon: float


def rms_norm(x: Tensor, norm: RmsNorm, dtype: torch.dtype) -> Tensor:
    """Applies to each run of as many columns as the norm has."""
    width = len(norm.weight)
    rows = x.numel() // width
    out = torch.empty_like(x, dtype=dtype)
    block = block_of(width)
    block_rows = max(1, _TILE // block)
    grid = (triton.cdiv(rows, block_rows),)
    warps = 8 if block > _TILE else 4
    _rms_norm[grid](x, norm.weight, out, norm.epsilon, rows, width, block_rows, block, num_warps=warps)
    return out


def gate(x: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    """Returns activation(first half of the columns) * second half."""
    out = x.new_empty((len(x), x.shape[1] // 2), dtype=dtype)
    _gate[(triton.cdiv(out.numel(), _TILE // 2),)](x, out, len(x), activation, out.shape[1], _TILE // 2)
    return out


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(x, weight, out, epsilon, rows, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at = row * WIDTH + column
    live = (row < rows) & (column < WIDTH)
    values = tl.load(x + at, live, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)
    normed = values * scale[:, None] * tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out + at, narrowed(normed, out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["rows"])
def _gate(x, out, rows, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < rows.to(tl.int64) * WIDTH
    source = x + at + at // WIDTH * WIDTH
    first = tl.load(source, live, 0.0)
    second = tl.load(source + WIDTH, live, 0.0)
    # SiLU and GELU are both x * sigmoid(logit). For GELU, that is because (1 + tanh(u)) / 2 equals sigmoid(2u).
    logit = first
    if ACTIVATION == "gelu_tanh":
        logit = 1.5957691216 * (first + 0.044715 * first * first * first)
    elif ACTIVATION == "sigmoid":
        first = tl.full(first.shape, 1.0, tl.float32)
    tl.store(out + at, narrowed(first / (1 + tl.exp(-logit)) * second, out.dtype.element_ty), live)
