"""Reads MXFP4 safetensors, whose experts are stored as `_blocks` and `_scales`.

A block holds 32 codes in 16 bytes, with neighbours sharing a byte, and its scale is one byte. The coded format mxfp4
has the same codes and scales in another order, so no weight changes.
"""

import torch
from torch import Tensor

from paceline.backends.coded_formats import CODED_FORMATS
from paceline.errors import ModelError
from paceline.loader.weights import Quantized, SafetensorsWeights, StoredWeights

_FORMAT = "mxfp4"
_BLOCK_INPUTS = 32
_LOW_NIBBLES = 0x0F0F0F0F0F0F0F0F


class Mxfp4Weights(StoredWeights):
    """Presents NAME_blocks and NAME_scales as the one matrix NAME."""

    def __init__(self, model: str, files: SafetensorsWeights) -> None:
        super().__init__(model)
        self.shapes = dict(files.shapes)
        self._files = files
        for name in [name.removesuffix("_blocks") for name in files.shapes if name.endswith(".weight_blocks")]:
            blocks, scales = f"{name}_blocks", f"{name}_scales"
            shape = self.shapes.pop(scales, [])
            are_bytes = files.types[blocks] == files.types.get(scales) == "U8"
            if len(shape) != 2 or self.shapes.pop(blocks) != [*shape, _BLOCK_INPUTS // 2] or not are_bytes:
                raise ModelError(
                    f"{name} of {model} does not have MXFP4 blocks of 16 bytes with a byte of scale for each; "
                    "its weights and config.json must belong together"
                )
            self.shapes[name] = [shape[0], shape[1] * _BLOCK_INPUTS]
            self.quantized[name] = Quantized("MXFP4", _FORMAT)

    def _read(self, name: str, rows: slice) -> Tensor:
        if name not in self.quantized:
            return self._files.read(name, rows)
        coded = CODED_FORMATS[_FORMAT]
        return coded.dequantize(coded.decode(self._read_coded(name, range(self.shapes[name][0])[rows])))

    def _read_coded(self, name: str, rows: range) -> Tensor:
        blocks, scales = (
            self._files.read(f"{name}_{part}", slice(rows.start, rows.stop)) for part in ("blocks", "scales")
        )
        return torch.cat([scales[..., None], _in_ggml_order(blocks)], -1).flatten(1)


def _in_ggml_order(blocks: Tensor) -> Tensor:
    """Makes codes i and i + 16 share byte i. Working on whole words takes a third of the time that unpacking does."""
    first, second = blocks.clone().view(torch.int64).unbind(-1)  # A copy is aligned, which the file need not be.
    even = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4
    odd = first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES
    pairs = even.view(torch.uint8).short() | odd.view(torch.uint8).short() << 8
    return pairs.view(torch.uint8).view(blocks.shape)
