"""What the kernels share: the record of a segment, the layout of the cache, and products.

The cache is [layers, pages, kv_heads, 2, PAGE, head_dim]. A part is one layer's part of one page, and is numbered
layer * pages + page. A recurrent layer's cache has 1 in place of the 2.
"""

import triton
import triton.language as tl

from paceline.backends.segments import MAX_STATE_SAVES, MAX_TREE_NODES, PAGE_TOKENS

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PAGE = tl.constexpr(PAGE_TOKENS)

# The fields of a segment's record, each an int64. Arrays that vary in size are given by their address, so that a
# recorded pass can find them wherever they are uploaded.
LENGTH = tl.constexpr(0)  # the segment's seq_len
FIRST_ROW = tl.constexpr(1)  # in the batch
ROWS = tl.constexpr(2)
TREE_START = tl.constexpr(3)  # the slot of the tree's first node
LAYER_PARTS = tl.constexpr(4)  # times the layer, this turns an entry of the page table into a part
LAYER_STRIDE = tl.constexpr(5)  # of the page table; zero if all layers share it
HEAD_STRIDE = tl.constexpr(6)  # of the page table; zero if all KV heads share it
TABLE = tl.constexpr(7)  # the address of the page table
PARENTS = tl.constexpr(8)  # the address of the tree's parents, each an int64
RECURRENCE = tl.constexpr(9)  # the first of `Recurrence.fields`
STATE_SAVES = tl.constexpr(MAX_STATE_SAVES)
FIELDS = tl.constexpr(11 + 2 * MAX_STATE_SAVES)

# The fields of a work item of attention, each an int64. See `Layout._work_items`.
SEGMENT = tl.constexpr(0)  # -1 in an item that the batch does not need
FIRST_PAIR = tl.constexpr(1)
SPLIT = tl.constexpr(2)
SPLITS = tl.constexpr(3)
ITEM_FIELDS = tl.constexpr(4)

MAX_SPLITS = tl.constexpr(32)
# A row's ancestors are a bit for each slot, in words of 64 that are aligned to the slots. So a tree may span one more.
ANCESTOR_WORDS = tl.constexpr(triton.next_power_of_2(MAX_TREE_NODES // 64 + 1))


def block_of(size: int) -> int:
    """Rounds `size` up to a side of a tile that tensor cores can take: a power of two, and at least 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def table_of(record, layer, kv_head):
    """Returns the page table of a layer and KV head, and the number to add to its entries to get parts."""
    table = tl.load(record + TABLE).to(tl.pointer_type(tl.int32))
    table += layer * tl.load(record + LAYER_STRIDE) + kv_head * tl.load(record + HEAD_STRIDE)
    return table, layer * tl.load(record + LAYER_PARTS)


@triton.jit
def key_offset(part, kv_head, slot, KV_HEADS: tl.constexpr, DIM: tl.constexpr):
    """Returns the offset in the cache of a slot's key. Its value lies PAGE * DIM elements further on."""
    return ((part.to(tl.int64) * KV_HEADS + kv_head) * (2 * PAGE) + slot % PAGE) * DIM


@triton.jit
def product(a, b):
    """Returns a @ b, multiplied in a's dtype and summed in float32."""
    if INTERPRETED:  # the interpreter cannot compute in bfloat16
        a = a.to(tl.float32)
    return tl.dot(a, b.to(a.dtype), input_precision="ieee")


@triton.jit
def narrowed(x, dtype: tl.constexpr):
    """Rounds x to `dtype`. float16 saturates, since one infinite value would poison every row that masks it."""
    if dtype == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter truncates, where a GPU rounds
        bits = x.to(tl.int32, bitcast=True)
        x = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
    return x.to(dtype)
