"""The kernel that brings the device's copies of resident arrays up to date."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 512


def write_words(writes: Tensor) -> None:
    """`writes` is [2, count]: addresses, and the four bytes to write at each."""
    count = writes.shape[1]
    _write_words[(triton.cdiv(count, _TILE),)](writes, count, _TILE)


@triton.jit(do_not_specialize=["count"])
def _write_words(writes, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    address = tl.load(writes + index, index < count, 0).to(tl.pointer_type(tl.int32))
    tl.store(address, tl.load(writes + count + index, index < count, 0).to(tl.int32), index < count)
