"""Paged flash attention. One kernel serves prefill, decode and draft trees, and only its tiling differs.

The softmax is computed in base 2. A pair is one query head of one row; see `Tiling` in layout.py.
"""

import math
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
    SPANS,
    TREE_START,
    block_of,
    key_offset,
    narrowed,
    product,
    table_of,
)
from paceline.backends.cuda.layout import Layout

_TILE_BYTES = 2**14  # of keys that one iteration of the loop loads
_MERGE_TILE = 4096
_MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible slot gives no NaN


class Attended(NamedTuple):
    """The output of attention, over a whole context or over one split of it."""

    values: Tensor  # [rows, heads, head_dim]
    log_sums: Tensor  # [rows, heads], log2 of the softmax's denominator


def base2_scale(scale: float) -> float:
    """Converts a softmax scale for kernels that use exp2 in place of exp."""
    return scale * math.log2(math.e)


def attend(queries: Tensor, cache: Tensor, layout: Layout, layer: int, scale: float) -> Attended:
    """Attends over the KV in the cache, which must hold that of the rows themselves already."""
    rows, heads, dim = queries.shape
    kv_heads = cache.shape[2]
    tiling = layout.tiling
    block_dim = block_of(dim)
    # float32 products do not run on tensor cores, so their tile must be small.
    block_slots = 16 if cache.dtype == torch.float32 else min(64, _TILE_BYTES // block_dim // cache.element_size())
    whole = parts = Attended(torch.empty_like(queries), queries.new_empty((rows, heads), dtype=torch.float32))
    if tiling.splits > 1:
        parts = Attended(*(full.new_empty((tiling.splits, *full.shape), dtype=torch.float32) for full in whole))
    _attend[tiling.tiles, kv_heads, tiling.splits](
        queries, cache, layout.records, layout.tiles, layout.window_starts, *parts, base2_scale(scale), layer, rows,
        kv_heads, heads // kv_heads, dim, block_dim, tiling.pairs, block_slots,
        num_warps=8 if tiling.pairs == 128 else 4, num_stages=5 if tiling.pairs == 16 else 3,
    )  # fmt: skip
    if tiling.splits > 1:
        block = max(1, _MERGE_TILE // (tiling.splits * block_dim))
        _merge[(triton.cdiv(rows * heads, block),)](*parts, *whole, rows * heads, tiling.splits, dim, block, block_dim)
    return whole


@triton.jit(do_not_specialize=["layer", "all_rows"])
def _attend(
    queries, cache, records, tiles, window_starts, out, log_sums, scale, layer, all_rows,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
):  # fmt: skip
    """One program takes one tile of pairs, one KV head and one split of the context."""
    tile = tiles + 2 * tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    segment = tl.load(tile)
    if segment >= 0:  # a tile that the batch does not need is marked with -1
        record = records + segment * FIELDS
        first_pair = tl.load(tile + 1).to(tl.int32)
        length = tl.load(record + LENGTH).to(tl.int32)
        rows = tl.load(record + ROWS).to(tl.int32)
        tree_start = tl.load(record + TREE_START).to(tl.int32)
        spans = tl.load(record + SPANS).to(tl.pointer_type(tl.int32))
        table, first_part = table_of(record, layer, kv_head)

        pair = first_pair + tl.arange(0, BLOCK_PAIRS)
        column = tl.arange(0, BLOCK_DIM)[None, :]
        is_pair = pair < rows * GROUP
        row_slot = length - rows + pair // GROUP
        row = tl.load(record + FIRST_ROW) + pair // GROUP
        vector = (row * KV_HEADS + kv_head) * GROUP + pair % GROUP
        live = is_pair[:, None] & (column < DIM)
        query = tl.load(queries + vector[:, None] * DIM + column, live, 0.0)
        chain_end = tl.minimum(row_slot + 1, tree_start)
        dfs_index = tl.load(spans + 2 * (row_slot - tree_start), is_pair & (row_slot >= tree_start), -1)

        # This split covers the slots from `start` to `stop`. Every pair sees those before `middle`.
        end_slot = tl.minimum(length, length - rows + (first_pair + BLOCK_PAIRS - 1) // GROUP + 1)
        if window_starts is not None:
            window_start = tl.load(window_starts + row, is_pair, length).to(tl.int32)
            earliest = tl.min(window_start, 0) // PAGE * PAGE
        else:
            earliest = 0
        round_size = tl.num_programs(2) * BLOCK_SLOTS
        split_size = tl.maximum((end_slot - earliest + round_size - 1) // round_size, 1) * BLOCK_SLOTS
        start = earliest + split * split_size
        stop = tl.maximum(start, tl.minimum(start + split_size, end_slot))
        if window_starts is not None:
            middle = start  # a window also hides early slots, so all of them go through the mask
        else:
            seen_by_all = tl.minimum(length - rows + first_pair // GROUP + 1, tree_start)
            middle = tl.minimum(tl.maximum(seen_by_all // BLOCK_SLOTS * BLOCK_SLOTS, start), stop)

        peak = tl.full((BLOCK_PAIRS,), _MIN_SCORE, tl.float32)
        mass = tl.full((BLOCK_PAIRS,), 0.0, tl.float32)
        total = tl.full((BLOCK_PAIRS, BLOCK_DIM), 0.0, tl.float32)
        for is_masked in tl.static_range(2):  # most of a context needs no mask
            for first_slot in range(middle if is_masked else start, stop if is_masked else middle, BLOCK_SLOTS):
                slot = first_slot + tl.arange(0, BLOCK_SLOTS)
                is_slot = slot < stop if is_masked else tl.full((BLOCK_SLOTS,), True, tl.int1)
                part = first_part + tl.load(table + slot // PAGE, is_slot, 0)
                at = cache + key_offset(part, kv_head, slot, KV_HEADS, DIM)[:, None] + column
                is_stored = is_slot[:, None] & (column < DIM)
                scores = product(query, tl.trans(tl.load(at, is_stored, 0.0))) * scale
                if is_masked:
                    span = spans + 2 * (slot - tree_start)
                    is_node = is_slot & (slot >= tree_start)
                    span_start = tl.load(span, is_node, 0)[None, :]
                    span_end = tl.load(span + 1, is_node, 0)[None, :]
                    is_ancestor = (span_start <= dfs_index[:, None]) & (dfs_index[:, None] < span_end)
                    in_chain = slot[None, :] < tl.minimum(chain_end, stop)[:, None]
                    is_visible = in_chain | is_ancestor
                    if window_starts is not None:
                        is_visible &= slot[None, :] >= window_start[:, None]
                    scores = tl.where(is_visible, scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - new_peak[:, None])
                rescale = tl.exp2(peak - new_peak)
                values = tl.load(at + PAGE * DIM, is_stored, 0.0)
                total = total * rescale[:, None] + product(narrowed(weights, values.dtype), values)
                peak, mass = new_peak, mass * rescale + tl.sum(weights, 1)

        vector += split.to(tl.int64) * all_rows * (KV_HEADS * GROUP)
        mass = tl.maximum(mass, 1.0)  # the best slot alone weighs 1, so this changes only a sum over no slots
        tl.store(out + vector[:, None] * DIM + column, narrowed(total / mass[:, None], out.dtype.element_ty), live)
        tl.store(log_sums + vector, peak + tl.log2(mass), is_pair)


@triton.jit(do_not_specialize=["vectors"])
def _merge(
    parts, part_log_sums, out, log_sums, vectors,
    SPLITS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Combines the splits' outputs, each weighted by its part of the softmax's denominator."""
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.arange(0, BLOCK_DIM)
    is_vector = vector < vectors
    at = vector[:, None] + tl.arange(0, SPLITS).to(tl.int64)[None, :] * vectors
    split_log_sums = tl.load(part_log_sums + at, is_vector[:, None], 0.0)
    peak = tl.max(split_log_sums, 1)
    weights = tl.exp2(split_log_sums - peak[:, None])
    live = is_vector[:, None] & (column < DIM)[None, :]
    values = tl.load(parts + at[:, :, None] * DIM + column[None, None, :], live[:, None, :], 0.0)
    mass = tl.sum(weights, 1)
    merged = tl.sum(values * weights[:, :, None], 1) / mass[:, None]
    tl.store(out + vector[:, None] * DIM + column[None, :], narrowed(merged, out.dtype.element_ty), live)
    tl.store(log_sums + vector, peak + tl.log2(mass), is_vector)
