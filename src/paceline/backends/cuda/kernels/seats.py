"""A seat of the table as the kernels see it, and how they add to its candidates.

A seat is one block of int64s, which a kernel is given by its address. So no recording depends on a batch's seats.
One program takes one seat. It holds a tree in registers, and passes values between its threads through the seat's
scratch rows, with a barrier between each store and the loads that follow it.
"""

import triton
import triton.language as tl

from paceline.backends.growth import MAX_NODES
from paceline.backends.rounds import hints
from paceline.backends.rounds.tree import Source
from paceline.config import MAX_DRAFT_TOKENS

PLACES = tl.constexpr(MAX_NODES)  # The candidates after this many are dropped.
MAX_CHOSEN = tl.constexpr(MAX_DRAFT_TOKENS)
LANES = tl.constexpr(2 * MAX_DRAFT_TOKENS)  # a block that holds ROOT and the chosen nodes
WARPS = 8  # of a program that holds all places

# The first row begins with these fields. TEXT, PREDICTION and END_TOKENS are the addresses of int32s, and the
# MATCHES those of a byte for each token, in which lookup notes the length of the match that ends there.
(
    TEXT_LENGTH, LIMIT, NUM_CANDIDATES, TEXT, TEXT_MATCHES, PREDICTION_LENGTH, PREDICTION, PREDICTION_MATCHES,
    NUM_END_TOKENS, END_TOKENS, NUM_CHOSEN,
) = map(tl.constexpr, range(11))  # fmt: skip
# Then come the rows of the target's pass that the last tokens were sampled from, and the chosen tree.
SAMPLED_ROWS, CHOSEN_TOKENS, CHOSEN_PARENTS, CHOSEN_DEPTHS = (tl.constexpr(LANES.value * part) for part in range(1, 5))
# The other rows have an entry for each place. The confidences are float64s.
TOKENS, PARENTS, DEPTHS, SOURCES, CONFIDENCES, SCRATCH, KEYS, RANKS, SEAT_WORDS = (
    tl.constexpr(MAX_NODES * row) for row in range(1, 10)
)

FROM_LOOKUP, FROM_PREDICTION, FROM_MODEL, FROM_RUNNER_UP, _AGREED, _DISPUTED = (
    tl.constexpr(source.value) for source in Source
)
_DISPUTED_WEIGHT = tl.constexpr(hints.DISPUTED_WEIGHT)


@triton.jit
def words_at(address):
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def int32s_at(address):
    return address.to(tl.pointer_type(tl.int32))


@triton.jit
def as_float(bits):
    return bits.to(tl.float64, bitcast=True)


@triton.jit
def as_bits(values):
    """The bits of floats that are not negative have the floats' order."""
    return values.to(tl.int64, bitcast=True)


@triton.jit
def ranks_among(own_keys, own_indices, keys, count, STEP: tl.constexpr):
    """Returns how many of `count` keys in memory are greater than each of its own, or equal to it and earlier."""
    num_ahead = tl.zeros((own_keys.shape[0], STEP), tl.int32)
    for start in range(0, count, STEP):
        other = start + tl.arange(0, STEP)
        is_earlier = other[None, :] < own_indices[:, None]
        other_keys = tl.load(keys + other, other < count, -1)[None, :] + is_earlier.to(tl.int64)
        num_ahead += (other_keys > own_keys[:, None]).to(tl.int32)
    return tl.sum(num_ahead, 1)


@triton.jit
def renumbered(seat, is_kept, parents):
    """Returns the places that the kept nodes have without the others, and their parents'. A lost parent is ROOT."""
    places = tl.where(is_kept, tl.cumsum(is_kept.to(tl.int32), 0) - 1, -1).to(tl.int64)
    tl.debug_barrier()  # every thread is done with the scratch row
    tl.store(seat + SCRATCH + tl.arange(0, PLACES), places)
    tl.debug_barrier()
    return places, tl.load(seat + SCRATCH + parents, is_kept & (parents >= 0), -1)


