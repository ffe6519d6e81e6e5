"""The adapter for cuBLAS's fp8 product, which torch has as `_scaled_mm`."""

import torch
from torch import Tensor

from paceline.backends.cuda.kernels.elementwise import Rounded
from paceline.backends.cuda.kernels.matmul import Matrix

MIN_ROWS = 65  # With fewer, our own kernel is as fast or faster.
ALIGNMENT = 16  # of the inputs and the outputs


def multiply_fp8(x: Rounded, matrix: Matrix) -> Tensor:
    """Returns x @ matrix.T in bfloat16. Both have a scale for each row."""
    assert x.scales is not None
    assert matrix.scales is not None
    weight = matrix.values.view(x.values.dtype).T
    return torch._scaled_mm(x.values, weight, x.scales[:, None], matrix.scales.T, out_dtype=torch.bfloat16)
