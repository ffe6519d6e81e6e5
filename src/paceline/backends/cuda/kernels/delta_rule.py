"""The gated delta rule, a token at a time. A program keeps some columns of one head's state in its registers."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import (
    ANCESTOR_WORDS,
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
    table_of,
)
from paceline.backends.cuda.layout import Layout
from paceline.backends.protocol import DeltaNetShape

_WRITE_TILE = 1024
_STATE_COLUMNS = 32


class DeltaNetWeights(NamedTuple):
    """This back end's DeltaNet."""

    shape: DeltaNetShape
    conv: Tensor  # [conv_width, channels], with the weights of the latest token first
    decay_rates: Tensor
    decay_biases: Tensor


def delta_rule(x: Tensor, cache: Tensor, states: Tensor, layout: Layout, layer: int, net: DeltaNetWeights) -> Tensor:
    """Implements `Backend.delta_rule`. `states` is [states, layers, value_heads, key_dim, value_dim]."""
    shape, (rows, width) = net.shape, x.shape
    _write_inputs[rows, triton.cdiv(width, _WRITE_TILE)](
        x, cache, layout.records, layout.row_segments, layer, width, _WRITE_TILE
    )
    out = x.new_zeros((rows, shape.num_value_heads * shape.value_dim))
    columns = block_of(shape.value_dim) if INTERPRETED else _STATE_COLUMNS
    _delta_rule[layout.size.segments, shape.num_value_heads, triton.cdiv(shape.value_dim, columns)](
        cache, states, net.conv, net.decay_rates, net.decay_biases, layout.records, layout.ancestors, out, layer,
        states.shape[1], shape.num_key_heads, shape.num_value_heads, shape.key_dim, shape.value_dim, shape.conv_width,
        block_of(shape.key_dim), columns,
    )  # fmt: skip
    return out


