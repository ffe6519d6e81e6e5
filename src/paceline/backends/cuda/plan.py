"""The CUDA back end's AttentionPlan, which launches a layer's attention kernels and collects retrievals."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.attention import attend
from paceline.backends.cuda.kernels.kv import LayerAttention, rotate_and_write
from paceline.backends.cuda.kernels.retrieval import BlockScorer
from paceline.backends.cuda.layout import Layout, Size
from paceline.backends.protocol import Segment
from paceline.backends.retrieval import best_blocks


@dataclass
class _RetrievalState:
    """The progress of one segment's retrieval through the layers."""

    scorer: BlockScorer
    scores: dict[int, Tensor] = field(default_factory=dict)  # by layer, for the layers that have not chosen yet
    chosen: dict[int, NDArray[np.int32]] = field(default_factory=dict)  # by layer


@dataclass(eq=False)
class Plan:
    """One KV cache group's segments in one forward pass.

    The layout is uploaded only when a layer first attends. A pass that is replayed as a graph never does so, because
    its segments are copied into the recording's layout.
    """

    device: Device
    cache: Tensor
    segments: Sequence[Segment]
    num_heads: int
    sliding_window: int | None
    layout: Layout | None = None

    def new_layout(self, size: Size) -> Layout:
        return Layout(self.device, self.cache, self.num_heads, self.sliding_window, size)

    def attend(self, qkv: Tensor, layer: int, attention: LayerAttention) -> Tensor:
        if self.layout is None:
            self.layout = self.new_layout(Size.of(self.segments))
            self.layout.fill(self.segments)
        queries = rotate_and_write(qkv, self.cache, self.layout, layer, attention)
        values, log_sums = attend(queries, self.cache, self.layout, layer, attention.scale)
        for state in self._retrievals.values():
            state.scores[layer] = state.scorer.score(queries, log_sums, self.cache, self.layout, layer, attention.scale)
        return values.flatten(1)

    def chosen_blocks(self, segment: int, layer: int) -> NDArray[np.int32]:
        """Chooses blocks for every layer that has attended so far, so that the host waits once for them all."""
        state = self._retrievals[segment]
        if scores := state.scores:
            best = self.device.download(best_blocks(state.scorer.retrieval, torch.cat(list(scores.values()))).int())
            state.chosen |= zip(scores, best.reshape(len(scores), -1), strict=True)
            scores.clear()
        return state.chosen[layer]

    @cached_property
    def _retrievals(self) -> dict[int, _RetrievalState]:
        return {
            index: _RetrievalState(BlockScorer(self.device, index, segment, segment.retrieval))
            for index, segment in enumerate(self.segments)
            if segment.retrieval
        }
