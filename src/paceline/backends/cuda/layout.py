"""The attention metadata of a forward pass, in the form that the Triton kernels read."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels import common, outcome
from paceline.backends.cuda.resident import addresses_of
from paceline.backends.cuda.verification import outcome_records
from paceline.backends.segments import Ints, PageTable, SegmentBatch, ints, ranges

_PROGRAMS_PER_MULTIPROCESSOR = 2


class Size(NamedTuple):
    """The capacity of a layout. Rows beyond a batch's are padding, which attends to nothing and writes no KV.

    A pair is one query head of one row. A tile holds pairs of one segment and one KV head, which share each read of KV.
    """

    rows: int
    logit_rows: int
    scoring_rows: int  # the rows whose queries score blocks for a retrieval
    segments: int
    tile_pairs: int

    @classmethod
    def of(cls, segments: SegmentBatch, num_heads: int, cache: Tensor) -> Self:
        """Returns the size that holds these segments with no padding."""
        rows = len(segments.positions)
        num_scoring_rows = sum(map(len, scoring_rows(segments).values()))
        pairs = tile_pairs(-(-rows // len(segments)), num_heads, cache)
        return cls(rows, int(segments.num_logit_rows.sum()), num_scoring_rows, len(segments), pairs)


def tile_pairs(rows_per_segment: int, num_heads: int, cache: Tensor) -> int:
    num_pairs = rows_per_segment * num_heads // cache.shape[2]
    if cache.shape[5] * common.query_dtype(cache).itemsize > 256:
        return min(common.block_of(num_pairs), 32)
    return 128 if num_pairs > 512 else min(common.block_of(num_pairs), 64)


def scoring_rows(segments: SegmentBatch) -> dict[int, range]:
    """Returns the rows of the batch that score blocks, for each segment that has a retrieval."""
    result = {}
    for index, retrieval in segments.retrievals.items():
        end = int(segments.num_rows[: index + 1].sum())
        first_tree_row = end - int(segments.tree_sizes[index])
        if retrieval.reduction == "last":
            result[index] = range(first_tree_row - 1, first_tree_row)
        else:
            result[index] = range(first_tree_row - retrieval.chain_rows, end)
    return result


class Layout:
    """A batch's metadata for one KV cache group, in one buffer on the device.

    The place of each array depends only on the size, so a recorded pass can be refilled with other segments.
    """

    def __init__(self, device: Device, cache: Tensor, num_heads: int, sliding_window: int | None, size: Size) -> None:
        self.size = size
        self.sliding_window = sliding_window
        self.shared_bytes = device.shared_bytes
        # For each KV head, this many programs fill the GPU. Contexts are split into no more work items than that.
        self.max_split_items = max(_PROGRAMS_PER_MULTIPROCESSOR * device.multiprocessors // cache.shape[2], 2)
        self._device = device
        self._group_size = num_heads // cache.shape[2]
        self._num_pages = cache.shape[1]
        self._holds_inputs = cache.shape[3] == 1
        self.num_items = size.rows * self._group_size // size.tile_pairs + size.segments + 1 + self.max_split_items
        lengths = {
            "token_ids": size.rows,
            "logit_rows": size.logit_rows,
            "scoring_rows": size.scoring_rows,
            "positions": size.rows,
            "row_segments": size.rows,  # the segment of each row
            "items": common.ITEM_FIELDS.value * self.num_items,
            "records": common.FIELDS.value * (size.segments + 1),  # the padding rows are one more segment
        }
        self._places: dict[str, slice] = {}
        end = 0
        for name, length in lengths.items():
            self._places[name] = slice(end, end + length)
            end += length + length % 2  # Triton would recompile a kernel for a pointer that is not 16-byte aligned
        self._buffer = device.empty(end, dtype=torch.int64)
        arrays = {name: self._buffer[place] for name, place in self._places.items()}
        self.token_ids = arrays["token_ids"]
        self.logit_rows = arrays["logit_rows"]
        self.scoring_rows = arrays["scoring_rows"]
        self.positions = arrays["positions"]
        self.row_segments = arrays["row_segments"]
        self.items = arrays["items"]
        self.records = arrays["records"]
        # The device works these out, in `trace_ancestors`.
        self.ancestors = device.empty(size.rows, common.ANCESTOR_WORDS.value, dtype=torch.int64)
        self.window_starts = None if sliding_window is None else device.empty(size.rows, dtype=torch.int64)

    def fill(self, segments: SegmentBatch, logit_rows: Ints | None = None, parents: Tensor | None = None) -> None:
        """Uploads the segments. `parents` takes the place of theirs, for trees that only the device knows."""
        row_counts = np.append(segments.num_rows, self.size.rows - len(segments.positions))
        if parents is None and segments.parents.size:
            parents = self._device.upload(segments.parents)
        arrays = {
            "token_ids": segments.token_ids,
            "positions": segments.positions,
            "row_segments": np.arange(len(row_counts)).repeat(row_counts),
            "items": self._work_items(row_counts, np.append(segments.seq_lens, 0)).ravel(),
            "records": self._records(segments, row_counts, parents).ravel(),
        }
        if logit_rows is not None:
            arrays["logit_rows"] = logit_rows
        if segments.retrievals:
            arrays["scoring_rows"] = ints([row for rows in scoring_rows(segments).values() for row in rows])
        staged = np.zeros(len(self._buffer), np.int64)
        for name, values in arrays.items():
            staged[self._places[name]][: len(values)] = values
        self._device.upload(staged, into=self._buffer)
        if last := segments.ending_with:
            outcome.end_with(outcome_records(last), last.vocab_size, self.records, self.token_ids, self.logit_rows)
        if before := segments.following:
            outcome.move_back(outcome_records(before), before.vocab_size, self.records, self.token_ids, self.positions)

    def _work_items(self, row_counts: Ints, seq_lens: Ints) -> Ints:
        """Divides attention among Triton programs. An item is one tile, over one split of its segment's context.

        As in flash-decoding, a context is split if it would take more than one program's share of the batch's work.
        The items of split contexts come first, since they are the ones that need merging.
        """
        pairs = self.size.tile_pairs
        tiles = -(-row_counts * self._group_size // pairs)
        work = seq_lens if self.sliding_window is None else np.minimum(seq_lens, self.sliding_window)
        splits = np.minimum(np.maximum(work * self.max_split_items // (tiles @ work), 1), common.MAX_SPLITS.value)
        order = (splits == 1).argsort(kind="stable")
        counts = (tiles * splits)[order]
        segment = order.repeat(counts)
        items = np.full((self.num_items, common.ITEM_FIELDS.value), -1)
        used = items[: len(segment)].T
        used[common.SEGMENT.value] = segment
        used[common.SPLITS.value] = splits[segment]
        tile, used[common.SPLIT.value] = np.divmod(ranges(0 * counts, counts), used[common.SPLITS.value])
        used[common.FIRST_PAIR.value] = tile * pairs
        return items

    def _records(self, segments: SegmentBatch, row_counts: Ints, parents: Tensor | None) -> Ints:
        """Returns a record for each segment and one for the padding; see kernels/common.py."""
        records = np.zeros((len(row_counts), common.FIELDS.value), np.int64)
        records[:, common.ROWS.value] = row_counts
        records[:, common.FIRST_ROW.value] = row_counts.cumsum() - row_counts
        fields = records[:-1].T
        fields[common.LENGTH.value] = segments.seq_lens
        fields[common.TREE_START.value] = segments.seq_lens - segments.tree_sizes
        fields[common.LAYER_PARTS.value] = self._num_pages
        tables = list(segments.tables)
        for index, source_layers in segments.source_layers.items():
            tables[index] = PageTable(source_layers * self._num_pages + tables[index].values)
            fields[common.LAYER_PARTS.value, index] = 0
        fields[common.TABLE.value] = addresses_of(self._device, tables)
        for index in [index for index, table in enumerate(tables) if table.values.size > table.values.shape[2]]:
            num_layers, num_kv_heads, width = tables[index].values.shape
            fields[common.LAYER_STRIDE.value, index] = num_kv_heads * width if num_layers > 1 else 0
            fields[common.HEAD_STRIDE.value, index] = width if num_kv_heads > 1 else 0
        if self._holds_inputs:
            records[:-1, common.RECURRENCE.value :] = [table.recurrence.fields() for table in tables]
        if parents is not None:
            fields[common.PARENTS.value] = parents.data_ptr() + 8 * parents.stride(0) * np.arange(len(tables))
        # The records hold only addresses, so this attribute is what keeps the memory alive.
        self._memory = parents, tables
        return records
