"""The attention metadata of a forward pass, in the form that the Triton kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels import common
from paceline.backends.protocol import Rows, Segment

_MAX_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 2


class Size(NamedTuple):
    """The capacity of a layout. Rows beyond a batch's are padding, which attends to nothing and writes no KV."""

    rows: int
    logit_rows: int
    segments: int

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Self:
        """Returns the size that holds these segments with no padding."""
        rows = sum(len(segment.positions) for segment in segments)
        return cls(rows, sum(segment.logit_rows for segment in segments), len(segments))


@dataclass(frozen=True)
class Tiling:
    """How the attention kernel's work is divided among Triton programs.

    A pair is one query head of one row. A tile holds pairs of one segment and one KV head, which share each read of KV.
    """

    pairs: int  # in a tile
    tiles: int  # for each KV head: enough for any batch of the size
    splits: int  # of the context, as in flash-decoding, when the tiles alone would leave the GPU idle

    @classmethod
    def of(cls, size: Size, num_heads: int, cache: Tensor, multiprocessors: int) -> Self:
        num_kv_heads = cache.shape[2]
        head_bytes = cache.shape[5] * cache.element_size()
        num_pairs = size.rows * num_heads // num_kv_heads
        if head_bytes > 256:
            max_pairs = 32
        elif num_pairs > 512 * size.segments:
            max_pairs = 128
        else:
            max_pairs = 64
        pairs = min(common.block_of(-(-num_pairs // size.segments)), max_pairs)
        full_tiles = -(-num_pairs // pairs)
        num_programs = max(full_tiles, size.segments) * num_kv_heads
        useful_splits = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // num_programs
        splits = min(1 << max(useful_splits.bit_length() - 1, 0), _MAX_SPLITS)
        return cls(pairs, full_tiles + size.segments, splits)


class Layout:
    """A batch's metadata for one KV cache group, in one buffer on the device.

    The place of each array depends only on the size, so a recorded pass can be refilled with other segments.
    """

    def __init__(self, device: Device, cache: Tensor, num_heads: int, sliding_window: int | None, size: Size) -> None:
        self.size = size
        self.tiling = Tiling.of(size, num_heads, cache, device.multiprocessors)
        self._device = device
        self._sliding_window = sliding_window
        self._group_size = num_heads // cache.shape[2]
        self._num_pages = cache.shape[1]
        lengths = {
            "token_ids": size.rows,
            "logit_rows": size.logit_rows,
            "positions": size.rows,
            "row_segments": size.rows,  # the segment of each row
            "window_starts": 0 if sliding_window is None else size.rows,
            "tiles": 2 * self.tiling.tiles,  # the segment and first pair of each tile
            "records": common.FIELDS.value * (size.segments + 1),  # the padding rows are one more segment
        }
        self._starts: dict[str, int] = {}
        end = 0
        for name, length in lengths.items():
            self._starts[name] = end
            end += length + length % 2  # Triton would recompile a kernel for a pointer that is not 16-byte aligned
        self._buffer = device.empty(end, dtype=torch.int64)
        arrays = {name: self._buffer[start : start + lengths[name]] for name, start in self._starts.items()}
        self.token_ids = arrays["token_ids"]
        self.logit_rows = arrays["logit_rows"]
        self.positions = arrays["positions"]
        self.row_segments = arrays["row_segments"]
        self.window_starts = None if sliding_window is None else arrays["window_starts"]
        self.tiles = arrays["tiles"]
        self.records = arrays["records"]

    def fill(self, segments: Sequence[Segment], rows: Rows | None = None) -> None:
        """Uploads the segments. A recorded pass also gives `rows`, for its token ids and logit rows."""
        positions = [position for segment in segments for position in segment.positions]
        row_counts = [*(len(segment.positions) for segment in segments), self.size.rows - len(positions)]
        arrays: dict[str, Sequence[int] | NDArray[np.int64]] = {
            "positions": positions,
            "row_segments": np.repeat(np.arange(len(row_counts)), row_counts),
            "tiles": self._tiles(row_counts),
            "records": self._upload_tables(segments),
        }
        if window := self._sliding_window:
            arrays["window_starts"] = [slot for segment in segments for slot in _window_starts(segment, window)]
        if rows is not None:
            arrays["token_ids"] = rows.token_ids
            arrays["logit_rows"] = rows.logit_rows
        staged = np.zeros(len(self._buffer), np.int64)
        for name, values in arrays.items():
            start = self._starts[name]
            staged[start : start + len(values)] = values
        self._device.upload(staged, into=self._buffer)

    def _tiles(self, row_counts: Sequence[int]) -> list[int]:
        tiles: list[int] = []
        for index, count in enumerate(row_counts):
            for first_pair in range(0, count * self._group_size, self.tiling.pairs):
                tiles += index, first_pair
        return tiles + [-1] * (2 * self.tiling.tiles - len(tiles))

    def _upload_tables(self, segments: Sequence[Segment]) -> list[int]:
        """Uploads the page tables and tree spans. Returns the records that point to them; see kernels/common.py."""
        pieces = [piece for segment in segments for piece in (self._table(segment), _subtree_spans(segment.parents))]
        # The records hold only addresses, so this attribute is what keeps the memory alive.
        self._tables = self._device.upload(np.concatenate([piece.ravel() for piece in pieces]))
        addresses = (self._tables.data_ptr() + 4 * np.cumsum([0, *(piece.size for piece in pieces)])).tolist()
        records: list[int] = []
        first_row = 0
        for index, segment in enumerate(segments):
            num_layers, num_kv_heads, width = pieces[2 * index].shape
            records += (
                segment.seq_len,
                first_row,
                len(segment.positions),
                segment.seq_len - len(segment.parents),
                self._num_pages if segment.source_layers is None else 0,
                num_kv_heads * width if num_layers > 1 else 0,
                width if num_kv_heads > 1 else 0,
                addresses[2 * index],
                addresses[2 * index + 1],
            )
            first_row += len(segment.positions)
        padding = 0, first_row, self.size.rows - first_row, 0, 0, 0, 0, addresses[0], addresses[0]
        return [*records, *padding]

    def _table(self, segment: Segment) -> NDArray[np.int32]:
        if segment.source_layers is None:
            return segment.pages
        return segment.source_layers * self._num_pages + segment.pages


def _window_starts(segment: Segment, window: int) -> list[int]:
    """Returns the first slot in each row's sliding window. What a row sees rises in slot, so this bound is enough."""
    tree_start = segment.seq_len - len(segment.parents)
    starts = []
    for slot in range(segment.seq_len - len(segment.positions), segment.seq_len):
        steps_back = window - 1
        while steps_back and slot >= tree_start:
            slot = tree_start + segment.parents[slot - tree_start]
            steps_back -= 1
        starts.append(max(slot - steps_back, 0))
    return starts


def _subtree_spans(parents: Sequence[int]) -> NDArray[np.int32]:
    """Returns, for each node, the start and end of its subtree in a depth-first numbering.

    A node descends from another if its start lies in the other's span. This takes two numbers for each node, where a
    mask would take a bit for each pair of nodes.
    """
    sizes = [1] * len(parents) + [0]  # the last stands for the root, whose index is -1
    for node in reversed(range(len(parents))):
        sizes[parents[node]] += sizes[node]
    spans: list[int] = []
    next_index = [0] * len(sizes)
    for node, parent in enumerate(parents):
        spans += next_index[parent], next_index[parent] + sizes[node]
        next_index[node] = next_index[parent] + 1
        next_index[parent] += sizes[node]
    return np.array(spans, dtype=np.int32)
