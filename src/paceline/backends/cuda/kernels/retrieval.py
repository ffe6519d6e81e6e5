"""Scores a segment's blocks for a retrieval. Means are left as sums, which rank the same."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.device import Device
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
    product,
    query_dtype,
    store_vectors,
    table_of,
)
from paceline.backends.cuda.layout import Layout
from paceline.backends.kv_formats import rotation_size
from paceline.backends.segments import Retrieval

_BLOCK_ROWS = 32  # scoring rows in one matrix product


class ScoringQueries(NamedTuple):
    """What each layer's attention keeps of the layout's `scoring_rows`, so that blocks can be scored after the pass."""

    queries: Tensor  # [layers, rows, heads, head_dim]
    log_sums: Tensor  # [layers, rows, heads]
    scales: Tensor  # [layers], in base 2

    @classmethod
    def allocate(cls, device: Device, cache: Tensor, num_rows: int, num_heads: int) -> "ScoringQueries":
        shape = len(cache), num_rows, num_heads
        return cls(
            device.empty(*shape, cache.shape[5], dtype=query_dtype(cache)), device.empty(*shape), device.empty(shape[0])
        )


class BlockScorer:
    """Scores blocks for the retrieval of segment number `index`, whose queries are `rows` of the `ScoringQueries`."""

    def __init__(self, device: Device, index: int, retrieval: Retrieval, rows: range) -> None:
        self.retrieval = retrieval
        self._index = index
        self._rows = rows
        self._summary_pages = device.upload(np.array(retrieval.summary_pages)) if retrieval.summary_pages else None

    def score(self, kept: ScoringQueries, cache: Tensor, layout: Layout, layers: range) -> Tensor:
        """Returns [layers, kv_heads, blocks], after writing any missing summaries."""
        _, num_rows, heads, dim = kept.queries.shape
        _, pages, kv_heads = cache.shape[:3]
        blocks = self.retrieval.blocks.stop
        summarized = self.retrieval.summarized
        shared = cache, layout.records, self._summary_pages, layers.start, self._index, pages
        if self._summary_pages is not None and blocks > summarized:
            sizes = kv_heads, dim, block_of(dim), rotation_size(dim) if cache.itemsize == 1 else 1
            _summarize[blocks - summarized, kv_heads, len(layers)](*shared, summarized, *sizes)
        scores = cache.new_empty((len(layers), kv_heads, blocks), dtype=torch.float32)
        blocks_per_program = 4 if self._summary_pages is None else PAGE.value
        _score[triton.cdiv(blocks, blocks_per_program), kv_heads, len(layers)](
            *shared, *kept, layout.scoring_rows, scores, num_rows, self._rows.start, self._rows.stop, blocks,
            self.retrieval.reduction == "max", kv_heads, heads // kv_heads, dim,
            block_of(dim), _BLOCK_ROWS, blocks_per_program, num_stages=1,
        )  # fmt: skip
        return scores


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


@triton.jit(do_not_specialize=["layer", "segment", "pages", "num_rows", "start_row", "end_row", "blocks"])
def _score(
    cache, records, summary_pages, layer, segment, pages, queries, log_sums, scales, batch_rows, out,
    num_rows, start_row, end_row, blocks,
    TAKES_MAX: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Scores BLOCKS blocks for one layer and KV head, against the kept rows from `start_row` to `end_row`."""
    record = records + segment * FIELDS
    kv_head = tl.program_id(1)
    layer += tl.program_id(2)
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
    keys = tl.trans(load_vectors(half_of(cache, part, kv_head, 0, KV_HEADS, DIM), slot, is_slot, DIM, BLOCK_DIM))
    if summary_pages is not None:
        minima = tl.trans(load_vectors(half_of(cache, part, kv_head, 1, KV_HEADS, DIM), slot, is_slot, DIM, BLOCK_DIM))

    scale = tl.load(scales + layer)
    slot_of_row_0 = tl.load(record + LENGTH) - tl.load(record + ROWS) - tl.load(record + FIRST_ROW)
    total = tl.full((BLOCKS,), 0.0, tl.float32)
    for member in range(GROUP):
        reduced = tl.full((BLOCKS,), -float("inf") if TAKES_MAX else 0.0, tl.float32)
        for start in range(start_row, end_row, BLOCK_ROWS):
            row = start + tl.arange(0, BLOCK_ROWS)[:, None]
            is_row = row < end_row
            vector = ((layer.to(tl.int64) * num_rows + row) * KV_HEADS + kv_head) * GROUP + member
            query = tl.load(queries + vector * DIM + column, is_row & (column < DIM), 0.0)
            if summary_pages is None:
                weights = tl.exp2(product(query, keys) * scale - tl.load(log_sums + vector, is_row, 0.0))
                weights = tl.where(slot[None, :] <= slot_of_row_0 + tl.load(batch_rows + row, is_row, 0), weights, 0.0)
                scores = tl.sum(tl.reshape(weights, (BLOCK_ROWS, BLOCKS, PAGE)), 2)
            else:
                scores = tl.maximum(product(query, keys), product(query, minima))
            if TAKES_MAX:
                reduced = tl.maximum(reduced, tl.max(tl.where(is_row, scores, -float("inf")), 0))
            else:
                reduced += tl.sum(tl.where(is_row, scores, 0.0), 0)
        total += reduced
    tl.store(out + (tl.program_id(2) * KV_HEADS + kv_head) * blocks + block, total, block < blocks)
