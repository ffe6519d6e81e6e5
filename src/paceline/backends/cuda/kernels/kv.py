"""Kernels that write KV into the cache, and that copy it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import (
    FIELDS,
    FIRST_ROW,
    LENGTH,
    PAGE,
    ROWS,
    block_of,
    key_offset,
    narrowed,
    table_of,
)
from paceline.backends.cuda.kernels.elementwise import RmsNorm

if TYPE_CHECKING:
    from paceline.backends.cuda.layout import Layout

_TILE = 512
_COPY_WORDS = 4096


class LayerAttention(NamedTuple):
    """One layer's attention settings, with its tensors on the device."""

    scale: float
    rope_frequencies: Tensor | None  # None in a layer with no rope
    rope_scale: float
    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    is_causal: bool


def rotate_and_write(qkv: Tensor, cache: Tensor, layout: Layout, layer: int, attention: LayerAttention) -> Tensor:
    """Norms and rotates Q and K, and writes K and V. Returns Q as [rows, heads, head_dim], in the cache's type.

    `qkv` may have no query heads.
    """
    kv_heads = cache.shape[2]
    dim = cache.shape[5]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    half = triton.next_power_of_2(dim // 2)
    queries = cache.new_empty((len(qkv), heads, dim))
    block = _TILE // half
    _rotate_and_write[(triton.cdiv(qkv.numel() // dim, block),)](
        qkv, queries, cache, layout.records, layout.row_segments, layout.positions,
        attention.rope_frequencies, attention.rope_scale,
        *(attention.query_norm or (None, 0.0)), *(attention.key_norm or (None, 0.0)), layer, len(qkv),
        heads, kv_heads, dim, block, half,
    )  # fmt: skip
    return queries


def copy_slots(cache: Tensor, copies: Tensor) -> None:
    """Copies KV in every layer. `copies` is [2, requests, copies]: the sources and targets of `Backend.copy_slots`."""
    layers, pages, kv_heads, _, _, dim = cache.shape
    _, requests, count = copies.shape
    _copy_slots[requests, layers](
        cache, copies, count, pages, kv_heads, dim, triton.next_power_of_2(2 * kv_heads), block_of(dim)
    )


def write_words(writes: Tensor) -> None:
    """`writes` is [2, count]: addresses, and the four bytes to write at each."""
    count = writes.shape[1]
    _write_words[(triton.cdiv(count, _TILE),)](writes, count, _TILE)


def copy_memory(jobs: Tensor, programs: int) -> None:
    """Each row of `jobs` is a source address, a target address and a size in bytes, all multiples of 8."""
    _copy_memory[(min(programs, len(jobs)),)](jobs, len(jobs), _COPY_WORDS, num_warps=8)


@triton.jit(do_not_specialize=["layer", "rows"])
def _rotate_and_write(
    qkv, queries, cache, records, row_segments, positions, frequencies, scale,
    query_weight, query_epsilon, key_weight, key_epsilon, layer, rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = vector // (HEADS + 2 * KV_HEADS)
    head = vector % (HEADS + 2 * KV_HEADS)
    is_row = row < rows
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    live = is_row & (pair < DIM // 2)
    first = tl.load(qkv + vector * DIM + pair, live, 0.0)
    second = tl.load(qkv + vector * DIM + DIM // 2 + pair, live, 0.0)
    if query_weight is not None:
        first, second = _norm(first, second, is_query, query_weight, query_epsilon, pair, DIM)
    if key_weight is not None:
        first, second = _norm(first, second, ~(is_query | is_value), key_weight, key_epsilon, pair, DIM)
    if frequencies is not None:
        angle = tl.load(positions + row, is_row, 0).to(tl.float32) * tl.load(frequencies + pair, pair < DIM // 2, 0.0)
        cos = tl.where(is_value, 1.0, tl.cos(angle) * scale)
        sin = tl.where(is_value, 0.0, tl.sin(angle) * scale)
        first, second = first * cos - second * sin, second * cos + first * sin
    first = narrowed(first, cache.dtype.element_ty)
    second = narrowed(second, cache.dtype.element_ty)

    if HEADS > 0:
        query = queries + (row * HEADS + head) * DIM + pair
        tl.store(query, first, live & is_query)
        tl.store(query + DIM // 2, second, live & is_query)

    record = records + tl.load(row_segments + row, is_row, 0) * FIELDS
    slot = tl.load(record + LENGTH) - tl.load(record + ROWS) + row - tl.load(record + FIRST_ROW)
    is_kept = is_row & ~is_query & (slot >= 0)  # a padding row has a negative slot
    kv_head = head % KV_HEADS
    table, first_part = table_of(record, layer, kv_head)
    part = first_part + tl.load(table + slot // PAGE, is_kept, 0)
    target = cache + key_offset(part, kv_head, slot, KV_HEADS, DIM) + tl.where(is_value, PAGE * DIM, 0) + pair
    tl.store(target, first, live & is_kept)
    tl.store(target + DIM // 2, second, live & is_kept)


@triton.jit
def _norm(first, second, applies, weight, epsilon, pair, DIM: tl.constexpr):
    """Applies RMSNorm to the heads where `applies` is true. Each head is given as its two halves."""
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + epsilon)
    first *= tl.where(applies, scale * tl.load(weight + pair, pair < DIM // 2, 0.0), 1.0)
    second *= tl.where(applies, scale * tl.load(weight + DIM // 2 + pair, pair < DIM // 2, 0.0), 1.0)
    return first, second


@triton.jit(do_not_specialize=["count", "pages"])
def _copy_slots(
    cache, copies, count, pages,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector = tl.arange(0, BLOCK_VECTORS)[:, None]
    column = tl.arange(0, BLOCK_DIM)[None, :]
    within = cache + vector * (PAGE * DIM) + column
    live = (vector < 2 * KV_HEADS) & (column < DIM)
    first_part = tl.program_id(1).to(tl.int64) * pages
    copies += tl.program_id(0) * count
    for index in range(count):
        source = tl.load(copies + index)
        target = tl.load(copies + tl.num_programs(0) * count + index)
        if source != target:
            values = tl.load(within + key_offset(first_part + source // PAGE, 0, source, KV_HEADS, DIM), live)
            tl.store(within + key_offset(first_part + target // PAGE, 0, target, KV_HEADS, DIM), values, live)
            tl.debug_barrier()  # one copy's source may be the next one's target


@triton.jit(do_not_specialize=["count"])
def _write_words(writes, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    address = tl.load(writes + index, index < count, 0).to(tl.pointer_type(tl.int32))
    tl.store(address, tl.load(writes + count + index, index < count, 0).to(tl.int32), index < count)


@triton.jit(do_not_specialize=["count"])
def _copy_memory(jobs, count, BLOCK: tl.constexpr):
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        source = tl.load(jobs + 3 * index).to(tl.pointer_type(tl.int64))
        target = tl.load(jobs + 3 * index + 1).to(tl.pointer_type(tl.int64))
        words = (tl.load(jobs + 3 * index + 2) // 8).to(tl.int32)
        for start in range(0, words, BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(target + at, tl.load(source + at, at < words), at < words)
