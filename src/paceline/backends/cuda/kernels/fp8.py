"""The format fp8: E4M3 values with a scale for each row. A matrix's inputs are rounded to it too (W8A8)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import INTERPRETED, block_of

FP8 = torch.float8_e4m3fn
_MAX_VALUE = tl.constexpr(448.0)
_MIN_SCALE = tl.constexpr(1e-30)  # for a row of zeros
_MAX_TILE = 4096


def quantize_weights(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values and their scales. The values are given as bytes, since torch can do little with float8."""
    scales = (rows.float().abs().amax(1, keepdim=True) / _MAX_VALUE.value).clamp(min=_MIN_SCALE.value)
    return (rows / scales).clamp(-_MAX_VALUE.value, _MAX_VALUE.value).to(FP8).view(torch.uint8), scales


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
    scale = tl.maximum(tl.div_rn(tl.max(peaks, 0), _MAX_VALUE), _MIN_SCALE)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, TILE):
        at = row * WIDTH + start + lane
        scaled = tl.div_rn(tl.load(x + at, start + lane < WIDTH, 0.0).to(tl.float32), scale)
        if INTERPRETED:  # its conversion loses the carry when it rounds up, so it is given values that need no rounding
            bits = scaled.to(tl.int32, bitcast=True)
            scaled = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20 << 20).to(tl.float32, bitcast=True)
        tl.store(values + at, scaled.to(values.dtype.element_ty), start + lane < WIDTH)
