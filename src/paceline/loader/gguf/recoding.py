"""Moves ggml's types of under 4 bits into coded formats, with no change to any weight.

An IQ type stores an index into a codebook for each run of 4 or 8 weights, and a ternary type may pack five weights to
a byte. No kernel here reads those. But a weight is still factor * scale * level, with few enough levels for a code of
3 or 4 bits. So only the factors and scales are read here. The `gguf` package gives the weights, which show the levels.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.backends.coded_formats import SUPERBLOCK, encode_levels, floats_at, unpack_bits

_Units = tuple[Tensor, Tensor]  # each block's float32 factor as [blocks, 1], and its integer scales as [blocks, groups]


class Recoding(NamedTuple):
    format: str
    units: Callable[[Tensor], _Units]  # takes the type's blocks

    def apply(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Takes rows of the ggml type and the weights that they stand for, and returns rows of the format."""
        factors, scales = self.units(rows.view(weights.numel() // SUPERBLOCK, -1))
        levels = weights.view(*scales.shape, -1) / (factors * scales)[..., None]
        # A factor of zero or a damaged one gives NaN. Any level will do, since the factor is kept.
        levels = levels.nan_to_num_(0, 0, 0).round_().flatten(1).to(torch.int8)
        return encode_levels(self.format, levels, scales, factors).view(len(rows), -1)


def _odd(blocks: Tensor, fields: Tensor, unit: float) -> _Units:
    """The block begins with its factor, and a field n stands for the scale 2n + 1."""
    return floats_at(blocks, 0).float() * unit, 2 * fields + 1


def _iq1_m(blocks: Tensor) -> _Units:
    """Each of the last four 16-bit words has four scales of 3 bits, and then a nibble of the factor."""
    words = blocks[:, -8:].reshape(-1, 4, 2)
    nibbles = words[..., 1] >> 4
    return _odd(nibbles[:, ::2] | nibbles[:, 1::2] << 4, unpack_bits(words, 3)[..., :4].flatten(1), 1 / 8)


def _ternary(blocks: Tensor) -> _Units:
    return floats_at(blocks[:, -2:], 0).float(), torch.ones_like(blocks[:, :1])


RECODINGS = {
    "IQ1_S": Recoding("iq1", lambda blocks: _odd(blocks, blocks[:, 35::2] >> 4 & 7, 1 / 8)),
    "IQ1_M": Recoding("iq1", _iq1_m),
    "IQ2_XXS": Recoding("iq2", lambda blocks: _odd(blocks, blocks[:, 9::8] >> 4, 1 / 8)),
    "IQ2_XS": Recoding("iq2", lambda blocks: _odd(blocks, unpack_bits(blocks[:, -8:], 4), 1 / 8)),
    "IQ2_S": Recoding("iq2", lambda blocks: _odd(blocks, unpack_bits(blocks[:, -8:], 4), 1 / 8)),
    "IQ3_XXS": Recoding("iq3xxs", lambda blocks: _odd(blocks, blocks[:, 69::4] >> 4, 1 / 2)),
    "IQ3_S": Recoding("iq3s", lambda blocks: _odd(blocks, unpack_bits(blocks[:, -4:], 4), 1)),
    "TQ1_0": Recoding("q3_k", _ternary),
    "TQ2_0": Recoding("q3_k", _ternary),
}