@triton.jit
def _slot_inputs(cache, record, layer, slot, WIDTH: tl.constexpr):
    """Returns the address of a slot's inputs."""
    table, first_part = table_of(record, layer, 0)
    part = first_part + tl.load(table + slot // PAGE)
    return cache + (part.to(tl.int64) * PAGE + slot % PAGE) * WIDTH


@triton.jit(do_not_specialize=["layer"])
def _write_inputs(x, cache, records, row_segments, layer, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    record = records + tl.load(row_segments + row) * FIELDS
    slot = tl.load(record + LENGTH) - tl.load(record + ROWS) + row - tl.load(record + FIRST_ROW)
    if slot >= 0:  # a padding row has a negative slot
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        values = narrowed(tl.load(x + row * WIDTH + column, column < WIDTH, 0.0), cache.dtype.element_ty)
        tl.store(_slot_inputs(cache, record, layer, slot, WIDTH) + column, values, column < WIDTH)


@triton.jit
def _step(
    state, slot, cache, conv, record, layer, rate, bias, key_channels, value_channels, is_key, is_value,
    KEY_WIDTH: tl.constexpr, CHANNELS: tl.constexpr, VALUE_HEADS: tl.constexpr, CONV_WIDTH: tl.constexpr,
):  # fmt: skip
    """Returns the state after a slot, and the slot's output for a query of length 1."""
    tree_start = tl.load(record + TREE_START)
    parents = tl.load(record + PARENTS).to(tl.pointer_type(tl.int64))
    gates = _slot_inputs(cache, record, layer, slot, CHANNELS + 2 * VALUE_HEADS) + CHANNELS + tl.program_id(1)
    beta = tl.sigmoid(tl.load(gates).to(tl.float32))
    time = tl.load(gates + VALUE_HEADS).to(tl.float32) + bias
    decay = tl.exp(-rate * (tl.maximum(time, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(time)))))
    query = tl.zeros(key_channels.shape, tl.float32)
    key = tl.zeros(key_channels.shape, tl.float32)
    value = tl.zeros(value_channels.shape, tl.float32)
    for tap in tl.static_range(CONV_WIDTH):
        if slot >= 0:
            inputs = _slot_inputs(cache, record, layer, slot, CHANNELS + 2 * VALUE_HEADS)
            weights = conv + tap * CHANNELS
            query += _weighted(inputs, weights, key_channels, is_key)
            key += _weighted(inputs, weights, KEY_WIDTH + key_channels, is_key)
            value += _weighted(inputs, weights, value_channels, is_value)
        is_node = slot >= tree_start
        slot = tl.where(is_node, tree_start + tl.load(parents + slot - tree_start, is_node, 0), slot - 1)
    query *= tl.sigmoid(query)
    key *= tl.sigmoid(key)
    value *= tl.sigmoid(value)
    query *= tl.rsqrt(tl.sum(query * query, 0) + 1e-6)
    key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
    state *= decay
    change = (value - tl.sum(state * key[:, None], 0)) * beta
    state += key[:, None] * change[None, :]
    return state, tl.sum(state * query[:, None], 0)


@triton.jit
def _weighted(inputs, weights, channels, live):
    return tl.load(inputs + channels, live, 0.0).to(tl.float32) * tl.load(weights + channels, live, 0.0)


@triton.jit(do_not_specialize=["layer", "layers"])
def _delta_rule(
    cache, states, conv, decay_rates, decay_biases, records, ancestors, out, layer, layers,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CONV_WIDTH: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
):  # fmt: skip
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM
    record = records + tl.program_id(0) * FIELDS
    length = tl.load(record + LENGTH)
    first_row_slot = length - tl.load(record + ROWS)
    if (first_row_slot >= 0) & (first_row_slot < length):  # neither padding nor a segment with no rows
        head = tl.program_id(1)
        tree_start = tl.load(record + TREE_START)
        key = tl.arange(0, BLOCK_KEY)
        column = tl.program_id(2) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
        is_key = key < KEY_DIM
        is_value = column < VALUE_DIM
        key_channels = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key
        value_channels = 2 * KEY_WIDTH + head * VALUE_DIM + column
        rate = tl.load(decay_rates + head)
        bias = tl.load(decay_biases + head)
        row_of_slot_0 = tl.load(record + FIRST_ROW) - first_row_slot
        outputs = out + (row_of_slot_0 * VALUE_HEADS + head) * VALUE_DIM + column
        query_scale: tl.constexpr = KEY_DIM**-0.5

        live = is_key[:, None] & is_value[None, :]
        own = states + ((layer * VALUE_HEADS + head) * KEY_DIM + key[:, None]) * VALUE_DIM + column[None, :]
        state_size = layers * (VALUE_HEADS * KEY_DIM * VALUE_DIM)
        source = tl.load(record + RECURRENCE + 1)
        committed = tl.zeros((BLOCK_KEY, BLOCK_VALUE), tl.float32)
        if source >= 0:
            committed = tl.load(own + source * state_size, live, 0.0)
        slot = tl.minimum(tl.minimum(tl.load(record + RECURRENCE), first_row_slot), tree_start)
        while slot < tree_start:
            committed, output = _step(
                committed, slot, cache, conv, record, layer, rate, bias, key_channels, value_channels, is_key, is_value,
                KEY_WIDTH, CHANNELS, VALUE_HEADS, CONV_WIDTH,
            )  # fmt: skip
            if slot >= first_row_slot:
                tl.store(outputs + slot * (VALUE_HEADS * VALUE_DIM), output * query_scale, is_value)
            for save in tl.static_range(STATE_SAVES):
                if tl.load(record + RECURRENCE + 2 + 2 * save) == slot + 1:
                    tl.store(own + tl.load(record + RECURRENCE + 3 + 2 * save) * state_size, committed, live)
            slot += 1

        # A node goes on from the last one if that is its parent. Any other walks its path again, from the root.
        parents = tl.load(record + PARENTS).to(tl.pointer_type(tl.int64))
        state = committed
        first_node = tl.maximum(first_row_slot, tree_start)
        slot = first_node
        while slot < length:
            ancestor = slot
            if (slot == first_node) | (tree_start + tl.load(parents + slot - tree_start) != slot - 1):
                state = committed
                ancestor = tree_start
            words = ancestors + (row_of_slot_0 + slot) * ANCESTOR_WORDS - tree_start // 64
            while ancestor <= slot:
                if (tl.load(words + ancestor // 64) >> (ancestor % 64)) & 1 != 0:
                    state, output = _step(
                        state, ancestor, cache, conv, record, layer, rate, bias, key_channels, value_channels, is_key,
                        is_value, KEY_WIDTH, CHANNELS, VALUE_HEADS, CONV_WIDTH,
                    )  # fmt: skip
                    if ancestor == slot:
                        tl.store(outputs + slot * (VALUE_HEADS * VALUE_DIM), output * query_scale, is_value)
                ancestor += 1
            slot += 1
