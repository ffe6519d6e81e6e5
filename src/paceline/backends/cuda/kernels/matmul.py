"""The matrix products that cuBLAS lacks: with quantized weights, and grouped by expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.coded_formats import CODED_FORMATS
from paceline.backends.cuda.kernels.coded import dequantize_tile
from paceline.backends.cuda.kernels.common import block_of, narrowed, product
from paceline.backends.cuda.kernels.fp8 import FP8, quantize_inputs
from paceline.backends.weight_formats import INT8_CHUNK

_CHUNK = tl.constexpr(INT8_CHUNK)
_PROGRAMS_PER_MULTIPROCESSOR = 4  # enough to keep reads in flight
_MAX_SPLITS = 8
_MIN_BLOCK_INPUTS = 32  # of a product of 8-bit values


class Matrix(NamedTuple):
    """A weight matrix. Each tensor has a row for each output, and the experts' rows follow one another.

    A coded format has the fields of `Decoded`, but with the codes packed: their low 4 bits, or all 8, are in `values`.
    """

    format: str
    outputs: int  # of one expert
    values: Tensor
    scales: Tensor | None = None  # for int8, one for each chunk; for fp8, one for the row
    high_bits: Tensor | None = None  # the rest of a code of 5 or 6 bits
    mins: Tensor | None = None
    factors: Tensor | None = None


class Groups(NamedTuple):
    """Says which rows of the result each expert computes."""

    order: Tensor  # the rows of the result, sorted by expert
    starts: Tensor  # [experts + 1]: where each expert's rows begin in `order`


def matmul(x: Tensor, matrix: Matrix, multiprocessors: int, groups: Groups | None = None) -> Tensor:
    """Returns x @ matrix.T in float32. Coded weights are dequantized in registers, and rounded to the dtype of x.

    With `groups`, there is a matrix for each expert. If the result has k times as many rows as x, then each row of x
    is the input of k consecutive rows of the result.
    """
    outputs, inputs = matrix.outputs, x.shape[1]
    values, input_scales = matrix.values, None
    if matrix.format == "fp8":
        values = values.view(FP8)
        x, input_scales = quantize_inputs(x)
    experts = len(matrix.values) // outputs if groups else 0
    rows = len(groups.order) if groups else len(x)
    rows_per_expert = triton.cdiv(rows, experts or 1)
    # With few rows the time goes into reading weights, so many narrow programs each keep a long read in flight.
    if rows_per_expert <= 16:
        block_rows, block_outputs, read_bytes = 16, 32, 256
    elif rows_per_expert <= 128:
        block_rows, block_outputs, read_bytes = 64, 64, 128
    else:
        # A dequantized tile passes through shared memory too, and an A10 or an L4 has only 99 KB of it.
        block_rows, block_outputs, read_bytes = 128, 128, 64 if matrix.format in CODED_FORMATS else 128
    block_inputs = min(read_bytes // values.element_size(), max(block_of(inputs), _MIN_BLOCK_INPUTS))
    tiles = min(rows, min(experts, rows) + triton.cdiv(rows, block_rows))
    grid = tiles, triton.cdiv(outputs, block_outputs)
    # If those programs would leave the GPU idle, each takes only a part of the inputs (split-K). The parts are summed
    # afterwards, since atomic additions would make the result depend on their order.
    wanted_splits = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // max(1, grid[0] * grid[1])
    split_inputs = block_inputs * triton.cdiv(inputs, block_inputs * min(max(1, wanted_splits), _MAX_SPLITS))
    splits = triton.cdiv(inputs, split_inputs)
    out = x.new_empty((splits, rows, outputs), dtype=torch.float32)
    width, bits, group_size, zero, uses_table = inputs, 0, 0, 0, False
    if coded := CODED_FORMATS.get(matrix.format):
        width = triton.cdiv(inputs, coded.block_inputs) * coded.block_inputs
        bits, group_size, zero, uses_table = coded.bits, coded.group_size, coded.zero, coded.uses_table
    _matmul[(*grid, splits)](
        x, input_scales, values, matrix.high_bits, matrix.scales, matrix.mins, matrix.factors, out,
        *(groups or (None, None)), rows, split_inputs // block_inputs,
        outputs, inputs, experts, rows // max(len(x), 1) or 1,
        width, bits, group_size, zero, uses_table,
        block_of(experts), block_rows, block_outputs, block_inputs,
        num_warps=8 if block_rows == 128 else 4, num_stages=4 if block_rows == 16 else 3,
    )  # fmt: skip
    return out[0] if splits == 1 else out.sum(0)


@triton.jit(do_not_specialize=["rows", "split_steps"])
def _matmul(
    x, input_scales, weight, high_bits, scales, mins, factors, out, order, starts, rows, split_steps,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EXPERTS: tl.constexpr, COPIES: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr, USES_TABLE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    """WIDTH is the inputs padded to the format's blocks. BITS is zero unless the format is coded."""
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
        total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
        split = tl.program_id(2)
        for index in range(split * split_steps, tl.minimum((split + 1) * split_steps, tl.cdiv(INPUTS, BLOCK_INPUTS))):
            start = index * BLOCK_INPUTS
            is_input = (step < INPUTS - start)[None, :]
            values = tl.load(x_at + start, is_row[:, None] & is_input, 0.0)
            if BITS > 0:
                tile = dequantize_tile(
                    weight, high_bits, scales, mins, factors, weight_row, start,
                    WIDTH, BITS, GROUP, ZERO, USES_TABLE, BLOCK_INPUTS,
                )  # fmt: skip
                part = product(values, tl.trans(narrowed(tile, x.dtype.element_ty)))
            else:
                tile = tl.load(weight + (weight_row * INPUTS)[:, None] + start + step, is_input, 0.0)
                part = product(values, tl.trans(tile))
                if scales is not None and input_scales is None:
                    part *= tl.load(scales + weight_row * ((INPUTS + _CHUNK - 1) // _CHUNK) + start // _CHUNK)[None, :]
            total += part
        if input_scales is not None:
            total *= tl.load(input_scales + row // COPIES, is_row, 0.0)[:, None] * tl.load(scales + weight_row)[None, :]
        out_at = out + (split * rows + row)[:, None] * OUTPUTS + column
        tl.store(out_at, total, is_row[:, None] & (column < OUTPUTS)[None, :])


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
