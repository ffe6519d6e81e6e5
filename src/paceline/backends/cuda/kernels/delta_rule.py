"""The gated delta rule in its chunked form, in which tensor cores take many tokens at once.

A slot of the cache has a token's inputs, and after them its convolved queries, keys and values. So a token is
convolved once, however often it is replayed. A program keeps some columns of one head's state in its registers.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import (
    FIELDS,
    FIRST_ROW,
    INTERPRETED,
    LENGTH,
    PAGE,
    PARENTS,
    RECURRENCE,
    ROWS,
    STATE_SAVES,
    TREE_START,
    block_of,
    narrowed,
    product,
    table_of,
)
from paceline.backends.cuda.layout import Layout
from paceline.backends.shapes import DeltaNetShape, KvShape

_CONVOLVED_ROWS = 16
_SHORT_CHUNK, _LONG_CHUNK = 16, 32
# Each program of a head solves the same triangular system, so it gets fewer columns only to keep the GPU busy.
_FEW_COLUMNS, _MANY_COLUMNS = 32, 64
_MANY_SEGMENTS = 8


class DeltaNetWeights(NamedTuple):
    """This back end's DeltaNet."""

    shape: DeltaNetShape
    conv: Tensor  # [conv_width, channels], with the weights of the latest token first
    decay_rates: Tensor
    decay_biases: Tensor


def stored_shape(shape: KvShape) -> KvShape:
    """Returns the shape with room for the convolved values, if it is that of a cache that holds inputs."""
    return replace(shape, head_dim=2 * shape.head_dim) if shape.holds_inputs else shape


def delta_rule(x: Tensor, cache: Tensor, states: Tensor, layout: Layout, layer: int, net: DeltaNetWeights) -> Tensor:
    """Implements `ModelOps.delta_rule`. `states` is [states, layers, value_heads, key_dim, value_dim]."""
    shape, rows = net.shape, len(x)
    sizes = shape.num_key_heads, shape.num_value_heads, shape.key_dim, shape.value_dim
    out = x.new_empty((rows, shape.num_value_heads * shape.value_dim))
    _convolve[triton.cdiv(rows, _CONVOLVED_ROWS), 2 * shape.num_key_heads + shape.num_value_heads + 1](
        x, cache, net.conv, layout.records, layout.row_segments, out, layer, rows, *sizes, shape.conv_width,
        _CONVOLVED_ROWS, block_of(max(shape.key_dim, shape.value_dim, 2 * shape.num_value_heads)),
    )  # fmt: skip
    # float32 products do not run on tensor cores, so their tile must be small.
    is_short = layout.size.tile_pairs <= _SHORT_CHUNK or cache.dtype == torch.float32
    is_crowded = INTERPRETED or (is_short and layout.size.segments >= _MANY_SEGMENTS)
    columns = min(block_of(shape.value_dim), _MANY_COLUMNS if is_crowded else _FEW_COLUMNS)
    _delta_rule[layout.size.segments, shape.num_value_heads, triton.cdiv(shape.value_dim, columns)](
        cache, states, net.decay_rates, net.decay_biases, layout.records, out, layer, states.shape[1], *sizes,
        _SHORT_CHUNK if is_short else _LONG_CHUNK, block_of(shape.key_dim), columns, num_stages=1,
    )  # fmt: skip
    return out


