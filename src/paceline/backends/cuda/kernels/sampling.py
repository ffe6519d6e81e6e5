"""The sampler's kernels. backends/sampling.py defines the edits and the filters, and backends/noise.py the noise.

No kernel sorts a row, and the scores are never stored. A draw is one row of a `SampleBatch`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends import sampling
from paceline.backends.cuda.kernels.common import block_of

_TILE = 4096
_SEARCH_TILE = 1024
_MAX_SPREADS_BEHIND = tl.constexpr(10.0)  # a token further behind the winner is left out of a ranking
_MIN_LOGIT = tl.constexpr(-3.4028234e38)  # the lowest finite float32
_IN_PROMPT = tl.constexpr(sampling.IN_PROMPT)
_IS_END_TOKEN = tl.constexpr(sampling.IS_END_TOKEN)
_ONE_OCCURRENCE = tl.constexpr(sampling.ONE_OCCURRENCE)

# The fields of a request's record, each a float64, which holds an address exactly. It begins with a row of
# `settings_table`.
(
    _KEY_LOW, _KEY_HIGH, _TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _REPETITION_PENALTY, _PRESENCE_PENALTY,
    _FREQUENCY_PENALTY, _MIN_END_POSITION, _END_TOKEN_BIAS, POSITION, BIAS, MARKS, NOISE_IDS, OUTCOME, REQUEST_FIELDS,
) = map(tl.constexpr, range(17))  # fmt: skip
# The fields of a draw, each an int64. MASK is an address, or zero.
ROW, REQUEST, NODE, DEPTH, MASK, DRAW_FIELDS = map(tl.constexpr, range(6))


class Draws(NamedTuple):
    """A `SampleBatch` on the device."""

    # [requests, REQUEST_FIELDS]. The fields from BIAS on are addresses, or zero. OUTCOME is that of a number of tokens,
    # which the tokens follow.
    requests: Tensor
    tokens: Tensor  # [requests, nodes]
    parents: Tensor
    draws: Tensor  # [draws, DRAW_FIELDS]
    # These let `rank` leave out a kernel that no draw needs.
    has_edits: bool
    has_filters: bool


def rank(logits: Tensor, vocab_size: int, batch: Draws, count: int, spread: float) -> tuple[Tensor, Tensor]:
    """Returns the tokens and the probabilities of `Rankings`."""
    num_draws = len(batch.draws)
    tile = min(block_of(vocab_size), _TILE)
    num_tiles = triton.cdiv(vocab_size, tile)
    # Only the rows that are edited are written. The logits themselves must stay raw, for logprobs.
    edited = logits.new_empty((num_draws if batch.has_edits else 0, vocab_size))
    source = logits, logits.stride(0), edited, batch.requests, batch.draws, vocab_size
    if batch.has_edits:
        _edit[num_draws, num_tiles](*source, batch.tokens, batch.parents, *batch.tokens.stride(), tile)
    floors = None
    if batch.has_filters:
        floors = logits.new_empty(num_draws)
        search_tile = min(tile, _SEARCH_TILE)
        candidates = logits.new_empty((num_draws, max(vocab_size, search_tile)))
        _find_floors[(num_draws,)](*source, candidates, floors, search_tile, num_warps=8)

    best_scores = logits.new_empty((num_draws, num_tiles, count))
    best_tokens = torch.empty_like(best_scores, dtype=torch.int32)
    masses = logits.new_empty((num_draws, num_tiles))
    best = best_scores, best_tokens, masses, spread, num_draws, count, spread > 0
    _rank_tiles[triton.cdiv(num_draws, _TILE // tile), num_tiles](
        *source, floors, *best, _TILE // tile, tile, num_warps=8
    )
    tokens = logits.new_empty((num_draws, count), dtype=torch.int64)
    probs = logits.new_empty((num_draws, count))
    block = block_of(num_tiles * count)
    draws_per_program = max(_SEARCH_TILE // block, 1)
    _merge_rankings[(triton.cdiv(num_draws, draws_per_program),)](
        tokens, probs, num_tiles, *best, draws_per_program, block
    )
    return tokens, probs


@triton.jit
def _open(logits, stride, edited, requests, draws, vocab_size, index):
    """Returns a draw's fields, its request's record, whether it is edited, and its raw and its edited logits."""
    draw = draws + index * DRAW_FIELDS
    request = requests + tl.load(draw + REQUEST) * REQUEST_FIELDS
    is_edited = (tl.load(request + MARKS) != 0) | (tl.load(draw + MASK) != 0)
    return draw, request, is_edited, logits + tl.load(draw + ROW) * stride, edited + index * vocab_size


@triton.jit
def _outcome(request):
    """Returns the address and the number of the tokens of `SampleBatch.following`."""
    address = tl.load(request + OUTCOME).to(tl.int64)
    result = address.to(tl.pointer_type(tl.int64))
    return result + 1, tl.load(result, address != 0, 0)


@triton.jit
def _position(request, draw):
    """Returns the position of the token that a draw samples."""
    _, num_pending = _outcome(request)
    return tl.load(request + POSITION).to(tl.int64) + num_pending + tl.load(draw + DEPTH)


@triton.jit(do_not_specialize=["tree_stride", "node_stride"], do_not_specialize_on_alignment=["tokens", "parents"])
def _edit(
    logits, stride, edited, requests, draws, vocab_size, tokens, parents, tree_stride, node_stride, TILE: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64)
    draw, request, is_edited, raw, out = _open(logits, stride, edited, requests, draws, vocab_size, index)
    if is_edited:
        token = tl.program_id(1) * TILE + tl.arange(0, TILE)
        is_token = token < vocab_size
        values = tl.load(raw + token, is_token, 0.0)
        if tl.load(request + MARKS) != 0:
            marks = tl.load(tl.load(request + MARKS).to(tl.int64).to(tl.pointer_type(tl.int32)) + token, is_token, 0)
            bias = tl.load(tl.load(request + BIAS).to(tl.int64).to(tl.pointer_type(tl.float32)) + token, is_token, 0.0)
            is_too_early = _position(request, draw).to(tl.float64) < tl.load(request + _MIN_END_POSITION)
            end_token_bias = tl.load(request + _END_TOKEN_BIAS).to(tl.float32)
            values += tl.where(marks & _IS_END_TOKEN != 0, tl.where(is_too_early, end_token_bias, bias), bias)
            counts = marks // _ONE_OCCURRENCE
            pending, num_pending = _outcome(request)
            for place in range(num_pending):
                counts += (token == tl.load(pending + place)).to(tl.int32)
            tree = tl.load(draw + REQUEST) * tree_stride
            node = tl.load(draw + NODE)
            while node >= 0:
                counts += (token == tl.load(tokens + tree + node * node_stride)).to(tl.int32)
                node = tl.load(parents + tree + node * node_stride)
            repetition = tl.load(request + _REPETITION_PENALTY).to(tl.float32)
            lowered = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
            values = tl.where((counts > 0) | (marks & _IN_PROMPT != 0), lowered, values)
            penalties = tl.load(request + _PRESENCE_PENALTY) + tl.load(request + _FREQUENCY_PENALTY) * counts
            values = tl.where(counts > 0, values - penalties.to(tl.float32), values)
        if tl.load(draw + MASK) != 0:
            bits = tl.load(tl.load(draw + MASK).to(tl.pointer_type(tl.uint8)) + token // 8, is_token, 0).to(tl.int32)
            values = tl.where((bits >> (token % 8)) & 1 != 0, values, -float("inf"))
        tl.store(out + token, values, is_token)


@triton.jit
def _find_floors(logits, stride, edited, requests, draws, vocab_size, candidates, floors, TILE: tl.constexpr):
    """Finds the lowest logit that passes a draw's filters.

    One sweep over the row gives a bound that few logits pass. A second collects those, and they are then bisected.
    """
    index = tl.program_id(0).to(tl.int64)
    _, request, is_edited, row, edited_row = _open(logits, stride, edited, requests, draws, vocab_size, index)
    if is_edited:
        row = edited_row
    candidates += index * tl.maximum(vocab_size, TILE)
    top_k = tl.load(request + _TOP_K).to(tl.float32)
    top_p = tl.load(request + _TOP_P).to(tl.float32)
    min_p = tl.load(request + _MIN_P).to(tl.float32)
    temperature = tl.maximum(tl.load(request + _TEMPERATURE), 1e-30).to(tl.float32)
    has_top_k = (top_k > 0) & (top_k < vocab_size)
    floor = tl.full((), _MIN_LOGIT, tl.float32)
    if (tl.load(request + _TEMPERATURE) > 0) & (has_top_k | (top_p < 1) | (min_p > 0)):
        lane = tl.arange(0, TILE)
        peaks = tl.full((TILE,), _MIN_LOGIT, tl.float32)
        for start in range(0, vocab_size, TILE):
            values = tl.load(row + start + lane, start + lane < vocab_size, _MIN_LOGIT)
            peaks = tl.where(values > peaks, values, peaks)
        peak = tl.max(peaks, 0)
        if min_p > 0:
            floor = tl.maximum(floor, peak + temperature * tl.log(min_p))
        if (has_top_k | (top_p < 1)) & (peak < float("inf")):
            if has_top_k:  # the k-th best of the lanes' peaks is no higher than the k-th best logit
                tl.store(candidates + lane, peaks)
                tl.debug_barrier()
                lowest_peak = tl.where(top_k > TILE, _MIN_LOGIT, tl.min(peaks, 0))
                bound = _bisect(candidates, TILE, lowest_peak, peak, top_k, 0.0, TILE)
                tl.debug_barrier()
            else:  # the tokens below this weigh less than 1 - top_p all together
                bound = peak + temperature * tl.log((1 - top_p) / vocab_size)
            bound = tl.maximum(bound, floor)
            count = tl.full((), 0, tl.int32)
            masses = tl.zeros((TILE,), tl.float32)
            for start in range(0, vocab_size, TILE):
                values = tl.load(row + start + lane, start + lane < vocab_size, -float("inf"))
                masses += tl.where(values >= floor, _mass(values, peak, temperature), 0.0)
                passes = (values >= bound).to(tl.int32)
                tl.store(candidates + count + tl.cumsum(passes, 0) - 1, values, values >= bound)
                count += tl.sum(passes, 0)
            tl.debug_barrier()
            mass = tl.sum(masses, 0)
            floor = bound
            if has_top_k:
                floor = _bisect(candidates, count, floor, peak, top_k, 0.0, TILE)
                mass = _weigh(candidates, count, floor, peak, temperature, TILE)[0]
            if top_p < 1:
                floor = _bisect(candidates, count, floor, peak, top_p * mass, temperature, TILE)
    tl.store(floors + index, floor)


@triton.jit
def _bisect(values, count, low, peak, wanted, temperature, TILE: tl.constexpr):
    """Returns the highest value from which on the values weigh `wanted`, or `low` if that is higher.

    Each step moves one end to a value that is really there, so the search ends after a few.
    """
    high = peak
    while low < high:
        middle = low / 2 + high / 2
        weight, lowest_above, highest_below = _weigh(
            values, count, tl.where(middle > low, middle, high), peak, temperature, TILE
        )
        low = tl.where(weight >= wanted, lowest_above, low)
        high = tl.where(weight >= wanted, high, highest_below)
    return low


@triton.jit
def _weigh(values, count, pivot, peak, temperature, TILE: tl.constexpr):
    """Returns the weight of the values from `pivot` on, the lowest of those, and the highest of the others.

    A value weighs its share of the softmax, before that is normalized. With a temperature of zero it weighs 1.
    """
    lane = tl.arange(0, TILE)
    weights = tl.zeros((TILE,), tl.float32)
    lowest = tl.full((TILE,), float("inf"), tl.float32)
    highest = tl.full((TILE,), -float("inf"), tl.float32)
    for start in range(0, count, TILE):
        value = tl.load(values + start + lane, start + lane < count, -float("inf"))
        weight = tl.where(temperature > 0, _mass(value, peak, temperature), 1.0)
        weights += tl.where(value >= pivot, weight, 0.0)
        lowest = tl.where(value >= pivot, tl.minimum(lowest, value), lowest)
        highest = tl.where(value >= pivot, highest, tl.maximum(highest, value))
    return tl.sum(weights, 0), tl.min(lowest, 0), tl.max(highest, 0)


@triton.jit
def _mass(logits, peak, temperature):
    return tl.exp(
        tl.maximum(logits - peak, -1e8) / tl.maximum(temperature, 1e-30)
    )  # the bounds keep it from overflowing


@triton.jit(do_not_specialize=["num_draws"])
def _rank_tiles(
    logits, stride, edited, requests, draws, vocab_size, floors, best_scores, best_tokens, masses, spread, num_draws,
    COUNT: tl.constexpr, HAS_SPREAD: tl.constexpr, DRAWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Adds the noise to a tile of each draw's logits, and keeps the best tokens of the tile."""
    index = tl.minimum(tl.program_id(0).to(tl.int64) * DRAWS + tl.arange(0, DRAWS)[:, None], num_draws - 1)
    draw, request, is_edited, raw, edited_row = _open(logits, stride, edited, requests, draws, vocab_size, index)
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    is_token = token < vocab_size
    scores = tl.load(raw + token, is_token & ~is_edited, -float("inf"))
    scores = tl.where(is_edited, tl.load(edited_row + token, is_token & is_edited, -float("inf")), scores)
    floor = _MIN_LOGIT if floors is None else tl.load(floors + index)
    scores = tl.where(scores >= floor, scores, -float("inf"))  # this also rules out NaN
    temperature = tl.load(request + _TEMPERATURE)
    if tl.max(temperature) > 0:
        seed_key = tl.load(request + _KEY_LOW).to(tl.uint64) | (tl.load(request + _KEY_HIGH).to(tl.uint64) << 32)
        key = _split_mix(seed_key + _position(request, draw).to(tl.uint64))
        table = tl.load(request + NOISE_IDS).to(tl.int64)
        noise_id = tl.load(table.to(tl.pointer_type(tl.int32)) + token, is_token & (table != 0), 0)
        noise_id = tl.where(table != 0, noise_id, token)
        bits = _mix(_mix(noise_id.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
        noise = -tl.log(-tl.log((bits.to(tl.float64) + 0.5) / 4294967296.0))
        scores = (scores.to(tl.float64) + temperature * noise).to(tl.float32)

    tile = index * tl.num_programs(1) + tl.program_id(1)
    for place in tl.static_range(COUNT):
        best = tl.max(scores, 1)[:, None]
        if HAS_SPREAD and place == 0:
            behind = (scores - best) / spread
            tl.store(masses + tile, tl.sum(tl.where(behind >= -_MAX_SPREADS_BEHIND, tl.exp(behind), 0.0), 1)[:, None])
        winner = tl.min(tl.where(scores == best, token, vocab_size), 1)[:, None]
        tl.store(best_scores + tile * COUNT + place, best)
        tl.store(best_tokens + tile * COUNT + place, winner)
        scores = tl.where(token == winner, -float("inf"), scores)


@triton.jit(do_not_specialize=["num_draws"])
def _merge_rankings(
    tokens, probs, num_tiles, best_scores, best_tokens, masses, spread, num_draws,
    COUNT: tl.constexpr, HAS_SPREAD: tl.constexpr, DRAWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.minimum(tl.program_id(0).to(tl.int64) * DRAWS + tl.arange(0, DRAWS)[:, None], num_draws - 1)
    entry = tl.arange(0, BLOCK)[None, :]
    is_entry = entry < num_tiles * COUNT
    scores = tl.load(best_scores + index * num_tiles * COUNT + entry, is_entry, -float("inf"))
    token = tl.load(best_tokens + index * num_tiles * COUNT + entry, is_entry, 0)
    peak = tl.max(scores, 1)[:, None]
    is_finite = tl.abs(peak) < float("inf")
    if HAS_SPREAD:
        behind = (scores - peak) / spread
        counts = is_entry & (entry % COUNT == 0) & (behind >= -_MAX_SPREADS_BEHIND)
        tile_masses = tl.load(masses + index * num_tiles + entry // COUNT, counts, 0.0)
        mass = tl.sum(tl.where(counts, tile_masses * tl.exp(behind), 0.0), 1)[:, None]
    for place in tl.static_range(COUNT):
        best = tl.max(scores, 1)[:, None]
        winner = tl.min(tl.where(scores == best, token, 2**31 - 1), 1)[:, None]
        if HAS_SPREAD:
            is_kept = is_finite & ((best - peak) / spread >= -_MAX_SPREADS_BEHIND)
            prob = tl.exp((best - peak) / spread) / mass
        else:
            is_kept = is_finite & (place == 0)
            prob = 1.0
        tl.store(tokens + index * COUNT + place, tl.where(is_kept, winner, -1))
        tl.store(probs + index * COUNT + place, tl.where(is_kept, prob, 0.0))
        scores = tl.where(token == winner, -float("inf"), scores)


@triton.jit
def _split_mix(x):
    x += tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
