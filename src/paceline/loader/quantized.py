"""Reads AWQ, GPTQ, compressed-tensors and FP8 checkpoints, so that each matrix looks like one tensor.

They all store weight = scale * (code - zero), with a scale for each group of a row or for a larger tile. They differ
in the tensors' names and in how codes are packed into words. Any scales for activations are passed over, since a back
end quantizes activations by its own rules.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from paceline.backends.coded_formats import BLOCK_FORMATS, encode_groups, unpack_bits
from paceline.errors import ModelError
from paceline.loader.quantization_config import QuantizationConfig
from paceline.loader.weights import FALLBACK_FORMAT, Quantized, SafetensorsWeights, StoredWeights

_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_FLOAT_TYPES = ("F32", "F16", "BF16")
_UNUSED_SUFFIXES = ["weight_shape", "input_scale", "input_zero_point", "output_scale", "output_zero_point"]
_UNUSED_SUFFIXES += ["activation_scale", "act_scale"]  # transformers' and AutoFP8's names for `input_scale`
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that has each of its eight outputs
_ALIGNED_ROWS = 32  # this many values fill whole words, whatever their bits

# How the codes lie. `gptq` packs inputs into words, as [words, outputs]. `awq` packs outputs, as [inputs, words].
# `packed` is [outputs, words]. `int8` and `fp8` are plain [outputs, inputs].
_Packing = Literal["gptq", "awq", "packed", "int8", "fp8"]
_TRANSPOSED = ("gptq", "awq")


@dataclass(frozen=True, kw_only=True)
class _Module:
    """One quantized linear layer of the checkpoint."""

    packing: _Packing
    bits: int
    num_outputs: int
    num_inputs: int
    codes: str  # this and the next two are names of tensors
    scales: str
    zeros: str | None
    num_groups: int  # of a row
    rows_per_scale: int
    group_size: int
    groups: NDArray[np.int32] | None  # each input's group, if groups are not runs of inputs (act-order)

    @property
    def is_transposed(self) -> bool:
        return self.packing in _TRANSPOSED


class QuantizedWeights(StoredWeights):
    """Presents the tensors of each quantized layer NAME as the one matrix NAME.weight."""

    block_elements = 2**22

    def __init__(
        self,
        model: str,
        files: SafetensorsWeights,
        config: QuantizationConfig,
        needed: dict[str, list[int]],
        keeps_fp8: bool = False,
    ) -> None:
        """`needed` has the shape of each tensor that the unquantized model has. `keeps_fp8` is as in `Traits`."""
        super().__init__(model)
        self.shapes = dict(files.shapes)
        self._files = files
        self._config = config
        self._keeps_fp8 = keeps_fp8
        self._modules: dict[str, _Module] = {}
        for name, shape in needed.items():
            if len(shape) == 2 and (module := self._find_module(name.removesuffix(".weight"), *shape)):
                self.shapes[name] = shape
                self._modules[name] = module
                self.quantized[name] = self._describe(name, module)

    def _read(self, name: str, rows: slice) -> Tensor:
        if name not in self._modules:
            return self._files.read(name, rows)
        module = self._modules[name]
        row_range = range(module.num_outputs)[rows]
        scales, zeros = self._scales_and_zeros(module, row_range)
        groups = np.arange(module.num_inputs) // module.group_size if module.groups is None else module.groups
        return (self._codes(module, row_range).float() - zeros[:, groups]) * scales[:, groups]

    def _read_coded(self, name: str, rows: range) -> Tensor:
        module, quantized = self._modules[name], self.quantized[name]
        group_size = BLOCK_FORMATS[quantized.format].group_size
        codes = self._codes(module, rows).view(torch.uint8)
        if quantized.column_order is not None:
            codes = codes[:, quantized.column_order]
        codes = functional.pad(codes, (0, -module.num_inputs % group_size)).reshape(len(rows), -1, group_size)
        groups = torch.arange(0, module.num_inputs, group_size) // module.group_size
        scales, zeros = self._scales_and_zeros(module, rows)
        return encode_groups(quantized.format, codes, scales[:, groups], zeros[:, groups])

    def _codes(self, module: _Module, rows: range) -> Tensor:
        """Returns [rows, inputs]. Integer codes are unsigned."""
        if module.packing == "awq":
            return self._unpack_outputs(module, module.codes, rows)
        if module.packing == "gptq":
            stored = self._files.read(module.codes, (slice(None), slice(rows.start, rows.stop))).T
        else:
            stored = self._files.read(module.codes, slice(rows.start, rows.stop))
        if module.packing == "fp8":
            return stored
        if module.packing == "int8":
            return stored.view(torch.uint8) ^ 128
        return unpack_bits(stored, module.bits)[:, : module.num_inputs]

    def _scales_and_zeros(self, module: _Module, rows: range) -> tuple[Tensor, Tensor]:
        """Returns float32 scales and uint8 zero points, each as [rows, groups]."""

        def by_row(name: str) -> Tensor:
            stored = self._files.whole(name)
            stored = stored.T if module.is_transposed else stored.reshape(-1, module.num_groups)
            return stored[torch.arange(rows.start, rows.stop) // module.rows_per_scale]

        scales = by_row(module.scales).float()
        if module.zeros is None or module.packing == "fp8":
            middle = 0 if module.packing == "fp8" else 2 ** (module.bits - 1)
            return scales, torch.full_like(scales, middle, dtype=torch.uint8)
        if self._files.types[module.zeros] == "I8":
            return scales, by_row(module.zeros).view(torch.uint8) + 2 ** (module.bits - 1)
        zeros = self._unpack_outputs(module, module.zeros, rows)
        return scales, (zeros + 1) & (2**module.bits - 1) if self._config.zeros_are_one_less else zeros

    def _unpack_outputs(self, module: _Module, name: str, rows: range) -> Tensor:
        """Reads a tensor whose words each hold several outputs. Returns it with a row for each of `rows`."""
        skipped = rows.start % _ALIGNED_ROWS
        words = slice((rows.start - skipped) * module.bits // 32, -(-rows.stop * module.bits // 32))
        stored = (
            self._files.read(name, (slice(None), words)) if module.is_transposed else self._files.read(name, words).T
        )
        values = unpack_bits(stored, module.bits)
        if module.packing == "awq":
            values = torch.unflatten(values, 1, (-1, 8))[:, :, _AWQ_NIBBLES].flatten(1)
        return values[:, skipped : skipped + len(rows)].T.contiguous()

    def _describe(self, name: str, module: _Module) -> Quantized:
        """Chooses the coded format that holds the module's values, if there is one."""
        is_whole_row = module.num_groups == 1
        if module.packing == "fp8":
            is_e4m3 = self._files.types[module.codes] == "F8_E4M3"
            if not (
                self._keeps_fp8 and is_e4m3 and module.groups is None and (is_whole_row or module.group_size % 128 == 0)
            ):
                return Quantized("FP8", FALLBACK_FORMAT)
            return Quantized("FP8", "fp8_rows" if is_whole_row and self._config.quantizes_activations else "fp8_g128")
        kind = f"{module.bits}-bit"
        if module.group_size % 32 and not is_whole_row:
            return Quantized(f"{kind} (groups of {module.group_size})", FALLBACK_FORMAT)
        if module.bits == 8 and module.zeros:
            _, zeros = self._scales_and_zeros(module, range(module.num_outputs))
            if zeros.ne(128).any():
                return Quantized(f"asymmetric {kind}", FALLBACK_FORMAT)
        column_order = None
        if module.groups is not None:
            column_order = np.argsort(module.groups, kind="stable").astype(np.int32)
            equal_groups = np.arange(module.num_inputs) // module.group_size
            # A layer's experts are multiplied together, so they cannot each have an order of their own.
            if ".experts." in name or not np.array_equal(module.groups[column_order], equal_groups):
                return Quantized(f"act-order {kind}", FALLBACK_FORMAT)
        group_size = 128 if is_whole_row or module.group_size % 128 == 0 else 32
        return Quantized(kind, f"w{4 if module.bits <= 4 else 8}_g{group_size}", column_order)

    def _find_module(self, name: str, num_outputs: int, num_inputs: int) -> _Module | None:
        """Checks the tensors of the layer `name`, and takes them out of `shapes`. Returns None if it is unquantized."""
        packing = self._packing(name)
        if packing is None:
            return None
        codes = self._take(name, "qweight", "weight_packed", "weight")
        scales = self._take(name, "scales", "weight_scale", "weight_scale_inv")
        zeros = self._take(name, "qzeros", "weight_zero_point")
        group_indices = self._take(name, "g_idx", "weight_g_idx")
        for suffix in _UNUSED_SUFFIXES:
            self._take(name, suffix)
        assert codes is not None
        if scales is None or (zeros is None and packing == "gptq" and not self._config.is_symmetric):
            raise self._mismatch(codes, f"has no {'scales' if scales is None else 'zero points'}")
        bits = self._bits(codes, packing, num_outputs, num_inputs)

        scale_shape = self._shape_by_output(scales, packing)
        if len(scale_shape) > 2 or self._files.types[scales] not in _FLOAT_TYPES:
            raise self._mismatch(scales, "is not a matrix of floats")
        num_scale_rows, num_groups = [*scale_shape, 1, 1][:2]
        if zeros and packing != "fp8":
            shapes_by_type = {"I8": scale_shape, "I32": [_words(num_outputs, bits), num_groups]}
            if self._shape_by_output(zeros, packing) != shapes_by_type.get(self._files.types[zeros]):
                raise self._mismatch(zeros, "does not have a zero point for each scale")

        groups = self._read_groups(group_indices, num_inputs, num_groups) if group_indices else None
        group_size = self._tile_side(scales, num_inputs, num_groups) if groups is None else np.bincount(groups).max()
        is_in_order = groups is None or np.array_equal(groups, np.arange(num_inputs) // group_size)
        module = _Module(
            packing=packing,
            bits=bits,
            num_outputs=num_outputs,
            num_inputs=num_inputs,
            codes=codes,
            scales=scales,
            zeros=zeros,
            num_groups=num_groups,
            rows_per_scale=self._tile_side(scales, num_outputs, num_scale_rows),
            group_size=int(group_size),
            groups=None if is_in_order else groups,
        )
        return replace(module, zeros=None) if self._has_symmetric_zeros(module) else module

    def _has_symmetric_zeros(self, module: _Module) -> bool:
        """Whether the zero is the middle code, whatever is stored.

        Writers of symmetric GPTQ disagree on whether to subtract one, since vLLM's kernels never read those zeros.
        Zeros that vary come from a layer that was quantized asymmetrically, so they count.
        """
        if not (self._config.is_symmetric and module.zeros):
            return False
        _, zeros = self._scales_and_zeros(module, range(module.num_outputs))
        return bool(zeros.min() == zeros.max())

    def _take(self, layer: str, *suffixes: str) -> str | None:
        """Removes from `shapes` the first of these tensors that the layer has, and returns its name."""
        for name in (f"{layer}.{suffix}" for suffix in suffixes):
            if self.shapes.pop(name, None) is not None:
                return name
        return None

    def _shape_by_output(self, name: str, packing: _Packing) -> list[int]:
        return self._files.shapes[name][:: -1 if packing in _TRANSPOSED else 1]

    def _bits(self, codes: str, packing: _Packing, num_outputs: int, num_inputs: int) -> int:
        """Tells the bits of a code from the shape of their tensor."""
        if packing in ("int8", "fp8"):
            shapes = {8: [num_outputs, num_inputs]}
        elif self._files.types[codes] != "I32":
            shapes = {}
        elif packing == "awq":
            shapes = {4: [_words(num_outputs, 4), num_inputs]}
        else:
            shapes = {bits: [num_outputs, _words(num_inputs, bits)] for bits in range(2, 9)}
        for bits, shape in shapes.items():
            if shape == self._shape_by_output(codes, packing):
                return bits
        raise self._mismatch(codes, f"does not hold a matrix of the shape {[num_outputs, num_inputs]}")

    def _packing(self, name: str) -> _Packing | None:
        if f"{name}.qweight" in self.shapes and self._config.method in ("awq", "gptq"):
            return "awq" if self._config.method == "awq" else "gptq"
        if f"{name}.weight_packed" in self.shapes:
            return "packed"
        stored_type = self._files.types.get(f"{name}.weight")
        return "fp8" if stored_type in _FP8_TYPES else "int8" if stored_type == "I8" else None

    def _read_groups(self, name: str, num_inputs: int, num_groups: int) -> NDArray[np.int32] | None:
        if self._files.shapes[name] != [num_inputs] or self._files.types[name] not in ("I32", "I64"):
            raise self._mismatch(name, "does not have a group for each input")
        groups = self._files.whole(name)
        if groups.eq(-1).all():  # compressed-tensors leaves it so when the columns are in order
            return None
        if groups.min() < 0 or groups.max() >= num_groups:
            raise self._mismatch(name, "names a group that has no scale")
        return groups.int().numpy()

    def _tile_side(self, scales: str, length: int, num_tiles: int) -> int:
        """Returns how many rows or inputs share a scale. The last tile may be cut short."""
        for side in length, *self._config.group_sizes, max(1, length // max(1, num_tiles)):
            if -(-length // side) == num_tiles and (side in self._config.group_sizes or length % side == 0):
                return side
        raise self._mismatch(scales, "does not have a scale for each group")

    def _mismatch(self, tensor: str, problem: str) -> ModelError:
        return ModelError(
            f"{tensor} of {self._model}, with the shape {self._files.shapes[tensor]}, {problem}; "
            "its weights and config.json must belong together"
        )


def _words(num_values: int, bits: int) -> int:
    return -(-num_values * bits // 32)
