"""The formats of a KV cache, and how the back ends that use torch lay one out.

In the 8-bit formats each key and each value has a scale of its own. A scale for a page would make a token's codes
depend on its neighbours, and so on the tree.

Keys have a few channels that are far larger than the rest, and those would set the scale. So keys and queries are both
rotated by a Hadamard matrix first, which spreads each channel over all of them and changes no score.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from paceline.backends.segments import PAGE_TOKENS
from paceline.backends.shapes import KvShape
from paceline.backends.weight_formats import FLOAT_DTYPES

_DTYPES = FLOAT_DTYPES | {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def page_bytes(shape: KvShape) -> int:
    return math.prod(_storage_shape(shape, 1)) * _DTYPES[shape.format].itemsize


def new_cache(shape: KvShape, num_pages: int, empty: Callable[..., Tensor] = torch.empty) -> Tensor:
    """Returns [layers, pages, kv_heads, 2, PAGE_TOKENS, head_dim], with 1 for the 2 in a cache that holds inputs.

    In an 8-bit format, the vectors of a page's tokens are followed by their float32 scales, which the result skips.
    """
    storage = empty(*_storage_shape(shape, num_pages), dtype=_DTYPES[shape.format])
    return torch.unflatten(storage[..., : PAGE_TOKENS * shape.head_dim], -1, (PAGE_TOKENS, shape.head_dim))


def new_cache_like(kv: Tensor, num_layers: int, num_pages: int) -> Tensor:
    kv_format = next(name for name, dtype in _DTYPES.items() if dtype == kv.dtype)
    return new_cache(
        KvShape(num_layers, kv.shape[2], kv.shape[5], kv_format), num_pages, partial(torch.empty, device=kv.device)
    )


def cache_bytes(kv: Tensor) -> Tensor:
    """Returns a view of all of a cache's memory, as [layers, pages, kv_heads, bytes]."""
    return kv.as_strided((*kv.shape[:3], kv.stride(2)), (*kv.stride()[:3], 1)).view(torch.uint8)


def cache_scales(kv: Tensor) -> Tensor:
    """Returns a view of an 8-bit cache's scales, as [layers, pages, kv_heads, 2, PAGE_TOKENS]."""
    return torch.unflatten(cache_bytes(kv), -1, (2, -1))[..., -4 * PAGE_TOKENS :].view(torch.float32)


def rotation_size(head_dim: int) -> int:
    """A head is rotated in runs of the largest power of two that divides it."""
    return head_dim & -head_dim


@cache
def rotation(head_dim: int) -> Tensor:
    """The rotation as a matrix, which is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < rotation_size(head_dim):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), matrix)
    return torch.kron(torch.eye(head_dim // len(matrix)), matrix)


def _storage_shape(shape: KvShape, num_pages: int) -> tuple[int, ...]:
    width = shape.head_dim + (0 if shape.format in FLOAT_DTYPES else 4)
    return shape.num_layers, num_pages, shape.num_kv_heads, 1 if shape.holds_inputs else 2, PAGE_TOKENS * width
