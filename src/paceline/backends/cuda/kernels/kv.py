"""Kernels that write KV into the cache, and that copy it."""

from typing import NamedTuple

import torch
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
    hadamard,
    half_of,
    load_vectors,
    narrowed,
    query_dtype,
    scale_of,
    store_vectors,
    table_of,
)
from paceline.backends.cuda.kernels.elementwise import RmsNorm
from paceline.backends.cuda.layout import Layout
from paceline.backends.kv_formats import rotation_size
from paceline.backends.shapes import Rope

_TILE = 512
_COPY_WORDS = 4096
_GATHERED_SLOTS = 32


class LayerAttention(NamedTuple):
    """One layer's attention settings, with its tensors on the device."""

    scale: float
    rope_frequencies: Tensor | None  # None in a layer with no rope
    rope: Rope
    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    value_norm: RmsNorm | None
    is_causal: bool
    sinks: Tensor | None = None  # for each query head, log2 of its sink's part of the softmax's denominator


def rotate_and_write(
    qkv: Tensor, num_heads: int, cache: Tensor, layout: Layout, layer: int, attention: LayerAttention
) -> Tensor:
    """Norms and rotates the heads, and writes K and V. Returns Q as [rows, heads, head_dim], in `query_dtype`.

    `qkv` has `num_heads` query heads, which may be none. It may also have nothing else.
    """
    dim, rope = cache.shape[5], attention.rope
    half = triton.next_power_of_2(dim // 2)
    queries = cache.new_empty((len(qkv), num_heads, dim), dtype=query_dtype(cache))
    # 8-bit KV needs a head's columns in their order, so a second kernel takes the heads from here.
    staged = torch.empty_like(qkv, dtype=torch.float32) if cache.itemsize == 1 else None
    block = _TILE // half
    norms = [
        part
        for norm in (attention.query_norm, attention.key_norm, attention.value_norm)
        for part in norm or (None, 0.0)
    ]
    _rotate_and_write[(triton.cdiv(qkv.numel() // dim, block),)](
        qkv, staged, queries, cache, layout.records, layout.row_segments, layout.positions,
        attention.rope_frequencies, float(rope.scale), *norms, layer, len(qkv),
        qkv.shape[1] // dim, num_heads, cache.shape[2], dim, len(rope.frequencies), float(rope.query_growth),
        rope.query_interval, block, half,
    )  # fmt: skip
    if staged is not None:
        _quantize_and_write[(triton.cdiv(qkv.numel() // dim, block),)](
            staged, queries, cache, layout.records, layout.row_segments, layer, len(qkv),
            qkv.shape[1] // dim, num_heads, cache.shape[2], dim, rotation_size(dim), block, 2 * half,
        )  # fmt: skip
    return queries


def gather(cache: Tensor, layout: Layout, segment: int, layer: int, slots: range) -> Tensor:
    """Returns a segment's keys and values as [2, slots, kv_heads, head_dim], in `query_dtype`. Zeros follow its end."""
    kv_heads, dim = cache.shape[2], cache.shape[5]
    out = cache.new_empty((2, len(slots), kv_heads, dim), dtype=query_dtype(cache))
    _gather[triton.cdiv(len(slots), _GATHERED_SLOTS), kv_heads, 2](
        cache,
        layout.records,
        out,
        segment,
        layer,
        slots.start,
        len(slots),
        kv_heads,
        dim,
        _GATHERED_SLOTS,
        block_of(dim),
    )
    return out


def copy_slots(cache: Tensor, copies: Tensor, counts: Tensor | None = None) -> None:
    """Copies KV in every layer. `copies` is [2, requests, copies]: the sources and targets of `KvMemory.copy_slots`.

    With `counts`, only so many of each request's copies are made.
    """
    layers, pages, kv_heads, halves, _, dim = cache.shape
    _, requests, count = copies.shape
    vectors, block_dim = kv_heads * halves, min(block_of(dim), _TILE)
    _copy_slots[requests, layers, triton.cdiv(dim, block_dim)](
        cache, copies, counts, count, pages, cache.stride(3), vectors, dim, triton.next_power_of_2(vectors), block_dim
    )


def copy_memory(jobs: Tensor, programs: int) -> None:
    """Each row of `jobs` is a source address, a target address and a size in bytes, all multiples of 8."""
    _copy_memory[(min(programs, len(jobs)),)](jobs, len(jobs), _COPY_WORDS, num_warps=8)


@triton.jit(do_not_specialize=["layer", "rows"])
def _rotate_and_write(
    qkv, staged, queries, cache, records, row_segments, positions, frequencies, scale,
    query_weight, query_epsilon, key_weight, key_epsilon, value_weight, value_epsilon, layer, rows,
    ROW_HEADS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr,
    QUERY_GROWTH: tl.constexpr, QUERY_INTERVAL: tl.constexpr, BLOCK: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """A head is taken as pairs of columns. The first ROTATED pairs are the rope's, and the rest pair up likewise."""
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = vector // ROW_HEADS
    head = vector % ROW_HEADS
    is_row = row < rows
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    is_pair = pair < DIM // 2
    low = tl.where(pair < ROTATED, pair, pair + ROTATED)
    high = tl.where(pair < ROTATED, pair + ROTATED, pair + DIM // 2)
    live = is_row & is_pair
    # These loads wait for one another, so they start first. The compiler would not move them above a store.
    half, slot, is_kept = _place(cache, records, row_segments, layer, row, is_row, head, HEADS, KV_HEADS, DIM)
    first = tl.load(qkv + vector * DIM + low, live, 0.0).to(tl.float32)
    second = tl.load(qkv + vector * DIM + high, live, 0.0).to(tl.float32)
    if query_weight is not None:
        first, second = _norm(first, second, is_query, query_weight, query_epsilon, low, high, is_pair, DIM)
    if key_weight is not None:
        first, second = _norm(first, second, ~(is_query | is_value), key_weight, key_epsilon, low, high, is_pair, DIM)
    if value_weight is not None:
        first, second = _norm(first, second, is_value, value_weight, value_epsilon, low, high, is_pair, DIM)
    if frequencies is not None:
        position = tl.load(positions + row, is_row, 0)
        angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < ROTATED, 0.0)
        is_rotated = ~is_value & (pair < ROTATED)
        cos = tl.where(is_rotated, tl.cos(angle) * scale, 1.0)
        sin = tl.where(is_rotated, tl.sin(angle) * scale, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
        if QUERY_GROWTH != 0:
            growth = tl.where(
                is_query, 1 + QUERY_GROWTH * tl.log(1.0 + (position // QUERY_INTERVAL).to(tl.float32)), 1.0
            )
            first, second = first * growth, second * growth
    if staged is not None:
        tl.store(staged + vector * DIM + low, first, live)
        tl.store(staged + vector * DIM + high, second, live)
    else:
        first = narrowed(first, cache.dtype.element_ty)
        second = narrowed(second, cache.dtype.element_ty)
        if HEADS > 0:
            query = queries + (row * HEADS + head) * DIM
            tl.store(query + low, first, live & is_query)
            tl.store(query + high, second, live & is_query)
        tl.store(half + slot % PAGE * DIM + low, first, live & is_kept)
        tl.store(half + slot % PAGE * DIM + high, second, live & is_kept)


@triton.jit(do_not_specialize=["layer", "rows"])
def _quantize_and_write(
    staged, queries, cache, records, row_segments, layer, rows,
    ROW_HEADS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTATION: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, head, column = vector // ROW_HEADS, vector % ROW_HEADS, tl.arange(0, BLOCK_DIM)[None, :]
    live = (row < rows)[:, None] & (column < DIM)
    heads = tl.load(staged + vector[:, None] * DIM + column, live, 0.0)
    heads = tl.where((head < HEADS + KV_HEADS)[:, None], hadamard(heads, ROTATION), heads)
    if HEADS > 0:
        query = queries + (row * HEADS + head)[:, None] * DIM + column
        tl.store(query, narrowed(heads, queries.dtype.element_ty), live & (head < HEADS)[:, None])
    half, slot, is_kept = _place(cache, records, row_segments, layer, row, row < rows, head, HEADS, KV_HEADS, DIM)
    store_vectors(half, slot, is_kept, heads, DIM)


@triton.jit
def _place(
    cache, records, row_segments, layer, row, is_row, head,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Returns where heads of rows go in the cache, as for `store_vectors`."""
    record = records + tl.load(row_segments + row, is_row, 0) * FIELDS
    slot = tl.load(record + LENGTH) - tl.load(record + ROWS) + row - tl.load(record + FIRST_ROW)
    is_kept = is_row & (head >= HEADS) & (slot >= 0)  # a padding row has a negative slot
    kv_head = head % KV_HEADS
    table, first_part = table_of(record, layer, kv_head)
    part = first_part + tl.load(table + slot // PAGE, is_kept, 0)
    return half_of(cache, part, kv_head, (head >= HEADS + KV_HEADS).to(tl.int64), KV_HEADS, DIM), slot, is_kept


@triton.jit
def _norm(first, second, applies, weight, epsilon, low, high, is_pair, DIM: tl.constexpr):
    """Applies RMSNorm to the heads where `applies` is true. Each head is given as its columns `low` and `high`."""
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + epsilon)
    first *= tl.where(applies, scale * tl.load(weight + low, is_pair, 0.0), 1.0)
    second *= tl.where(applies, scale * tl.load(weight + high, is_pair, 0.0), 1.0)
    return first, second


@triton.jit(do_not_specialize=["segment", "layer", "first_slot", "count"])
def _gather(
    cache, records, out, segment, layer, first_slot, count,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_SLOTS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    record, kv_head, is_value = records + segment * FIELDS, tl.program_id(1), tl.program_id(2)
    index = tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)
    slot = first_slot + index
    is_slot = slot < tl.load(record + LENGTH)
    table, first_part = table_of(record, layer, kv_head)
    half = half_of(cache, first_part + tl.load(table + slot // PAGE, is_slot, 0), kv_head, is_value, KV_HEADS, DIM)
    vectors = load_vectors(half, slot, is_slot, DIM, BLOCK_DIM).to(tl.float32)
    vector, column = (is_value * count + index[:, None]).to(tl.int64) * KV_HEADS + kv_head, tl.arange(0, BLOCK_DIM)
    live = (index < count)[:, None] & (column < DIM)[None, :]
    tl.store(out + vector * DIM + column[None, :], narrowed(vectors, out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["count", "pages"])
def _copy_slots(
    cache, copies, counts, count, pages,
    HALF_STRIDE: tl.constexpr, VECTORS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector = tl.arange(0, BLOCK_VECTORS)[:, None]
    column = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)[None, :]
    live = (vector < VECTORS) & (column < DIM)
    first_part = tl.program_id(1).to(tl.int64) * pages
    copies += tl.program_id(0) * count
    for index in range(count if counts is None else tl.load(counts + tl.program_id(0))):
        source = tl.load(copies + index)
        target = tl.load(copies + tl.num_programs(0) * count + index)
        if source != target:
            source_half = cache + ((first_part + source // PAGE) * VECTORS + vector) * HALF_STRIDE
            target_half = cache + ((first_part + target // PAGE) * VECTORS + vector) * HALF_STRIDE
            values = tl.load(source_half + source % PAGE * DIM + column, live)
            tl.store(target_half + target % PAGE * DIM + column, values, live)
            if HALF_STRIDE > PAGE * DIM:  # 8-bit KV is never wider than one program's columns
                scales = tl.load(scale_of(source_half, source, DIM), vector < VECTORS)
                tl.store(scale_of(target_half, target, DIM), scales, vector < VECTORS)
            tl.debug_barrier()  # one copy's source may be the next one's target


@triton.jit(do_not_specialize=["count"])
def _copy_memory(jobs, count, BLOCK: tl.constexpr):
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        source = tl.load(jobs + 3 * index).to(tl.pointer_type(tl.int64))
        target = tl.load(jobs + 3 * index + 1).to(tl.pointer_type(tl.int64))
        words = (tl.load(jobs + 3 * index + 2) // 8).to(tl.int32)
        for start in range(0, words, BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(target + at, tl.load(source + at, at < words), at < words)
