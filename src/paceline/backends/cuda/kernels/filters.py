"""Finds the lowest logit that passes a draw's top-k, top-p and min-p, without sorting.

A program takes one tile of the vocabulary. A first sweep finds the range of the logits, and each further one narrows
the interval in which the answer lies. The few logits that are left are then collected, and one program bisects them.
A logit *weighs* 1 while top-k is sought, and otherwise its share of the softmax, before that is normalized.
"""

import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.draws import MIN_LOGIT, MIN_P, TEMPERATURE, TOP_K, TOP_P, Source, open_draw

_PIVOTS = tl.constexpr(16)  # A sweep narrows the interval by this factor.
_NARROWING_SWEEPS = 2
_BISECTED_TILE = 2048
# What the sweeps note about a tile. A narrowing sweep adds the weight from each of its pivots on.
_PEAK, _LOWEST, _COUNT, _MASS, _MASS_ABOVE, _FIRST_WEIGHT = map(tl.constexpr, range(6))
_NOTES = tl.constexpr(_FIRST_WEIGHT.value + _NARROWING_SWEEPS * _PIVOTS.value)


def find_floors(source: Source, num_draws: int, tile: int) -> Tensor:
    num_tiles = triton.cdiv(source.vocab_size, tile)
    tiles, sweeps = triton.next_power_of_2(num_tiles), _NARROWING_SWEEPS * (num_tiles > 1)
    notes, floors = source.logits.new_empty((num_draws, _NOTES.value, tiles)), source.logits.new_empty(num_draws)
    candidates = source.logits.new_empty((num_draws, num_tiles, tile))
    _survey[num_draws, num_tiles](*source, notes, tiles, tile, num_warps=8)
    for sweep in range(sweeps):
        _narrow[num_draws, num_tiles](*source, notes, sweep, tiles, tile, num_warps=8)
    _collect[num_draws, num_tiles](*source, notes, candidates, sweeps, tiles, tile, num_warps=8)
    width = min(max(_BISECTED_TILE // tiles, 16), tile)
    _find_floors[(num_draws,)](*source, notes, candidates, floors, sweeps, tiles, tile, width, num_warps=8)
    return floors


@triton.jit
def _open(logits, stride, edited, requests, draws, vocab_size):
    """Returns the program's row of logits, and its temperature, top-k, top-p and min-p. A top-k of zero is none."""
    _, request, is_edited, row, edited_row = open_draw(
        logits, stride, edited, requests, draws, vocab_size, tl.program_id(0).to(tl.int64)
    )
    if is_edited:
        row = edited_row
    is_sampled = tl.load(request + TEMPERATURE) > 0
    top_k = tl.load(request + TOP_K)
    return (
        row,
        tl.maximum(tl.load(request + TEMPERATURE), 1e-30).to(tl.float32),
        tl.where(is_sampled & (top_k > 0) & (top_k < vocab_size), top_k, 0.0).to(tl.float32),
        tl.where(is_sampled, tl.load(request + TOP_P), 1.0).to(tl.float32),
        tl.where(is_sampled, tl.load(request + MIN_P), 0.0).to(tl.float32),
    )


@triton.jit
def _load_tile(row, vocab_size, TILE: tl.constexpr):
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(row + token, token < vocab_size, -float("inf"))
    return tl.where(values >= MIN_LOGIT, values, -float("inf"))  # this rules out NaN


@triton.jit
def _note(notes, field, TILES: tl.constexpr):
    """Returns the address of a field of the draw's first tile."""
    return notes + (tl.program_id(0) * _NOTES + field) * TILES


@triton.jit
def _interval(
    notes, vocab_size, temperature, top_k, top_p, min_p, SWEEPS: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr
):
    """Returns the peak, min-p's floor, and the interval after so many sweeps. It does not include its high end."""
    tile = tl.arange(0, TILES)
    is_tile = tile * TILE < vocab_size
    peak = tl.max(tl.load(_note(notes, _PEAK, TILES) + tile, is_tile, MIN_LOGIT), 0)
    lowest = tl.min(tl.load(_note(notes, _LOWEST, TILES) + tile, is_tile, float("inf")), 0)
    floor = tl.where(
        min_p > 0, tl.maximum(peak + temperature * tl.log(tl.where(min_p > 0, min_p, 1.0)), MIN_LOGIT), MIN_LOGIT
    )
    # The tokens below this weigh less than 1 - top_p all together.
    bound = tl.where(top_k > 0, MIN_LOGIT, peak + temperature * tl.log(tl.maximum(1 - top_p, 1e-9) / vocab_size))
    low = tl.maximum(tl.maximum(floor, bound), tl.minimum(lowest, peak))
    high = tl.full((), float("inf"), tl.float32)
    pivot = tl.arange(0, _PIVOTS)
    for sweep in tl.static_range(SWEEPS):
        fields = _note(notes, _FIRST_WEIGHT + sweep * _PIVOTS + pivot[:, None], TILES)
        weights = tl.sum(tl.load(fields + tile[None, :], is_tile[None, :], 0.0), 1)
        wanted = tl.where(top_k > 0, top_k, top_p * tl.max(weights, 0))
        pivots = _pivots(pivot, floor, low, tl.minimum(high, peak))
        low = tl.max(tl.where((pivot > 0) & (weights >= wanted), pivots, low), 0)
        high = tl.min(tl.where((pivot > 0) & (weights < wanted), pivots, high), 0)
    return peak, floor, low, high


@triton.jit
def _pivots(pivot, floor, low, high):
    """The first is min-p's floor, from which on the whole weight lies."""
    share = pivot.to(tl.float32) / _PIVOTS
    return tl.where(pivot > 0, tl.fma(low, 1 - share, high * share), floor)


@triton.jit
def _survey(logits, stride, edited, requests, draws, vocab_size, notes, TILES: tl.constexpr, TILE: tl.constexpr):
    row, _, top_k, top_p, min_p = _open(logits, stride, edited, requests, draws, vocab_size)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        values = _load_tile(row, vocab_size, TILE)
        lowest = tl.min(tl.where(values >= MIN_LOGIT, values, float("inf")), 0)
        tl.store(_note(notes, _PEAK, TILES) + tl.program_id(1), tl.maximum(tl.max(values, 0), MIN_LOGIT))
        tl.store(_note(notes, _LOWEST, TILES) + tl.program_id(1), lowest)


@triton.jit
def _narrow(
    logits, stride, edited, requests, draws, vocab_size, notes,
    SWEEP: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, temperature, top_k, top_p, min_p = _open(logits, stride, edited, requests, draws, vocab_size)
    if (top_k > 0) | (top_p < 1):
        values = _load_tile(row, vocab_size, TILE)
        peak, floor, low, high = _interval(notes, vocab_size, temperature, top_k, top_p, min_p, SWEEP, TILES, TILE)
        weights = tl.where(top_k > 0, 1.0, _mass(values, peak, temperature))
        pivot = tl.arange(0, _PIVOTS)
        is_above = values[None, :] >= _pivots(pivot, floor, low, tl.minimum(high, peak))[:, None]
        fields = _note(notes, _FIRST_WEIGHT + SWEEP * _PIVOTS + pivot, TILES)
        tl.store(fields + tl.program_id(1), tl.sum(tl.where(is_above, weights[None, :], 0.0), 1))


@triton.jit
def _collect(
    logits, stride, edited, requests, draws, vocab_size, notes, candidates,
    SWEEPS: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, temperature, top_k, top_p, min_p = _open(logits, stride, edited, requests, draws, vocab_size)
    if (top_k > 0) | (top_p < 1):
        values = _load_tile(row, vocab_size, TILE)
        peak, floor, low, high = _interval(notes, vocab_size, temperature, top_k, top_p, min_p, SWEEPS, TILES, TILE)
        # After top-k, top-p has to look at all the logits that passed.
        is_above = values >= tl.where(top_k > 0, float("inf"), high)
        is_candidate = (values >= low) & ~is_above
        own = candidates + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * TILE
        tl.store(own + tl.cumsum(is_candidate.to(tl.int32), 0) - 1, values, is_candidate)
        masses = _mass(values, peak, temperature)
        tl.store(_note(notes, _COUNT, TILES) + tl.program_id(1), tl.sum(is_candidate.to(tl.float32), 0))
        tl.store(_note(notes, _MASS, TILES) + tl.program_id(1), tl.sum(tl.where(values >= floor, masses, 0.0), 0))
        tl.store(_note(notes, _MASS_ABOVE, TILES) + tl.program_id(1), tl.sum(tl.where(is_above, masses, 0.0), 0))


@triton.jit
def _find_floors(
    logits, stride, edited, requests, draws, vocab_size, notes, candidates, floors,
    SWEEPS: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    _, temperature, top_k, top_p, min_p = _open(logits, stride, edited, requests, draws, vocab_size)
    floor = tl.full((), MIN_LOGIT, tl.float32)
    if min_p > 0:
        floor = _interval(notes, vocab_size, temperature, top_k, top_p, min_p, 0, TILES, TILE)[1]
    if (top_k > 0) | (top_p < 1):
        peak, _floor, low, _high = _interval(notes, vocab_size, temperature, top_k, top_p, min_p, SWEEPS, TILES, TILE)
        if peak < float("inf"):
            tile = tl.arange(0, TILES)
            is_tile = tile * TILE < vocab_size
            values = candidates + (tl.program_id(0).to(tl.int64) * tl.cdiv(vocab_size, TILE) + tile) * TILE
            counts = tl.load(_note(notes, _COUNT, TILES) + tile, is_tile, 0.0).to(tl.int32)
            mass = tl.sum(tl.load(_note(notes, _MASS, TILES) + tile, is_tile, 0.0), 0)
            mass_above = tl.sum(tl.load(_note(notes, _MASS_ABOVE, TILES) + tile, is_tile, 0.0), 0)
            floor = low
            if top_k > 0:
                floor = _bisect(values, counts, floor, peak, top_k, 0.0, WIDTH)
                mass = _weigh(values, counts, floor, peak, temperature, WIDTH)[0]
            if top_p < 1:  # The sums' rounding must not leave a weight of zero to look for.
                wanted = tl.maximum(top_p * mass - mass_above, 1e-30)
                floor = _bisect(values, counts, floor, peak, wanted, temperature, WIDTH)
    tl.store(floors + tl.program_id(0), floor)


@triton.jit
def _bisect(values, counts, low, peak, wanted, temperature, WIDTH: tl.constexpr):
    """Returns the highest value from which on the values weigh `wanted`, or `low` if that is higher.

    Each step moves one end to a value that is really there, so the search ends after a few.
    """
    high = peak
    while low < high:
        middle = low / 2 + high / 2
        weight, lowest_above, highest_below = _weigh(
            values, counts, tl.where(middle > low, middle, high), peak, temperature, WIDTH
        )
        low = tl.where(weight >= wanted, lowest_above, low)
        high = tl.where(weight >= wanted, high, highest_below)
    return low


@triton.jit
def _weigh(values, counts, pivot, peak, temperature, WIDTH: tl.constexpr):
    """Returns the weight of the values from `pivot` on, the lowest of those, and the highest of the others.

    `values` has the address of each tile's candidates. With a temperature of zero, each weighs 1.
    """
    lane = tl.arange(0, WIDTH)[None, :]
    weights = tl.zeros((counts.shape[0], WIDTH), tl.float32)
    lowest = tl.full(weights.shape, float("inf"), tl.float32)
    highest = tl.full(weights.shape, -float("inf"), tl.float32)
    for start in range(0, tl.max(counts, 0), WIDTH):
        value = tl.load(values[:, None] + start + lane, start + lane < counts[:, None], -float("inf"))
        weight = tl.where(temperature > 0, _mass(value, peak, temperature), 1.0)
        weights += tl.where(value >= pivot, weight, 0.0)
        lowest = tl.where(value >= pivot, tl.minimum(lowest, value), lowest)
        highest = tl.where(value >= pivot, highest, tl.maximum(highest, value))
    return tl.sum(weights), tl.min(lowest), tl.max(highest)


@triton.jit
def _mass(logits, peak, temperature):
    """The bounds keep it from overflowing."""
    return tl.exp(tl.maximum(logits - peak, -1e8) / tl.maximum(temperature, 1e-30))
