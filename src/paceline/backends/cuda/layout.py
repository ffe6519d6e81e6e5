"""The attention metadata of a forward pass, in the form that the Triton kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels import common, outcome
from paceline.backends.cuda.resident import addresses_of
from paceline.backends.cuda.verification import outcome_records
from paceline.backends.segments import Ints, PageTable, SegmentBatch, ints, ranges

MAX_SPLITS = 64
MIN_SPLIT_SLOTS = 64  # one step of the kernel
_LONG_CONTEXT = 8192
_WAVE_SLOTS = 4096  # Work is cut into a further wave of programs only if each would still have this many slots.
_AMPLE_SHARED_BYTES = 160 * 2**10  # as on an A100 or an H100


class Size(NamedTuple):
    """The capacity of a layout. Rows beyond a batch's are padding, which attends to nothing and writes no KV.

    A pair is one query head of one row. A tile holds pairs of one segment and one KV head, which share each read of KV.
    """

    rows: int
    logit_rows: int
    segments: int
    tile_pairs: int
    weighs: bool = False  # whether a retrieval goes by attention's weights
    kept_rows: int = 0  # the rows whose queries score summaries for a retrieval

    @classmethod
    def of(cls, segments: SegmentBatch, num_heads: int, cache: Tensor) -> Self:
        """Returns the size that holds these segments with no padding."""
        rows = len(segments.positions)
        pairs = tile_pairs(-(-rows // len(segments)), num_heads, cache, int(segments.seq_lens.max()))
        weighs = any(not retrieval.summary_pages for retrieval in segments.retrievals.values())
        num_kept_rows = sum(map(len, kept_rows(segments).values()))
        return cls(rows, int(segments.num_logit_rows.sum()), len(segments), pairs, weighs, num_kept_rows)


class Tiling(NamedTuple):
    """How attention is launched. The page table is one more load before that of the KV, so it takes more stages."""

    pairs: int
    warps: int
    stages: int
    programs_per_multiprocessor: int

    @property
    def max_waves(self) -> int:
        """With so few programs at a time, one wave of whole splits would often leave much of the GPU idle."""
        return 4 if self.programs_per_multiprocessor == 1 else 1


# As measured on an H100.
_TILINGS = {
    16: Tiling(16, 4, 3, 2),
    32: Tiling(32, 4, 3, 2),
    64: Tiling(64, 4, 5, 1),
    128: Tiling(128, 8, 5, 1),
    256: Tiling(256, 16, 5, 1),
}
# A step reads half as much, so more must be in flight. Widening it also takes registers.
_TILINGS_OF_8_BITS = _TILINGS | {
    16: Tiling(16, 4, 5, 3),
    32: Tiling(32, 4, 5, 2),
    64: Tiling(64, 4, 5, 2),
    256: _TILINGS[128],
}


class LongChunk(NamedTuple):
    """A segment whose attention cuDNN may compute."""

    segment: int
    rows: slice
    seq_len: int


def tile_pairs(rows_per_segment: int, num_heads: int, cache: Tensor, context: int = 0) -> int:
    """The largest tile is for prefills and for large trees at long context. Elsewhere it leaves too few programs."""
    num_pairs = rows_per_segment * num_heads // cache.shape[2]
    if (head_bytes := cache.shape[5] * common.query_dtype(cache).itemsize) > 256:
        return min(common.block_of(num_pairs), 32 if head_bytes <= 1024 else 16)  # to fit in shared memory
    return min(common.block_of(num_pairs), 256 if num_pairs > 512 or context >= _LONG_CONTEXT else 128)


def tiling_for(device: Device, cache: Tensor, pairs: int) -> Tiling:
    if pairs >= 128 and not device.is_hopper:  # Others have neither the registers nor, mostly, the shared memory.
        return _TILINGS[128]._replace(stages=5 if device.shared_bytes >= _AMPLE_SHARED_BYTES else 3)
    return (_TILINGS_OF_8_BITS if cache.itemsize == 1 else _TILINGS)[pairs]


def kept_rows(segments: SegmentBatch) -> dict[int, range]:
    """Returns those `scoring_rows` whose queries score summaries."""
    return {index: rows for index, rows in scoring_rows(segments).items() if segments.retrievals[index].summary_pages}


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
        self.tiling = tiling_for(device, cache, size.tile_pairs)
        # For each KV head, this many programs fill the GPU.
        self.wave_items = max(self.tiling.programs_per_multiprocessor * device.multiprocessors // cache.shape[2], 2)
        self.max_split_items = self.wave_items * self.tiling.max_waves
        self._device = device
        self._group_size = num_heads // cache.shape[2]
        self._num_layers, self._num_pages, self._num_kv_heads = cache.shape[:3]
        self._holds_inputs = cache.shape[3] == 1
        self.num_items = size.rows * self._group_size // self.tiling.pairs + size.segments + 1 + self.max_split_items
        lengths = {
            "token_ids": size.rows,
            "logit_rows": size.logit_rows,
            "kept_rows": size.kept_rows,
            "weighings": size.weighs * (1 + common.WEIGHING_FIELDS.value * size.segments),  # their number comes first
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
        self.kept_rows = arrays["kept_rows"]
        self.weighings = arrays["weighings"]
        self.positions = arrays["positions"]
        self.row_segments = arrays["row_segments"]
        self.items = arrays["items"]
        self.records = arrays["records"]
        # The device works these out, in `trace_ancestors`.
        self.ancestors = device.empty(size.rows, common.ANCESTOR_WORDS.value, dtype=torch.int64)
        self.window_starts = None if sliding_window is None else device.empty(size.rows, dtype=torch.int64)
        self.scores: dict[int, Tensor] = {}  # of each segment that is weighed, as [layers, kv_heads, blocks]
        self.num_short_items = self.num_items  # the work items before those of long chunks
        self._items: tuple[object, Ints] = None, ints([])  # the last ones, after what they depend on

    def fill(
        self,
        segments: SegmentBatch,
        logit_rows: Any = None,
        parents: Tensor | None = None,
        long_chunks: Sequence[LongChunk] = (),
    ) -> None:
        """Uploads the segments. `parents` takes the place of theirs, for trees that only the device knows."""
        row_counts = np.append(segments.num_rows, self.size.rows - len(segments.positions))
        if parents is None and segments.parents.size:
            parents = self._device.upload(segments.parents)
        arrays = {
            "token_ids": segments.token_ids,
            "positions": segments.positions,
            "row_segments": np.arange(len(row_counts)).repeat(row_counts),
            "items": self._work_items(row_counts, np.append(segments.seq_lens, 0), long_chunks).ravel(),
            "records": self._records(segments, row_counts, parents).ravel(),
        }
        if logit_rows is not None:
            arrays["logit_rows"] = logit_rows
        if self.size.kept_rows:
            arrays["kept_rows"] = ints([row for rows in kept_rows(segments).values() for row in rows])
        if self.size.weighs:
            arrays["weighings"] = self._weighings(segments, arrays["records"].reshape(-1, common.FIELDS.value))
        staged = np.zeros(len(self._buffer), np.int64)
        for name, values in arrays.items():
            staged[self._places[name]][: len(values)] = values
        self._device.upload(staged, into=self._buffer)
        if last := segments.ending_with:
            outcome.end_with(outcome_records(last), last.vocab_size, self.records, self.token_ids, self.logit_rows)
        if before := segments.following:
            outcome.move_back(outcome_records(before), before.vocab_size, self.records, self.token_ids, self.positions)

    def _work_items(self, row_counts: Ints, seq_lens: Ints, long_chunks: Sequence[LongChunk]) -> Ints:
        """Divides attention among Triton programs. An item is one tile, over one split of its segment's context.

        As in flash-decoding, a context is split if it would take more than one program's share of the batch's work.
        The items of split contexts come first, since they are the ones that need merging. Those of long chunks
        come last, and take no share, since they are seldom launched.
        """
        tiles = -(-row_counts * self._group_size // self.tiling.pairs)
        work = seq_lens if self.sliding_window is None else np.minimum(seq_lens, self.sliding_window)
        is_long = np.zeros(len(work), np.int64)
        for chunk in long_chunks:
            is_long[chunk.segment], work[chunk.segment] = 1, 0
        total = max(int(tiles @ work), 1)
        num_waves = min(max(total // (self.wave_items * _WAVE_SLOTS), 1), self.tiling.max_waves)
        splits = np.minimum(work * (num_waves * self.wave_items) // total, work // MIN_SPLIT_SLOTS)
        splits = np.minimum(np.maximum(splits, 1), MAX_SPLITS)
        # From one step of decoding to the next these seldom change, and the GPU waits while the host is here.
        if (key := (tiles.tobytes(), splits.tobytes(), is_long.tobytes())) != self._items[0]:
            self._items = key, self._list_items(tiles, splits, is_long)
        return self._items[1]

    def _list_items(self, tiles: Ints, splits: Ints, is_long: Ints) -> Ints:
        order = (is_long + (splits == 1)).argsort(kind="stable")
        self.num_short_items = int(tiles @ (splits * (1 - is_long)))
        counts = (tiles * splits)[order]
        segment = order.repeat(counts)
        items = np.full((self.num_items, common.ITEM_FIELDS.value), -1)
        used = items[: len(segment)].T
        used[common.SEGMENT.value] = segment
        used[common.SPLITS.value] = splits[segment]
        tile, used[common.SPLIT.value] = np.divmod(ranges(0 * counts, counts), used[common.SPLITS.value])
        used[common.FIRST_PAIR.value] = tile * self.tiling.pairs
        return items

    def _weighings(self, segments: SegmentBatch, records: Ints) -> Ints:
        """Makes room for the retrievals that go by attention's weights, and links their segments' records to it."""
        self.scores, self._masses, words = {}, [], [0]
        for index, rows in scoring_rows(segments).items():
            if (retrieval := segments.retrievals[index]).summary_pages:
                continue
            shape = self._num_kv_heads, retrieval.blocks.stop
            self._masses.append(masses := self._device.empty(*shape, len(rows) * self._group_size))
            self.scores[index] = scores = self._device.empty(self._num_layers, *shape)
            records[index, common.WEIGHING.value] = self.weighings.data_ptr() + 8 * len(words)
            first_row = rows.start - records[index, common.FIRST_ROW.value]
            words += [
                masses.data_ptr(),
                scores.data_ptr(),
                shape[1],
                first_row,
                len(rows),
                retrieval.reduction == "max",
                index,
            ]
            words[0] += 1
        return ints(words)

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