@triton.jit
def _slot_inputs(cache, record, layer, slot, is_slot, WIDTH: tl.constexpr):
    """Returns the address of a slot's inputs."""
    table, first_part = table_of(record, layer, 0)
    part = first_part + tl.load(table + slot // PAGE, is_slot, 0)
    return cache + (part.to(tl.int64) * PAGE + slot % PAGE) * (2 * WIDTH)


@triton.jit
def _slot_before(record, slot):
    """Returns the slot of the token that a token follows, which in a tree is its parent's."""
    tree_start = tl.load(record + TREE_START)
    parents = tl.load(record + PARENTS).to(tl.pointer_type(tl.int64))
    is_node = slot >= tree_start
    return tl.where(is_node, tree_start + tl.load(parents + slot - tree_start, is_node, 0), slot - 1)


@triton.jit(do_not_specialize=["layer", "rows"])
def _convolve(
    x, cache, conv, records, row_segments, out, layer, rows,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CONV_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fills the rows' slots. A program takes one head of the queries, the keys or the values, or else the gates."""
    KEYS_END: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = KEYS_END + VALUE_HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + 2 * VALUE_HEADS
    dtype: tl.constexpr = cache.dtype.element_ty
    head = tl.program_id(1)
    is_key, is_gate = head < 2 * KEY_HEADS, head == 2 * KEY_HEADS + VALUE_HEADS
    lane = tl.arange(0, BLOCK)[None, :]
    channel = tl.where(is_key, head * KEY_DIM, KEYS_END + (head - 2 * KEY_HEADS) * VALUE_DIM) + lane
    is_channel = tl.where(is_key, lane < KEY_DIM, tl.where(is_gate, lane < 2 * VALUE_HEADS, lane < VALUE_DIM))

    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    record = records + tl.load(row_segments + row, row < rows, 0) * FIELDS
    first_row = tl.load(record + FIRST_ROW)
    first_slot = tl.load(record + LENGTH) - tl.load(record + ROWS)
    slot = tl.where(row < rows, first_slot + row - first_row, -1)  # a padding row has a negative slot
    is_kept = (slot >= 0) & is_channel
    own = _slot_inputs(cache, record, layer, slot, slot >= 0, WIDTH) + channel
    inputs = narrowed(tl.load(x + row * WIDTH + channel, is_kept, 0.0).to(tl.float32), dtype)
    tl.store(own, inputs, is_kept)
    if not is_gate:
        is_padding = (row < rows) & (slot < 0) & is_channel & (channel >= KEYS_END)
        tl.store(out + row * (VALUE_HEADS * VALUE_DIM) + channel - KEYS_END, 0.0, is_padding)
        mixed = inputs.to(tl.float32) * tl.load(conv + channel, is_channel, 0.0)
        for tap in tl.static_range(1, CONV_WIDTH):
            slot = _slot_before(record, slot)
            # Other programs are still writing this pass's slots, so those come from x.
            is_cached, is_new = (slot >= 0) & (slot < first_slot), (slot >= 0) & (slot >= first_slot)
            new = tl.load(x + (first_row + slot - first_slot) * WIDTH + channel, is_new & is_channel, 0.0)
            cached = tl.load(
                _slot_inputs(cache, record, layer, slot, is_cached, WIDTH) + channel, is_cached & is_channel, 0.0
            )
            earlier = narrowed(new.to(tl.float32), dtype).to(tl.float32) + cached.to(tl.float32)
            mixed += earlier * tl.load(conv + tap * CHANNELS + channel, is_channel, 0.0)
        mixed *= tl.sigmoid(mixed)
        mixed *= tl.where(is_key, tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6), 1.0)[:, None]
        tl.store(own + WIDTH, narrowed(mixed, dtype), is_kept)


@triton.jit(do_not_specialize=["layer", "layers"])
def _delta_rule(
    cache, states, decay_rates, decay_biases, records, out, layer, layers,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
):  # fmt: skip
    record = records + tl.program_id(0) * FIELDS
    length = tl.load(record + LENGTH)
    first_row_slot = length - tl.load(record + ROWS)
    if (first_row_slot >= 0) & (first_row_slot < length):  # neither padding nor a segment with no rows
        head = tl.program_id(1)
        tree_start = tl.load(record + TREE_START)
        key = tl.arange(0, BLOCK_KEY)[:, None]
        column = tl.program_id(2) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
        live = (key < KEY_DIM) & (column < VALUE_DIM)
        own = states + ((layer * VALUE_HEADS + head) * KEY_DIM + key) * VALUE_DIM + column
        state_size = layers * (VALUE_HEADS * KEY_DIM * VALUE_DIM)
        source = tl.load(record + RECURRENCE + 1)
        committed = tl.zeros((BLOCK_KEY, BLOCK_VALUE), tl.float32)
        if source >= 0:
            committed = tl.load(own + source * state_size, live, 0.0)
        lane = tl.arange(0, CHUNK)

        slot = tl.minimum(tl.minimum(tl.load(record + RECURRENCE), first_row_slot), tree_start)
        while slot < tree_start:
            end = tl.minimum(slot + CHUNK, tree_start)
            for save in tl.static_range(STATE_SAVES):
                saved_end = tl.load(record + RECURRENCE + 2 + 2 * save)
                end = tl.where(saved_end > slot, tl.minimum(end, saved_end), end)
            committed = _take_chunk(
                committed, tl.where(slot + lane < end, slot + lane, -1), lane[None, :] <= lane[:, None],
                cache, decay_rates, decay_biases, record, out, layer, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM,
            )  # fmt: skip
            for save in tl.static_range(STATE_SAVES):
                if tl.load(record + RECURRENCE + 2 + 2 * save) == end:
                    tl.store(own + tl.load(record + RECURRENCE + 3 + 2 * save) * state_size, committed, live)
            slot = end

        # A tree that fits is one chunk. In a larger one, each run of new nodes is taken with the path down to it.
        fits = length - tree_start <= CHUNK
        last = tl.where(fits, length - 1, first_row_slot)
        last = tl.maximum(last, tree_start)
        while last < length:
            while _slot_before(record, tl.minimum(last + 1, length - 1)) == last:
                last += 1
            state = committed
            depth = tl.where(fits, 1, _path_to(record, last, tree_start, lane)[1])
            while depth > 0:
                slots = _path_to(record, last, tree_start, depth - 1 - lane)[0]
                slots = tl.where(fits, tl.where(tree_start + lane < length, tree_start + lane, -1), slots)
                sees, ancestors = lane[None, :] == lane[:, None], slots
                while tl.max(ancestors, 0) >= tree_start:
                    sees |= (ancestors[:, None] == slots[None, :]) & (slots >= 0)[None, :]
                    ancestors = _slot_before(record, ancestors)
                state = _take_chunk(
                    state, slots, sees,
                    cache, decay_rates, decay_biases, record, out, layer, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM,
                )  # fmt: skip
                depth -= CHUNK
            last += 1


@triton.jit
def _path_to(record, node, tree_start, steps_up):
    """Returns the slots that lie `steps_up` above a node, or -1 where there is none, and the length of its path."""
    slots = tl.full(steps_up.shape, -1, tl.int64)
    depth = tl.full((), 0, tl.int32)
    while node >= tree_start:
        slots = tl.where(steps_up == depth, node, slots)
        node = _slot_before(record, node)
        depth += 1
    return slots, depth


@triton.jit
def _take_chunk(
    state, slots, sees, cache, decay_rates, decay_biases, record, out, layer,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """Writes the outputs of those slots that are rows of the pass. Returns the state after them, if they are a chain.

    A negative slot is left out. `sees` says for each token which tokens it follows, and includes itself.
    """
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + 2 * VALUE_HEADS
    dtype: tl.constexpr = cache.dtype.element_ty
    head, is_slot = tl.program_id(1), slots >= 0
    key = tl.arange(0, state.shape[0])[None, :]
    column = tl.program_id(2) * state.shape[1] + tl.arange(0, state.shape[1])[None, :]
    is_key, is_value = is_slot[:, None] & (key < KEY_DIM), is_slot[:, None] & (column < VALUE_DIM)
    inputs = _slot_inputs(cache, record, layer, slots, is_slot, WIDTH)
    queries_at = inputs[:, None] + WIDTH + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key
    queries, keys = tl.load(queries_at, is_key, 0.0), tl.load(queries_at + KEY_WIDTH, is_key, 0.0)
    values = tl.load(inputs[:, None] + WIDTH + 2 * KEY_WIDTH + head * VALUE_DIM + column, is_value, 0.0)
    betas = tl.where(is_slot, tl.sigmoid(tl.load(inputs + CHANNELS + head, is_slot, 0.0).to(tl.float32)), 0.0)[:, None]
    time = tl.load(inputs + CHANNELS + VALUE_HEADS + head, is_slot, 0.0).to(tl.float32) + tl.load(decay_biases + head)
    softplus = tl.maximum(time, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(time)))
    log_decays = tl.where(is_slot, -tl.load(decay_rates + head) * softplus, 0.0)

    since_start = tl.sum(tl.where(sees, log_decays[None, :], 0.0), 1)
    decays = tl.exp(tl.where(sees, since_start[:, None] - since_start[None, :], -float("inf")))
    kept, narrow_state = tl.exp(since_start)[:, None], narrowed(state, dtype)
    # Each token's change to the state depends on the changes of those that it follows: a triangular system.
    solver = _inverse(product(keys, tl.trans(keys)) * decays * betas, dtype)
    changes = _precise_product(solver, (values.to(tl.float32) - kept * product(keys, narrow_state)) * betas, dtype)
    weights = narrowed(product(queries, tl.trans(keys)) * decays, dtype)
    outputs = (kept * product(queries, narrow_state) + product(weights, narrowed(changes, dtype))) * KEY_DIM**-0.5

    place = (slots - (tl.load(record + LENGTH) - tl.load(record + ROWS)))[:, None]
    outputs_at = out + ((tl.load(record + FIRST_ROW) + place) * VALUE_HEADS + head) * VALUE_DIM + column
    tl.store(outputs_at, narrowed(outputs, out.dtype.element_ty), is_value & (place >= 0))
    whole = tl.sum(log_decays, 0)
    return state * tl.exp(whole) + product(
        tl.trans(keys), narrowed(changes * tl.exp(whole - since_start)[:, None], dtype)
    )


@triton.jit
def _inverse(lower, dtype: tl.constexpr):
    """Inverts the matrix that has ones on its diagonal and `lower` below it, in blocks that double in size.

    A power series would need fewer products, but its terms cancel badly when the keys are alike.
    """
    row, column = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row > column) & (row ^ column == 1), -lower, 0.0))
    for level in tl.static_range(1, 5):
        if 2**level < lower.shape[0]:
            corners = tl.where((row > column) & ((row ^ column) >> level == 1), lower, 0.0)
            inverse -= _precise_product(_precise_product(inverse, corners, dtype), inverse, dtype)
    return inverse


@triton.jit
def _precise_product(a, b, dtype: tl.constexpr):
    return tl.dot(a, b, input_precision="ieee" if dtype == tl.float32 else "tf32")
