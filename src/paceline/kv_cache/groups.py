"""The KV cache's memory. Layers with the same spec form a group, which has one tensor and one attention plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.backends.growth import AttentionGroup
from paceline.backends.protocol import Backend, KvMover, KvShape, KvStore, Rows
from paceline.backends.segments import Ints, PageTable, SegmentBatch
from paceline.distributed.shard import HeadShard, Shard


@dataclass(frozen=True, kw_only=True)
class KvSpec:
    """All about a layer that its cache and its attention plan depend on. Rope and the softmax scale are not."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_window: int | None


@dataclass(frozen=True, kw_only=True)
class KvCacheGroup:
    spec: KvSpec
    heads: HeadShard
    shape: KvShape  # of this rank's tensor


class LayerPlace(NamedTuple):
    """Where a layer's KV is: its group, and its index among the group's layers."""

    group: int
    layer: int


class KvCacheLayout:
    """Gathers a model's layers into groups. It allocates nothing, so the memory plan can use it."""

    def __init__(self, layer_specs: Sequence[KvSpec], kv_format: str, shard: Shard) -> None:
        self.format = kv_format
        self.is_sharded = shard.size > 1
        group_numbers = {spec: number for number, spec in enumerate(dict.fromkeys(layer_specs))}
        sizes = dict.fromkeys(group_numbers, 0)
        self.places: list[LayerPlace] = []
        for spec in layer_specs:
            self.places.append(LayerPlace(group_numbers[spec], sizes[spec]))
            sizes[spec] += 1
        self.groups: list[KvCacheGroup] = []
        for spec, num_layers in sizes.items():
            heads = shard.heads(spec.num_heads, spec.num_kv_heads)
            shape = KvShape(num_layers, len(heads.keys), spec.head_dim, kv_format)
            self.groups.append(KvCacheGroup(spec=spec, heads=heads, shape=shape))

    @property
    def num_layers(self) -> int:
        return len(self.places)

    @property
    def is_uniform(self) -> bool:
        """Whether all layers are one group with no sliding window, which partial verification and offloading need."""
        return len(self.groups) == 1 and self.groups[0].spec.sliding_window is None

    def page_bytes(self, backend: Backend) -> int:
        """The bytes that one page takes on this rank, in all groups together."""
        return sum(backend.page_bytes(group.shape) for group in self.groups)


class PagedKvCache:
    """The tensors of all groups on one back end. A page number means the same 16 tokens in each of them."""

    def __init__(self, backend: Backend, layout: KvCacheLayout, num_pages: int) -> None:
        self.layout = layout
        self.page_bytes = layout.page_bytes(backend)
        self._backend = backend
        self.tensors = [backend.new_cache(group.shape, num_pages) for group in layout.groups]

    @property
    def attention_groups(self) -> list[AttentionGroup]:
        groups = zip(self.tensors, self.layout.groups, strict=True)
        return [AttentionGroup(tensor, len(group.heads.queries), group.spec.sliding_window) for tensor, group in groups]

    def plan(self, segments: SegmentBatch) -> Rows:
        """Prepares a forward pass over `segments`, with an attention plan for each group."""
        plans = [
            self._backend.plan(
                tensor,
                _with_local_tables(segments, group.heads) if self.layout.is_sharded else segments,
                num_heads=len(group.heads.queries),
                sliding_window=group.spec.sliding_window,
            )
            for tensor, group in zip(self.tensors, self.layout.groups, strict=True)
        ]
        return Rows(segments.token_ids, segments.logit_rows, plans)

    def retrieved_blocks(self, rows: Rows, segment: int, layer: int) -> NDArray[np.int32]:
        """The blocks that a segment's retrieval chose in a layer, as [this rank's KV heads, count]."""
        place = self.layout.places[layer]
        blocks = self._backend.chosen_blocks(rows.plans[place.group], segment, place.layer)
        return blocks.reshape(self.layout.groups[place.group].shape.num_kv_heads, -1)

    def copy_slots(self, sources: Ints, targets: Ints) -> None:
        for tensor in self.tensors:
            self._backend.copy_slots(tensor, sources, targets)

    def new_mover(self, store: KvStore) -> KvMover:
        """Connects a uniform cache to an offload store."""
        (tensor,) = self.tensors
        return self._backend.new_mover(tensor, store)


def _with_local_tables(segments: SegmentBatch, heads: HeadShard) -> SegmentBatch:
    """Keeps only this rank's page tables, where a segment has one for each KV head."""
    local = slice(heads.tables.start, heads.tables.stop)
    tables = [
        table if table.values.shape[1] in (1, len(heads.tables)) else PageTable(table.values[:, local])
        for table in segments.tables
    ]
    return replace(segments, tables=tables)
