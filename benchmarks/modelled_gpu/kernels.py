"""The kernels that each operation launches, and the time that each takes on a roofline."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from benchmarks.modelled_gpu.constants import ATTENTION, ELEMENTWISE, MERGE_SECONDS_PER_PAIR, PRODUCTS, Gpu, Kernel
from paceline.backends.cuda.kernels.common import MAX_SPLITS
from paceline.backends.segments import Ints

_KNEE = 4  # The smooth maximum of two times is their norm of this order.
_PRODUCT_PROGRAMS, _ATTENTION_PROGRAMS = 4, 2  # for each multiprocessor, at which splitting aims
FLOAT, HALF = 4, 2  # bytes


class Launch(NamedTuple):
    call: str  # a key of CALL_SECONDS
    seconds: float


class Matrix(NamedTuple):
    format: str
    outputs: int
    inputs: int
    num_bytes: int
    is_gated: bool = False


def seconds(gpu: Gpu, kernel: Kernel, num_bytes: float, num_flops: float = 0) -> float:
    moving = num_bytes / (kernel.bandwidth_share * gpu.bytes_per_second)
    computing = num_flops / (kernel.flops_share * gpu.flops)
    return kernel.latency * gpu.kernel_seconds + (moving**_KNEE + computing**_KNEE) ** (1 / _KNEE)


def elementwise(gpu: Gpu, num_bytes: float, call: str = "triton") -> Launch:
    """`num_bytes` counts what is read and what is written."""
    return Launch(call, seconds(gpu, ELEMENTWISE, num_bytes))


def product(gpu: Gpu, matrix: Matrix, num_rows: int) -> list[Launch]:
    settings, launches = PRODUCTS[matrix.format], []
    if settings.quantizes_inputs:
        launches.append(elementwise(gpu, (HALF + 1) * num_rows * matrix.inputs))
    tile = next(tile for tile in settings.tiles if num_rows <= tile.max_rows)
    num_tiles = math.ceil(num_rows / tile.rows) * math.ceil(matrix.outputs / tile.outputs)
    splits = min(max(_PRODUCT_PROGRAMS * gpu.multiprocessors // num_tiles, 1), settings.max_splits)
    # The last wave of programs takes as long as a full one.
    num_programs = math.ceil(num_tiles * splits / gpu.multiprocessors) * gpu.multiprocessors
    num_flops = 2 * num_programs * tile.rows * tile.outputs * matrix.inputs / splits
    result_bytes = FLOAT * num_rows * matrix.outputs
    num_bytes = matrix.num_bytes + splits * result_bytes
    launches.append(Launch(settings.call, seconds(gpu, tile.kernel, num_bytes, num_flops)))
    if splits > 1:
        launches.append(elementwise(gpu, (splits + 1) * result_bytes, "torch"))
    return launches


@cache
def linear(gpu: Gpu, matrix: Matrix, num_rows: int, *, has_norm: bool, has_residual: bool) -> tuple[Launch, ...]:
    launches = [elementwise(gpu, (FLOAT + HALF) * num_rows * matrix.inputs)] if has_norm else []
    launches += product(gpu, matrix, num_rows)
    if matrix.is_gated:
        launches.append(elementwise(gpu, (FLOAT + HALF / 2) * num_rows * matrix.outputs))
    if has_residual:
        launches.append(elementwise(gpu, 3 * FLOAT * num_rows * matrix.outputs, "torch"))
    return tuple(launches)


def attention_seconds(gpu: Gpu, cache: Tensor, heads: int, pairs: int, num_rows: Ints, lengths: Ints) -> float:
    """One layer's, for segments of these rows and lengths. Each one's KV is read once, by tiles of `pairs` pairs."""
    _, _, kv_heads, _, _, head_dim = cache.shape
    kernel = next(kernel for max_pairs, kernel in ATTENTION.items() if pairs <= max_pairs)
    num_bytes = int(lengths.sum()) * 2 * kv_heads * head_dim * cache.itemsize
    num_tiles = np.ceil(num_rows * (heads // kv_heads) / pairs)
    # Contexts are split so that the programs fill the GPU, and the pairs of a split context are merged one by one.
    num_items = _ATTENTION_PROGRAMS * gpu.multiprocessors // kv_heads
    splits = (lengths * num_items // max(num_tiles @ lengths, 1)).clip(1, MAX_SPLITS.value)
    merging = MERGE_SECONDS_PER_PAIR * heads * int(num_rows @ (splits > 1))
    # The kernel lasts as long as its busiest multiprocessor.
    mean_slots = kv_heads * (num_tiles @ (lengths - (num_rows - 1) / 2).clip(0)) / gpu.multiprocessors
    num_resident = min(math.ceil(kv_heads * (num_tiles @ splits) / gpu.multiprocessors), _ATTENTION_PROGRAMS)
    num_slots = max(mean_slots, num_resident * (lengths / splits).max())
    return seconds(gpu, kernel, num_bytes, 4 * head_dim * pairs * float(num_slots) * gpu.multiprocessors) + merging
