"""Routes rows to experts. No shape depends on the routing, so the host never waits for the router.

An entry is one row's visit to one of its k experts, and is numbered row * k + place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import block_of
from paceline.backends.cuda.kernels.draws import MIN_LOGIT
from paceline.backends.shapes import Routing

_TILE = 1024


class Groups(NamedTuple):
    """The entries in blocks, each of which has one expert, as vLLM's `moe_align_block_size` gives them."""

    sorted_ids: Tensor  # the entries by expert; each expert's last block is filled up with `num_entries`
    expert_ids: Tensor  # of each block
    num_padded: Tensor  # how much of `sorted_ids` is used
    num_entries: int
    block_rows: int


def choose_experts(logits: Tensor, routing: Routing, expert_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each row's experts and their weights, as [rows, k]."""
    rows, num_experts = logits.shape
    experts = logits.new_empty((rows, routing.active), dtype=torch.int32)
    weights = torch.empty_like(experts, dtype=torch.float32)
    block = block_of(num_experts)
    block_rows = max(1, 128 // block)
    # With one warp, no reduction goes through shared memory.
    _choose_experts[(triton.cdiv(rows, block_rows),)](
        logits, expert_scales, experts, weights, rows, num_experts, routing.active, routing.renormalizes,
        block_rows, block, triton.next_power_of_2(routing.active), num_warps=1,
    )  # fmt: skip
    return experts, weights


def group_by_expert(experts: Tensor, num_experts: int, block_rows: int) -> Groups:
    num_entries = experts.numel()
    num_blocks = min(num_entries, num_experts + num_entries // block_rows)
    groups = Groups(
        experts.new_empty(num_blocks * block_rows),
        experts.new_empty(num_blocks),
        experts.new_empty(1),
        num_entries,
        block_rows,
    )
    tile, warps = (_TILE // 8, 1) if num_entries <= _TILE // 4 else (_TILE, 4)
    _group_by_expert[(num_experts,)](
        experts, *groups[:3], num_entries, block_rows, max(block_of(num_experts), 32), block_of(block_rows), tile,
        num_warps=warps,
    )  # fmt: skip
    return groups


@triton.jit(do_not_specialize=["rows"])
def _choose_experts(
    logits, expert_scales, experts, weights, rows, EXPERTS: tl.constexpr, ACTIVE: tl.constexpr,
    RENORMALIZES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_ACTIVE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    expert, place = tl.arange(0, BLOCK_EXPERTS)[None, :], tl.arange(0, BLOCK_ACTIVE)[None, :]
    values = tl.load(logits + row * EXPERTS + expert, (row < rows) & (expert < EXPERTS), 0.0).to(tl.float32)
    # Even a row of NaN must get experts that exist.
    values = tl.where(expert < EXPERTS, tl.where(values > MIN_LOGIT, values, MIN_LOGIT), -float("inf"))
    peak = tl.max(values, 1)[:, None]
    mass = tl.sum(tl.exp(values - peak), 1)[:, None]
    chosen = tl.zeros((BLOCK_ROWS, BLOCK_ACTIVE), tl.int32)
    masses = tl.zeros((BLOCK_ROWS, BLOCK_ACTIVE), tl.float32)
    for index in tl.static_range(ACTIVE):
        best = tl.max(values, 1)[:, None]
        winner = tl.min(tl.where(values == best, expert, EXPERTS - 1), 1)[:, None]
        chosen = tl.where(place == index, winner, chosen)
        masses = tl.where(place == index, tl.exp(best - peak), masses)
        values = tl.where(expert == winner, -float("inf"), values)
    masses /= tl.sum(masses, 1)[:, None] if RENORMALIZES else mass
    if expert_scales is not None:
        masses *= tl.load(expert_scales + chosen)
    tl.store(experts + row * ACTIVE + place, chosen, (row < rows) & (place < ACTIVE))
    tl.store(weights + row * ACTIVE + place, masses, (row < rows) & (place < ACTIVE))


@triton.jit(do_not_specialize=["entries"])
def _group_by_expert(
    experts, sorted_ids, expert_ids, num_padded, entries,
    BLOCK_ROWS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_PADDING: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One program lists one expert's entries. Each counts all experts' itself, which saves a launch."""
    own, expert, lane = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS), tl.arange(0, TILE)
    counts = tl.zeros((BLOCK_EXPERTS,), tl.int32)
    for start in range(0, entries, TILE):
        counts += tl.histogram(tl.load(experts + start + lane, start + lane < entries, 0), BLOCK_EXPERTS)
    counts -= tl.where(expert == 0, tl.cdiv(entries, TILE) * TILE - entries, 0)  # the lanes past the last entry
    blocks = tl.cdiv(counts, BLOCK_ROWS)
    first_block = tl.sum(tl.where(expert < own, blocks, 0), 0)
    end_block = tl.sum(tl.where(expert <= own, blocks, 0), 0)
    if own == tl.num_programs(0) - 1:
        tl.store(num_padded, end_block * BLOCK_ROWS)
    if first_block < end_block:
        end = first_block * BLOCK_ROWS
        for start in range(0, entries, TILE):
            is_own = tl.load(experts + start + lane, start + lane < entries, -1) == own
            tl.store(sorted_ids + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + lane, is_own)
            end += tl.sum(is_own.to(tl.int32), 0)
        spare = end + tl.arange(0, BLOCK_PADDING)
        tl.store(sorted_ids + spare, entries, spare < end_block * BLOCK_ROWS)
        for start in range(first_block, end_block, TILE):
            tl.store(expert_ids + start + lane, own, start + lane < end_block)
