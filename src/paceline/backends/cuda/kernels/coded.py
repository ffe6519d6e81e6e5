"""Turns a tile of a coded matrix into floats, inside the kernel that reads it."""

import struct

import triton
import triton.language as tl

from paceline.backends.coded_formats import SUPERBLOCK

_SUPERBLOCK = tl.constexpr(SUPERBLOCK)


def table_words(table: tuple[int, ...]) -> tuple[int, ...]:
    """A table of levels fits in four words, so a lookup is a choice and a shift, with no load."""
    return struct.unpack("<4i", struct.pack(f"{len(table)}b", *table).ljust(16, b"\0"))


@triton.jit
def dequantize_tile(
    low_bits, high_bits, scales, mins, factors, weight_row, start,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr, LEVELS: tl.constexpr,
    TABLE: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    """Returns float32 weights as [len(weight_row), BLOCK_INPUTS], from input `start` on. Past WIDTH they are zero.

    The arguments are the fields of `Matrix` in matmul.py. A tile never crosses a superblock.
    """
    LOW_BITS: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    codes = _load_bits(low_bits, weight_row, start, WIDTH, LOW_BITS, BLOCK_INPUTS)
    if high_bits is not None:
        codes |= _load_bits(high_bits, weight_row, start, WIDTH, BITS - LOW_BITS, BLOCK_INPUTS) << LOW_BITS
    if LEVELS == "table":
        lower = tl.where((codes & 4) == 0, TABLE[0], TABLE[1])
        upper = tl.where((codes & 4) == 0, TABLE[2], TABLE[3])
        levels = tl.where(codes < 8, lower, upper) << (24 - 8 * (codes & 3)) >> 24
    elif LEVELS == "fp8":  # Ampere has no such type, but its bits are those of a float16 with another bias.
        levels = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 256
    else:
        levels = codes - ZERO

    NUM_GROUPS: tl.constexpr = (BLOCK_INPUTS + GROUP - 1) // GROUP
    group = start // GROUP + tl.arange(0, NUM_GROUPS)[None, :]
    group_at = weight_row[:, None] * (WIDTH // GROUP) + group
    is_group = group < WIDTH // GROUP
    scale = tl.load(scales + group_at, is_group, 0).to(tl.float32)
    min_unit = scale
    if factors is not None:
        factors_at = factors + 2 * (weight_row[:, None] * (WIDTH // _SUPERBLOCK) + start // _SUPERBLOCK)
        scale *= tl.load(factors_at).to(tl.float32)
        min_unit = tl.load(factors_at + 1).to(tl.float32)
    weights = tl.reshape(levels, (weight_row.shape[0], NUM_GROUPS, BLOCK_INPUTS // NUM_GROUPS)) * scale[:, :, None]
    if mins is not None:
        offset = tl.load(mins + group_at, is_group, 0).to(tl.float32)
        if mins.dtype.element_ty == tl.uint8:
            offset *= min_unit
        weights -= offset[:, :, None]
    return tl.reshape(weights, (weight_row.shape[0], BLOCK_INPUTS))


@triton.jit
def _load_bits(plane, weight_row, start, WIDTH: tl.constexpr, BITS: tl.constexpr, BLOCK_INPUTS: tl.constexpr):
    """Loads a tile of values of BITS bits each. A byte has its first value in its lowest bits."""
    PER_BYTE: tl.constexpr = 8 // BITS
    byte = start // PER_BYTE + tl.arange(0, BLOCK_INPUTS // PER_BYTE)[None, :]
    packed = tl.load(plane + weight_row[:, None] * (WIDTH // PER_BYTE) + byte, byte < WIDTH // PER_BYTE, 0)
    values = packed.to(tl.int32)[:, :, None] >> (BITS * tl.arange(0, PER_BYTE))[None, None, :] & (2**BITS - 1)
    return tl.reshape(values, (weight_row.shape[0], BLOCK_INPUTS))
