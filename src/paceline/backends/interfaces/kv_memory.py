"""The memory of the KV cache, of recurrent states, and of offloaded KV."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.backends.handles import (
    AttentionPlanT,
    KvCacheT,
    StatesT,
)
from paceline.backends.segments import Ints, SegmentBatch
from paceline.backends.shapes import DeltaNetShape, KvShape

if TYPE_CHECKING:
    import torch


class KvStore(Protocol):
    """The bytes that hold offloaded KV: a file when the model is on a CPU, and host memory when it is on a GPU."""

    size: int  # in bytes

    def grow(self, size: int) -> None:
        """Reserves at least `size` bytes in all. Raises FileError if there is not enough space."""

    def shrink(self, size: int) -> None:
        """Gives up the bytes beyond `size`."""

    def close(self) -> None:
        """Frees the whole store."""

    def read(self, offset: int, target: memoryview) -> None:
        """Sees every copy into the store that a `KvMover` has begun."""

    def write(self, offset: int, source: memoryview) -> None: ...


class KvMover(Protocol):
    """Copies KV between a cache and its offload store. Each copy is ordered after the work that is already queued."""

    def fetch(self, offsets: Sequence[int], layers: Sequence[int], pages: Sequence[int]) -> Callable[[], None]:
        """Starts to copy from each byte offset of the store into the given layer's part of the given page.

        Returns a function that waits for the copies. Work that is queued after it is called sees the fetched KV.
        """

    def store(self, page: int, offset: int) -> None:
        """Copies a page to the store. Its layers' parts lie one after another from `offset` on."""

    def gather(self, layer: int, targets: Sequence[int], layers: NDArray[np.int32], pages: NDArray[np.int32]) -> None:
        """Fills `layer`'s part of the `targets` pages from elsewhere in the cache.

        Each KV head has its own sources: `layers` and `pages` are [kv_heads, len(targets)].
        """


class KvMemory(Protocol[KvCacheT, AttentionPlanT, StatesT]):
    """Allocates and moves KV, and plans which of it each row of a pass attends to."""

    def page_bytes(self, shape: KvShape) -> int:
        """Returns the memory that one page takes: the keys and values of 16 tokens in all of the group's layers."""

    def state_bytes(self, shape: DeltaNetShape, num_layers: int) -> int:
        """Returns the memory that one saved state takes."""
        return 4 * num_layers * shape.num_value_heads * shape.key_dim * shape.value_dim

    def new_cache(self, shape: KvShape, pages: int) -> KvCacheT:
        """Allocates the pages of one KV cache group. Their contents are undefined until they are written."""

    def new_states(self, shape: DeltaNetShape, num_layers: int, count: int) -> StatesT:
        """Allocates `count` states in float32. Their contents are undefined until they are saved."""

    def cache_memory(self, cache: KvCacheT) -> torch.Tensor:
        """Returns a view of the cache as [layers, pages, kv_heads, bytes]. Use it only after `synchronize`."""

    def state_memory(self, states: StatesT) -> torch.Tensor:
        """Does the same for recurrent states, as [states, bytes]."""

    def new_store(self, place: str) -> KvStore:
        """Opens the store that the option kv_offload names. Raises OptionError if it does not suit this back end."""

    def new_mover(self, cache: KvCacheT, store: KvStore) -> KvMover:
        """Connects a cache to a store that came from `new_store`."""

    def plan(
        self, cache: KvCacheT, segments: SegmentBatch, *, num_heads: int, sliding_window: int | None = None
    ) -> AttentionPlanT:
        """Builds the attention metadata that all layers of one KV cache group share in a forward pass.

        With a `sliding_window` of W, a row attends only to the last W of the tokens that it would otherwise attend
        to, counting itself. In a tree the window therefore goes by depth, not by slot. A page that lies wholly behind
        the windows of all a segment's rows is never read, so its entry in the page table may be any page of the
        cache. A window cannot be combined with a segment's `retrieval` or `source_layers`.
        """

    def chosen_blocks(self, plan: AttentionPlanT, segment: int, layer: int) -> NDArray[np.int32]:
        """Returns the blocks that a segment's retrieval chose in a layer, once that layer has attended.

        The result is [kv_heads, count], flattened. Each KV head's blocks are in ascending order.
        """

    def copy_slots(self, cache: KvCacheT, sources: Ints, targets: Ints) -> None:
        """Copies KV from each source slot to its target, in every layer. A slot is page * 16 + offset.

        Both arrays are [requests, copies]. One request's copies are made in order, and a slot that is its own target
        is skipped. No two requests may touch the same slot.
        """
