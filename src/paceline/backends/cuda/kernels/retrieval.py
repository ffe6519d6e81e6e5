"""The scores of blocks in a refresh. A mean is left as a sum, which ranks the same."""

import torch
import triton
import triton.language as tl
from torch import Tensor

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

_JUDGES = 32  # rows at a time


def score_blocks(
    queries: Tensor,
    log_sums: Tensor,
    cache: Tensor,
    layout: Layout,
    layer: int,
    segment: int,
    judges: range,
    asked: Retrieval,
    summary_pages: Tensor | None,
    scale: float,
) -> Tensor:
    """[kv_heads, blocks]. `judges` are among the segment's rows."""
    (_, heads, dim), pages, kv_heads, blocks = queries.shape, cache.shape[1], cache.shape[2], asked.blocks.stop
    shared = cache, layout.records, summary_pages, layer, segment, pages
    if summary_pages is not None and blocks > asked.summarized:
        _summarize[blocks - asked.summarized, kv_heads](*shared, asked.summarized, kv_heads, dim, block_of(dim))
    scores = queries.new_empty((kv_heads, blocks), dtype=torch.float32)
    step = 4 if summary_pages is None else PAGE.value
    _score[triton.cdiv(blocks, step), kv_heads](
        *shared, queries, log_sums, scores, base2_scale(scale), judges.start, judges.stop, blocks,
        asked.reduction == "max", kv_heads, heads // kv_heads, dim, block_of(dim), _JUDGES, step, num_stages=1,
    )  # fmt: skip
    return scores


def judging_rows(segment: Segment, asked: Retrieval) -> range:
    tree = len(segment.positions) - len(segment.parents)
    return (
        range(tree - 1, tree) if asked.reduction == "last" else range(tree - asked.chain_rows, len(segment.positions))
    )


@triton.jit(do_not_specialize=["layer", "segment", "pages", "first_block"])
def _summarize(
    cache, records, summary_pages, layer, segment, pages, first_block,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """A block's largest keys go where a slot's key would, and its least where the value would."""
    block, kv_head, column = first_block + tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_DIM)
    table, first_part = table_of(records + segment * FIELDS, layer, kv_head)
    source = cache + key_offset(first_part + tl.load(table + block), kv_head, tl.arange(0, PAGE), KV_HEADS, DIM)
    keys = tl.load(source[:, None] + column[None, :], (column < DIM)[None, :], 0.0).to(tl.float32)
    part = layer * pages + tl.load(summary_pages + block // PAGE)
    target = cache + key_offset(part, kv_head, block, KV_HEADS, DIM) + column
    tl.store(target, tl.max(keys, 0).to(cache.dtype.element_ty), column < DIM)
    tl.store(target + PAGE * DIM, tl.min(keys, 0).to(cache.dtype.element_ty), column < DIM)


@triton.jit(do_not_specialize=["layer", "segment", "pages", "first_judge", "end_judge", "blocks"])
def _score(
    cache, records, summary_pages, layer, segment, pages, queries, log_sums, out, scale, first_judge, end_judge, blocks,
    TAKES_MAX: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, JUDGES: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    record, kv_head, column = records + segment * FIELDS, tl.program_id(1), tl.arange(0, BLOCK_DIM)[None, :]
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    if summary_pages is None:
        slot = tl.program_id(0) * (BLOCKS * PAGE) + tl.arange(0, BLOCKS * PAGE)
        is_slot = slot < blocks * PAGE
        table, first_part = table_of(record, layer, kv_head)
        part = first_part + tl.load(table + slot // PAGE, is_slot, 0)
    else:
        slot, is_slot = block, block < blocks
        part = layer * pages + tl.load(summary_pages + tl.program_id(0))
    at, is_stored = (
        cache + key_offset(part, kv_head, slot, KV_HEADS, DIM)[:, None] + column,
        is_slot[:, None] & (column < DIM),
    )
    keys = tl.trans(tl.load(at, is_stored, 0.0))
    if summary_pages is not None:
        least = tl.trans(tl.load(at + PAGE * DIM, is_stored, 0.0))

    first_row, first_slot = tl.load(record + FIRST_ROW), tl.load(record + LENGTH) - tl.load(record + ROWS)
    total = tl.full((BLOCKS,), 0.0, tl.float32)
    for member in range(GROUP):
        reduced = tl.full((BLOCKS,), -float("inf") if TAKES_MAX else 0.0, tl.float32)
        for start in range(first_judge, end_judge, JUDGES):
            row = start + tl.arange(0, JUDGES)[:, None]
            is_row, vector = row < end_judge, ((first_row + row) * KV_HEADS + kv_head) * GROUP + member
            query = tl.load(queries + vector * DIM + column, is_row & (column < DIM), 0.0)
            if summary_pages is None:
                weights = tl.exp2(product(query, keys) * scale - tl.load(log_sums + vector, is_row, 0.0))
                weights = tl.where(slot[None, :] <= first_slot + row, weights, 0.0)
                scores = tl.sum(tl.reshape(weights, (JUDGES, BLOCKS, PAGE)), 2)
            else:
                scores = tl.maximum(product(query, keys), product(query, least))
            if TAKES_MAX:
                reduced = tl.maximum(reduced, tl.max(tl.where(is_row, scores, -float("inf")), 0))
            else:
                reduced += tl.sum(tl.where(is_row, scores, 0.0), 0)
        total += reduced
    tl.store(out + kv_head * blocks + block, total, block < blocks)
