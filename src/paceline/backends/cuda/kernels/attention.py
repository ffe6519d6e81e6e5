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
    FIRST_SCORING_ROW,
    INTERPRETED,
    ITEM_FIELDS,
    LENGTH,
    MASSES,
    PAGE,
    ROWS,
    SCORED_BLOCKS,
    SCORING_ROWS,
    SEGMENT,
    SPLIT,
    SPLITS,
    TREE_START,
    WEIGHING,
    block_of,
    half_of,
    load_codes,
    load_vectors,
    narrowed,
    product,
    scale_of,
    table_of,
)
from paceline.backends.cuda.kernels.kv import LayerAttention
from paceline.backends.cuda.layout import Layout

_TILE_BYTES = 2**14  # of keys that one iteration of the loop loads
# The programs that share the merging of one work item, and the pairs and the splits that each takes at a time.
_SMALL_MERGE, _LARGE_MERGE = (4, 1, 32), (8, 4, 8)
_MERGED_VECTORS = 16
_MIN_MASS = tl.constexpr(1e-37)
_MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible slot gives no NaN


class Attended(NamedTuple):
    """The output of attention, over whole contexts."""

    values: Tensor  # [rows, heads, head_dim]
    log_sums: Tensor  # [rows, heads], log2 of the softmax's denominator


def base2_scale(scale: float) -> float:
    """Converts a softmax scale for kernels that use exp2 in place of exp."""
    return scale * math.log2(math.e)