@triton.jit
def add_candidates(seat, is_node, tokens, parents, depths, sources, confidences):
    """Makes a tree the seat's candidates, and merges in those that it had, as `with_hints` does.

    Each argument has PLACES entries.
    """
    lane = tl.arange(0, PLACES)
    places, parents = renumbered(seat, is_node, parents)
    num_nodes = tl.sum(is_node.to(tl.int64), 0)
    num_hints = tl.load(seat + NUM_CANDIDATES)
    is_hint = lane < num_hints

    # A hint's place is that of its twin, which has the same parent and token, or else the next that is free.
    hint_places = tl.zeros((PLACES,), tl.int64)
    hint_parents = tl.zeros((PLACES,), tl.int64)
    is_judged = tl.zeros((PLACES,), tl.int32)
    count = num_nodes
    for hint in range(num_hints):
        old_parent = tl.load(seat + PARENTS + hint)
        parent = tl.max(tl.where(lane == old_parent, hint_places, -1), 0)
        is_sibling = is_node & (parents == parent)
        twin = tl.min(tl.where(is_sibling & (tokens == tl.load(seat + TOKENS + hint)), places, count), 0)
        has_models_sibling = tl.max((is_sibling & (sources > FROM_PREDICTION)).to(tl.int32), 0)
        hint_places = tl.where(lane == hint, twin, hint_places)
        hint_parents = tl.where(lane == hint, parent, hint_parents)
        is_judged = tl.where(lane == hint, has_models_sibling, is_judged)
        count += (twin == count).to(tl.int64)
    hint_tokens = tl.load(seat + TOKENS + lane, is_hint, 0)
    hint_depths = tl.load(seat + DEPTHS + lane, is_hint, 0)
    hint_sources = tl.load(seat + SOURCES + lane, is_hint, 0)
    hint_confidences = as_float(tl.load(seat + CONFIDENCES + lane, is_hint, 0))

    tl.debug_barrier()  # every thread has read the hints
    tl.store(seat + NUM_CANDIDATES, tl.minimum(count, PLACES))
    tl.store(seat + TOKENS + places, tokens, is_node)
    tl.store(seat + PARENTS + places, parents, is_node)
    tl.store(seat + DEPTHS + places, depths, is_node)
    tl.store(seat + SOURCES + places, sources, is_node)
    tl.store(seat + CONFIDENCES + places, as_bits(confidences), is_node)
    tl.debug_barrier()
    if num_hints > 0:
        has_twin = is_hint & (hint_places < num_nodes)
        twin_sources = tl.load(seat + SOURCES + hint_places, has_twin, 0)
        is_first_choice = twin_sources == FROM_MODEL
        is_choice = is_first_choice | (twin_sources == FROM_RUNNER_UP)
        opinions = as_float(tl.load(seat + CONFIDENCES + hint_places, is_choice, 0))
        combined = opinions + (1 - opinions) * hint_confidences * tl.where(is_first_choice, 1.0, _DISPUTED_WEIGHT)
        others = tl.maximum(hint_confidences, tl.where(hint_sources == FROM_PREDICTION, opinions, 0.0))
        is_rescored = (is_judged != 0) & (hint_sources == FROM_LOOKUP)
        new_sources = tl.where(is_rescored, tl.where(is_first_choice, _AGREED, _DISPUTED), hint_sources)
        new_confidences = tl.minimum(tl.where(is_rescored, combined, others), 1.0)
        is_added = is_hint & (hint_places >= num_nodes) & (hint_places < PLACES)
        tl.debug_barrier()  # every thread has read the twins
        tl.store(seat + TOKENS + hint_places, hint_tokens, is_added)
        tl.store(seat + PARENTS + hint_places, hint_parents, is_added)
        tl.store(seat + DEPTHS + hint_places, hint_depths, is_added)
        tl.store(seat + SOURCES + hint_places, new_sources, is_added | is_choice)
        tl.store(seat + CONFIDENCES + hint_places, as_bits(new_confidences), is_added | is_choice)
        tl.debug_barrier()  # the program may add another tree
