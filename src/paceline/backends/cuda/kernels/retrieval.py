"""Scores a segment's blocks for a retrieval. Means are left as sums, which rank the same."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.attention import base2_scale
from paceline.backends.cuda.kernels.common import (
    FIELDS,
    FIRST_ROW,
    LENGTH,
    PAGE,
    ROWS,
    block_of,
    key_offset,
    product,
    table_of,
)
from paceline.backends.cuda.layout import Layout
from paceline.backends.protocol import Retrieval, Segment

_BLOCK_ROWS = 32  # scoring rows in one matrix product


class BlockScorer:
    """Launches the kernels that score blocks for the retrieval of the batch's segment number `index`."""

    def __init__(self, device: Device, index: int, segment: Segment, retrieval: Retrieval) -> None:
        self.retrieval = retrieval
        self._index = index
        self._summary_pages = device.upload(np.array(retrieval.summary_pages)) if retrieval.summary_pages else None
        first_tree_row = len(segment.positions) - len(segment.parents)
        if retrieval.reduction == "last":
            self._scoring_rows = range(first_tree_row - 1, first_tree_row)
        else:
            self._scoring_rows = range(first_tree_row - retrieval.chain_rows, len(segment.positions))

    def score(
        self, queries: Tensor, log_sums: Tensor, cache: Tensor, layout: Layout, layer: int, scale: float
    ) -> Tensor:
        """Returns [kv_heads, blocks], after writing any missing summaries. `log_sums` come from the attention."""
        _, heads, dim = queries.shape
        _, pages, kv_heads = cache.shape[:3]
        blocks = self.retrieval.blocks.stop
        summarized = self.retrieval.summarized
        shared = cache, layout.records, self._summary_pages, layer, self._index, pages
        if self._summary_pages is not None and blocks > summarized:
            _summarize[blocks - summarized, kv_heads](*shared, summarized, kv_heads, dim, block_of(dim))
        scores = queries.new_empty((kv_heads, blocks), dtype=torch.float32)
        blocks_per_program = 4 if self._summary_pages is None else PAGE.value
        _score[triton.cdiv(blocks, blocks_per_program), kv_heads](
            *shared, queries, log_sums, scores, base2_scale(scale),
            self._scoring_rows.start, self._scoring_rows.stop, blocks,
            self.retrieval.reduction == "max", kv_heads, heads // kv_heads, dim,
            block_of(dim), _BLOCK_ROWS, blocks_per_program, num_stages=1,
        )  # fmt: skip
        return scores


@triton.jit(do_not_specialize=["layer", "segment", "pages", "first_block"])
def _summarize(
    cache, records, summary_pages, layer, segment, pages, first_block,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Writes a block's element-wise maximum where a slot's key would lie, and its minimum where the value would."""
    block = first_block + tl.program_id(0)
    kv_head = tl.program_id(1)
    column = tl.arange(0, BLOCK_DIM)
    table, first_part = table_of(records + segment * FIELDS, layer, kv_head)
    source = cache + key_offset(first_part + tl.load(table + block), kv_head, tl.arange(0, PAGE), KV_HEADS, DIM)
    keys = tl.load(source[:, None] + column[None, :], (column < DIM)[None, :], 0.0).to(tl.float32)
    part = layer * pages + tl.load(summary_pages + block // PAGE)
    target = cache + key_offset(part, kv_head, block, KV_HEADS, DIM) + column
    tl.store(target, tl.max(keys, 0).to(cache.dtype.element_ty), column < DIM)
    tl.store(target + PAGE * DIM, tl.min(keys, 0).to(cache.dtype.element_ty), column < DIM)


@triton.jit(do_not_specialize=["layer", "segment", "pages", "start_row", "end_row", "blocks"])
def _score(
    cache, records, summary_pages, layer, segment, pages, queries, log_sums, out, scale, start_row, end_row, blocks,
    TAKES_MAX: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Scores BLOCKS blocks for one KV head, against the segment's rows from `start_row` to `end_row`."""
    record = records + segment * FIELDS
    kv_head = tl.program_id(1)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    if summary_pages is None:
        slot = tl.program_id(0) * (BLOCKS * PAGE) + tl.arange(0, BLOCKS * PAGE)
        is_slot = slot < blocks * PAGE
        table, first_part = table_of(record, layer, kv_head)
        part = first_part + tl.load(table + slot // PAGE, is_slot, 0)
    else:
        slot = block
        is_slot = block < blocks
        part = layer * pages + tl.load(summary_pages + tl.program_id(0))
    at = cache + key_offset(part, kv_head, slot, KV_HEADS, DIM)[:, None] + column
    is_stored = is_slot[:, None] & (column < DIM)
    keys = tl.trans(tl.load(at, is_stored, 0.0))
    if summary_pages is not None:
        minima = tl.trans(tl.load(at + PAGE * DIM, is_stored, 0.0))

    first_row = tl.load(record + FIRST_ROW)
    first_slot = tl.load(record + LENGTH) - tl.load(record + ROWS)
    total = tl.full((BLOCKS,), 0.0, tl.float32)
    for member in range(GROUP):
        reduced = tl.full((BLOCKS,), -float("inf") if TAKES_MAX else 0.0, tl.float32)
        for start in range(start_row, end_row, BLOCK_ROWS):
            row = start + tl.arange(0, BLOCK_ROWS)[:, None]
            is_row = row < end_row
            vector = ((first_row + row) * KV_HEADS + kv_head) * GROUP + member
            query = tl.load(queries + vector * DIM + column, is_row & (column < DIM), 0.0)
            if summary_pages is None:
                weights = tl.exp2(product(query, keys) * scale - tl.load(log_sums + vector, is_row, 0.0))
                weights = tl.where(slot[None, :] <= first_slot + row, weights, 0.0)
                scores = tl.sum(tl.reshape(weights, (BLOCK_ROWS, BLOCKS, PAGE)), 2)
            else:
                scores = tl.maximum(product(query, keys), product(query, minima))
            if TAKES_MAX:
                reduced = tl.maximum(reduced, tl.max(tl.where(is_row, scores, -float("inf")), 0))
            else:
                reduced += tl.sum(tl.where(is_row, scores, 0.0), 0)
        total += reduced
    tl.store(out + kv_head * blocks + block, total, block < blocks)
