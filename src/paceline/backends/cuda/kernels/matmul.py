"""Our own kernels for weight matrices: the products that no library takes, and an embedding's lookup."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.coded_formats import BLOCK_FORMATS
from paceline.backends.cuda.kernels.coded import dequantize_tile, table_words
from paceline.backends.cuda.kernels.common import FP8, block_of, narrowed, product
from paceline.backends.cuda.kernels.elementwise import Rounded
from paceline.backends.cuda.kernels.routing import Groups
from paceline.backends.weight_formats import INT8_CHUNK

_CHUNK = tl.constexpr(INT8_CHUNK)
_MAX_SPLITS = 8
_MIN_BLOCK_INPUTS = 32  # of a product of 8-bit values
_LOOKED_UP_ROWS = 4


class Matrix(NamedTuple):
    """A weight matrix. Each tensor has a row for each output, and the experts' rows follow one another.

    A coded format has the fields of `Decoded`, but with the codes packed: their low 2, 4 or 8 bits are in `values`.
    """

    format: str
    outputs: int  # of one expert
    values: Tensor
    scales: Tensor | None = None  # for int8, one for each chunk; for fp8, one for the row
    high_bits: Tensor | None = None  # the rest of a code of 3, 5 or 6 bits
    mins: Tensor | None = None
    factors: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order that the kernels take."""
        values = self.values.view(FP8) if self.format == "fp8" else self.values
        return values, self.high_bits, self.scales, self.mins, self.factors


def block_rows_for(rows: int, num_experts: int = 0) -> int:
    """Returns the rows of a tile, which is also the size of the blocks that `matmul` needs of its groups."""
    mean_rows = triton.cdiv(rows, num_experts or 1)
    # Many experts have more rows than the mean, and a second tile would read their weights again.
    return 16 if mean_rows <= (8 if num_experts else 16) else 64 if mean_rows <= 128 else 128


