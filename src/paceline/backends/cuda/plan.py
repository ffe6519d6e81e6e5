"""The CUDA back end's AttentionPlan, which launches a layer's attention kernels and collects retrievals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.cuda import cudnn
from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.attention import attend
from paceline.backends.cuda.kernels.common import query_dtype
from paceline.backends.cuda.kernels.delta_rule import DeltaNetWeights, delta_rule
from paceline.backends.cuda.kernels.kv import LayerAttention, rotate_and_write
from paceline.backends.cuda.kernels.retrieval import score_by_summaries, score_by_weights
from paceline.backends.cuda.kernels.trees import trace_ancestors
from paceline.backends.cuda.layout import Layout, LongChunk, Size, kept_rows, num_known, tile_pairs
from paceline.backends.retrieval import best_blocks
from paceline.backends.segments import SegmentBatch


@dataclass(eq=False)
class Plan:
    """One KV cache group's segments in one forward pass.

    The layout is uploaded only when a layer first attends. A pass that is replayed as a graph never does so, because
    its segments are sent to the recording's layout.
    """

    device: Device
    cache: Tensor
    segments: SegmentBatch
    num_heads: int
    sliding_window: int | None
    layout: Layout | None = None
    has_cudnn: Callable[[], bool] = lambda: False  # asked only when there is a long chunk
    kept_queries: Tensor | None = None  # those of the layout's `kept_rows`, as [layers, rows, heads, head_dim]
    unscored_layers: list[int] = field(default_factory=list)  # consecutive layers that have attended
    _long_chunks: list[LongChunk] = field(default_factory=list, init=False)
    _is_traced: bool = field(default=False, init=False)
    # The retrieved blocks that are on their way to the host: their layers, and each segment's number of columns.
    _downloads: list[tuple[range, list[int], Callable[[], NDArray[np.int32]]]] = field(default_factory=list, init=False)
    _chosen: dict[tuple[int, int], NDArray[np.int32]] = field(default_factory=dict, init=False)  # by segment and layer

    @property
    def size(self) -> Size:
        return Size.of(self.segments, self.num_heads, self.cache)

    def new_layout(self, size: Size) -> Layout:
        return Layout(self.device, self.cache, self.num_heads, self.sliding_window, size)

    def new_kept_queries(self, size: Size) -> Tensor | None:
        shape = len(self.cache), size.kept_rows, self.num_heads, self.cache.shape[5]
        return self.device.empty(*shape, dtype=query_dtype(self.cache)) if size.kept_rows else None

    def fill(self, transfers: Sequence[int] = ()) -> Layout:
        """Lays the segments out for a pass that is not recorded."""
        self._long_chunks, size = self._find_long_chunks(), self.size
        if self._long_chunks:  # The tiles are for the other segments.
            others = np.delete(self.segments.num_rows, [chunk.segment for chunk in self._long_chunks])
            mean_rows = -(-int(others.sum()) // max(len(others), 1))
            size = size._replace(tile_pairs=tile_pairs(max(mean_rows, 1), self.num_heads, self.cache))
        self.layout = self.new_layout(size)
        self.layout.send(self.segments, transfers, long_chunks=self._long_chunks)
        self.layout.lay_out()
        self.kept_queries = self.new_kept_queries(size)
        return self.layout

    def filled_layout(self) -> Layout:
        if self.layout is None:
            assert not self.segments.completion, "only the back end's runner gives a pass the tokens of the seats"
            return self.fill()
        return self.layout

    def write_kv(self, kv: Tensor, layer: int, attention: LayerAttention) -> None:
        rotate_and_write(kv, 0, self.cache, self.filled_layout(), layer, attention)

    def delta_rule(self, x: Tensor, layer: int, net: DeltaNetWeights, states: Tensor) -> Tensor:
        return delta_rule(x, self.cache, states, self.filled_layout(), layer, net)

    def attend(self, qkv: Tensor, layer: int, attention: LayerAttention) -> Tensor:
        layout = self.filled_layout()
        if not self._is_traced:
            trace_ancestors(layout)
            self._is_traced = True
        queries = rotate_and_write(qkv, self.num_heads, self.cache, layout, layer, attention)
        retrieves = (layout.size.weighs or layout.size.kept_rows > 0) and qkv.numel() > queries.numel()
        long_chunks = self._long_chunks if attention.is_causal else []
        num_items = layout.num_short_items if long_chunks else layout.num_items
        attended = attend(queries, self.cache, layout, layer, attention, num_items, retrieves and layout.size.weighs)
        for chunk in long_chunks:
            cudnn.attend(queries, self.cache, layout, chunk, layer, attention, attended)
        if retrieves:
            if layout.size.weighs:
                score_by_weights(attended.log_sums, layout, layer, self.cache.shape[2])
            if self.kept_queries is not None:
                torch.index_select(queries, 0, layout.kept_rows, out=self.kept_queries[layer])
            self.unscored_layers.append(layer)
            if self.segments.retrievals and layer == len(self.cache) - 1:
                self.choose_blocks()
        return attended.values.flatten(1)

    def choose_blocks(self) -> None:
        """Queues the retrievals of all the layers that have attended since the last call, and their download.

        This is no part of a recorded pass, so a refresh can share a graph with any other.
        """
        if not (self.unscored_layers and self.layout):
            return
        layers = range(min(self.unscored_layers), max(self.unscored_layers) + 1)
        self.unscored_layers = []
        scores = {index: of_all[layers.start : layers.stop] for index, of_all in self.layout.scores.items()}
        end = 0
        for index, rows in kept_rows(self.segments).items():
            assert self.kept_queries is not None
            queries, retrieval = self.kept_queries[:, end : (end := end + len(rows))], self.segments.retrievals[index]
            scores[index] = score_by_summaries(self.device, queries, self.cache, self.layout, index, retrieval, layers)
        best = [best_blocks(one, scores[index].flatten(0, 1)) for index, one in self.segments.retrievals.items()]
        best = [blocks.view(len(layers), -1) for blocks in best]
        wait = self.device.start_download(torch.cat(best, dim=1).int())
        self._downloads.append((layers, [blocks.shape[1] for blocks in best], wait))

    def chosen_blocks(self, segment: int, layer: int) -> NDArray[np.int32]:
        """One download has the blocks of every segment and of every layer so far."""
        self.choose_blocks()
        while self._downloads:
            layers, widths, wait = self._downloads.pop()
            parts = np.split(wait(), np.cumsum(widths[:-1], dtype=int), axis=1)
            for index, part in zip(self.segments.retrievals, parts, strict=True):
                self._chosen |= {(index, number): blocks for number, blocks in zip(layers, part, strict=True)}
        return self._chosen[segment, layer]

    def _find_long_chunks(self) -> list[LongChunk]:
        segments = self.segments
        is_long = (segments.num_rows >= cudnn.MIN_ROWS) & (segments.seq_lens >= cudnn.MIN_SLOTS)
        is_long[num_known(segments) :] = False  # Their rows are not known.
        indices = [
            i for i in np.flatnonzero(is_long & (segments.tree_sizes == 0)).tolist() if i not in segments.retrievals
        ]
        is_plain_attention = self.sliding_window is None and self.cache.shape[3] == 2
        if not (indices and is_plain_attention and self.has_cudnn()):
            return []
        ends = segments.num_rows.cumsum().tolist()
        return [
            LongChunk(i, slice(ends[i] - int(segments.num_rows[i]), ends[i]), int(segments.seq_lens[i]))
            for i in indices
        ]
