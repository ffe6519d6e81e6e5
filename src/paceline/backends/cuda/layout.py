"""A pass's segments, as the kernels read them."""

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
_PROGRAMS_EACH = 2  # for each multiprocessor


class Size(NamedTuple):
    """Room for a pass. Rows beyond the pass's own see nothing and write nothing."""

    rows: int
    logit_rows: int
    segments: int

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Self:
        return cls(sum(len(one.positions) for one in segments), sum(one.logit_rows for one in segments), len(segments))


@dataclass(frozen=True)
class Tiling:
    """A tile is some pairs of a row and a query head, from one segment and one KV head, which share each read of KV."""

    pairs: int
    tiles: int
    splits: int  # of the context, when the tiles alone would leave the GPU idle

    @classmethod
    def of(cls, size: Size, heads: int, cache: Tensor, multiprocessors: int) -> Self:
        kv_heads, row_bytes = cache.shape[2], cache.shape[5] * cache.element_size()
        all_pairs = size.rows * heads // kv_heads
        most = 128 if row_bytes <= 256 and all_pairs > 512 * size.segments else 64 if row_bytes <= 256 else 32
        pairs = min(common.block_of(-(-all_pairs // size.segments)), most)
        full_tiles = -(-all_pairs // pairs)
        wanted = _PROGRAMS_EACH * multiprocessors // (max(full_tiles, size.segments) * kv_heads)
        splits = min(1 << max(wanted.bit_length() - 1, 0), _MAX_SPLITS)
        return cls(pairs, full_tiles + size.segments, splits)


class Layout:
    """One buffer whose parts lie where the size alone says, so that a recorded pass can be given other segments."""

    def __init__(self, device: Device, cache: Tensor, heads: int, sliding_window: int | None, size: Size) -> None:
        self.size = size
        self.tiling = Tiling.of(size, heads, cache, device.multiprocessors)
        self._device = device
        self._sliding_window = sliding_window
        self._group, self._pages = heads // cache.shape[2], cache.shape[1]
        records = common.FIELDS.value * (size.segments + 1)
        windowed_rows = 0 if sliding_window is None else size.rows
        lengths = [size.rows, size.logit_rows, size.rows, size.rows, 2 * self.tiling.tiles, records, windowed_rows]
        # Even, since Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        self._starts = np.cumsum([0, *(length + length % 2 for length in lengths)]).tolist()
        self._buffer = device.empty(self._starts[-1], dtype=torch.int64)
        self.token_ids, self.logit_rows, self.positions, self.row_segments, self.tiles, self.records, window_starts = (
            self._buffer[start : start + length] for start, length in zip(self._starts, lengths, strict=False)
        )
        self.window_starts = None if sliding_window is None else window_starts

    def fill(self, segments: Sequence[Segment], rows: Rows | None = None) -> None:
        pieces = [piece for segment in segments for piece in (self._table(segment), _spans(segment.parents))]
        self._tables = self._device.upload(np.concatenate([piece.ravel() for piece in pieces]))
        addresses = (self._tables.data_ptr() + 4 * np.cumsum([0, *(piece.size for piece in pieces)])).tolist()
        positions: list[int] = []
        records: list[int] = []
        for index, segment in enumerate(segments):
            layers, kv_heads, width = pieces[2 * index].shape
            records += segment.seq_len, len(positions), len(segment.positions), segment.seq_len - len(segment.parents)
            records += (
                self._pages * (segment.source_layers is None),
                kv_heads * width * (layers > 1),
                width * (kv_heads > 1),
            )
            records += addresses[2 * index : 2 * index + 2]
            positions += segment.positions
        counts = [*(len(segment.positions) for segment in segments), self.size.rows - len(positions)]
        records += 0, len(positions), counts[-1], 0, 0, 0, 0, addresses[0], addresses[0]
        step = self.tiling.pairs
        tiles = [
            value
            for index, count in enumerate(counts)
            for start in range(0, count * self._group, step)
            for value in (index, start)
        ]
        tiles += [-1] * (2 * self.tiling.tiles - len(tiles))
        row_segments = np.repeat(np.arange(len(counts)), counts)
        staged = np.zeros(self._starts[-1], np.int64)
        window = self._sliding_window
        window_starts = [slot for segment in segments for slot in _window_starts(segment, window)] if window else []
        parts = (*(rows[:2] if rows else ((), ())), positions, row_segments, tiles, records, window_starts)
        for start, part in zip(self._starts, parts, strict=False):
            staged[start : start + len(part)] = part
        self._device.upload(staged, into=self._buffer)

    def _table(self, segment: Segment) -> NDArray[np.int32]:
        return segment.pages if segment.source_layers is None else segment.source_layers * self._pages + segment.pages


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


def _spans(parents: Sequence[int]) -> NDArray[np.int32]:
    """Two numbers a node say who descends from whom, where a mask would take a bit for each pair."""
    sizes = [1] * len(parents) + [0]  # the last stands for the root, whose index is -1
    for node in reversed(range(len(parents))):
        sizes[parents[node]] += sizes[node]
    spans: list[int] = []
    free = [0] * len(sizes)
    for node, parent in enumerate(parents):
        spans += free[parent], free[parent] + sizes[node]
        free[node] = free[parent] + 1
        free[parent] += sizes[node]
    return np.array(spans, dtype=np.int32)
