"""The kernels that add lookup's chains, the host's trees and a block's best paths to the seats' candidates.

lookup.py, tree.py and blocks.py in backends/rounds define them.
"""

import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.growth import calibrated
from paceline.backends.cuda.kernels.seats import (
    FROM_LOOKUP,
    FROM_MODEL,
    FROM_PREDICTION,
    FROM_RUNNER_UP,
    KEYS,
    PLACES,
    PREDICTION,
    PREDICTION_LENGTH,
    PREDICTION_MATCHES,
    RANKS,
    SCRATCH,
    TEXT,
    TEXT_LENGTH,
    TEXT_MATCHES,
    WARPS,
    add_candidates,
    as_bits,
    as_float,
    int32s_at,
    ranks_among,
    words_at,
)
from paceline.backends.growth import CALIBRATION_POINTS
from paceline.backends.rounds import lookup
from paceline.backends.rounds.blocks import MAX_NODES_PER_DEPTH
from paceline.backends.rounds.tree import Source

assert (lookup.MAX_BRANCHES, lookup.VOTE_FACTOR) == (2, 4), "`_look_up` counts its votes in shifts, for two branches"

_MATCHED_TILE = 1024
_MAX_MATCHING_PROGRAMS = 32  # for one text
_VOTING_TILE = 2048
_MAX_MATCH_LENGTH = tl.constexpr(lookup.MAX_MATCH_LENGTH)
_MIN_PROB = tl.constexpr(lookup.MIN_PROB)
_HALF_IN_TEXT = tl.constexpr(lookup.HALF_CONFIDENCE_LENGTHS[Source.LOOKUP])
_HALF_IN_PREDICTION = tl.constexpr(lookup.HALF_CONFIDENCE_LENGTHS[Source.PREDICTION])
_CALIBRATION_WORDS = tl.constexpr(2 * CALIBRATION_POINTS)
_BEAM = tl.constexpr(MAX_NODES_PER_DEPTH)


def look_up(message: Tensor, max_seats: int, max_length: int) -> None:
    """The message has the number of seats, the depth and then the seats."""
    programs = min(triton.cdiv(max_length, _MATCHED_TILE), _MAX_MATCHING_PROGRAMS)
    _match[max_seats, programs](message, _MATCHED_TILE)
    _look_up[(max_seats,)](message, _VOTING_TILE, num_warps=WARPS)


def add_trees(message: Tensor, count: int, width: int) -> None:
    """The message has the seats, the lengths, and then each of `TreeBatch.arrays`."""
    _add_trees[(count,)](message, width, num_warps=WARPS)


def add_block(
    seats: Tensor, calibration: Tensor, rankings: tuple[Tensor, Tensor], depth: int, branches: int, max_nodes: int
) -> None:
    _add_block[(len(seats),)](seats, calibration, *rankings, depth, branches, max_nodes, num_warps=WARPS)


@triton.jit
def _corpus(seat, is_prediction):
    """Returns the tokens, the lengths of their matches, and their number."""
    tokens = int32s_at(tl.load(seat + tl.where(is_prediction, PREDICTION, TEXT)))
    matches = tl.load(seat + tl.where(is_prediction, PREDICTION_MATCHES, TEXT_MATCHES)).to(tl.pointer_type(tl.int8))
    return tokens, matches, tl.load(seat + tl.where(is_prediction, PREDICTION_LENGTH, TEXT_LENGTH)).to(tl.int32)


@triton.jit
def _match(message, TILE: tl.constexpr):
    """Notes for each token of a corpus how many of the tokens just before it are also the text's last."""
    if tl.program_id(0) < tl.load(message):
        seat = words_at(tl.load(message + 2 + tl.program_id(0)))
        text, length = int32s_at(tl.load(seat + TEXT)), tl.load(seat + TEXT_LENGTH).to(tl.int32)
        for which in tl.static_range(2):
            corpus, matches, size = _corpus(seat, tl.full((), which, tl.int32) == 1)
            for start in range(tl.program_id(1) * TILE, size, tl.num_programs(1) * TILE):
                end = start + tl.arange(0, TILE)
                longest = tl.where(end < size, tl.minimum(end, tl.minimum(length, _MAX_MATCH_LENGTH)), 0)
                matched = tl.zeros((TILE,), tl.int32)
                back = tl.full((), 0, tl.int32)
                while tl.max(longest, 0) > back:
                    back += 1
                    agrees = tl.load(corpus + end - back, longest >= back, -1) == tl.load(text + length - back)
                    matched += agrees.to(tl.int32)
                    longest = tl.where(agrees, longest, 0)
                tl.store(matches + end, matched.to(tl.int8), end < size)