def matmul(x: Rounded, matrix: Matrix, dtype: torch.dtype, counters: Tensor, groups: Groups | None = None) -> Tensor:
    """Returns x @ matrix.T in `dtype`. Coded weights are dequantized in registers, and rounded to the dtype of x.

    `counters` are zeros, one for each program that it takes to fill the GPU. The kernel leaves them so.

    With `groups`, there is a matrix for each expert, and the result has a row for each entry. If that is k times as
    many rows as x has, then each row of x is the input of k consecutive entries.
    """
    outputs, (num_x_rows, inputs) = matrix.outputs, x.values.shape
    rows = groups.num_entries if groups else num_x_rows
    block_rows = groups.block_rows if groups else block_rows_for(rows)
    # With few rows the time goes into reading weights, so many narrow programs each keep a long read in flight.
    # A dequantized tile passes through shared memory too, and an A10 or an L4 has only 99 KB of it.
    widest_read = 64 if matrix.format in BLOCK_FORMATS else 128
    block_outputs, read_bytes = {16: (32, 256), 64: (64, 128), 128: (128, widest_read)}[block_rows]
    block_inputs = min(read_bytes // matrix.values.itemsize, max(block_of(inputs), _MIN_BLOCK_INPUTS))
    grid = len(groups.expert_ids) if groups else triton.cdiv(rows, block_rows), triton.cdiv(outputs, block_outputs)
    # If those programs would leave the GPU idle, each takes only a part of the inputs (split-K).
    wanted_splits = min(max(1, len(counters) // max(1, grid[0] * grid[1])), _MAX_SPLITS)
    split_steps = triton.cdiv(inputs, block_inputs * wanted_splits)
    splits = triton.cdiv(inputs, split_steps * block_inputs)
    out = x.values.new_empty((rows, outputs), dtype=dtype)
    parts = x.values.new_empty((splits if splits > 1 else 0, rows, outputs), dtype=torch.float32)
    _matmul[(*grid, splits)](
        *x, *matrix.tensors, out, parts, counters, *(groups[:3] if groups else [None] * 3), rows, split_steps,
        outputs, inputs, rows // max(num_x_rows, 1) or 1, *_coding(matrix.format, inputs),
        block_rows, block_outputs, block_inputs, _MAX_SPLITS,
        num_warps=8 if block_rows == 128 else 4, num_stages=4 if block_rows == 16 else 3,
    )  # fmt: skip
    return out


def matvec(x: Tensor, weight: Tensor) -> Tensor:
    """Returns x @ weight.T for a few rows in float32, where tensor cores are of no use."""
    out = x.new_empty((len(x), len(weight)))
    _matvec[out.shape](x, weight, out, x.shape[1], min(block_of(x.shape[1]), 4096))
    return out


def look_up(matrix: Matrix, num_inputs: int, token_ids: Tensor, first_token: int) -> Tensor:
    """Returns rows in float32. The matrix begins with `first_token`, and a token that it lacks gives zeros."""
    out = token_ids.new_empty((len(token_ids), num_inputs), dtype=torch.float32)
    block = min(max(block_of(num_inputs), _MIN_BLOCK_INPUTS), INT8_CHUNK)
    _look_up[triton.cdiv(len(out), _LOOKED_UP_ROWS), triton.cdiv(num_inputs, block)](
        token_ids, *matrix.tensors, out, len(out), first_token, matrix.outputs,
        num_inputs, *_coding(matrix.format, num_inputs), _LOOKED_UP_ROWS, block,
    )  # fmt: skip
    return out


def _coding(weight_format: str, inputs: int) -> tuple[int, int, int, int, str, tuple[int, ...]]:
    """Returns the constants of `dequantize_tile`. The bits are zero unless the format is coded."""
    if not (coded := BLOCK_FORMATS.get(weight_format)):
        return inputs, 0, 0, 0, "", table_words(())
    levels = "table" if coded.table else "fp8" if coded.is_fp8 else "even"
    return (
        triton.cdiv(inputs, coded.block_inputs) * coded.block_inputs,
        coded.bits,
        coded.group_size,
        coded.zero,
        levels,
        table_words(coded.table),
    )


@triton.jit(do_not_specialize=["rows", "split_steps"])
def _matmul(
    x, input_scales, weight, high_bits, scales, mins, factors, out, parts, counters,
    sorted_ids, expert_ids, num_padded, rows, split_steps,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COPIES: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr, LEVELS: tl.constexpr,
    TABLE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    begin = tl.program_id(0) * BLOCK_ROWS
    # The host does not know how many rows each expert has, so it launches enough tiles for any routing.
    if begin < (rows if sorted_ids is None else tl.load(num_padded)):
        row = begin + tl.arange(0, BLOCK_ROWS).to(tl.int64)
        column = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
        weight_row = (column % OUTPUTS).to(tl.int64)
        if sorted_ids is not None:
            row = tl.load(sorted_ids + row).to(tl.int64)
            weight_row += tl.load(expert_ids + tl.program_id(0)).to(tl.int64) * OUTPUTS
        is_row = row < rows
        step = tl.arange(0, BLOCK_INPUTS)
        x_at = x + (row // COPIES * INPUTS)[:, None] + step
        total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
        split, splits = tl.program_id(2), tl.num_programs(2)
        for index in range(split * split_steps, tl.minimum((split + 1) * split_steps, tl.cdiv(INPUTS, BLOCK_INPUTS))):
            start = index * BLOCK_INPUTS
            is_input = (step < INPUTS - start)[None, :]
            values = tl.load(x_at + start, is_row[:, None] & is_input, 0.0)
            if BITS > 0:
                tile = dequantize_tile(
                    weight, high_bits, scales, mins, factors, weight_row, start,
                    WIDTH, BITS, GROUP, ZERO, LEVELS, TABLE, BLOCK_INPUTS,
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

        at = row[:, None] * OUTPUTS + column
        live = is_row[:, None] & (column < OUTPUTS)[None, :]
        if splits == 1:
            tl.store(out + at, narrowed(total, out.dtype.element_ty), live)
        else:
            # The last split to finish adds them all up, in their order. Atomic additions have no fixed order.
            tl.store(parts + split * rows * OUTPUTS + at, total, live)
            tl.debug_barrier()
            counter = counters + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
            if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
                tl.store(counter, 0)
                total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
                for other in tl.range(splits, num_stages=1, loop_unroll_factor=MAX_SPLITS if BLOCK_ROWS == 16 else 1):
                    total += tl.load(parts + other * rows * OUTPUTS + at, live, 0.0, cache_modifier=".cg")
                tl.store(out + at, narrowed(total, out.dtype.element_ty), live)


@triton.jit
def _matvec(x, weight, out, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    row, output = tl.program_id(0), tl.program_id(1)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + row * INPUTS + at, at < INPUTS, 0.0) * tl.load(
            weight + output * INPUTS + at, at < INPUTS, 0.0
        )
    tl.store(out + row * tl.num_programs(1) + output, tl.sum(total, 0))


@triton.jit(do_not_specialize=["rows", "first_token", "num_tokens"])
def _look_up(
    token_ids, weight, high_bits, scales, mins, factors, out, rows, first_token, num_tokens, INPUTS: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr, LEVELS: tl.constexpr,
    TABLE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    start = tl.program_id(1) * BLOCK_INPUTS
    column = start + tl.arange(0, BLOCK_INPUTS)[None, :]
    token = tl.load(token_ids + row, row < rows, 0).to(tl.int64) - first_token
    is_held = (token >= 0) & (token < num_tokens)
    token = tl.where(is_held, token, 0)
    if BITS > 0:
        values = dequantize_tile(
            weight, high_bits, scales, mins, factors, token, start,
            WIDTH, BITS, GROUP, ZERO, LEVELS, TABLE, BLOCK_INPUTS,
        )  # fmt: skip
    else:
        values = tl.load(weight + token[:, None] * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
        if weight.dtype.element_ty == tl.int8:
            values *= tl.load(scales + token * ((INPUTS + _CHUNK - 1) // _CHUNK) + start // _CHUNK)[:, None]
        elif scales is not None:
            values *= tl.load(scales + token)[:, None]
    live = (row < rows)[:, None] & (column < INPUTS)
    tl.store(out + row[:, None] * INPUTS + column, tl.where(is_held[:, None], values, 0.0), live)
