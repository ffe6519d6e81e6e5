"""The kernels that choose a level's nodes and attach their children. backends/growth.py defines both steps."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from paceline.backends import growth
from paceline.backends.cuda.kernels.common import FIELDS, LENGTH, ROWS, TREE_START, block_of
from paceline.backends.cuda.kernels.draws import DEPTH, DRAW_FIELDS, MASK, NODE, REQUEST, ROW
from paceline.backends.cuda.layout import Layout

_MAX_NODES = tl.constexpr(growth.MAX_NODES)
_UNEXPANDED = tl.constexpr(growth.UNEXPANDED)
_POINTS = tl.constexpr(growth.CALIBRATION_POINTS)
_NO_NODE = tl.constexpr(-2)  # of a row that a request has no node for

# The fields of a node, as in `Growth`. The last three are float64s.
TOKEN, PARENT, NODE_DEPTH, SLOT, CONFIDENCE, PROB, FLOOR, NODE_FIELDS = map(tl.constexpr, range(8))
# The fields of a tree. FIRST_HIDDEN is the row that keeps ROOT's hidden states, and those of the slots follow it.
# SKIPPED is how far a position of the text is ahead of its slot. PADDING is the index of the layout's segment of
# padding. The calibration's float64s come last.
NUM_SLOTS, MAX_SLOTS, MAX_DEPTH, PLACES, NUM_SEEDS, SKIPPED, FIRST_HIDDEN, PADDING, CALIBRATION = map(
    tl.constexpr, range(9)
)
TREE_FIELDS = tl.constexpr(CALIBRATION.value + 2 * growth.CALIBRATION_POINTS)


class Trees(NamedTuple):
    """A `Growth` on the device. Requests are the last axis, so that one buffer serves trees of any size."""

    trees: Tensor  # [TREE_FIELDS, requests]; a request that is only padding has zero in all but PADDING
    nodes: Tensor  # [places, NODE_FIELDS, requests]


class Level(NamedTuple):
    """What `select` writes besides the layout. Each request has `width` rows."""

    draws: Tensor  # [rows, DRAW_FIELDS]
    hidden_rows: Tensor  # [2, rows]: where each row's input is kept, and where its output is to be
    slot_parents: Tensor  # [requests, MAX_NODES]


def select(trees: Trees, level: Level, layout: Layout, width: int) -> None:
    """Chooses the nodes, assigns their slots, and writes their rows into the layout."""
    _select[(trees.trees.shape[1],)](
        *trees, *level, layout.records, layout.token_ids, layout.positions, layout.row_segments, width
    )


def attach(trees: Trees, draws: Tensor, tokens: Tensor, confidences: Tensor) -> None:
    """`tokens` and `confidences` are the draws' rankings."""
    branches = tokens.shape[1]
    _attach[(len(draws),)](*trees, draws, tokens, confidences, trees.trees.shape[1], branches, block_of(branches))