@triton.jit
def _poll(corpus, matches, size, token, TILE: tl.constexpr):
    """Returns the votes of all matches and of those that `token` follows, and the best of the others.

    The best is given as its length and its end in one word, which is zero if there is none.
    """
    all_votes, own_votes = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    best = tl.zeros((TILE,), tl.int64)
    for start in range(0, size, TILE):
        end = start + tl.arange(0, TILE)
        lengths = tl.load(matches + end, end < size, 0).to(tl.int64)
        agrees = tl.load(corpus + end, end < size, 0) == token
        votes = tl.where(lengths > 0, tl.full((TILE,), 1, tl.int64) << (2 * lengths), 0).to(tl.float64)
        all_votes += votes
        own_votes += tl.where(agrees, votes, 0.0)
        best = tl.maximum(best, tl.where(agrees | (lengths == 0), 0, (lengths << 32) + end))
    return tl.sum(all_votes, 0), tl.sum(own_votes, 0), tl.max(best, 0)


@triton.jit
def _look_up(message, TILE: tl.constexpr):
    if tl.program_id(0) < tl.load(message):
        seat = words_at(tl.load(message + 2 + tl.program_id(0)))
        lane = tl.arange(0, PLACES).to(tl.int64)
        for which in range(1 + (tl.load(seat + PREDICTION_LENGTH) > 0).to(tl.int32)):
            is_prediction = tl.full((), 1, tl.int32) == which
            corpus, matches, size = _corpus(seat, is_prediction)
            half = tl.where(is_prediction, _HALF_IN_PREDICTION, _HALF_IN_TEXT).to(tl.float64)
            tokens, depths = tl.zeros((PLACES,), tl.int64), tl.zeros((PLACES,), tl.int64)
            confidences = tl.zeros((PLACES,), tl.float64)
            count = tl.full((), 0, tl.int64)
            best = _poll(corpus, matches, size, -1, TILE)[2]
            for _branch in range(2):
                if best > 0:
                    length, end = best >> 32, best & 0x7FFFFFFF
                    all_votes, own_votes, best = _poll(corpus, matches, size, tl.load(corpus + end), TILE)
                    share = own_votes / all_votes
                    max_steps = tl.minimum(tl.load(message + 1), tl.where(is_prediction, size - end, PLACES // 2))
                    steps = tl.full((), 0, tl.int64)
                    prob = _confidence(length, half) * share
                    while (steps < max_steps) & (prob >= tl.full((), _MIN_PROB, tl.float64)):
                        steps += 1
                        prob *= _confidence(length + steps, half)
                    step = tl.maximum(lane - count, 0)
                    is_own = (lane >= count) & (step < steps)
                    tokens += tl.load(corpus + end + step % (size - end), is_own, 0)
                    depths = tl.where(is_own, step + 1, depths)
                    own_confidences = _confidence(length + step, half) * tl.where(step == 0, share, 1.0)
                    confidences = tl.where(is_own, own_confidences, confidences)
                    count += steps
            if count > 0:
                sources = tl.zeros((PLACES,), tl.int64) + tl.where(is_prediction, FROM_PREDICTION, FROM_LOOKUP)
                parents = tl.where(depths > 1, lane - 1, -1)
                add_candidates(seat, lane < count, tokens, parents, depths, sources, confidences)


@triton.jit
def _confidence(length, half):
    return length.to(tl.float64) / (length.to(tl.float64) + half)


@triton.jit(do_not_specialize=["width"])
def _add_trees(message, width):
    request, count = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    seat, start = words_at(tl.load(message + request)), tl.load(message + count + request)
    tree, array_size = message + 2 * count + request * width, count * width
    lane = tl.arange(0, PLACES)
    tokens = tl.load(tree + lane, lane < width, -1)
    parents = tl.load(tree + array_size + lane, lane < width, -1)
    depths = tl.full((PLACES,), 1, tl.int64)
    ancestors = parents
    while tl.max(ancestors, 0) >= 0:
        depths += (ancestors >= 0).to(tl.int64)
        ancestors = tl.load(tree + array_size + ancestors, ancestors >= 0, -1)

    # A node is kept if it lies below the pending tokens, and its path begins with them.
    pending = int32s_at(tl.load(seat + TEXT)) + start
    depths -= tl.maximum(tl.load(seat + TEXT_LENGTH) - start, 0)
    is_kept = (tokens >= 0) & (depths > 0)
    if tl.load(seat + TEXT_LENGTH) > start:
        ancestors = tl.where(is_kept, parents, -1)
        place = tl.load(seat + TEXT_LENGTH) - start + depths - 2  # of the ancestor's token among the pending
        while tl.max(ancestors, 0) >= 0:
            is_pending = (ancestors >= 0) & (start + place < tl.load(seat + TEXT_LENGTH))
            is_kept &= tl.load(tree + ancestors, is_pending, 0) == tl.load(pending + place, is_pending, 0)
            ancestors = tl.load(tree + array_size + ancestors, ancestors >= 0, -1)
            place -= 1
    sources = tl.load(tree + 2 * array_size + lane, is_kept, 0)
    confidences = as_float(tl.load(tree + 3 * array_size + lane, is_kept, 0))
    add_candidates(seat, is_kept, tokens, parents, depths, sources, confidences)


@triton.jit(do_not_specialize=["depth", "branches", "max_nodes"])
def _add_block(seats, calibration, ranked_tokens, ranked_probs, depth, branches, max_nodes):
    """A beam search. Each depth has _BEAM places, whose probabilities are in KEYS and whose choices are in RANKS."""
    request = tl.program_id(0).to(tl.int64)
    seat = words_at(tl.load(seats + request))
    calibration += request * _CALIBRATION_WORDS
    first_ranked = request * depth * branches
    lane = tl.arange(0, PLACES)
    tl.store(seat + KEYS + lane, tl.zeros((PLACES,), tl.int64))
    width = tl.minimum(max_nodes, _BEAM)
    for level in range(depth):
        tl.debug_barrier()  # the level above is stored, and every thread is done with the scratch row
        num_children = tl.where(level > 0, width, 1) * branches
        is_child = lane < num_children
        ranked = first_ranked + level * branches + lane % branches
        is_token = tl.load(ranked_tokens + ranked, is_child, -1) >= 0
        accept_probs = calibrated(calibration, 1, lane % branches, tl.load(ranked_probs + ranked, is_token, 0.0))
        above = as_float(tl.load(seat + KEYS + tl.maximum(level - 1, 0) * _BEAM + lane // branches, is_child, 0))
        child_keys = as_bits(tl.where(is_token, tl.where(level > 0, above, 1.0) * accept_probs, 0.0))
        tl.store(seat + SCRATCH + lane, child_keys)
        tl.debug_barrier()
        ranks = ranks_among(child_keys, lane, seat + SCRATCH, num_children, 8)
        tl.store(seat + KEYS + level * _BEAM + ranks, child_keys, is_child & (ranks < width))
        tl.store(seat + RANKS + level * _BEAM + ranks, lane.to(tl.int64), is_child & (ranks < width))
    tl.debug_barrier()
    keys = tl.load(seat + KEYS + lane)
    is_node = (keys > 0) & (ranks_among(keys, lane, seat + KEYS, depth * _BEAM, 8) < max_nodes)
    choices, levels = tl.load(seat + RANKS + lane, is_node, 0), (lane // _BEAM).to(tl.int64)
    choice_at = first_ranked + levels * branches + choices % branches
    add_candidates(
        seat,
        is_node,
        tl.load(ranked_tokens + choice_at, is_node, -1),
        tl.where(levels > 0, (levels - 1) * _BEAM + choices // branches, -1),
        levels + 1,
        tl.where(choices % branches == 0, FROM_MODEL, FROM_RUNNER_UP).to(tl.int64),
        tl.load(ranked_probs + choice_at, is_node, 0.0).to(tl.float64),
    )
