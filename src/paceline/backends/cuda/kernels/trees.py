"""Kernels that walk token trees, so that the host never has to."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import (
    ANCESTOR_WORDS,
    FIELDS,
    FIRST_ROW,
    LENGTH,
    PAGE,
    PARENTS,
    ROWS,
    TREE_START,
    block_of,
)
from paceline.backends.cuda.layout import Layout

_TRACED_ROWS = 32


def trace_ancestors(layout: Layout) -> None:
    """Fills the layout's `ancestors`, and its `window_starts` if it has a sliding window."""
    rows = layout.size.rows
    _trace_ancestors[(triton.cdiv(rows, _TRACED_ROWS),)](
        layout.records, layout.row_segments, layout.ancestors, layout.window_starts, layout.sliding_window or 0, rows,
        _TRACED_ROWS,
    )  # fmt: skip


def follow(samples: Tensor, tokens: Tensor, parents: Tensor, places: Tensor, max_depth: int) -> tuple[Tensor, Tensor]:
    """Walks down each request's tree, given the token that was sampled after ROOT and after each node.

    A row of `places` has a request's first sample, its number of samples, its page table's address and the slot of its
    tree. Returns the table of a `Verification`, and the KV copies for `copy_slots`.
    """
    requests, width = tokens.shape
    verified = samples.new_empty((requests, 2 * max_depth + 2))
    copies = samples.new_empty((2, requests, max_depth))
    _follow[(requests,)](samples, tokens, parents, places, verified, copies, width, max_depth, max(64, block_of(width)))
    return verified, copies


@triton.jit(do_not_specialize=["window", "rows"])
def _trace_ancestors(records, row_segments, ancestors, window_starts, window, rows, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_row = row < rows
    record = records + tl.load(row_segments + row, is_row, 0) * FIELDS
    parents = tl.load(record + PARENTS).to(tl.pointer_type(tl.int64))
    tree_start = tl.load(record + TREE_START)
    slot = tl.load(record + LENGTH) - tl.load(record + ROWS) + row - tl.load(record + FIRST_ROW)
    node = tl.where(is_row, slot - tree_start, -1)
    word = tl.arange(0, ANCESTOR_WORDS)[None, :]
    words = tl.zeros((BLOCK, ANCESTOR_WORDS), tl.int64)
    steps_back = tl.zeros((BLOCK,), tl.int64) + window - 1  # that are left within the window, from `slot`
    while tl.max(node, 0) >= 0:
        is_node = node >= 0
        bit = (tree_start % 64 + tl.maximum(node, 0))[:, None]
        words |= (is_node[:, None] & (bit // 64 == word)).to(tl.int64) << (bit % 64)
        node = tl.load(parents + node, is_node, -1)
        takes_step = is_node & (steps_back > 0)
        slot = tl.where(takes_step, tree_start + node, slot)
        steps_back -= takes_step.to(tl.int64)
    tl.store(ancestors + row[:, None] * ANCESTOR_WORDS + word, words, is_row[:, None])
    if window_starts is not None:  # what a row sees rises in slot, so the first slot of its window is bound enough
        tl.store(window_starts + row, tl.maximum(slot - steps_back, 0), is_row)


@triton.jit(do_not_specialize=["width", "max_depth"])
def _follow(samples, tokens, parents, places, verified, copies, width, max_depth, BLOCK: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    first_sample = tl.load(places + 4 * request)
    num_samples = tl.load(places + 4 * request + 1)
    table = tl.load(places + 4 * request + 2).to(tl.pointer_type(tl.int32))
    tree_start = tl.load(places + 4 * request + 3)
    nodes = tl.arange(0, BLOCK).to(tl.int64)
    is_node = nodes < num_samples - 1
    node_tokens = tl.load(tokens + request * width + nodes, is_node, -1)
    node_parents = tl.load(parents + request * width + nodes, is_node, -1)
    verified += request * (2 * max_depth + 2) + 1
    count = tl.full((), 0, tl.int64)
    node = tl.full((), -1, tl.int64)
    is_walking = num_samples > 0
    for depth in range(max_depth + 1):
        token = tl.load(samples + first_sample + 1 + node, is_walking, -1)
        tl.store(verified + depth, token)
        count += (token >= 0).to(tl.int64)
        node = tl.max(tl.where((node_parents == node) & (node_tokens == token) & (token >= 0), nodes, -1), 0)
        is_walking = node >= 0
        if depth < max_depth:
            tl.store(verified + max_depth + 1 + depth, node)
            copy = copies + request * max_depth + depth
            tl.store(copy, _cache_slot(table, tree_start + node, is_walking))
            tl.store(copy + tl.num_programs(0) * max_depth, _cache_slot(table, tree_start + depth, is_walking))
    tl.store(verified - 1, count)


@triton.jit
def _cache_slot(table, slot, is_needed):
    return tl.where(is_needed, tl.load(table + slot // PAGE, is_needed, 0) * PAGE + slot % PAGE, 0)
