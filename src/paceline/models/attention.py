"""The rows of one pass and their attention, planned once and run for each layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from paceline.backends.protocol import Activations, AttentionPlan, Backend, KvCache, Rows, Segment
from paceline.backends.protocol import Attention as LayerAttention
from paceline.distributed.shard import Heads

Attend = Callable[[Activations, AttentionPlan, int, LayerAttention], Activations]


class Attention:
    def __init__(self, backend: Backend, heads: Heads, cache: KvCache, segments: Sequence[Segment]) -> None:
        self.segments = segments
        plan = backend.plan(cache, [_with_tables(one, heads.tables) for one in segments], num_heads=len(heads.queries))
        self.rows = Rows.of(segments, [plan])
        self._backend = backend
        self._kv_heads = len(heads.keys)

    def chosen_blocks(self, segment: int, layer: int) -> NDArray[np.int32]:
        """[kv_heads, count]"""
        return self._backend.chosen_blocks(self.rows.plans[0], segment, layer).reshape(self._kv_heads, -1)


def _with_tables(segment: Segment, own: range) -> Segment:
    if segment.pages.shape[1] in (1, len(own)):
        return segment
    return replace(segment, pages=np.ascontiguousarray(segment.pages[:, own.start : own.stop]))
