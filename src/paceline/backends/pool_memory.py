"""Copies whole pages of a KV cache to and from the host's memory, for the prefix cache on disk."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from paceline.backends.handles import KvCache, States
from paceline.backends.interfaces.device import DeviceOps
from paceline.backends.protocol import Backend


class PoolMemory:
    """The `PageMemory` of one pool of a KV cache. Each tensor is of bytes, and has the pages as its first axis."""

    def __init__(self, backend: DeviceOps, tensors: Sequence[torch.Tensor]) -> None:
        self._backend = backend
        self._tensors = tensors
        self._sizes = [tensor[0].numel() for tensor in tensors]
        self.page_bytes = sum(self._sizes)

    def read_page(self, page: int) -> memoryview:
        data = memoryview(bytearray(self.page_bytes))
        for stored, part in self._parts(page, data):
            part.copy_(stored)
        return data

    def write_page(self, page: int, data: memoryview) -> None:
        for stored, part in self._parts(page, data):
            stored.copy_(part)

    def _parts(self, page: int, data: memoryview) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        self._backend.synchronize()
        parts = torch.from_numpy(np.frombuffer(data, np.uint8)).split_with_sizes(self._sizes)
        return ((one[page], part.view(one.shape[1:])) for one, part in zip(self._tensors, parts, strict=True))


def pool_memories(backend: Backend, pools: Sequence[Sequence[KvCache]], states: States | None) -> list[PoolMemory]:
    """Returns the memory of each pool of pages, and then that of the states."""
    tensors = [[backend.cache_memory(cache).transpose(0, 1) for cache in pool] for pool in pools]
    return [PoolMemory(backend, own) for own in [*tensors, [] if states is None else [backend.state_memory(states)]]]
