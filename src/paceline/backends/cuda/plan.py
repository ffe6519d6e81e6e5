"""The attention of one pass, and what its refreshes choose."""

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
from paceline.backends.cuda.kernels.retrieval import judging_rows, score_blocks
from paceline.backends.cuda.layout import Layout, Size
from paceline.backends.protocol import Retrieval, Segment
from paceline.backends.retrieval import best_blocks


@dataclass
class _Refresh:
    asked: Retrieval
    judges: range
    summary_pages: Tensor | None
    scores: dict[int, Tensor] = field(default_factory=dict)  # by layer, until they are chosen from
    chosen: dict[int, NDArray[np.int32]] = field(default_factory=dict)


@dataclass(eq=False)
class Plan:
    """Nothing goes to the device until it is needed, since a recorded pass has a plan of its own."""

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
        for index, one in self._refreshes.items():
            one.scores[layer] = score_blocks(
                queries,
                log_sums,
                self.cache,
                self.layout,
                layer,
                index,
                one.judges,
                one.asked,
                one.summary_pages,
                attention.scale,
            )
        return values.flatten(1)

    def chosen_blocks(self, segment: int, layer: int) -> NDArray[np.int32]:
        """Chooses for all layers that have attended, so that a pass waits once."""
        refresh = self._refreshes[segment]
        if scores := refresh.scores:
            best = self.device.download(best_blocks(refresh.asked, torch.cat(list(scores.values()))).int())
            refresh.chosen |= zip(scores, best.reshape(len(scores), -1), strict=True)
            scores.clear()
        return refresh.chosen[layer]

    @cached_property
    def _refreshes(self) -> dict[int, _Refresh]:
        return {
            index: _Refresh(
                asked,
                judging_rows(segment, asked),
                self.device.upload(np.array(asked.summary_pages)) if asked.summary_pages else None,
            )
            for index, segment in enumerate(self.segments)
            if (asked := segment.retrieval)
        }
