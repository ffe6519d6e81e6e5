"""The kernels that each operation launches, and the time that each takes on a roofline."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.modelled_gpu import constants
from benchmarks.modelled_gpu.constants import Gpu, Kernel
from paceline.backends.cuda import cublas
from paceline.backends.cuda.kernels import common, retrieval
from paceline.backends.cuda.layout import Layout
from paceline.backends.cuda.weights import Stack

_KNEE = 4  # The smooth maximum of two times is their norm of this order.
FLOAT, HALF = 4, 2  # bytes


class Launch(NamedTuple):
    call: str  # a key of CALL_SECONDS
    seconds: float


class Matrix(NamedTuple):
    """What one product reads."""

    family: str  # humming, or the format of a matrix that Humming does not take
    outputs: int
    inputs: int
    num_bytes: int

    @classmethod
    def of(cls, stack: Stack) -> "Matrix":
        shape = stack.shapes[0]
        if packing := stack.packing:
            return cls("humming", packing.outputs, packing.inputs, packing.num_bytes)
        if shape.is_multiplied and shape.format not in constants.PRODUCTS:
            raise NotImplementedError(f"the modelled GPU has no product in {shape.format}")
        return cls(shape.format, shape.outputs, shape.inputs, stack.num_bytes)


class Weight(NamedTuple):
    parts: Sequence[Matrix]
    is_gated: bool
    is_lm_head: bool


@cache
def hollow(*shape: int) -> Tensor:
    """Returns a tensor that has a shape but no memory."""
    return torch.empty(()).expand(shape)


@cache
def activations(num_rows: int) -> Tensor:
    """Its rows are contiguous and aligned, as real ones are."""
    return torch.empty(num_rows, 16)


def seconds(gpu: Gpu, kernel: Kernel, num_bytes: float, num_flops: float = 0) -> float:
    moving = num_bytes / (kernel.bandwidth_share * gpu.bytes_per_second)
    computing = num_flops / (kernel.flops_share * gpu.flops)
    return kernel.latency * gpu.kernel_seconds + (moving**_KNEE + computing**_KNEE) ** (1 / _KNEE)


def elementwise(gpu: Gpu, num_bytes: float, call: str = "triton") -> Launch:
    """`num_bytes` counts what is read and what is written."""
    return Launch(call, seconds(gpu, constants.ELEMENTWISE, num_bytes))


def product(gpu: Gpu, matrix: Matrix, num_rows: int) -> Launch:
    settings = constants.PRODUCTS[
        "cublas_fp8" if matrix.family == "fp8" and num_rows >= cublas.MIN_ROWS else matrix.family
    ]
    tile = next(tile for tile in settings.tiles if num_rows <= tile.max_rows)
    num_tiles = math.ceil(num_rows / tile.rows) * math.ceil(matrix.outputs / tile.outputs)
    splits = min(max(gpu.multiprocessors // num_tiles, 1), settings.max_splits)
    num_flops = 2 * _in_whole_waves(gpu, num_tiles * splits) * tile.rows * tile.outputs * matrix.inputs / splits
    num_bytes = matrix.num_bytes + HALF * num_rows * (matrix.inputs + matrix.outputs)
    return Launch(settings.call, seconds(gpu, tile.kernel, num_bytes, num_flops))


@cache
def linear(gpu: Gpu, weight: Weight, num_rows: int, *, has_norm: bool) -> tuple[Launch, ...]:
    """One kernel adds to the residual, norms and rounds, so a product's residual is counted with the next norm."""
    first, launches = weight.parts[0], []
    num_inputs, num_outputs = num_rows * first.inputs, num_rows * sum(part.outputs for part in weight.parts)
    num_bytes = (2 * FLOAT + 2 * HALF if has_norm else 2 * HALF) * num_inputs
    if is_fp8 := first.family == "fp8":  # A row has one scale, so one program rounds all of it.
        num_columns = _in_whole_waves(gpu, num_rows) * common.block_of(first.inputs)
        launches.append(Launch("triton", seconds(gpu, constants.ROUNDING, num_bytes, num_columns)))
    elif has_norm:
        launches.append(Launch("triton", seconds(gpu, constants.NORM, num_bytes)))
    launches += [product(gpu, part, num_rows) for part in weight.parts]
    if len(weight.parts) > 1:
        launches.append(elementwise(gpu, 2 * HALF * num_outputs, "torch"))
    if weight.is_gated and not is_fp8:  # In fp8, the kernel that rounds for the next product also gates.
        launches.append(elementwise(gpu, 1.5 * HALF * num_outputs))
    if weight.is_lm_head and first.family == "humming":  # Its logits are widened to float32.
        launches.append(elementwise(gpu, (HALF + FLOAT) * num_outputs))
    return tuple(launches)


def attention_seconds(gpu: Gpu, cache: Tensor, heads: int, layout: Layout, num_items: int) -> float:
    """One layer's, for the layout's first work items, with the merging of their splits."""
    _, _, kv_heads, _, _, head_dim = cache.shape
    group, pairs = heads // kv_heads, layout.tiling.pairs
    items = layout.items.numpy().reshape(-1, common.ITEM_FIELDS.value)[:num_items]
    items = items[items[:, common.SEGMENT.value] >= 0]
    records = layout.records.numpy().reshape(-1, common.FIELDS.value)[items[:, common.SEGMENT.value]]
    lengths, splits = records[:, common.LENGTH.value], items[:, common.SPLITS.value]
    remaining_pairs = records[:, common.ROWS.value] * group - items[:, common.FIRST_PAIR.value]
    # A tile stops at its own last row. A segment's further tiles find its KV in the GPU's cache.
    slots = ((lengths - (remaining_pairs - pairs).clip(0) // group) / splits)[lengths > 0]
    num_bytes = float((lengths / splits) @ (remaining_pairs <= pairs)) * 2 * kv_heads * head_dim * cache.itemsize
    # The kernel lasts as long as its busiest multiprocessor.
    num_slots = max(_in_whole_waves(gpu, kv_heads * len(slots)) * slots.mean(), gpu.multiprocessors * slots.max())
    split_bytes = FLOAT * kv_heads * head_dim * int(remaining_pairs.clip(0, pairs) @ (splits > 1))
    attending = seconds(gpu, constants.ATTENTION[pairs], num_bytes, 4 * head_dim * pairs * float(num_slots))
    return attending + seconds(gpu, constants.MERGE, split_bytes)


def weighing_seconds(gpu: Gpu, heads: int, layout: Layout) -> float:
    """What a refresh adds to one layer: attention notes each pair's mass in each block, and a kernel sums them."""
    records = layout.records.numpy().reshape(-1, common.FIELDS.value)
    num_masses = 0
    for segment, scores in layout.scores.items():
        _, kv_heads, num_blocks = scores.shape
        num_tiles = math.ceil(records[segment, common.ROWS.value] * heads / kv_heads / retrieval._WEIGHED_PAIRS)
        num_masses += kv_heads * num_blocks * num_tiles * retrieval._WEIGHED_PAIRS
    return seconds(gpu, constants.WEIGHING, 2 * FLOAT * num_masses)


def _in_whole_waves(gpu: Gpu, num_programs: int) -> int:
    """The last wave of programs takes as long as a full one."""
    return math.ceil(num_programs / gpu.multiprocessors) * gpu.multiprocessors
