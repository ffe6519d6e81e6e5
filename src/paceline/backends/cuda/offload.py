"""Offloaded KV in the host's pinned memory, which a kernel reads and writes across the bus."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.cuda.device import Device, Work
from paceline.backends.cuda.kernels.kv import copy_memory
from paceline.errors import FileError
from paceline.utils.resources import available_memory, format_bytes

_CHUNK_BYTES = 2**28  # a power of two, since torch rounds pinned memory up to one
_SPARE_BYTES = 2**30  # of the host, which can swap none of what is pinned
_BUS_PROGRAMS = 16  # enough to fill the bus, and few enough to leave the GPU to the layer beside them

_Numbers = NDArray[np.int64]


class PinnedStore:
    """It keeps what it has pinned until it is closed, since pinning is slow."""

    def __init__(self, device: Device) -> None:
        self.size = 0
        self._device = device
        self._chunks: list[Tensor] = []

    def grow(self, size: int) -> None:
        missing = -(-size // _CHUNK_BYTES) - len(self._chunks)
        if missing > 0 and missing * _CHUNK_BYTES > available_memory() - _SPARE_BYTES:
            raise FileError(
                f"the host has no memory for {format_bytes(size)} of offloaded KV; free some, or send a shorter prompt"
            )
        self._chunks += [self._device.pinned(_CHUNK_BYTES) for _ in range(missing)]
        self.size = max(self.size, size)

    def shrink(self, size: int) -> None:
        self.size = min(self.size, size)

    def close(self) -> None:
        self._device.synchronize()
        self._chunks, self.size = [], 0

    def pieces(self, offsets: _Numbers, partners: _Numbers, size: int) -> tuple[_Numbers, _Numbers, _Numbers]:
        """Cuts runs of `size` bytes where they leave a chunk: the addresses here, those of the partners, and sizes."""
        first = np.minimum(size, _CHUNK_BYTES - offsets % _CHUNK_BYTES)
        cut = first < size
        offsets, partners = (np.concatenate([one, (one + first)[cut]]) for one in (offsets, partners))
        starts = np.array([chunk.data_ptr() for chunk in self._chunks], np.int64)
        addresses = starts[offsets // _CHUNK_BYTES] + offsets % _CHUNK_BYTES
        return addresses, partners, np.concatenate([first, size - first[cut]])


class PinnedMover:
    def __init__(self, device: Device, cache: Tensor, store: PinnedStore) -> None:
        self._device = device
        self._cache = cache
        self._store = store
        self._layer_bytes, self._part_bytes, self._head_bytes = (
            cache.stride(axis) * cache.itemsize for axis in range(3)
        )

    def fetch(self, offsets: Sequence[int], layers: Sequence[int], pages: Sequence[int]) -> Work:
        if not offsets:
            return lambda: None
        jobs = self._jobs(*self._store.pieces(np.array(offsets), self._parts(layers, pages), self._part_bytes))
        return self._device.beside(lambda: copy_memory(jobs, _BUS_PROGRAMS), jobs)

    def store(self, page: int, offset: int) -> None:
        layers = np.arange(len(self._cache))
        offsets = offset + layers * self._part_bytes
        targets, sources, sizes = self._store.pieces(offsets, self._parts(layers, page), self._part_bytes)
        copy_memory(self._jobs(sources, targets, sizes), _BUS_PROGRAMS)

    def gather(self, layer: int, targets: Sequence[int], layers: NDArray[np.int32], pages: NDArray[np.int32]) -> None:
        heads = np.arange(len(pages))[:, None] * self._head_bytes
        jobs = self._jobs(self._parts(layers, pages) + heads, self._parts(layer, targets) + heads, self._head_bytes)
        copy_memory(jobs, len(jobs))

    def _parts(self, layers: object, pages: object) -> _Numbers:
        start = self._cache.data_ptr()
        return start + np.asarray(layers, np.int64) * self._layer_bytes + np.asarray(pages, np.int64) * self._part_bytes

    def _jobs(self, sources: _Numbers, targets: _Numbers, sizes: _Numbers | int) -> Tensor:
        return self._device.upload(np.stack(np.broadcast_arrays(sources, targets, sizes), axis=-1).reshape(-1, 3))
