"""Scores a segment's blocks for a retrieval. Means are left as sums, which rank the same.

Scores by attention's weights come from the masses that attention has just noted. Scores by summaries are computed
after the pass, from the queries that each layer has kept.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.common import (
    FIELDS,
    FIRST_ROW,
    FIRST_SCORING_ROW,
    INTERPRETED,
    LENGTH,
    MASSES,
    PAGE,
    ROWS,
    SCORED_BLOCKS,
    SCORED_SEGMENT,
    SCORES,
    SCORING_ROWS,
    TAKES_MAX,
    WEIGHING_FIELDS,
    block_of,
    hadamard,
    half_of,
    load_vectors,
    product,
    store_vectors,
    table_of,
)
from paceline.backends.cuda.layout import Layout
from paceline.backends.kv_formats import rotation_size
from paceline.backends.segments import Retrieval

_BLOCK_ROWS = 32  # scoring rows in one matrix product
_WEIGHED_BLOCKS, _WEIGHED_PAIRS = 8, 128
_WEIGHING_PROGRAMS = 512  # for each KV head, so that each takes one turn at up to 64K tokens


def score_by_weights(log_sums: Tensor, layout: Layout, layer: int, kv_heads: int) -> None:
    """Fills a layer's part of each of `layout.scores`."""
    group = log_sums.shape[1] // kv_heads
    _score_by_weights[(1 if INTERPRETED else _WEIGHING_PROGRAMS), kv_heads](
        layout.records, layout.weighings, log_sums, layer,
        kv_heads, group, _WEIGHED_BLOCKS, _WEIGHED_PAIRS, num_warps=1,
    )  # fmt: skip


def score_by_summaries(
    device: Device, queries: Tensor, cache: Tensor, layout: Layout, segment: int, retrieval: Retrieval, layers: range
) -> Tensor:
    """Returns [layers, kv_heads, blocks], after writing any missing summaries.

    `queries` are those of the segment's scoring rows, as [all layers, rows, heads, head_dim].
    """
    _, num_rows, heads, dim = queries.shape
    _, pages, kv_heads = cache.shape[:3]
    blocks, summarized = retrieval.blocks.stop, retrieval.summarized
    summary_pages = device.upload(np.array(retrieval.summary_pages))
    if blocks > summarized:
        _summarize[blocks - summarized, kv_heads, len(layers)](
            cache, layout.records, summary_pages, layers.start, segment, pages, summarized,
            kv_heads, dim, block_of(dim), rotation_size(dim) if cache.itemsize == 1 else 1,
        )  # fmt: skip
    scores = cache.new_empty((len(layers), kv_heads, blocks), dtype=torch.float32)
    _score_by_summaries[triton.cdiv(blocks, PAGE.value), kv_heads, len(layers)](
        cache, summary_pages, layers.start, pages, queries, queries.stride(0), scores, num_rows, blocks,
        retrieval.reduction == "max", kv_heads, heads // kv_heads, dim, block_of(dim), _BLOCK_ROWS, num_stages=1,
    )  # fmt: skip
    return scores


