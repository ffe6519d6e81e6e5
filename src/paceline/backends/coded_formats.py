"""The coded formats, which keep a quantized checkpoint's own integer codes and scales.

A loader hands a row over as a run of blocks, each of which has its scales and then its codes. The formats that are
named after ggml types have that type's block, so a GGUF file's bytes need no conversion. The `w4` and `w8` formats
hold AWQ, GPTQ and compressed-tensors weights, in blocks that `encode_groups` makes. The formats iq1, iq2, iq3xxs and
iq3s hold the weights of ggml's codebook types, in blocks that `encode_levels` makes.

FP8_FORMATS hold an FP8 checkpoint's weights in the same way, on a GPU.

The CPU back end repacks blocks in csrc/coded_packing.cpp. The other back ends take them apart with `decode`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SUPERBLOCK = 256  # the inputs that share a K-quant's factors
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1, doubled
ODD_LEVELS = tuple(range(-15, 16, 2))
_FP8_NAN = 127  # with either sign


class Decoded(NamedTuple):
    """Rows of a matrix in a coded format. With factors, which a superblock's groups share, a weight is

        factors[0] * scale * level - factors[1] * min

    Without them it is scale * (level - min), or scale * level - min if the minima are floats. `CodedFormat` says
    which level a code stands for.
    """

    codes: Tensor  # uint8, [rows, inputs]
    scales: Tensor  # [rows, groups]: int8 if there are factors, and floats otherwise
    mins: Tensor | None = None  # uint8 or float16, [rows, groups]
    factors: Tensor | None = None  # floats, [rows, superblocks, 2]


@dataclass(frozen=True, kw_only=True)
class CodedFormat:
    bits: int  # of a code
    block_inputs: int
    block_bytes: int
    split_block: Callable[[Tensor], Decoded]  # takes [blocks, block_bytes], and returns a row for each block
    group_size: int = 32  # the inputs that share a scale
    zero: int = 0  # a code's level is code - zero
    table: tuple[int, ...] = ()  # if there is one, a code's level is table[code]
    is_fp8: bool = False  # a code is its level in E4M3
    has_mins: bool = False
    float_offsets: tuple[int, ...] = (0,)  # where a block has floats, of `float_dtype`
    float_dtype: torch.dtype = torch.float16

    def row_bytes(self, num_inputs: int) -> int:
        """The bytes of the whole blocks that hold this many inputs."""
        return -(-num_inputs // self.block_inputs) * self.block_bytes

    def decode(self, rows: Tensor) -> Decoded:
        parts = self.split_block(rows.reshape(-1, self.block_bytes))
        codes, scales = parts.codes.reshape(len(rows), -1), parts.scales.reshape(len(rows), -1)
        mins = None if parts.mins is None else parts.mins.reshape(len(rows), -1)
        return Decoded(codes, scales, mins, None if parts.factors is None else parts.factors.view(len(rows), -1, 2))

    def dequantize(self, decoded: Decoded) -> Tensor:
        """Returns the float32 weights."""
        codes = torch.unflatten(decoded.codes, 1, (-1, self.group_size))
        if self.table:
            levels = torch.tensor(self.table, device=codes.device)[codes.int()]
        else:
            levels = codes.view(torch.float8_e4m3fn).float() if self.is_fp8 else codes.float() - self.zero
        scales, offsets = self.scales_and_offsets(decoded)
        weights = levels * scales[..., None]
        return (weights if offsets is None else weights - offsets[..., None]).flatten(1)

    def scales_and_offsets(self, decoded: Decoded) -> tuple[Tensor, Tensor | None]:
        """Returns float32 values for each group, such that a weight is scale * level - offset."""
        scales = min_units = decoded.scales.float()
        if decoded.factors is not None:
            factors = decoded.factors.float().repeat_interleave(SUPERBLOCK // self.group_size, 1)
            scales, min_units = scales * factors[..., 0], factors[..., 1]
        if decoded.mins is None:
            return scales, None
        return scales, decoded.mins.float() if decoded.mins.is_floating_point() else min_units * decoded.mins

    def is_finite(self, rows: Tensor) -> bool:
        """Every integer code is valid, so only floats can show damage."""
        blocks = rows.reshape(-1, self.block_bytes)
        if self.is_fp8 and (self.split_block(blocks).codes & _FP8_NAN).eq(_FP8_NAN).any():
            return False
        scales = (floats_at(blocks, offset, self.float_dtype).float() for offset in self.float_offsets)
        return all(scale.mul(2**self.bits).isfinite().all() for scale in scales)  # A finite scale may overflow too.

    def random_rows(self, num_rows: int, num_inputs: int, generator: torch.Generator) -> Tensor:
        """Returns valid blocks of small weights, for timing."""
        rows = torch.randint(256, (num_rows, self.row_bytes(num_inputs)), dtype=torch.uint8, generator=generator)
        if self.is_fp8:
            rows &= 254  # which makes no NaN
        scale = torch.tensor([1e-4], dtype=self.float_dtype).view(torch.uint8)
        for offset in self.float_offsets:
            rows.view(-1, self.block_bytes)[:, offset : offset + len(scale)] = scale
        return rows


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Splits the last axis, as a little-endian stream of bits, into uint8 values of `bits` bits each."""
    stream = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return stream
    padded = functional.pad(stream, (0, -stream.shape[-1] % bits))
    runs = torch.unflatten(padded, -1, (-1, bits))  # each has eight values
    values = []
    for byte, shift in (divmod(index * bits, 8) for index in range(8)):
        value = runs[..., byte] >> shift
        if shift + bits > 8:
            value |= runs[..., byte + 1] << (8 - shift)
        values.append(value & (2**bits - 1))
    return torch.stack(values, -1).flatten(-2)[..., : stream.shape[-1] * 8 // bits]


def encode_groups(weight_format: str, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Makes rows of a `w4`, `w8` or FP8 format, in which weight = scale * (code - zero).

    `codes` is [rows, groups, group size], and the others are [rows, groups]. A `w8` format stores code - zero, which
    must fit in int8. A `w4` format keeps the zero in the lowest 4 bits of the float32 scale.
    """
    words = scales.float().contiguous().view(torch.int32)
    if BLOCK_FORMATS[weight_format].bits == 4:
        words = (words + 8) & ~15 | zeros
        payload = _in_planes(codes.flatten(1), 16, 4).view(*codes.shape[:2], -1)
    else:
        payload = codes - zeros[..., None]  # wraps around to the bits of a signed byte
    return torch.cat([words[..., None].view(torch.uint8), payload], 2).flatten(1)


def encode_levels(weight_format: str, levels: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
    """Makes blocks of q3_k or of a codebook type's format, in which weight = factor * scale * level.

    Each argument has a row for each superblock. The scales may be for larger groups than the format's.
    """
    coded = CODED_FORMATS[weight_format]
    scales = scales.repeat_interleave(SUPERBLOCK // coded.group_size // scales.shape[1], 1)
    if weight_format == "q3_k":
        codes, scales = (levels + coded.zero).view(torch.uint8), scales + 32
        fields = (codes >> 2, 32, 1), (codes & 3, 32, 2), (scales & 15, 8, 4), (scales >> 4, 4, 2)
        return torch.cat([*(_in_planes(*field) for field in fields), factors.half().view(torch.uint8)], 1)
    code_of_level = torch.tensor(
        [coded.table.index(level) if level in coded.table else 0 for level in range(-128, 128)]
    )
    codes = code_of_level.to(torch.uint8).index_select(0, levels.flatten().int() + 128).view_as(levels)
    return torch.cat([factors.view(torch.uint8), scales, _in_planes(codes, 16, 4)], 1)


def floats_at(blocks: Tensor, offset: int, dtype: torch.dtype = torch.float16, count: int = 1) -> Tensor:
    field = blocks[:, offset : offset + count * dtype.itemsize]
    return field.clone(memory_format=torch.contiguous_format).view(dtype)


def _planes(packed: Tensor, run_bytes: int, bits: int) -> Tensor:
    """Unpacks ggml's usual order: a run of bytes has its first values in its lowest bits, the next above, and so on."""
    runs = torch.unflatten(packed, 1, (-1, run_bytes))
    return torch.stack([runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)], 2).flatten(1)


def _in_planes(values: Tensor, run_bytes: int, bits: int) -> Tensor:
    """The inverse of `_planes`."""
    planes = torch.unflatten(values, 1, (-1, 8 // bits, run_bytes)).unbind(2)
    return reduce(torch.bitwise_or, (plane << bits * index for index, plane in enumerate(planes))).flatten(1)


def _split_q4_0(blocks: Tensor) -> Decoded:
    return Decoded(_planes(blocks[:, 2:], 16, 4), floats_at(blocks, 0))


def _split_q4_1(blocks: Tensor) -> Decoded:
    return Decoded(_planes(blocks[:, 4:], 16, 4), floats_at(blocks, 0), -floats_at(blocks, 2))


def _split_q5_0(blocks: Tensor) -> Decoded:
    return Decoded(_planes(blocks[:, -16:], 16, 4) | unpack_bits(blocks[:, -20:-16], 1) << 4, floats_at(blocks, 0))


def _split_q5_1(blocks: Tensor) -> Decoded:
    return _split_q5_0(blocks)._replace(mins=-floats_at(blocks, 2))


def _split_q8_0(blocks: Tensor) -> Decoded:
    return Decoded(blocks[:, 2:] ^ 128, floats_at(blocks, 0))


def _split_q2_k(blocks: Tensor) -> Decoded:
    scales, mins = blocks[:, :16] & 15, blocks[:, :16] >> 4
    return Decoded(_planes(blocks[:, 16:80], 32, 2), scales.view(torch.int8), mins, floats_at(blocks, 80, count=2))


def _split_q3_k(blocks: Tensor) -> Decoded:
    codes = _planes(blocks[:, 32:96], 32, 2) | _planes(blocks[:, :32], 32, 1) << 2
    scales = (_planes(blocks[:, 96:104], 8, 4) | _planes(blocks[:, 104:108], 4, 2) << 4).view(torch.int8) - 32
    return Decoded(codes, scales, None, functional.pad(floats_at(blocks, 108), (0, 1)))


def _split_q4_k(blocks: Tensor) -> Decoded:
    """The first four scales and minima have a byte each, whose top 2 bits complete a nibble of the last four."""
    first_scales, first_mins, nibbles = torch.split(blocks[:, 4:16], 4, 1)
    scales = torch.cat([first_scales & 63, nibbles & 15 | first_scales >> 6 << 4], 1)
    mins = torch.cat([first_mins & 63, nibbles >> 4 | first_mins >> 6 << 4], 1)
    return Decoded(_planes(blocks[:, -128:], 32, 4), scales.view(torch.int8), mins, floats_at(blocks, 0, count=2))


def _split_q5_k(blocks: Tensor) -> Decoded:
    low = _split_q4_k(blocks)
    return low._replace(codes=low.codes | _planes(blocks[:, 16:48], 32, 1) << 4)


def _split_q6_k(blocks: Tensor) -> Decoded:
    codes = _planes(blocks[:, :128], 64, 4) | _planes(blocks[:, 128:192], 32, 2) << 4
    return Decoded(codes, blocks[:, 192:208].view(torch.int8), None, functional.pad(floats_at(blocks, 208), (0, 1)))


def _split_iq4_xs(blocks: Tensor) -> Decoded:
    scales = (unpack_bits(blocks[:, 4:8], 4) | unpack_bits(blocks[:, 2:4], 2) << 4).view(torch.int8) - 32
    return Decoded(_planes(blocks[:, 8:], 16, 4), scales, None, functional.pad(floats_at(blocks, 0), (0, 1)))


def _split_mxfp4(blocks: Tensor) -> Decoded:
    """A scale is the exponent of a bfloat16. It is halved, since the levels are doubled."""
    return Decoded(_planes(blocks[:, 1:], 16, 4), (blocks[:, :1].short() << 7).view(torch.bfloat16) / 2)


def _split_levels(bits: int, blocks: Tensor) -> Decoded:
    codes, factors = _planes(blocks[:, -128:], 16, 4) & 2**bits - 1, floats_at(blocks, 0, torch.float32)
    return Decoded(codes, blocks[:, 4:-128].view(torch.int8), None, functional.pad(factors, (0, 1)))


def _split_w4(blocks: Tensor) -> Decoded:
    scales = (floats_at(blocks, 0, torch.int32) & ~15).view(torch.float32)
    return Decoded(_planes(blocks[:, 4:], 16, 4), scales, blocks[:, :1] & 15)


def _split_w8(blocks: Tensor) -> Decoded:
    return Decoded(blocks[:, 4:] ^ 128, floats_at(blocks, 0, torch.float32))


def _split_fp8(blocks: Tensor) -> Decoded:
    return Decoded(blocks[:, 4:], floats_at(blocks, 0, torch.float32))


def _grouped(bits: int, group_size: int) -> CodedFormat:
    return CodedFormat(
        bits=bits,
        block_inputs=group_size,
        block_bytes=4 + group_size * bits // 8,
        split_block=_split_w4 if bits == 4 else _split_w8,
        group_size=group_size,
        zero=0 if bits == 4 else 128,
        has_mins=bits == 4,
        float_dtype=torch.float32,
    )


def _with_levels(bits: int, group_size: int, *levels: int) -> CodedFormat:
    """A block has a float32 factor, a signed byte for each group, and a nibble for each code."""
    return CodedFormat(
        bits=bits,
        block_inputs=SUPERBLOCK,
        block_bytes=4 + SUPERBLOCK // group_size + SUPERBLOCK // 2,
        split_block=partial(_split_levels, bits),
        group_size=group_size,
        table=levels + (0,) * (2**bits - len(levels)),
        float_dtype=torch.float32,
    )


CODED_FORMATS = {
    "q4_0": CodedFormat(bits=4, block_inputs=32, block_bytes=18, split_block=_split_q4_0, zero=8),
    "q4_1": CodedFormat(
        bits=4, block_inputs=32, block_bytes=20, split_block=_split_q4_1, has_mins=True, float_offsets=(0, 2)
    ),
    "q5_0": CodedFormat(bits=5, block_inputs=32, block_bytes=22, split_block=_split_q5_0, zero=16),
    "q5_1": CodedFormat(
        bits=5, block_inputs=32, block_bytes=24, split_block=_split_q5_1, has_mins=True, float_offsets=(0, 2)
    ),
    "q8_0": CodedFormat(bits=8, block_inputs=32, block_bytes=34, split_block=_split_q8_0, zero=128),
    "q2_k": CodedFormat(
        bits=2,
        block_inputs=256,
        block_bytes=84,
        split_block=_split_q2_k,
        group_size=16,
        has_mins=True,
        float_offsets=(80, 82),
    ),
    "q3_k": CodedFormat(
        bits=3, block_inputs=256, block_bytes=110, split_block=_split_q3_k, group_size=16, zero=4, float_offsets=(108,)
    ),
    "q4_k": CodedFormat(
        bits=4, block_inputs=256, block_bytes=144, split_block=_split_q4_k, has_mins=True, float_offsets=(0, 2)
    ),
    "q5_k": CodedFormat(
        bits=5, block_inputs=256, block_bytes=176, split_block=_split_q5_k, has_mins=True, float_offsets=(0, 2)
    ),
    "q6_k": CodedFormat(
        bits=6, block_inputs=256, block_bytes=210, split_block=_split_q6_k, group_size=16, zero=32, float_offsets=(208,)
    ),
    "iq4_nl": CodedFormat(bits=4, block_inputs=32, block_bytes=18, split_block=_split_q4_0, table=IQ4_LEVELS),
    "iq4_xs": CodedFormat(bits=4, block_inputs=256, block_bytes=136, split_block=_split_iq4_xs, table=IQ4_LEVELS),
    "mxfp4": CodedFormat(
        bits=4,
        block_inputs=32,
        block_bytes=17,
        split_block=_split_mxfp4,
        table=FP4_LEVELS,
        float_dtype=torch.float8_e8m0fnu,
    ),
    "iq1": _with_levels(3, 16, -9, -7, -1, 1, 7, 9),
    "iq2": _with_levels(3, 16, -43, -25, -8, 8, 25, 43),
    "iq3xxs": _with_levels(4, 32, -31, *range(-26, 27, 4), 31),
    "iq3s": _with_levels(4, 32, *ODD_LEVELS),
    **{f"w{bits}_g{group_size}": _grouped(bits, group_size) for bits in (4, 8) for group_size in (32, 128)},
}
# In fp8_rows all of a row's blocks have the same scale, so the matrix can be multiplied as one in the format fp8.
FP8_FORMATS = dict.fromkeys(
    ["fp8_g128", "fp8_rows"], replace(_grouped(8, 128), split_block=_split_fp8, zero=0, is_fp8=True)
)
BLOCK_FORMATS = CODED_FORMATS | FP8_FORMATS
