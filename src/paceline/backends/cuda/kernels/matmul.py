"""The matrix products that cuBLAS lacks: with int8 weights, and grouped by expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import block_of, product
from paceline.backends.weight_formats import INT8_CHUNK

_CHUNK = tl.constexpr(INT8_CHUNK)


class Groups(NamedTuple):
    """Says which rows of the result each expert computes."""

    order: Tensor  # the rows of the result, sorted by expert
    starts: Tensor  # [experts + 1]: where each expert's rows begin in `order`


def matmul(x: Tensor, weight: Tensor, scales: Tensor | None, groups: Groups | None = None) -> Tensor:
    """Returns x @ weight.T in float32.

    With `groups`, `weight` has a matrix for each expert. If the result has k times as many rows as x, then each row
    of x is the input of k consecutive rows of the result.
    """
    outputs, inputs = weight.shape[-2:]
    experts = len(weight) if groups else 0
    rows = len(groups.order) if groups else len(x)
    rows_per_expert = triton.cdiv(rows, experts or 1)
    # With few rows the time goes into reading weights, so many narrow programs each keep a long read in flight.
    if rows_per_expert <= 16:
        block_rows, block_outputs, read_bytes = 16, 32, 256
    elif rows_per_expert <= 128:
        block_rows, block_outputs, read_bytes = 64, 64, 128
    else:
        block_rows, block_outputs, read_bytes = 128, 128, 128
    block_inputs = min(read_bytes // weight.element_size(), block_of(inputs))
    tiles = min(experts, rows) + triton.cdiv(rows, block_rows)
    out = x.new_empty((rows, outputs), dtype=torch.float32)
    _matmul[min(tiles, rows), triton.cdiv(outputs, block_outputs)](
        x, weight, scales, out, *(groups or (None, None)), rows,
        outputs, inputs, experts, rows // max(len(x), 1) or 1,
        block_of(experts), block_rows, block_outputs, block_inputs,
        num_warps=8 if block_rows == 128 else 4, num_stages=4 if block_rows == 16 else 3,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, weight, scales, out, order, starts, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EXPERTS: tl.constexpr, COPIES: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    if EXPERTS > 0:
        expert, begin, end = _find_tile(starts, tl.program_id(0), EXPERTS, BLOCK_EXPERTS, BLOCK_ROWS)
    else:
        expert = 0
        begin = tl.program_id(0) * BLOCK_ROWS
        end = rows
    if begin < end:
        row = begin + tl.arange(0, BLOCK_ROWS).to(tl.int64)
        is_row = row < end
        if EXPERTS > 0:
            row = tl.load(order + row, is_row, 0)
        column = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
        weight_row = (expert * OUTPUTS + column % OUTPUTS).to(tl.int64)
        step = tl.arange(0, BLOCK_INPUTS)
        x_at = x + (row // COPIES * INPUTS)[:, None] + step
        weight_at = weight + (weight_row * INPUTS)[:, None] + step
        total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
        for start in range(0, INPUTS, BLOCK_INPUTS):
            is_input = (step < INPUTS - start)[None, :]
            values = tl.load(x_at + start, is_row[:, None] & is_input, 0.0)
            part = product(values, tl.trans(tl.load(weight_at + start, is_input, 0.0)))
            if scales is not None:
                part *= tl.load(scales + weight_row * ((INPUTS + _CHUNK - 1) // _CHUNK) + start // _CHUNK)[None, :]
            total += part
        tl.store(out + row[:, None] * OUTPUTS + column, total, is_row[:, None] & (column < OUTPUTS)[None, :])


@triton.jit
def _find_tile(starts, tile, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Returns a tile's expert, the tile's first row, and the end of that expert's rows.

    The host does not know how many rows each expert has, so it launches enough tiles for any routing. A spare tile
    gets an empty range.
    """
    expert = tl.arange(0, BLOCK_EXPERTS)
    first = tl.load(starts + expert, expert < EXPERTS, 0)
    last = tl.load(starts + expert + 1, expert < EXPERTS, 0)
    tiles = (last - first + BLOCK_ROWS - 1) // BLOCK_ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    has_tile = (within >= 0) & (within < tiles)
    begin = tl.sum(tl.where(has_tile, first + within * BLOCK_ROWS, 0), 0)
    return tl.sum(tl.where(has_tile, expert, 0), 0), begin, tl.sum(tl.where(has_tile, last, 0), 0)
