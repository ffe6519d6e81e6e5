"""The kernels that put a verification's tokens into a drafter's passes. backends/outcome.py says why."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda.kernels.common import FIELDS, FIRST_ROW, LENGTH, ROWS, TREE_START

# The fields of a request's record, each an int64. _RESULT is the address of its number of tokens, which the tokens
# follow, and _PATH that of its accepted nodes. _FIRST_PLACE is the sum of the earlier requests' _MAX_TOKENS.
_RESULT, _PATH, _MAX_TOKENS, _ROOT_ROW, _FIRST_PLACE, _RECORD_FIELDS = map(tl.constexpr, range(6))
_BLOCK = tl.constexpr(64)


def target_rows(outcome: Tensor, num_places: int) -> Tensor:
    """Returns the rows that `ModelOps.take_outcome_rows` takes."""
    rows = outcome.new_empty(num_places)
    _target_rows[(len(outcome),)](outcome, rows)
    return rows


def end_with(outcome: Tensor, vocab_size: int, records: Tensor, token_ids: Tensor, logit_rows: Tensor) -> None:
    """Applies `SegmentBatch.ending_with` to a layout."""
    _end_with[(len(outcome),)](outcome, vocab_size, records, token_ids, logit_rows)


def move_back(outcome: Tensor, vocab_size: int, records: Tensor, token_ids: Tensor, positions: Tensor) -> None:
    """Applies `SegmentBatch.following` to a layout."""
    _move_back[(len(outcome),)](outcome, vocab_size, records, token_ids, positions)


def warm_up(integers: Tensor) -> None:
    """Compiles the kernels, by launching each for no requests. `integers` is any int64 tensor on the device."""
    _target_rows[(0,)](integers, integers)
    _end_with[(0,)](integers, 0, integers, integers, integers)
    _move_back[(0,)](integers, 0, integers, integers, integers)


@triton.jit
def _open(outcome):
    """Returns this program's record, the address of its tokens, their number, and the most that there could be.

    A request for which no token could be sampled is about to fail. It counts as having one, to keep its rows in range.
    """
    record = outcome + tl.program_id(0) * _RECORD_FIELDS
    result = tl.load(record + _RESULT).to(tl.pointer_type(tl.int64))
    return record, result + 1, tl.maximum(tl.load(result), 1), tl.load(record + _MAX_TOKENS)


@triton.jit
def _readable(token, vocab_size):
    return tl.where((token >= 0) & (token < vocab_size), token, 0)


@triton.jit
def _target_rows(outcome, rows):
    record, _, count, max_tokens = _open(outcome)
    path = tl.load(record + _PATH).to(tl.pointer_type(tl.int64))
    for start in range(0, max_tokens, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        node = tl.load(path + place - 1, (place > 0) & (place < count), -1)
        row = tl.load(record + _ROOT_ROW) + 1 + node
        tl.store(rows + tl.load(record + _FIRST_PLACE) + place, row, place < max_tokens)


@triton.jit(do_not_specialize=["vocab_size"])
def _end_with(outcome, vocab_size, records, token_ids, logit_rows):
    _, tokens, count, max_tokens = _open(outcome)
    segment = records + tl.program_id(0) * FIELDS
    first_row = tl.load(segment + FIRST_ROW) + tl.load(segment + ROWS) - max_tokens
    for start in range(0, count, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        token = tl.load(tokens + place, place < count, 0)
        tl.store(token_ids + first_row + place, _readable(token, vocab_size), place < count)
    tl.store(logit_rows + tl.program_id(0), first_row + count - 1)


@triton.jit(do_not_specialize=["vocab_size"])
def _move_back(outcome, vocab_size, records, token_ids, positions):
    _, tokens, count, max_tokens = _open(outcome)
    segment = records + tl.program_id(0) * FIELDS
    first_row, num_rows = tl.load(segment + FIRST_ROW), tl.load(segment + ROWS)
    length, tree_start = tl.load(segment + LENGTH), tl.load(segment + TREE_START)
    num_missing = max_tokens - count
    tl.debug_barrier()  # every thread has read the old values
    tl.store(segment + LENGTH, length - num_missing)
    tl.store(segment + TREE_START, tree_start - num_missing)
    tl.store(token_ids + first_row, _readable(tl.load(tokens + count - 1), vocab_size))
    for start in range(0, num_rows, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        position = tl.load(positions + first_row + place, place < num_rows, 0)
        tl.debug_barrier()  # a block is smaller than a program, so several threads read each position
        tl.store(positions + first_row + place, position - num_missing, place < num_rows)
