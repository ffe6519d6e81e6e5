"""The kernels on either side of a verification's sampling: one lists its draws, and one commits what they accept."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels import kv
from paceline.backends.cuda.kernels.common import PAGE
from paceline.backends.cuda.kernels.draws import DEPTH, DRAW_FIELDS, MASK, NODE, REQUEST, REQUEST_FIELDS, ROW
from paceline.backends.cuda.kernels.seats import (
    CHOSEN_DEPTHS,
    CHOSEN_PARENTS,
    CHOSEN_TOKENS,
    END_TOKENS,
    LANES,
    LIMIT,
    MAX_CHOSEN,
    NUM_CANDIDATES,
    NUM_END_TOKENS,
    SAMPLED_ROWS,
    TEXT,
    TEXT_LENGTH,
    int32s_at,
    words_at,
)

# The message begins with these fields. A draw's ROW is _FIRST_ROW, plus _ROW_STEP for each row of the logits.
_COUNT, _MAX_DEPTH, _NUM_DRAWS, _FIRST_ROW, _ROW_STEP, _MASK_BYTES, HEADER = map(tl.constexpr, range(7))
# Then come `Draws.requests`, of which the first is all zeros and is for padding, and then these columns. _MASKS is the
# address of the first of a request's masks, or zero. The last two columns are there for each cache.
_SEAT, _ROOT_ROW, _ROOT_LOGIT_ROW, _SIZE, _DRAWS_END, _MASKS, _TABLE, _TREE_START = map(tl.constexpr, range(8))
_PADDED_TILE = tl.constexpr(512)


class Listed(NamedTuple):
    """The parts of `Draws` that the device makes."""

    tokens: Tensor
    parents: Tensor
    draws: Tensor


def message_words(num_requests: int, num_caches: int) -> int:
    return int(HEADER.value + (REQUEST_FIELDS.value + _TABLE.value + 2 * num_caches) * (num_requests + 1))


def list_draws(message: Tensor, max_requests: int, max_draws: int) -> Listed:
    trees = 1 + max_requests, MAX_CHOSEN.value
    listed = Listed(*map(message.new_empty, (trees, trees, (max_draws, DRAW_FIELDS.value))))
    _list_draws[(max_requests + 1,)](message, *listed, max_draws)
    return listed


def commit(message: Tensor, samples: Tensor, result: Tensor, caches: Sequence[Tensor], max_requests: int) -> None:
    """A row of the result has `Committed.remaining`, and then its tokens and its path."""
    copies = message.new_empty((len(caches), 2, max_requests, MAX_CHOSEN.value))
    counts = message.new_empty(max_requests)
    _commit[(max_requests,)](message, samples, result, copies, counts, len(caches))
    for cache, own_copies in zip(caches, copies, strict=True):
        kv.copy_slots(cache, own_copies, counts)


@triton.jit(do_not_specialize=["max_draws"])
def _list_draws(message, tokens, parents, draws, max_draws):
    request, count = tl.program_id(0).to(tl.int64), tl.load(message + _COUNT)
    if request < count:
        columns = message + HEADER + (count + 1) * REQUEST_FIELDS + request
        seat, size = words_at(tl.load(columns + _SEAT * count)), tl.load(columns + _SIZE * count)
        place = tl.arange(0, LANES).to(tl.int64)
        is_node = (place > 0) & (place <= size)
        own = (request + 1) * MAX_CHOSEN + place - 1
        tl.store(tokens + own, tl.load(seat + CHOSEN_TOKENS + place - 1, is_node, 0), is_node)
        tl.store(parents + own, tl.load(seat + CHOSEN_PARENTS + place - 1, is_node, 0), is_node)
        logit_row, masks = tl.load(columns + _ROOT_LOGIT_ROW * count) + place, tl.load(columns + _MASKS * count)
        _write_draws(
            draws + (tl.load(columns + _DRAWS_END * count) - size - 1 + place) * DRAW_FIELDS,
            place <= size,
            tl.load(message + _FIRST_ROW) + logit_row * tl.load(message + _ROW_STEP),
            request + 1,
            place - 1,
            tl.load(seat + CHOSEN_DEPTHS + place - 1, is_node, 0),
            masks + place * tl.where(masks != 0, tl.load(message + _MASK_BYTES), 0),
        )
    if request == count:
        for start in range(tl.load(message + _NUM_DRAWS), max_draws, _PADDED_TILE):
            index = start + tl.arange(0, _PADDED_TILE)
            _write_draws(draws + index * DRAW_FIELDS, index < max_draws, 0, 0, -1, 0, 0)


@triton.jit
def _write_draws(draw, is_draw, row, request, node, depth, mask):
    tl.store(draw + ROW, row, is_draw)
    tl.store(draw + REQUEST, request, is_draw)
    tl.store(draw + NODE, node, is_draw)
    tl.store(draw + DEPTH, depth, is_draw)
    tl.store(draw + MASK, mask, is_draw)


@triton.jit(do_not_specialize=["num_caches"])
def _commit(message, samples, result, copies, counts, num_caches):
    request, count = tl.program_id(0).to(tl.int64), tl.load(message + _COUNT)
    num_accepted = tl.full((), 0, tl.int64)
    if request < count:
        columns = message + HEADER + (count + 1) * REQUEST_FIELDS + request
        seat, size = words_at(tl.load(columns + _SEAT * count)), tl.load(columns + _SIZE * count)
        own_samples = samples + tl.load(columns + _DRAWS_END * count) - size  # ROOT's is the one before
        lane = tl.arange(0, LANES).to(tl.int64)
        node_tokens = tl.load(seat + CHOSEN_TOKENS + lane, lane < size, -2)  # which no sample equals
        node_parents = tl.load(seat + CHOSEN_PARENTS + lane, lane < size, -2)
        tokens, path = tl.full((LANES,), -1, tl.int64), tl.full((LANES,), -1, tl.int64)
        sampled_nodes = tl.full((LANES,), -1, tl.int64)
        node, depth = tl.full((), -1, tl.int64), tl.full((), 0, tl.int64)
        while (depth == 0) | (node >= 0):
            token = tl.load(own_samples + node)
            tokens = tl.where(lane == depth, token, tokens)
            sampled_nodes = tl.where(lane == depth, node, sampled_nodes)
            node = tl.max(tl.where((node_parents == node) & (node_tokens == token), lane, -1), 0)
            path = tl.where(lane == depth, node, path)
            depth += 1

        length, limit = tl.load(seat + TEXT_LENGTH), tl.load(seat + LIMIT)
        end_tokens = int32s_at(tl.load(seat + END_TOKENS))
        limits = tl.zeros((LANES,), tl.int64) + limit
        for index in range(tl.load(seat + NUM_END_TOKENS)):
            limits = tl.where(tokens == tl.load(end_tokens + index), length + lane + 1, limits)
        new_limit = tl.minimum(tl.min(limits, 0), limit)
        is_kept = (tokens >= 0) & (length + lane < new_limit)
        new_length = length + tl.sum(is_kept.to(tl.int64), 0)
        path = tl.where(is_kept, path, -1)
        num_accepted = tl.sum((path >= 0).to(tl.int64), 0)
        tl.debug_barrier()  # every thread has read the old length and limit
        tl.store(int32s_at(tl.load(seat + TEXT)) + length + lane, tokens.to(tl.int32), is_kept)
        tl.store(seat + TEXT_LENGTH, new_length)
        tl.store(seat + LIMIT, new_limit)
        tl.store(seat + NUM_CANDIDATES, 0)
        tl.store(seat + SAMPLED_ROWS + lane, tl.load(columns + _ROOT_ROW * count) + 1 + sampled_nodes)

        max_depth = tl.load(message + _MAX_DEPTH)
        out = result + request * (2 * max_depth + 2)
        tl.store(out, new_limit - new_length)
        tl.store(out + 1 + lane, tl.where(is_kept, tokens, -1), lane <= max_depth)
        tl.store(out + 2 + max_depth + lane, path, lane < max_depth)
        for cache in range(num_caches):
            table = int32s_at(tl.load(columns + (_TABLE + 2 * cache) * count))
            tree_start = tl.load(columns + (_TREE_START + 2 * cache) * count)
            sources = copies + (2 * cache * tl.num_programs(0) + request) * MAX_CHOSEN + lane
            targets = sources + tl.num_programs(0) * MAX_CHOSEN
            tl.store(sources, _cache_slots(table, tree_start + path, path >= 0), path >= 0)
            tl.store(targets, _cache_slots(table, tree_start + lane, path >= 0), path >= 0)
    tl.store(counts + request, num_accepted)


@triton.jit
def _cache_slots(table, slots, is_needed):
    return tl.load(table + slots // PAGE, is_needed, 0).to(tl.int64) * PAGE + slots % PAGE
