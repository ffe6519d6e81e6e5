"""The kernels that turn the host's description of a pass into its layout, and that move its inputs and outputs.

The host knows only upper bounds for the last segments of most passes. These kernels read the real lengths and trees
from the seats, so they also divide attention's work.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import (
    FIELDS,
    FIRST_PAIR,
    FIRST_ROW,
    IS_LONG,
    ITEM_FIELDS,
    LAYER_PARTS,
    LENGTH,
    PARENTS,
    ROWS,
    SEGMENT,
    SPLIT,
    SPLITS,
    TABLE,
    TREE_START,
)
from paceline.backends.cuda.kernels.seats import (
    CHOSEN_DEPTHS,
    CHOSEN_PARENTS,
    CHOSEN_TOKENS,
    LANES,
    NUM_CHOSEN,
    SAMPLED_ROWS,
    TEXT,
    TEXT_LENGTH,
    int32s_at,
    words_at,
)

MAX_SPLITS = tl.constexpr(64)
MIN_SPLIT_SLOTS = tl.constexpr(64)  # one step of attention's kernel

# The message begins with these fields. _PARENTS is the address of those of the trees that are not the seats'. The four
# from _TAKES_CHOSEN on are those of a `Completion`.
(
    _COUNT, _NUM_KNOWN, _NUM_KNOWN_ROWS, _NUM_DETAILS, _NUM_WRITES, _NUM_TRANSFERS, _FIRST_LONG_ITEM, _PARENTS,
    _PARENT_STRIDE, _TAKES_CHOSEN, _NUM_MASKS, _MASK_TOKEN, _VOCAB_SIZE, HEADER,
) = map(tl.constexpr, range(14))  # fmt: skip
# Then come, in this order:
# - a record for each of the pass's inputs and outputs, with these fields. _DTYPE is an index into DTYPES.
_ADDRESS, _NUM_ROWS, _DTYPE, _IS_SAMPLED, TRANSFER_FIELDS = map(tl.constexpr, range(5))
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# - these columns for all segments,
_ROWS, _LOGIT_ROWS, _SEQ_LEN, _TREE_SIZE, _TABLE, COLUMNS = map(tl.constexpr, range(6))
# - these for the segments that are not known,
_SEAT, _MAX_LENGTH, _END, COMPLETION_COLUMNS = map(tl.constexpr, range(4))
# - the tokens and then the positions of the known rows,
# - for each segment or for none, a record with the fields that are seldom needed,
# - and the addresses and then the values of the page tables' entries that have changed.

# What the first kernel notes about a segment for the second. _FIRST_ITEM counts from the first item of its kind.
_FIRST_LOGIT_ROW, _NUM_LOGIT_ROWS, _TEXT_ROWS, _FIRST_ITEM, _NUM_ITEMS, _NUM_SPLITS, _NOTES = map(
    tl.constexpr, range(7)
)
_SEGMENT_TILE, _ROW_TILE, _SEARCHED_TILE, _COPIED_TILE = 128, 128, 32, 2048
_RECORD_TILE = tl.constexpr(triton.next_power_of_2(FIELDS.value))


class Arrays(NamedTuple):
    """What the kernels write."""

    records: Tensor  # the padding rows are one more segment
    token_ids: Tensor
    positions: Tensor
    row_segments: Tensor
    sampled_rows: Tensor  # as in `SeatTable.take_sampled_rows`
    logit_rows: Tensor
    items: Tensor


class Division(NamedTuple):
    """How attention's work is divided."""

    group_size: int
    tile_pairs: int
    window: int  # the most slots that a row attends to
    wave_items: int
    max_waves: int
    wave_slots: int