@triton.jit(do_not_specialize=["layer"])
def _score_by_weights(
    records, weighings, log_sums, layer, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    BLOCKS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """A recorded pass has the same programs for any context, so they share the blocks of each weighing in turn."""
    kv_head = tl.program_id(1)
    for index in range(tl.load(weighings)):
        weighing = weighings + 1 + index * WEIGHING_FIELDS
        record = records + tl.load(weighing + SCORED_SEGMENT) * FIELDS
        blocks, rows = tl.load(weighing + SCORED_BLOCKS).to(tl.int32), tl.load(weighing + SCORING_ROWS).to(tl.int32)
        masses = tl.load(weighing + MASSES).to(tl.pointer_type(tl.float32)) + kv_head * blocks * rows * GROUP
        scores = tl.load(weighing + SCORES).to(tl.pointer_type(tl.float32)) + (layer * KV_HEADS + kv_head) * blocks
        first_row = tl.load(record + FIRST_ROW) + tl.load(weighing + FIRST_SCORING_ROW)
        first_slot = (tl.load(record + LENGTH) - tl.load(record + ROWS) + tl.load(weighing + FIRST_SCORING_ROW)).to(
            tl.int32
        )
        takes_max = tl.load(weighing + TAKES_MAX) != 0
        for first_block in range(tl.program_id(0) * BLOCKS, blocks, tl.num_programs(0) * BLOCKS):
            block = first_block + tl.arange(0, BLOCKS)
            total = tl.zeros((BLOCKS,), tl.float32)
            # A sum takes all of a KV head's query heads at once, and a maximum takes one at a time.
            for member in range(tl.where(takes_max, GROUP, 1)):
                reduced = tl.zeros((BLOCKS, PAIRS), tl.float32)
                for start in range(0, rows * GROUP, PAIRS):
                    pair = start + tl.arange(0, PAIRS)[None, :]
                    is_pair, row = pair < rows * GROUP, pair // GROUP
                    vector = ((first_row + row) * KV_HEADS + kv_head) * GROUP + pair % GROUP
                    live = is_pair & (block < blocks)[:, None]
                    mass = tl.load(masses + block[:, None] * (rows * GROUP) + pair, live, -float("inf"))
                    # Attention does not come to a block that lies after the row.
                    mass = tl.where(block[:, None] * PAGE <= first_slot + row, mass, -float("inf"))
                    weights = tl.exp2(mass - tl.load(log_sums + vector, is_pair, 0.0))
                    highest = tl.maximum(reduced, tl.where(pair % GROUP == member, weights, 0.0))
                    reduced = tl.where(takes_max, highest, reduced + weights)
                if takes_max:
                    total += tl.max(reduced, 1)
                else:
                    total += tl.sum(reduced, 1)
            tl.store(scores + block, total, block < blocks)


@triton.jit(do_not_specialize=["layer", "segment", "pages", "first_block"])
def _summarize(
    cache, records, summary_pages, layer, segment, pages, first_block,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ROTATION: tl.constexpr,
):  # fmt: skip
    """Writes a block's element-wise maximum where a slot's key would lie, and its minimum where the value would.

    Both are those of the keys before any rotation, and are then rotated as a key is.
    """
    block = first_block + tl.program_id(0)
    kv_head = tl.program_id(1)
    layer += tl.program_id(2)
    slot, half = tl.arange(0, PAGE), tl.arange(0, 2)
    table, first_part = table_of(records + segment * FIELDS, layer, kv_head)
    source = half_of(cache, first_part + tl.load(table + block), kv_head, 0, KV_HEADS, DIM)
    keys = hadamard(load_vectors(source, slot, slot < PAGE, DIM, BLOCK_DIM).to(tl.float32), ROTATION)
    extremes = tl.where(half[:, None] == 0, tl.max(keys, 0)[None, :], tl.min(keys, 0)[None, :])
    target = half_of(cache, layer * pages + tl.load(summary_pages + block // PAGE), kv_head, half, KV_HEADS, DIM)
    store_vectors(target, block, half < 2, hadamard(extremes, ROTATION), DIM)


@triton.jit(do_not_specialize=["layer", "pages", "rows", "blocks"])
def _score_by_summaries(
    cache, summary_pages, layer, pages, queries, layer_stride, out, rows, blocks,
    IS_MAX: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Scores the blocks of one page of summaries, for one layer and KV head."""
    kv_head = tl.program_id(1)
    layer += tl.program_id(2)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    block = tl.program_id(0) * PAGE + tl.arange(0, PAGE)
    part = layer * pages + tl.load(summary_pages + tl.program_id(0))
    maxima = load_vectors(half_of(cache, part, kv_head, 0, KV_HEADS, DIM), block, block < blocks, DIM, BLOCK_DIM)
    minima = load_vectors(half_of(cache, part, kv_head, 1, KV_HEADS, DIM), block, block < blocks, DIM, BLOCK_DIM)
    queries += layer.to(tl.int64) * layer_stride
    total = tl.full((PAGE,), 0.0, tl.float32)
    for member in range(GROUP):
        reduced = tl.full((PAGE,), -float("inf") if IS_MAX else 0.0, tl.float32)
        for start in range(0, rows, BLOCK_ROWS):
            row = start + tl.arange(0, BLOCK_ROWS)[:, None]
            vector = (row * KV_HEADS + kv_head) * GROUP + member
            query = tl.load(queries + vector * DIM + column, (row < rows) & (column < DIM), 0.0)
            scores = tl.maximum(product(query, tl.trans(maxima)), product(query, tl.trans(minima)))
            if IS_MAX:
                reduced = tl.maximum(reduced, tl.max(tl.where(row < rows, scores, -float("inf")), 0))
            else:
                reduced += tl.sum(tl.where(row < rows, scores, 0.0), 0)
        total += reduced
    tl.store(out + (tl.program_id(2) * KV_HEADS + kv_head) * blocks + block, total, block < blocks)
