"""The formats in which a back end can hold a weight matrix, and what the back ends share in packing one.

docs/architecture.md says how to add a format.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.coded_formats import BLOCK_FORMATS, Decoded
from paceline.backends.k_quant import quantize_k
from paceline.backends.shapes import LinearShape

# The formats that have no blocks, and that every back end has. The others are fp8 and BLOCK_FORMATS.
WEIGHT_FORMATS = ("float32", "float16", "bfloat16", "int8")

# The formats that hold plain floating-point values.
FLOAT_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# The int8 constants are those of csrc/layout.h and csrc/kernels/packing.h, which give the reasons for them.
INT8_CHUNK = 256  # consecutive weights of one output that share a scale
_INT8_BLOCK = 32
_MAX_HALF_BLOCK_NORM = 222 - 2.01
_MIN_SCALE = 1e-18


def storage_dtype(weight_format: str) -> torch.dtype:
    """Returns the dtype of a format's stored values, apart from any scales."""
    if weight_format not in WEIGHT_FORMATS:
        raise ValueError(f"unknown weight format {weight_format!r}; choose from {', '.join(WEIGHT_FORMATS)}")
    return torch.int8 if weight_format == "int8" else FLOAT_DTYPES[weight_format]


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the int8 values, as [outputs, inputs], and their scales, as [outputs, chunks].

    A scale is large enough to keep every value within int8. It also bounds the Euclidean norm of each half of a
    block, which lets a CPU kernel sum products in 16 bits.
    """
    num_outputs, num_inputs = weight.shape
    chunks = functional.pad(weight.float(), (0, -num_inputs % INT8_CHUNK)).view(num_outputs, -1, INT8_CHUNK)
    half_norms = chunks.view(*chunks.shape[:2], -1, _INT8_BLOCK // 4, 2, 2).square().sum((3, 5)).sqrt()
    scales = torch.maximum(half_norms.amax((2, 3)) / _MAX_HALF_BLOCK_NORM, chunks.abs().amax(2) / 127)
    scales = scales.clamp(min=_MIN_SCALE)
    values = (chunks / scales[..., None]).round().flatten(1)[:, :num_inputs]
    return values.to(torch.int8), scales


def dequantize_int8(values: Tensor, scales: Tensor) -> Tensor:
    """Returns the float32 weights that the results of `quantize_int8` stand for."""
    return values * scales.repeat_interleave(INT8_CHUNK, dim=1)[:, : values.shape[1]]


def decode_or_quantize(weight_format: str, rows: Tensor) -> Decoded:
    """Returns the codes and scales of rows that `ModelOps.new_linear` was given for a coded format."""
    if rows.dtype == torch.uint8:
        return BLOCK_FORMATS[weight_format].decode(rows)
    if weight_format not in ("q4_k", "q5_k"):
        raise ValueError("this format has no quantizer")
    return quantize_k(rows, BLOCK_FORMATS[weight_format].bits)


def split_halves(shape: LinearShape, rows: Iterable[Tensor] = ()) -> list[tuple[LinearShape, Iterable[Tensor]]]:
    """Returns the matrix as it is, or as two plain matrices if its gate and its up projection are stored differently.

    The halves share one iterator over `rows`, so they must be read in order. No block may have rows of both.
    """
    if shape.up is None:
        return [(shape, rows)]
    gate = replace(shape, outputs=shape.outputs // 2, activation=None, up=None)
    remaining = iter(rows)

    def gate_rows() -> Iterator[Tensor]:
        num_rows = 0
        for block in remaining:
            yield block
            if (num_rows := num_rows + len(block)) == gate.outputs:
                return

    return [(gate, gate_rows()), (shape.up, remaining)]
