"""What the kernels share: the record of a segment, the layout of the cache, and products.

The cache is [layers, pages, kv_heads, 2, PAGE, head_dim]. A part is one layer of one page, and a page table gives
parts once its layer's first is added.
"""

import triton
import triton.language as tl

from paceline.backends.protocol import PAGE_TOKENS

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PAGE = tl.constexpr(PAGE_TOKENS)

# A segment's record. What varies in size is reached by its address, so that a recorded pass can find it.
LENGTH = tl.constexpr(0)
FIRST_ROW = tl.constexpr(1)
ROWS = tl.constexpr(2)
TREE_START = tl.constexpr(3)
LAYER_PARTS = tl.constexpr(4)  # what each layer adds to the table's entries
LAYER_STRIDE = tl.constexpr(5)
HEAD_STRIDE = tl.constexpr(6)
TABLE = tl.constexpr(7)
SPANS = tl.constexpr(8)  # for each node, its number in a depth-first walk and the one after its last descendant's
FIELDS = tl.constexpr(9)


def block_of(size: int) -> int:
    """The side of a tile that holds `size`, and that tensor cores can take."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def table_of(record, layer, kv_head):
    """A KV head's page table, and what to add to its entries."""
    table = tl.load(record + TABLE).to(tl.pointer_type(tl.int32))
    table += layer * tl.load(record + LAYER_STRIDE) + kv_head * tl.load(record + HEAD_STRIDE)
    return table, layer * tl.load(record + LAYER_PARTS)


@triton.jit
def key_offset(part, kv_head, slot, KV_HEADS: tl.constexpr, DIM: tl.constexpr):
    """The value lies PAGE * DIM further."""
    return ((part.to(tl.int64) * KV_HEADS + kv_head) * (2 * PAGE) + slot % PAGE) * DIM


@triton.jit
def product(a, b):
    """In a's type, summed in float32."""
    if INTERPRETED:  # it cannot compute in bfloat16
        a = a.to(tl.float32)
    return tl.dot(a, b.to(a.dtype), input_precision="ieee")


@triton.jit
def narrowed(x, dtype: tl.constexpr):
    """Saturates, since one infinity would spoil every row that only passes over it."""
    if dtype == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    if INTERPRETED and dtype == tl.bfloat16:  # it would cut the bits off, where a GPU rounds
        bits = x.to(tl.int32, bitcast=True)
        x = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
    return x.to(dtype)
