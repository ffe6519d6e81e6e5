"""The kernels between two matrix products. Each rounds its result to the dtype that the next product takes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import FP8, MAX_FP8, MIN_SCALE, block_of, narrowed
from paceline.backends.shapes import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

_TILE = 2048
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


class RmsNorm(NamedTuple):
    """This back end's Norm."""

    weight: Tensor
    epsilon: float


class Rounded(NamedTuple):
    """Rows in the dtype that their reader has asked for."""

    values: Tensor
    scales: Tensor | None = None  # one for each row, in fp8


class ExpertBiases(NamedTuple):
    """What a grouped product still lacks. Its reader adds it, which saves a launch and a rounding."""

    table: Tensor  # [experts, outputs]
    experts: Tensor  # of each of the product's rows


class Update(NamedTuple):
    """What a block of a layer adds to the residual."""

    values: Tensor
    norm: RmsNorm | None = None  # as wide as the values, which go through it first
    # As [rows, k]. `values` then has k rows for each row of the residual, of which this is the weighted sum.
    expert_weights: Tensor | None = None
    biases: ExpertBiases | None = None


def rms_norm(x: Tensor, norm: RmsNorm | None, dtype: torch.dtype) -> Rounded:
    """Applies to each run of as many columns as the norm has. With no norm, the rows are only rounded."""
    out = _new_rows(x, x.shape, dtype)
    width = len(norm.weight) if norm else x.shape[1]
    _launch_norm(x, (None, None, 0.0, None, None, None, 1), None, norm, out, x.numel() // width, width)
    return out


def add_and_norm(
    residual: Tensor | None, update: Update, norm: RmsNorm | None, dtype: torch.dtype
) -> tuple[Tensor, Rounded | None]:
    """Returns the sum in float32, and its norm if there is one."""
    values, update_norm, weights, biases = update
    shape = len(values if weights is None else weights), values.shape[1]
    total, out = values.new_empty(shape, dtype=torch.float32), _new_rows(values, shape, dtype) if norm else None
    num_terms = 1 if weights is None else weights.shape[1]
    terms = values, *(update_norm or (None, 0.0)), *(biases or (None, None)), weights, num_terms
    _launch_norm(residual, terms, total, norm, out, *shape)
    return total, out


def gate(gates: Tensor, x: Tensor, activation: Activation, dtype: torch.dtype, biases: ExpertBiases | None) -> Rounded:
    """Returns activation(gates, x). Both may be some columns of a wider matrix, and `gates` may have one column."""
    rows, width = x.shape
    out = _new_rows(x, x.shape, dtype)
    block = block_of(width) if dtype == FP8 else min(block_of(width), _TILE // 2)  # a scale needs the whole row
    block_rows = max(1, _TILE // 2 // block)
    _gate[triton.cdiv(rows, block_rows), triton.cdiv(width, block)](
        gates, x, *(biases or (None, None)), *out, rows, activation, width, gates.stride(0), x.stride(0),
        gates.shape[1] < width, block_rows, block, num_warps=_warps(block),
    )  # fmt: skip
    return out


def _new_rows(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Rounded:
    scales = like.new_empty(shape[0], dtype=torch.float32) if dtype == FP8 else None
    return Rounded(like.new_empty(shape, dtype=dtype), scales)


def _launch_norm(
    x: Tensor | None,
    update: tuple[object, ...],
    total: Tensor | None,
    norm: RmsNorm | None,
    out: Rounded | None,
    rows: int,
    width: int,
) -> None:
    block = block_of(width)
    block_rows = max(1, _TILE // block)
    _add_and_norm[(triton.cdiv(rows, block_rows),)](
        x, *update, total, *(norm or (None, 0.0)), *(out or (None, None)), rows, width, block_rows, block,
        num_warps=_warps(block),
    )  # fmt: skip


def _warps(block: int) -> int:
    """Each thread loads 8 columns at once, if a program has enough threads for that. A pass of one row waits for it."""
    return min(max(block // 256, 4), 16 if block <= 8192 else 32)


@triton.jit(do_not_specialize=["rows"])
def _add_and_norm(
    x, update, update_weight, update_epsilon, biases, experts, expert_weights, EXPERTS: tl.constexpr, total,
    weight, epsilon, out, scales, rows, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = (row < rows) & (column < WIDTH)
    # All loads come before any sum or store, so that a pass of one row waits for memory only once.
    gains = None if weight is None else tl.load(weight + column, column < WIDTH, 0.0)
    values = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    if x is not None:
        values = tl.load(x + row * WIDTH + column, live, 0.0).to(tl.float32)
    if update is not None:
        change = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
        for expert in tl.static_range(EXPERTS):
            term = tl.load(update + (row * EXPERTS + expert) * WIDTH + column, live, 0.0).to(tl.float32)
            if biases is not None:
                chosen = tl.load(experts + row * EXPERTS + expert, row < rows, 0)
                term += tl.load(biases + chosen * WIDTH + column, live, 0.0)
            if expert_weights is not None:
                term *= tl.load(expert_weights + row * EXPERTS + expert, row < rows, 0.0)
            change += term
        if update_weight is not None:
            change = _normed(change, tl.load(update_weight + column, column < WIDTH, 0.0), update_epsilon, WIDTH)
        values += change
        tl.store(total + row * WIDTH + column, values, live)
    if weight is not None:
        values = _normed(values, gains, epsilon, WIDTH)
    if out is not None:
        _store_rounded(out, scales, values, row, column, rows, WIDTH)


@triton.jit
def _normed(values, gains, epsilon, WIDTH: tl.constexpr):
    return values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None] * gains


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gates, x, biases, experts, out, scales, rows, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr,
    GATES_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, HAS_ONE_GATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (row < rows) & (column < WIDTH)
    first = tl.load(gates + row * GATES_STRIDE + (0 * column if HAS_ONE_GATE else column), live, 0.0).to(tl.float32)
    second = tl.load(x + row * X_STRIDE + column, live, 0.0).to(tl.float32)
    if biases is not None:
        bias = biases + tl.load(experts + row, row < rows, 0) * (2 * WIDTH) + column
        first += tl.load(bias, live, 0.0)
        second += tl.load(bias + WIDTH, live, 0.0)
    # SiLU and GELU are both x * sigmoid(logit). For GELU, that is because (1 + tanh(u)) / 2 equals sigmoid(2u).
    logit = first
    if ACTIVATION == "gelu_tanh":
        logit = 1.5957691216 * (first + 0.044715 * first * first * first)
    elif ACTIVATION == "sigmoid":
        first = tl.full(first.shape, 1.0, tl.float32)
    elif ACTIVATION == "clamped_swiglu":  # The comparisons let a NaN through.
        first = tl.where(first > _LIMIT, _LIMIT, first)
        second = tl.where(second > _LIMIT, _LIMIT, tl.where(second < -_LIMIT, -_LIMIT, second)) + 1
        logit = _ALPHA * first
    _store_rounded(out, scales, first / (1 + tl.exp(-logit)) * second, row, column, rows, WIDTH)


@triton.jit
def _store_rounded(out, scales, values, row, column, rows, WIDTH: tl.constexpr):
    if scales is not None:
        scale = tl.maximum(tl.div_rn(tl.max(tl.abs(values), 1), MAX_FP8), MIN_SCALE)[:, None]
        tl.store(scales + row, scale, row < rows)
        values *= tl.div_rn(1.0, scale)
    tl.store(out + row * WIDTH + column, narrowed(values, out.dtype.element_ty), (row < rows) & (column < WIDTH))
