"""The CUDA back end's AttentionPlan, which launches a layer's attention kernels and collects retrievals."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.attention import attend, base2_scale
from paceline.backends.cuda.kernels.delta_rule import DeltaNetWeights, delta_rule
from paceline.backends.cuda.kernels.kv import LayerAttention, rotate_and_write
from paceline.backends.cuda.kernels.retrieval import BlockScorer, ScoringQueries
from paceline.backends.cuda.kernels.trees import trace_ancestors
from paceline.backends.cuda.layout import Layout, Size, scoring_rows
from paceline.backends.retrieval import best_blocks
from paceline.backends.segments import SegmentBatch


@dataclass(eq=False)
class Plan:
    """One KV cache group's segments in one forward pass.

    The layout is uploaded only when a layer first attends. A pass that is replayed as a graph never does so, because
    its segments are copied into the recording's layout.
    """

    device: Device
    cache: Tensor
    segments: SegmentBatch
    num_heads: int
    sliding_window: int | None
    layout: Layout | None = None
    scoring_queries: ScoringQueries | None = None
    unscored_layers: list[int] = field(default_factory=list)  # consecutive layers that have attended
    _is_traced: bool = field(default=False, init=False)
    # The retrieved blocks, as [layers, kv_heads * count] for each segment, until the host asks for them.
    _on_device: list[tuple[range, list[Tensor]]] = field(default_factory=list, init=False)
    _chosen: dict[tuple[int, int], NDArray[np.int32]] = field(default_factory=dict, init=False)  # by segment and layer

    @property
    def size(self) -> Size:
        return Size.of(self.segments, self.num_heads, self.cache)

    def new_layout(self, size: Size) -> Layout:
        return Layout(self.device, self.cache, self.num_heads, self.sliding_window, size)

    def new_scoring_queries(self, size: Size) -> ScoringQueries | None:
        if not size.scoring_rows:
            return None
        return ScoringQueries.allocate(self.device, self.cache, size.scoring_rows, self.num_heads)

    def filled_layout(self) -> Layout:
        if self.layout is None:
            self.layout = self.new_layout(self.size)
            self.layout.fill(self.segments)
            self.scoring_queries = self.new_scoring_queries(self.layout.size)
        return self.layout

    def write_kv(self, kv: Tensor, layer: int, attention: LayerAttention) -> None:
        rotate_and_write(kv, 0, self.cache, self.filled_layout(), layer, attention)

    def delta_rule(self, x: Tensor, layer: int, net: DeltaNetWeights, states: Tensor) -> Tensor:
        return delta_rule(x, self.cache, states, self._traced_layout(), layer, net)

    def attend(self, qkv: Tensor, layer: int, attention: LayerAttention) -> Tensor:
        layout = self._traced_layout()
        queries = rotate_and_write(qkv, self.num_heads, self.cache, layout, layer, attention)
        values, log_sums = attend(queries, self.cache, layout, layer, attention)
        if (kept := self.scoring_queries) and qkv.numel() > queries.numel():
            torch.index_select(queries, 0, layout.scoring_rows, out=kept.queries[layer])
            torch.index_select(log_sums, 0, layout.scoring_rows, out=kept.log_sums[layer])
            kept.scales[layer].fill_(base2_scale(attention.scale))
            self.unscored_layers.append(layer)
            if self.segments.retrievals and layer == len(self.cache) - 1:
                self.choose_blocks()
        return values.flatten(1)

    def choose_blocks(self) -> None:
        """Queues the retrievals of all the layers that have attended since the last call.

        This is no part of a recorded pass, so a refresh can share a graph with any other.
        """
        if not (self.unscored_layers and self.scoring_queries and self.layout):
            return
        layers = range(min(self.unscored_layers), max(self.unscored_layers) + 1)
        self.unscored_layers = []
        best = [
            best_blocks(
                scorer.retrieval, scorer.score(self.scoring_queries, self.cache, self.layout, layers).flatten(0, 1)
            )
            for scorer in self._scorers
        ]
        self._on_device.append((layers, [blocks.view(len(layers), -1) for blocks in best]))

    def chosen_blocks(self, segment: int, layer: int) -> NDArray[np.int32]:
        """Downloads the blocks of every segment and of every layer so far, so that the host waits once for them all."""
        self.choose_blocks()
        while self._on_device:
            layers, best = self._on_device.pop()
            downloaded = self.device.download(torch.cat(best, dim=1).int())
            parts = np.split(downloaded, np.cumsum([blocks.shape[1] for blocks in best[:-1]], dtype=int), axis=1)
            for index, part in zip(self.segments.retrievals, parts, strict=True):
                self._chosen |= {(index, number): blocks for number, blocks in zip(layers, part, strict=True)}
        return self._chosen[segment, layer]

    def _traced_layout(self) -> Layout:
        layout = self.filled_layout()
        if not self._is_traced:
            trace_ancestors(layout)
            self._is_traced = True
        return layout

    @cached_property
    def _scorers(self) -> list[BlockScorer]:
        scorers = []
        kept_rows = range(0)
        for index, rows in scoring_rows(self.segments).items():
            kept_rows = range(kept_rows.stop, kept_rows.stop + len(rows))
            scorers.append(BlockScorer(self.device, index, self.segments.retrievals[index], kept_rows))
        return scorers