def attend(
    queries: Tensor, cache: Tensor, layout: Layout, layer: int, attention: LayerAttention, num_items: int, weighs: bool
) -> Attended:
    """Does the layout's first work items. The cache must hold the rows' own KV already.

    If it `weighs`, it also notes the masses of each of the layout's weighings.
    """
    rows, heads, dim = queries.shape
    kv_heads = cache.shape[2]
    pairs = layout.tiling.pairs
    block_dim = max(block_of(dim), 32 if cache.itemsize == 1 else 0)  # half of it must still be a tile's side
    # float32 products do not run on tensor cores, so their tile must be small.
    block_slots = 16 if cache.dtype == torch.float32 else min(64, _TILE_BYTES // block_dim // queries.itemsize)
    whole = Attended(torch.empty_like(queries), queries.new_empty((rows, heads), dtype=torch.float32))
    # The results of the work items of split contexts, as [items, kv_heads, pairs].
    part_log_sums = queries.new_empty((layout.max_split_items, kv_heads, pairs), dtype=torch.float32)
    parts = part_log_sums.new_empty((*part_log_sums.shape, dim)), part_log_sums
    shapes = kv_heads, heads // kv_heads, dim, block_dim, pairs
    if not num_items:
        return whole
    _attend[num_items, kv_heads](
        queries, cache, layout.records, layout.items, layout.ancestors, layout.window_starts, *whole, *parts,
        attention.sinks, base2_scale(attention.scale), layer, *shapes, block_slots, attention.is_causal, weighs,
        num_warps=layout.tiling.warps, num_stages=layout.tiling.stages,
    )  # fmt: skip
    # The interpreter's time goes by operations, not elements.
    merges, *merged = (1, pairs, 2) if INTERPRETED else _SMALL_MERGE if pairs == 16 else _LARGE_MERGE
    _merge[layout.wave_items, kv_heads, merges](
        layout.records, layout.items, layout.max_split_items, *whole, *parts, *shapes, *merged
    )
    return whole


def merge_into(whole: Attended, part: Attended, to_base2: float, *, is_first: bool) -> None:
    """Adds the rows' attention over a further part of their context. The part may have more rows, and any strides."""
    rows, heads, dim = whole.values.shape
    _merge_into[(triton.cdiv(rows * heads, _MERGED_VECTORS),)](
        *whole, *part, *part.values.stride()[:2], *part.log_sums.stride(), to_base2, rows,
        heads, dim, is_first, _MERGED_VECTORS, block_of(dim),
    )  # fmt: skip


@triton.jit
def _work_item(items, index):
    """Returns the segment, the first pair, the split and the number of splits."""
    item = items + ITEM_FIELDS * index
    first_pair, split, splits = tl.load(item + FIRST_PAIR), tl.load(item + SPLIT), tl.load(item + SPLITS)
    return tl.load(item + SEGMENT), first_pair.to(tl.int32), split.to(tl.int32), splits.to(tl.int32)


@triton.jit(do_not_specialize=["layer"])
def _attend(
    queries, cache, records, items, ancestors, window_starts, out, log_sums, parts, part_log_sums, sinks, scale, layer,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_SLOTS: tl.constexpr, IS_CAUSAL: tl.constexpr,
    WEIGHS: tl.constexpr,
):  # fmt: skip
    """One program takes one work item and one KV head."""
    segment, first_pair, split, splits = _work_item(items, tl.program_id(0))
    kv_head = tl.program_id(1)
    if segment >= 0:
        record = records + segment * FIELDS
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

        if WEIGHS:
            has_weighing = tl.load(record + WEIGHING) != 0
            weighing = tl.load(record + WEIGHING).to(tl.pointer_type(tl.int64))
            blocks = tl.load(weighing + SCORED_BLOCKS, has_weighing, 0).to(tl.int32)
            scoring_pairs = tl.load(weighing + SCORING_ROWS, has_weighing, 0).to(tl.int32) * GROUP
            scoring_pair = pair - tl.load(weighing + FIRST_SCORING_ROW, has_weighing, 0).to(tl.int32) * GROUP
            noted_blocks = tl.where((scoring_pair >= 0) & (scoring_pair < scoring_pairs), blocks, 0)
            masses = tl.load(weighing + MASSES, has_weighing, 0).to(tl.pointer_type(tl.float32))
            masses += kv_head * blocks * scoring_pairs + scoring_pair

        # The scales of 8-bit KV go to the scores and the weights, which are far fewer than its elements.
        IS_SCALED: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth == 8
        if IS_SCALED:
            query, odd_query = tl.split(tl.reshape(query, (BLOCK_PAIRS, BLOCK_DIM // 2, 2)))
            odd_total = tl.zeros(query.shape, tl.float32)
        peak = tl.full((BLOCK_PAIRS,), _MIN_SCORE, tl.float32)
        mass = tl.full((BLOCK_PAIRS,), 0.0, tl.float32)
        total = tl.zeros(query.shape, tl.float32)
        if sinks is not None:  # The first split begins with the sink, as with a slot whose value is zero.
            peak = tl.where(split == 0, tl.load(sinks + kv_head * GROUP + pair % GROUP), peak)
            mass = tl.where(split == 0, 1.0, mass)
        for is_masked in tl.static_range(2):  # most of a context needs no mask
            for first_slot in range(middle if is_masked else start, stop if is_masked else middle, BLOCK_SLOTS):
                slot = first_slot + tl.arange(0, BLOCK_SLOTS)
                is_slot = slot < stop if is_masked else tl.full((BLOCK_SLOTS,), True, tl.int1)
                if window_starts is not None:
                    is_slot &= slot >= first_needed  # the pages behind the window may hold anything
                part = first_part + tl.load(table + slot // PAGE, is_slot, 0)
                half = half_of(cache, part, kv_head, 0, KV_HEADS, DIM)
                if IS_SCALED:
                    keys, odd_keys = load_codes(half, slot, is_slot, DIM, BLOCK_DIM)
                    scores = product(query, tl.trans(keys)) + product(odd_query, tl.trans(odd_keys))
                    scores *= (tl.load(scale_of(half, slot, DIM), is_slot, 0.0) * scale)[None, :]
                else:
                    scores = product(query, tl.trans(load_vectors(half, slot, is_slot, DIM, BLOCK_DIM))) * scale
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
                peak, mass = new_peak, mass * rescale
                if WEIGHS:
                    mass += _note_masses(weights, peak, masses, first_slot // PAGE, noted_blocks, scoring_pairs)
                else:
                    mass += tl.sum(weights, 1)
                half = half_of(cache, part, kv_head, 1, KV_HEADS, DIM)
                if IS_SCALED:
                    weights *= tl.load(scale_of(half, slot, DIM), is_slot, 0.0)[None, :]
                    values, odd_values = load_codes(half, slot, is_slot, DIM, BLOCK_DIM)
                    odd_total = odd_total * rescale[:, None] + product(narrowed(weights, query.dtype), odd_values)
                else:
                    values = load_vectors(half, slot, is_slot, DIM, BLOCK_DIM)
                total = total * rescale[:, None] + product(narrowed(weights, query.dtype), values)

        if IS_SCALED:
            total = tl.interleave(total, odd_total)
        mass = tl.maximum(mass, 1.0)  # the best slot alone weighs 1, so this changes only a sum over no slots
        if splits == 1:
            tl.store(out + vector[:, None] * DIM + column, narrowed(total / mass[:, None], out.dtype.element_ty), live)
            tl.store(log_sums + vector, peak + tl.log2(mass), is_pair)
        else:
            place = (tl.program_id(0) * KV_HEADS + kv_head) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
            tl.store(parts + place[:, None] * DIM + column, total / mass[:, None], live)
            tl.store(part_log_sums + place, peak + tl.log2(mass), is_pair)


@triton.jit
def _note_masses(weights, peak, masses, first_block, blocks, stride):
    """Stores log2 of each pair's mass in those of this step's blocks that it notes, and returns its mass in all."""
    BLOCKS: tl.constexpr = weights.shape[1] // PAGE
    by_block = tl.sum(tl.reshape(weights, (weights.shape[0], BLOCKS, PAGE)), 2)
    total = tl.zeros(peak.shape, tl.float32)
    for index in tl.static_range(BLOCKS):
        mass = tl.sum(tl.where(tl.arange(0, BLOCKS)[None, :] == index, by_block, -0.0), 1)
        at, live = masses + (first_block + index) * stride, blocks > first_block + index
        if INTERPRETED:
            tl.store(at, tl.log2(tl.maximum(mass, _MIN_MASS)) + peak, live)
        else:  # tl.log2 takes 25 instructions, and tl.store would pass the values through shared memory.
            tl.inline_asm_elementwise(
                """{ .reg .pred live; setp.ne.b32 live, $4, 0;
                lg2.approx.ftz.f32 $0, $1; add.f32 $0, $0, $2; @live st.global.f32 [$3], $0; }""",
                "=&f,f,f,l,r", [mass, peak, at.to(tl.int64), live.to(tl.int32)], tl.float32, False, 1,
            )  # fmt: skip
        total += mass
    return total


@triton.jit
def _merge(
    records, items, num_items, out, log_sums, parts, part_log_sums,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
):  # fmt: skip
    """Combines the splits' outputs, each weighted by its part of the softmax's denominator.

    The programs of all the work items of a tile share its pairs between them, BLOCK at a time.
    """
    index, kv_head = tl.program_id(0), tl.program_id(1)
    segment, first_pair, own_split, splits = _work_item(items, index)
    while (splits > 1) & (index < num_items):  # The items of split contexts come first.
        first_row = tl.load(records + segment * FIELDS + FIRST_ROW)
        num_pairs = tl.minimum(
            tl.load(records + segment * FIELDS + ROWS).to(tl.int32) * GROUP - first_pair, BLOCK_PAIRS
        )
        column = tl.arange(0, BLOCK_DIM)[None, :]
        first = (tl.program_id(2) * splits + own_split) * BLOCK
        for start in range(first, num_pairs, tl.num_programs(2) * splits * BLOCK):
            offset = start + tl.arange(0, BLOCK)
            is_pair = offset < num_pairs
            peak = tl.full((BLOCK,), 2 * _MIN_SCORE, tl.float32)
            mass, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, BLOCK_DIM), tl.float32)
            for first_split in range(0, splits, BLOCK_SPLITS):
                split = first_split + tl.arange(0, BLOCK_SPLITS)[None, :]
                place = ((index - own_split + split) * KV_HEADS + kv_head) * BLOCK_PAIRS + offset[:, None]
                is_part = is_pair[:, None] & (split < splits)
                split_log_sums = tl.load(part_log_sums + place, is_part, 2 * _MIN_SCORE)
                live = is_part[:, :, None] & (column < DIM)[:, None, :]
                values = tl.load(parts + place[:, :, None] * DIM + column[:, None, :], live, 0.0)
                new_peak = tl.maximum(peak, tl.max(split_log_sums, 1))
                weights, rescale = tl.exp2(split_log_sums - new_peak[:, None]), tl.exp2(peak - new_peak)
                total = total * rescale[:, None] + tl.sum(values * weights[:, :, None], 1)
                peak, mass = new_peak, mass * rescale + tl.sum(weights, 1)
            pair = first_pair + offset
            vector = ((first_row + pair // GROUP) * KV_HEADS + kv_head) * GROUP + pair % GROUP
            merged = narrowed(total / mass[:, None], out.dtype.element_ty)
            tl.store(out + vector[:, None] * DIM + column, merged, is_pair[:, None] & (column < DIM))
            tl.store(log_sums + vector, peak + tl.log2(mass), is_pair)
        index += tl.num_programs(0)
        if index < num_items:
            segment, first_pair, own_split, splits = _work_item(items, index)


@triton.jit(
    do_not_specialize=["rows", "sums_row_stride", "sums_head_stride"],
    do_not_specialize_on_alignment=["log_sums", "part_log_sums"],
)
def _merge_into(
    out, log_sums, part, part_log_sums, row_stride, head_stride, sums_row_stride, sums_head_stride, to_base2, rows,
    HEADS: tl.constexpr, DIM: tl.constexpr, IS_FIRST: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, head, column = vector // HEADS, vector % HEADS, tl.arange(0, BLOCK_DIM)[None, :]
    live = (row < rows)[:, None] & (column < DIM)
    values = tl.load(part + (row * row_stride + head * head_stride)[:, None] + column, live, 0.0).to(tl.float32)
    log_sum = tl.load(part_log_sums + row * sums_row_stride + head * sums_head_stride, row < rows, 0.0) * to_base2
    if not IS_FIRST:
        earlier_log_sum = tl.load(log_sums + vector, row < rows, 0.0)
        earlier = tl.load(out + vector[:, None] * DIM + column, live, 0.0).to(tl.float32)
        peak = tl.maximum(log_sum, earlier_log_sum)
        mass, earlier_mass = tl.exp2(log_sum - peak), tl.exp2(earlier_log_sum - peak)
        values += (earlier - values) * (earlier_mass / (mass + earlier_mass))[:, None]
        log_sum = peak + tl.log2(mass + earlier_mass)
        tl.debug_barrier()  # several threads have read each of the log-sums that are about to change
    tl.store(out + vector[:, None] * DIM + column, narrowed(values, out.dtype.element_ty), live)
    tl.store(log_sums + vector, log_sum, row < rows)
