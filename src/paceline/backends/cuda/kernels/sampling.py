"""The sampler's kernels. backends/sampling.py defines the edits and the filters, and backends/noise.py the noise.

No kernel sorts a row, and the scores are never stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends import sampling
from paceline.backends.cuda.kernels.common import block_of
from paceline.backends.cuda.kernels.draws import (
    BIAS,
    DEPTH,
    END_TOKEN_BIAS,
    FREQUENCY_PENALTY,
    KEY_HIGH,
    KEY_LOW,
    MARKS,
    MASK,
    MIN_END_POSITION,
    MIN_LOGIT,
    NODE,
    NOISE_IDS,
    POSITION,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    REQUEST,
    SEAT,
    TEMPERATURE,
    Draws,
    Source,
    open_draw,
)
from paceline.backends.cuda.kernels.filters import find_floors
from paceline.backends.cuda.kernels.seats import TEXT, TEXT_LENGTH, int32s_at, words_at

_TILE = 4096
_MERGE_TILE = 1024
_MAX_SPREADS_BEHIND = tl.constexpr(10.0)  # a token further behind the winner is left out of a ranking
_IN_PROMPT = tl.constexpr(sampling.IN_PROMPT)
_IS_END_TOKEN = tl.constexpr(sampling.IS_END_TOKEN)
_ONE_OCCURRENCE = tl.constexpr(sampling.ONE_OCCURRENCE)


def rank(logits: Tensor, vocab_size: int, batch: Draws, count: int, spread: float) -> tuple[Tensor, Tensor]:
    """Returns the tokens and the probabilities of `Rankings`."""
    num_draws = len(batch.draws)
    tile = min(block_of(vocab_size), _TILE)
    num_tiles = triton.cdiv(vocab_size, tile)
    edited = logits.new_empty((num_draws if batch.has_edits else 0, vocab_size))
    source = Source(logits, logits.stride(0), edited, batch.requests, batch.draws, vocab_size)
    if batch.has_edits:
        _edit[num_draws, num_tiles](*source, batch.tokens, batch.parents, *batch.tokens.stride(), tile)
    floors = find_floors(source, num_draws, tile) if batch.has_filters else None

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
    draws_per_program = max(_MERGE_TILE // block, 1)
    _merge_rankings[(triton.cdiv(num_draws, draws_per_program),)](
        tokens, probs, num_tiles, *best, draws_per_program, block
    )
    return tokens, probs


@triton.jit
def _text_length(request):
    """Counts the pending tokens too."""
    seat = tl.load(request + SEAT).to(tl.int64)
    return tl.maximum(tl.load(words_at(seat) + TEXT_LENGTH, seat != 0, 0), tl.load(request + POSITION).to(tl.int64))


@triton.jit
def position_of(request, draw):
    """Returns the position of the token that a draw samples."""
    return _text_length(request) + tl.load(draw + DEPTH)


@triton.jit(do_not_specialize=["tree_stride", "node_stride"], do_not_specialize_on_alignment=["tokens", "parents"])
def _edit(
    logits, stride, edited, requests, draws, vocab_size, tokens, parents, tree_stride, node_stride, TILE: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64)
    draw, request, is_edited, raw, out = open_draw(logits, stride, edited, requests, draws, vocab_size, index)
    if is_edited:
        token = tl.program_id(1) * TILE + tl.arange(0, TILE)
        is_token = token < vocab_size
        values = tl.load(raw + token, is_token, 0.0)
        if tl.load(request + MARKS) != 0:
            marks = tl.load(tl.load(request + MARKS).to(tl.int64).to(tl.pointer_type(tl.int32)) + token, is_token, 0)
            bias = tl.load(tl.load(request + BIAS).to(tl.int64).to(tl.pointer_type(tl.float32)) + token, is_token, 0.0)
            is_too_early = position_of(request, draw).to(tl.float64) < tl.load(request + MIN_END_POSITION)
            end_token_bias = tl.load(request + END_TOKEN_BIAS).to(tl.float32)
            values += tl.where(marks & _IS_END_TOKEN != 0, tl.where(is_too_early, end_token_bias, bias), bias)
            counts = marks // _ONE_OCCURRENCE
            for place in range(tl.load(request + POSITION).to(tl.int64), _text_length(request)):
                text = int32s_at(tl.load(words_at(tl.load(request + SEAT).to(tl.int64)) + TEXT))
                counts += (token == tl.load(text + place)).to(tl.int32)
            tree = tl.load(draw + REQUEST) * tree_stride
            node = tl.load(draw + NODE)
            while node >= 0:
                counts += (token == tl.load(tokens + tree + node * node_stride)).to(tl.int32)
                node = tl.load(parents + tree + node * node_stride)
            repetition = tl.load(request + REPETITION_PENALTY).to(tl.float32)
            lowered = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
            values = tl.where((counts > 0) | (marks & _IN_PROMPT != 0), lowered, values)
            penalties = tl.load(request + PRESENCE_PENALTY) + tl.load(request + FREQUENCY_PENALTY) * counts
            values = tl.where(counts > 0, values - penalties.to(tl.float32), values)
        if tl.load(draw + MASK) != 0:
            bits = tl.load(tl.load(draw + MASK).to(tl.pointer_type(tl.uint8)) + token // 8, is_token, 0).to(tl.int32)
            values = tl.where((bits >> (token % 8)) & 1 != 0, values, -float("inf"))
        tl.store(out + token, values, is_token)


@triton.jit(do_not_specialize=["num_draws"])
def _rank_tiles(
    logits, stride, edited, requests, draws, vocab_size, floors, best_scores, best_tokens, masses, spread, num_draws,
    COUNT: tl.constexpr, HAS_SPREAD: tl.constexpr, DRAWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Adds the noise to a tile of each draw's logits, and keeps the best tokens of the tile."""
    index = tl.minimum(tl.program_id(0).to(tl.int64) * DRAWS + tl.arange(0, DRAWS)[:, None], num_draws - 1)
    draw, request, is_edited, raw, edited_row = open_draw(logits, stride, edited, requests, draws, vocab_size, index)
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    is_token = token < vocab_size
    scores = tl.load(raw + token, is_token & ~is_edited, -float("inf"))
    scores = tl.where(is_edited, tl.load(edited_row + token, is_token & is_edited, -float("inf")), scores)
    floor = MIN_LOGIT if floors is None else tl.load(floors + index)
    scores = tl.where(scores >= floor, scores, -float("inf"))  # this also rules out NaN
    temperature = tl.load(request + TEMPERATURE)
    if tl.max(temperature) > 0:
        seed_key = tl.load(request + KEY_LOW).to(tl.uint64) | (tl.load(request + KEY_HIGH).to(tl.uint64) << 32)
        key = _split_mix(seed_key + position_of(request, draw).to(tl.uint64))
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