def lay_out(message: Tensor, arrays: Arrays, num_pages: int, division: Division) -> None:
    num_records, rows, items = len(arrays.records) // FIELDS.value, len(arrays.token_ids), len(arrays.items)
    notes = message.new_empty(1 + num_records * _NOTES.value)  # after the number of the items of split contexts
    _lay_out_segments[(1,)](message, arrays.records, notes, num_records, rows, num_pages, *division, _SEGMENT_TILE)
    _lay_out_rows[(triton.cdiv(max(rows, items), _ROW_TILE),)](
        message, notes, *arrays, rows, len(arrays.logit_rows), items, division.tile_pairs, _ROW_TILE, _SEARCHED_TILE
    )


def copy_in(message: Tensor, index: int, sampled_rows: Tensor, width: int) -> Tensor:
    """Returns one of the pass's inputs in float32, with zeros in its padding."""
    values = message.new_empty((len(sampled_rows), width), dtype=torch.float32)
    size = values.numel()
    _copy_in[(triton.cdiv(size, _COPIED_TILE),)](message, index, sampled_rows, values, size, width, _COPIED_TILE)
    return values


def copy_out(message: Tensor, index: int, values: Tensor) -> None:
    """Copies one of the pass's outputs, without its padding. Nothing is copied if the message has no record for it."""
    _copy_out[(triton.cdiv(values.numel(), _COPIED_TILE),)](message, index, values, values.shape[1], _COPIED_TILE)


@triton.jit
def _open(message):
    """Returns the numbers of all segments and of the known ones, both sets of columns, and the known tokens."""
    count, num_known = tl.load(message + _COUNT), tl.load(message + _NUM_KNOWN)
    columns = message + HEADER + tl.load(message + _NUM_TRANSFERS) * TRANSFER_FIELDS
    completion = columns + COLUMNS * count
    return count, num_known, columns, completion, completion + COMPLETION_COLUMNS * (count - num_known)


@triton.jit
def _open_seats(completion, count, num_known, segment):
    """Returns the segments' seats, whether they have one, and how much shorter their texts are than they could be."""
    is_completed = (segment >= num_known) & (segment < count)
    address = tl.load(completion + _SEAT * (count - num_known) + segment - num_known, is_completed, 0)
    max_length = tl.load(completion + _MAX_LENGTH * (count - num_known) + segment - num_known, address != 0, 0)
    return address, address != 0, max_length - tl.load(words_at(address) + TEXT_LENGTH, address != 0, 0)


