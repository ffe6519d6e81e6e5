"""Attention over pages, for prompts and trees alike: only the tiling differs. Scores are in powers of two."""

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

_TILE_BYTES = 2**14  # of keys, in one turn of the loop
_MERGE_TILE = 4096
_FAR_BELOW = tl.constexpr(-1e30)  # finite, so that a row that sees nothing makes no NaN


class Attended(NamedTuple):
    values: Tensor  # [rows, heads, head_dim]
    log_sums: Tensor  # [rows, heads], of the weights before they were normalized


def base2_scale(scale: float) -> float:
    """Converts a softmax scale for kernels that use exp2 in place of exp."""
    return scale * math.log2(math.e)


def attend(queries: Tensor, cache: Tensor, layout: Layout, layer: int, scale: float) -> Attended:
    (rows, heads, dim), kv_heads, tiling = queries.shape, cache.shape[2], layout.tiling
    block_dim = block_of(dim)
    # float32 has no tensor cores to hold a larger tile.
    block_slots = 16 if cache.dtype == torch.float32 else min(64, _TILE_BYTES // block_dim // cache.element_size())
    whole = parts = Attended(torch.empty_like(queries), queries.new_empty((rows, heads), dtype=torch.float32))
    if tiling.splits > 1:
        parts = Attended(*(one.new_empty((tiling.splits, *one.shape), dtype=torch.float32) for one in whole))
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
    tile, kv_head, split = tiles + 2 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    segment = tl.load(tile)
    if segment >= 0:
        record, first_pair = records + segment * FIELDS, tl.load(tile + 1).to(tl.int32)
        length, rows = tl.load(record + LENGTH).to(tl.int32), tl.load(record + ROWS).to(tl.int32)
        tree_start, spans = (
            tl.load(record + TREE_START).to(tl.int32),
            tl.load(record + SPANS).to(tl.pointer_type(tl.int32)),
        )
        table, first_part = table_of(record, layer, kv_head)

        pair, column = first_pair + tl.arange(0, BLOCK_PAIRS), tl.arange(0, BLOCK_DIM)[None, :]
        is_pair, own_slot = pair < rows * GROUP, length - rows + pair // GROUP
        row = tl.load(record + FIRST_ROW) + pair // GROUP
        vector = (row * KV_HEADS + kv_head) * GROUP + pair % GROUP
        live = is_pair[:, None] & (column < DIM)
        query = tl.load(queries + vector[:, None] * DIM + column, live, 0.0)
        chain_end = tl.minimum(own_slot + 1, tree_start)
        number = tl.load(spans + 2 * (own_slot - tree_start), is_pair & (own_slot >= tree_start), -1)

        seen = tl.minimum(length, length - rows + (first_pair + BLOCK_PAIRS - 1) // GROUP + 1)
        if window_starts is not None:
            window_start = tl.load(window_starts + row, is_pair, length).to(tl.int32)
            earliest = tl.min(window_start, 0) // PAGE * PAGE
        else:
            earliest = 0
        turn = tl.num_programs(2) * BLOCK_SLOTS
        share = tl.maximum((seen - earliest + turn - 1) // turn, 1) * BLOCK_SLOTS
        start = earliest + split * share
        stop = tl.maximum(start, tl.minimum(start + share, seen))
        if window_starts is not None:
            middle = start  # a window hides slots at the near end too, so every slot is masked
        else:
            seen_by_all = tl.minimum(length - rows + first_pair // GROUP + 1, tree_start)
            middle = tl.minimum(tl.maximum(seen_by_all // BLOCK_SLOTS * BLOCK_SLOTS, start), stop)

        peak = tl.full((BLOCK_PAIRS,), _FAR_BELOW, tl.float32)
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
                    span, is_node = spans + 2 * (slot - tree_start), is_slot & (slot >= tree_start)
                    lowest, past = tl.load(span, is_node, 0)[None, :], tl.load(span + 1, is_node, 0)[None, :]
                    is_ancestor = (lowest <= number[:, None]) & (number[:, None] < past)
                    in_chain = slot[None, :] < tl.minimum(chain_end, stop)[:, None]
                    is_visible = in_chain | is_ancestor
                    if window_starts is not None:
                        is_visible &= slot[None, :] >= window_start[:, None]
                    scores = tl.where(is_visible, scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, kept = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                values = tl.load(at + PAGE * DIM, is_stored, 0.0)
                total = total * kept[:, None] + product(narrowed(weights, values.dtype), values)
                peak, mass = new_peak, mass * kept + tl.sum(weights, 1)

        vector += split.to(tl.int64) * all_rows * (KV_HEADS * GROUP)
        mass = tl.maximum(mass, 1.0)  # which it is already, unless nothing was seen
        tl.store(out + vector[:, None] * DIM + column, narrowed(total / mass[:, None], out.dtype.element_ty), live)
        tl.store(log_sums + vector, peak + tl.log2(mass), is_pair)


@triton.jit(do_not_specialize=["vectors"])
def _merge(
    parts, part_log_sums, out, log_sums, vectors,
    SPLITS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector, column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_DIM)
    is_vector, at = vector < vectors, vector[:, None] + tl.arange(0, SPLITS).to(tl.int64)[None, :] * vectors
    each = tl.load(part_log_sums + at, is_vector[:, None], 0.0)
    peak = tl.max(each, 1)
    weights = tl.exp2(each - peak[:, None])
    live = is_vector[:, None] & (column < DIM)[None, :]
    values = tl.load(parts + at[:, :, None] * DIM + column[None, None, :], live[:, None, :], 0.0)
    mass = tl.sum(weights, 1)
    merged = tl.sum(values * weights[:, :, None], 1) / mass[:, None]
    tl.store(out + vector[:, None] * DIM + column[None, :], narrowed(merged, out.dtype.element_ty), live)
    tl.store(log_sums + vector, peak + tl.log2(mass), is_vector)
