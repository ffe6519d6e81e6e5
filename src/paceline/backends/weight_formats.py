"""The formats in which a back end can hold a weight matrix.

A new format is named here, with its quantizer in torch. Each back end then stores and multiplies it:

- reference: `new_linear` in reference.py, which quantizes and at once dequantizes.
- CPU: `Format` and the sizes in csrc/layout.h, packing in csrc/kernels/packing.h, and the product in
  csrc/kernels/linear.h. The enum is bound in csrc/module.cpp and declared in cpu/_kernels.pyi.
- CUDA: cuda/weights.py, and the product in cuda/kernels/matmul.py.

tests/backends runs every format in `WeightFormat` on every back end.
"""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

WeightFormat = Literal["float32", "float16", "bfloat16", "int8"]
WEIGHT_FORMATS: tuple[WeightFormat, ...] = get_args(WeightFormat)

# The formats that hold plain floating-point values. These are also the formats of a KV cache.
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