@triton.jit(
    do_not_specialize=[
        "num_records", "rows", "pages", "group", "pairs", "window", "wave_items", "max_waves", "wave_slots",
    ]
)  # fmt: skip
def _lay_out_segments(
    message, records, notes, num_records, rows, pages, group, pairs, window, wave_items, max_waves, wave_slots,
    TILE: tl.constexpr,
):  # fmt: skip
    """Writes the records, and counts each segment's work items. An item is one tile, over one split of its context.

    As in flash-decoding, a context is split if it would take more than one program's share of the batch's work.
    The items of split contexts come first, since they are the ones that need merging. Those of long chunks
    come last, and take no share, since they are seldom launched.
    """
    count, num_known, columns, completion, known_tokens = _open(message)
    num_details, num_writes = tl.load(message + _NUM_DETAILS), tl.load(message + _NUM_WRITES)
    details = known_tokens + 2 * tl.load(message + _NUM_KNOWN_ROWS)
    lane = tl.arange(0, TILE).to(tl.int64)
    for first_write in range(0, num_writes, TILE):
        write, is_write = details + num_details * FIELDS + first_write + lane, first_write + lane < num_writes
        entries = tl.load(write + num_writes, is_write, 0).to(tl.int32)
        tl.store(int32s_at(tl.load(write, is_write, 0)), entries, is_write)

    next_row, next_logit_row, total_work = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    for start in range(0, num_records, TILE):
        segment = start + lane
        is_given, is_record = segment < count, segment < num_records
        seat, has_seat, shortfall = _open_seats(completion, count, num_known, segment)
        max_nodes = tl.load(columns + _TREE_SIZE * count + segment, is_given, 0)
        is_chosen = tl.where(has_seat, tl.load(message + _TAKES_CHOSEN), 0) != 0
        num_nodes = tl.where(is_chosen, tl.load(words_at(seat) + NUM_CHOSEN, is_chosen, 0), max_nodes)
        text_rows = tl.load(columns + _ROWS * count + segment, is_given, 0) - max_nodes
        loses_rows = (tl.load(message + _NUM_MASKS) == 0).to(tl.int64)
        text_rows -= tl.minimum(shortfall, tl.maximum(text_rows - 1, 0)) * loses_rows
        own_rows = text_rows + num_nodes
        logit_rows = tl.load(columns + _LOGIT_ROWS * count + segment, is_given, 0) + num_nodes - max_nodes
        first_row = next_row + tl.cumsum(own_rows, 0) - own_rows
        first_logit_row = next_logit_row + tl.cumsum(logit_rows, 0) - logit_rows
        next_row += tl.sum(own_rows, 0)
        next_logit_row += tl.sum(logit_rows, 0)
        own_rows = tl.where(segment == count, rows - first_row, own_rows)
        tree_start = tl.load(columns + _SEQ_LEN * count + segment, is_given, 0) - max_nodes - shortfall
        given_parents = tl.load(message + _PARENTS) + 8 * segment * tl.load(message + _PARENT_STRIDE)

        record, note = records + segment * FIELDS, notes + 1 + segment * _NOTES
        tl.store(record + LENGTH, tree_start + num_nodes, is_record)
        tl.store(record + FIRST_ROW, first_row, is_record)
        tl.store(record + ROWS, own_rows, is_record)
        tl.store(record + TREE_START, tree_start, is_record)
        tl.store(record + TABLE, tl.load(columns + _TABLE * count + segment, is_given, 0), is_record)
        tl.store(record + PARENTS, tl.where(is_chosen, seat + 8 * CHOSEN_PARENTS, given_parents), is_record)
        field, has_details = tl.arange(0, _RECORD_TILE)[None, :], (segment < num_details)[:, None]
        is_detail = (field >= LAYER_PARTS) & (field < FIELDS) & (field != TABLE) & (field != PARENTS)
        values = tl.load(details + segment[:, None] * FIELDS + field, has_details & is_detail, 0)
        values = tl.where(has_details | (field != LAYER_PARTS), values, pages)
        tl.store(record[:, None] + field, values, is_record[:, None] & is_detail)
        tl.store(note + _FIRST_LOGIT_ROW, first_logit_row, is_record)
        tl.store(note + _NUM_LOGIT_ROWS, logit_rows, is_record)
        tl.store(note + _TEXT_ROWS, text_rows, is_record)
        is_short = tl.load(details + segment * FIELDS + IS_LONG, segment < num_details, 0) == 0
        work = tl.where(is_short, tl.minimum(tree_start + num_nodes, window), 0)
        total_work += tl.sum((own_rows * group + pairs - 1) // pairs * work, 0)

    tl.debug_barrier()  # the records are stored
    total_work = tl.maximum(total_work, 1)
    num_programs = tl.minimum(tl.maximum(total_work // (wave_items * wave_slots), 1), max_waves) * wave_items
    next_split, next_whole, next_long = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    for start in range(0, count + 1, TILE):
        segment = start + lane
        is_record, record, note = segment <= count, records + segment * FIELDS, notes + 1 + segment * _NOTES
        is_long = tl.load(record + IS_LONG, is_record, 0) != 0
        work = tl.where(is_long, 0, tl.minimum(tl.load(record + LENGTH, is_record, 0), window))
        splits = tl.minimum(work * num_programs // total_work, work // MIN_SPLIT_SLOTS)
        splits = tl.minimum(tl.maximum(splits, 1), MAX_SPLITS)
        items = (tl.load(record + ROWS, is_record, 0) * group + pairs - 1) // pairs * splits
        of_split, of_long = tl.where(splits > 1, items, 0), tl.where(is_long, items, 0)
        of_whole = items - of_split - of_long
        ends = tl.where(splits > 1, next_split + tl.cumsum(of_split, 0), next_whole + tl.cumsum(of_whole, 0))
        ends = tl.where(is_long, next_long + tl.cumsum(of_long, 0), ends)
        next_split += tl.sum(of_split, 0)
        next_whole += tl.sum(of_whole, 0)
        next_long += tl.sum(of_long, 0)
        tl.store(note + _FIRST_ITEM, ends - items, is_record)
        tl.store(note + _NUM_ITEMS, items, is_record)
        tl.store(note + _NUM_SPLITS, splits, is_record)
    tl.store(notes, next_split)


@triton.jit
def _first_items(message, notes, records, segment, is_segment):
    note = notes + 1 + segment * _NOTES
    before = tl.where(tl.load(note + _NUM_SPLITS, is_segment, 0) > 1, 0, tl.load(notes))
    is_long = tl.load(records + segment * FIELDS + IS_LONG, is_segment, 0) != 0
    return tl.where(is_long, tl.load(message + _FIRST_LONG_ITEM), before) + tl.load(note + _FIRST_ITEM, is_segment, 0)


@triton.jit
def _owners(index, segment, firsts, counts):
    """Returns for each index one more than the segment whose range holds it, or zero."""
    offset = index[:, None] - firsts.to(tl.int32)[None, :]
    return tl.max(tl.where((offset >= 0) & (offset < counts.to(tl.int32)[None, :]), segment[None, :] + 1, 0), 1)


@triton.jit(do_not_specialize=["rows", "max_logit_rows", "max_items", "pairs"])
def _lay_out_rows(
    message, notes, records, token_ids, positions, row_segments, sampled_rows, logit_rows, items, rows, max_logit_rows,
    max_items, pairs, TILE: tl.constexpr, SEARCHED: tl.constexpr,
):  # fmt: skip
    """Each lane writes the row, the logit row and the work item of its index."""
    count, num_known, _, completion, known_tokens = _open(message)
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    of_row, of_logit_row = tl.full((TILE,), -1, tl.int32), tl.full((TILE,), -1, tl.int32)
    of_item = tl.full((TILE,), -1, tl.int32)
    for start in range(0, count.to(tl.int32) + 1, SEARCHED):
        other = start + tl.arange(0, SEARCHED)
        is_other, its_record, its_note = other <= count, records + other * FIELDS, notes + 1 + other * _NOTES
        firsts, counts = tl.load(its_record + FIRST_ROW, is_other, 0), tl.load(its_record + ROWS, is_other, 0)
        of_row += _owners(index, other, firsts, counts)
        firsts = tl.load(its_note + _FIRST_LOGIT_ROW, is_other, 0)
        of_logit_row += _owners(index, other, firsts, tl.load(its_note + _NUM_LOGIT_ROWS, is_other, 0))
        firsts = _first_items(message, notes, records, other, is_other)
        of_item += _owners(index, other, firsts, tl.load(its_note + _NUM_ITEMS, is_other, 0))

    # A segment that is not known has its text's last tokens, then any masks, and then any chosen nodes.
    num_known_rows, num_masks = tl.load(message + _NUM_KNOWN_ROWS), tl.load(message + _NUM_MASKS)
    address, has_seat, shortfall = _open_seats(completion, count, num_known, of_row)
    seat = words_at(address)
    place = index - tl.load(records + of_row * FIELDS + FIRST_ROW, has_seat, 0)
    node = place - tl.load(notes + 1 + of_row * _NOTES + _TEXT_ROWS, has_seat, 0)
    is_node = (tl.where(has_seat, tl.load(message + _TAKES_CHOSEN), 0) != 0) & (node >= 0)
    is_text = has_seat & (node + num_masks < 0)
    text = int32s_at(tl.load(seat + TEXT, is_text, 0)) + tl.load(seat + TEXT_LENGTH, is_text, 0)
    token = tl.load(text + node + num_masks, is_text, 0).to(tl.int64)
    token = tl.where(token < tl.load(message + _VOCAB_SIZE), token, 0)
    token = tl.where(has_seat & (node < 0) & (node + num_masks >= 0), tl.load(message + _MASK_TOKEN), token)
    token += tl.load(seat + CHOSEN_TOKENS + node, is_node, 0) + tl.load(known_tokens + index, index < num_known_rows, 0)
    end = tl.load(completion + _END * (count - num_known) + of_row - num_known, has_seat, 0) - shortfall
    steps = tl.where(is_node, tl.load(seat + CHOSEN_DEPTHS + node, is_node, 0) - 1, node)
    position = tl.where(
        has_seat, end + steps, tl.load(known_tokens + num_known_rows + index, index < num_known_rows, 0)
    )
    tl.store(token_ids + index, token, index < rows)
    tl.store(positions + index, position, index < rows)
    tl.store(row_segments + index, of_row.to(tl.int64), index < rows)
    tl.store(sampled_rows + index, tl.load(seat + SAMPLED_ROWS + place, is_text & (place < LANES), 0), index < rows)

    has_logits, record, note = of_logit_row >= 0, records + of_logit_row * FIELDS, notes + 1 + of_logit_row * _NOTES
    rows_end = tl.load(record + FIRST_ROW, has_logits, 0) + tl.load(record + ROWS, has_logits, 0)
    logits_end = tl.load(note + _FIRST_LOGIT_ROW, has_logits, 0) + tl.load(note + _NUM_LOGIT_ROWS, has_logits, 0)
    tl.store(logit_rows + index, tl.where(has_logits, rows_end - logits_end + index, 0), index < max_logit_rows)

    is_needed, is_item, item = of_item >= 0, index < max_items, items + index * ITEM_FIELDS
    splits = tl.load(notes + 1 + of_item * _NOTES + _NUM_SPLITS, is_needed, 1)
    own_index = index - _first_items(message, notes, records, of_item, is_needed)
    tl.store(item + SEGMENT, of_item.to(tl.int64), is_item)
    tl.store(item + FIRST_PAIR, tl.where(is_needed, own_index // splits * pairs, 0), is_item)
    tl.store(item + SPLIT, tl.where(is_needed, own_index % splits, 0), is_item)
    tl.store(item + SPLITS, splits, is_item)


@triton.jit(do_not_specialize=["index", "size", "width"])
def _copy_in(message, index, sampled_rows, out, size, width, TILE: tl.constexpr):
    transfer = message + HEADER + index * TRANSFER_FIELDS
    element = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row = element // width
    is_given = row < tl.load(transfer + _NUM_ROWS)
    if tl.load(transfer + _IS_SAMPLED) != 0:
        row = tl.load(sampled_rows + row, is_given, 0)
    address, offset = tl.load(transfer + _ADDRESS), row * width + element % width
    if tl.load(transfer + _DTYPE) == 0:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + offset, is_given, 0.0)
    elif tl.load(transfer + _DTYPE) == 1:
        values = tl.load(address.to(tl.pointer_type(tl.bfloat16)) + offset, is_given, 0.0).to(tl.float32)
    else:
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + offset, is_given, 0.0).to(tl.float32)
    tl.store(out + element, values, element < size)


@triton.jit(do_not_specialize=["index", "width"])
def _copy_out(message, index, values, width, TILE: tl.constexpr):
    if index < tl.load(message + _NUM_TRANSFERS):
        transfer = message + HEADER + index * TRANSFER_FIELDS
        element = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
        is_kept = element < tl.load(transfer + _NUM_ROWS) * width
        out = tl.load(transfer + _ADDRESS).to(tl.pointer_type(tl.float32))
        tl.store(out + element, tl.load(values + element, is_kept, 0.0), is_kept)
