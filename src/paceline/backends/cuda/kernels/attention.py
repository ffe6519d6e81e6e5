"""Paged flash attention. One kernel serves prefill, decode and draft trees, and only its tiling differs.

The softmax is computed in base 2. A pair is one query head of one row; see `Size` in layout.py.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import (
    ANCESTOR_WORDS,
    FIELDS,
    FIRST_PAIR,
    FIRST_ROW,
    INTERPRETED,
    ITEM_FIELDS,
    LENGTH,
    MAX_SPLITS,
    PAGE,
    ROWS,
    SEGMENT,
    SPLIT,
    SPLITS,
    TREE_START,
    block_of,
    half_of,
    load_vectors,
    narrowed,
    product,
    table_of,
)
from paceline.backends.cuda.kernels.kv import LayerAttention
from paceline.backends.cuda.layout import Layout

_TILE_BYTES = 2**14  # of keys that one iteration of the loop loads
_MERGES_PER_ITEM = 4  # the programs that share the merging of one work item's pairs
_AMPLE_SHARED_BYTES = 160 * 2**10  # as on an A100 or an H100
_MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible slot gives no NaN


class Attended(NamedTuple):
    """The output of attention, over whole contexts."""

    values: Tensor  # [rows, heads, head_dim]
    log_sums: Tensor  # [rows, heads], log2 of the softmax's denominator


def base2_scale(scale: float) -> float:
    """Converts a softmax scale for kernels that use exp2 in place of exp."""
    return scale * math.log2(math.e)


def attend(queries: Tensor, cache: Tensor, layout: Layout, layer: int, attention: LayerAttention) -> Attended:
    """Attends over the KV in the cache, which must hold that of the rows themselves already."""
    rows, heads, dim = queries.shape
    kv_heads = cache.shape[2]
    pairs = layout.size.tile_pairs
    block_dim = block_of(dim)
    # float32 products do not run on tensor cores, so their tile must be small.
    block_slots = 16 if cache.dtype == torch.float32 else min(64, _TILE_BYTES // block_dim // queries.itemsize)
    whole = Attended(torch.empty_like(queries), queries.new_empty((rows, heads), dtype=torch.float32))
    # The results of the work items of split contexts, as [items, kv_heads, pairs].
    part_log_sums = queries.new_empty((layout.max_split_items, kv_heads, pairs), dtype=torch.float32)
    parts = part_log_sums.new_empty((*part_log_sums.shape, dim)), part_log_sums
    # The page table is one more load before that of the KV, so only five stages overlap both with the products.
    stages = 5 if pairs < 128 or layout.shared_bytes >= _AMPLE_SHARED_BYTES else 3
    shapes = kv_heads, heads // kv_heads, dim, block_dim, pairs
    _attend[layout.num_items, kv_heads](
        queries, cache, layout.records, layout.items, layout.ancestors, layout.window_starts, *whole, *parts,
        base2_scale(attention.scale), layer, *shapes, block_slots, attention.is_causal,
        num_warps=8 if pairs == 128 else 4, num_stages=stages,
    )  # fmt: skip
    merges = 1 if INTERPRETED else _MERGES_PER_ITEM
    _merge[layout.max_split_items, kv_heads, merges](layout.records, layout.items, *whole, *parts, *shapes)
    return whole


@triton.jit(do_not_specialize=["layer"])
def _attend(
    queries, cache, records, items, ancestors, window_starts, out, log_sums, parts, part_log_sums, scale, layer,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_SLOTS: tl.constexpr, IS_CAUSAL: tl.constexpr,
):  # fmt: skip
    """One program takes one work item and one KV head."""
    item = items + ITEM_FIELDS * tl.program_id(0)
    kv_head = tl.program_id(1)
    segment = tl.load(item + SEGMENT)
    if segment >= 0:
        record = records + segment * FIELDS
        first_pair = tl.load(item + FIRST_PAIR).to(tl.int32)
        split = tl.load(item + SPLIT).to(tl.int32)
        splits = tl.load(item + SPLITS).to(tl.int32)
        length = tl.load(record + LENGTH).to(tl.int32)
        rows = tl.load(record + ROWS).to(tl.int32)
        tree_start = tl.load(record + TREE_START).to(tl.int32)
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

        # This split covers the slots from `start` to `stop`. Every pair sees those before `middle`.
        end_slot = tl.minimum(length, length - rows + (first_pair + BLOCK_PAIRS - 1) // GROUP + 1)
        if not IS_CAUSAL:
            chain_end = tl.maximum(chain_end, tree_start)
            end_slot = tl.maximum(end_slot, tree_start)
        if window_starts is not None:
            window_start = tl.load(window_starts + row, is_pair, length).to(tl.int32)
            first_needed = tl.min(window_start, 0)
            earliest = first_needed // BLOCK_SLOTS * BLOCK_SLOTS
        else:
            earliest = 0
        round_size = splits * BLOCK_SLOTS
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
                if window_starts is not None:
                    is_slot &= slot >= first_needed  # the pages behind the window may hold anything
                part = first_part + tl.load(table + slot // PAGE, is_slot, 0)
                keys = load_vectors(half_of(cache, part, kv_head, 0, KV_HEADS, DIM), slot, is_slot, DIM, BLOCK_DIM)
                scores = product(query, tl.trans(keys)) * scale
                if is_masked:
                    word = tl.maximum(first_slot // 64 - tree_start // 64, 0)  # a block of slots lies within one word
                    bits = tl.load(ancestors + row * ANCESTOR_WORDS + word, is_pair, 0)
                    is_node = is_slot & (slot >= tree_start)
                    is_ancestor = ((bits[:, None] >> (slot % 64)[None, :]) & 1 != 0) & is_node[None, :]
                    in_chain = slot[None, :] < tl.minimum(chain_end, stop)[:, None]
                    is_visible = in_chain | is_ancestor
                    if window_starts is not None:
                        is_visible &= slot[None, :] >= window_start[:, None]
                    scores = tl.where(is_visible, scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - new_peak[:, None])
                rescale = tl.exp2(peak - new_peak)
                values = load_vectors(half_of(cache, part, kv_head, 1, KV_HEADS, DIM), slot, is_slot, DIM, BLOCK_DIM)
                total = total * rescale[:, None] + product(narrowed(weights, query.dtype), values)
                peak, mass = new_peak, mass * rescale + tl.sum(weights, 1)

        mass = tl.maximum(mass, 1.0)  # the best slot alone weighs 1, so this changes only a sum over no slots
        if splits == 1:
            tl.store(out + vector[:, None] * DIM + column, narrowed(total / mass[:, None], out.dtype.element_ty), live)
            tl.store(log_sums + vector, peak + tl.log2(mass), is_pair)
        else:
            place = (tl.program_id(0) * KV_HEADS + kv_head) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
            tl.store(parts + place[:, None] * DIM + column, total / mass[:, None], live)
            tl.store(part_log_sums + place, peak + tl.log2(mass), is_pair)


@triton.jit
def _merge(
    records, items, out, log_sums, parts, part_log_sums,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    """Combines the splits' outputs, each weighted by its part of the softmax's denominator.

    The programs of all the work items of a tile share its pairs between them.
    """
    BLOCK: tl.constexpr = BLOCK_PAIRS if INTERPRETED else 1  # the interpreter's time goes by operations, not elements
    item = items + ITEM_FIELDS * tl.program_id(0)
    kv_head = tl.program_id(1)
    splits = tl.load(item + SPLITS).to(tl.int32)
    if splits > 1:
        record = records + tl.load(item + SEGMENT) * FIELDS
        first_pair = tl.load(item + FIRST_PAIR).to(tl.int32)
        own_split = tl.load(item + SPLIT).to(tl.int32)
        num_pairs = tl.minimum(tl.load(record + ROWS).to(tl.int32) * GROUP - first_pair, BLOCK_PAIRS)
        split = tl.arange(0, MAX_SPLITS)[None, :]
        column = tl.arange(0, BLOCK_DIM)
        first_place = ((tl.program_id(0) - own_split + split) * KV_HEADS + kv_head) * BLOCK_PAIRS
        first = (tl.program_id(2) * splits + own_split) * BLOCK
        for start in range(first, num_pairs, tl.num_programs(2) * splits * BLOCK):
            offset = start + tl.arange(0, BLOCK)
            is_pair = offset < num_pairs
            place = first_place + offset[:, None]
            is_part = is_pair[:, None] & (split < splits)
            split_log_sums = tl.load(part_log_sums + place, is_part, 2 * _MIN_SCORE)
            peak = tl.max(split_log_sums, 1)
            weights = tl.exp2(split_log_sums - peak[:, None])
            is_column = (column < DIM)[None, :]
            values = tl.load(parts + place[:, :, None] * DIM + column, is_part[:, :, None] & is_column[:, None, :], 0.0)
            mass = tl.sum(weights, 1)
            merged = narrowed(tl.sum(values * weights[:, :, None], 1) / mass[:, None], out.dtype.element_ty)
            pair = first_pair + offset
            vector = ((tl.load(record + FIRST_ROW) + pair // GROUP) * KV_HEADS + kv_head) * GROUP + pair % GROUP
            tl.store(out + vector[:, None] * DIM + column, merged, is_pair[:, None] & is_column)
            tl.store(log_sums + vector, peak + tl.log2(mass), is_pair)
