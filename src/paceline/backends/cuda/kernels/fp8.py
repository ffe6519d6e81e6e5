"""The format fp8: E4M3 values with a scale for each row. A matrix's inputs are rounded to it too (W8A8)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import MAX_FP8, MIN_SCALE, block_of, narrowed

FP8 = torch.float8_e4m3fn
_MAX_TILE = 4096


def quantize_weights(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values and their scales. The values are given as bytes, since torch can do little with float8."""
    scales = (rows.float().abs().amax(1, keepdim=True) / MAX_FP8.value).clamp(min=MIN_SCALE.value)
    return (rows / scales).clamp(-MAX_FP8.value, MAX_FP8.value).to(FP8).view(torch.uint8), scales


def quantize_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """Does what `quantize_weights` does, in one launch."""
    values, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    _quantize_rows[(len(x),)](x, values, scales, x.shape[1], min(block_of(x.shape[1]), _MAX_TILE), num_warps=8)
    return values, scales


@triton.jit
def _quantize_rows(x, values, scales, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, TILE)
    peaks = tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        peaks = tl.maximum(
            peaks, tl.abs(tl.load(x + row * WIDTH + start + lane, start + lane < WIDTH, 0.0).to(tl.float32))
        )
    scale = tl.maximum(tl.div_rn(tl.max(peaks, 0), MAX_FP8), MIN_SCALE)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, TILE):
        at = row * WIDTH + start + lane
        scaled = tl.div_rn(tl.load(x + at, start + lane < WIDTH, 0.0).to(tl.float32), scale)
        tl.store(values + at, narrowed(scaled, values.dtype.element_ty), start + lane < WIDTH)