@triton.jit(do_not_specialize=["width"])
def _select(trees, nodes, draws, hidden_rows, slot_parents, records, token_ids, positions, row_segments, width):
    request = tl.program_id(0).to(tl.int64)
    requests = tl.num_programs(0)
    tree = trees + request
    places = tl.load(tree + PLACES * requests)
    num_slots = tl.load(tree + NUM_SLOTS * requests)
    first_hidden = tl.load(tree + FIRST_HIDDEN * requests)
    record = records + request * FIELDS
    text_end = tl.load(record + TREE_START) + tl.load(tree + SKIPPED * requests)
    node = tl.arange(0, _MAX_NODES).to(tl.int64)
    is_place = node < places - 1
    fields = nodes + node * (NODE_FIELDS * requests) + request
    slots = tl.load(fields + SLOT * requests, is_place, _UNEXPANDED)
    depths = tl.load(fields + NODE_DEPTH * requests, is_place, 0)
    parents = tl.load(fields + PARENT * requests, is_place, -1)
    parent_slots = tl.load(nodes + (parents * NODE_FIELDS + SLOT) * requests + request, parents >= 0, -1)
    probs = _as_float(tl.load(fields + PROB * requests, is_place, 0))
    is_open = (slots == _UNEXPANDED) & (depths < tl.load(tree + MAX_DEPTH * requests))
    scores = tl.where(is_open & (probs > _as_float(tl.load(fields + FLOOR * requests, is_place, 0))), probs, 0.0)

    count = tl.full((), 0, tl.int64)
    for rank in range(width):
        best = tl.max(scores, 0)
        chosen = tl.min(tl.where(scores == best, node, _MAX_NODES), 0)
        chosen = tl.where(best > 0, chosen, _NO_NODE)
        chosen = tl.where(num_slots + count < tl.load(tree + MAX_SLOTS * requests), chosen, _NO_NODE)
        is_taken = chosen >= 0
        depth = tl.sum(tl.where(node == chosen, depths, 0), 0)
        parent_slot = tl.sum(tl.where(node == chosen, parent_slots, 0), 0)
        row = request * width + rank
        tl.store(token_ids + row, tl.load(nodes + (chosen * NODE_FIELDS + TOKEN) * requests + request, is_taken, 0))
        tl.store(positions + row, tl.where(is_taken, text_end + depth - 1, 0))
        tl.store(row_segments + row, tl.where(is_taken, request, tl.load(tree + PADDING * requests)))
        # Row 0 of the hidden states is for the rows that have no node.
        tl.store(hidden_rows + row, tl.where(is_taken, first_hidden + 1 + parent_slot, 0))
        tl.store(hidden_rows + requests * width + row, tl.where(is_taken, first_hidden + 1 + num_slots + count, 0))
        draw = draws + row * DRAW_FIELDS
        tl.store(draw + ROW, row)
        tl.store(draw + REQUEST, request)
        tl.store(draw + NODE, chosen)
        tl.store(draw + DEPTH, depth)
        tl.store(draw + MASK, 0)
        slots = tl.where(node == chosen, num_slots + count, slots)
        scores = tl.where(node == chosen, 0.0, scores)
        count += is_taken.to(tl.int64)

    tl.debug_barrier()  # every thread has read the old slots
    tl.store(fields + SLOT * requests, slots, slots >= 0)
    tl.store(slot_parents + request * _MAX_NODES + slots, parent_slots, slots >= 0)
    tl.store(tree + NUM_SLOTS * requests, num_slots + count)
    if places > 0:
        tl.store(record + ROWS, count)
        tl.store(record + LENGTH, tl.load(record + TREE_START) + num_slots + count)


@triton.jit(do_not_specialize=["requests"])
def _attach(trees, nodes, draws, tokens, confidences, requests, BRANCHES: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    node = tl.load(draws + index * DRAW_FIELDS + NODE)
    if node != _NO_NODE:
        request = tl.load(draws + index * DRAW_FIELDS + REQUEST)
        tree = trees + request
        place = tl.where(node < 0, tl.load(tree + PLACES * requests) - 1, node)
        parent = nodes + place * (NODE_FIELDS * requests) + request
        rank = tl.arange(0, BLOCK)
        token = tl.load(tokens + index * BRANCHES + rank, rank < BRANCHES, -1)
        confidence = tl.load(confidences + index * BRANCHES + rank, rank < BRANCHES, 0.0).to(tl.float64)
        scaled = confidence * (_POINTS - 1)
        point = tl.minimum(scaled.to(tl.int64), _POINTS - 2)
        below = tree + (CALIBRATION + tl.minimum(rank, 1) * _POINTS + point) * requests
        low = _as_float(tl.load(below))
        calibrated = low + (scaled - point) * (_as_float(tl.load(below + requests)) - low)
        prob = _as_float(tl.load(parent + PROB * requests)) * calibrated

        first = tl.load(tree + NUM_SEEDS * requests) + (tl.load(parent + SLOT * requests) + 1) * BRANCHES
        child = nodes + (first + rank) * (NODE_FIELDS * requests) + request
        is_child = token >= 0
        tl.store(child + TOKEN * requests, token, is_child)
        tl.store(child + PARENT * requests, node, is_child)
        tl.store(child + NODE_DEPTH * requests, tl.load(parent + NODE_DEPTH * requests) + 1, is_child)
        tl.store(child + CONFIDENCE * requests, confidence.to(tl.int64, bitcast=True), is_child)
        tl.store(child + PROB * requests, prob.to(tl.int64, bitcast=True), is_child)
        tl.store(child + FLOOR * requests, tl.load(parent + FLOOR * requests), rank < BRANCHES)


@triton.jit
def _as_float(bits):
    return bits.to(tl.float64, bitcast=True)
