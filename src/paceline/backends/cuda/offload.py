"""Offloaded KV in the host's pinned memory, which a kernel reads and writes across the bus."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.kv import copy_memory
from paceline.errors import FileError
from paceline.utils.resources import available_memory, format_bytes

_CHUNK_BYTES = 2**28  # a power of two, since torch rounds pinned memory up to one
_SPARE_BYTES = 2**30  # of host memory that is left free, since pinned memory cannot be swapped out
_BUS_PROGRAMS = 16  # Triton programs: enough to fill the bus, and few enough to leave the GPU to the model

_Int64s = NDArray[np.int64]


class PinnedStore:
    """The KvStore of the CUDA back end. It keeps its chunks until it is closed, since pinning memory is slow."""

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
        self._chunks = []
        self.size = 0

    def read(self, offset: int, target: memoryview) -> None:
        for stored, part in self._views(offset, target):
            part[:] = stored

    def write(self, offset: int, source: memoryview) -> None:
        for stored, part in self._views(offset, source):
            stored[:] = part

    def _views(self, offset: int, data: memoryview) -> Iterator[tuple[memoryview, memoryview]]:
        self._device.synchronize()
        while data:
            stored = self._chunks[offset // _CHUNK_BYTES].numpy().data[offset % _CHUNK_BYTES :][: len(data)]
            yield stored, data[: len(stored)]
            offset, data = offset + len(stored), data[len(stored) :]

    def pieces(self, offsets: _Int64s, cache_addresses: _Int64s, size: int) -> tuple[_Int64s, _Int64s, _Int64s]:
        """Splits copies of `size` bytes where they cross from one chunk of the store into the next.

        Returns each piece's address in the store, its address in the cache, and its size.
        """
        first_sizes = np.minimum(size, _CHUNK_BYTES - offsets % _CHUNK_BYTES)
        is_split = first_sizes < size
        offsets = np.concatenate([offsets, (offsets + first_sizes)[is_split]])
        cache_addresses = np.concatenate([cache_addresses, (cache_addresses + first_sizes)[is_split]])
        chunk_addresses = np.array([chunk.data_ptr() for chunk in self._chunks], np.int64)
        store_addresses = chunk_addresses[offsets // _CHUNK_BYTES] + offsets % _CHUNK_BYTES
        return store_addresses, cache_addresses, np.concatenate([first_sizes, size - first_sizes[is_split]])


class PinnedMover:
    """The KvMover of the CUDA back end. It fetches on a side stream, so that the copies overlap with computing."""

    def __init__(self, device: Device, cache: Tensor, store: PinnedStore) -> None:
        self._device = device
        self._cache = cache
        self._store = store
        self._layer_bytes = cache.stride(0) * cache.itemsize
        self._part_bytes = cache.stride(1) * cache.itemsize  # of one layer's part of a page
        self._head_bytes = cache.stride(2) * cache.itemsize

    def fetch(self, offsets: Sequence[int], layers: Sequence[int], pages: Sequence[int]) -> Callable[[], None]:
        if not offsets:
            return lambda: None
        jobs = self._jobs(*self._store.pieces(np.array(offsets), self._addresses(layers, pages), self._part_bytes))
        return self._device.run_on_side_stream(lambda: copy_memory(jobs, _BUS_PROGRAMS), jobs)

    def store(self, page: int, offset: int) -> None:
        layers = np.arange(len(self._cache))
        offsets = offset + layers * self._part_bytes
        targets, sources, sizes = self._store.pieces(offsets, self._addresses(layers, page), self._part_bytes)
        copy_memory(self._jobs(sources, targets, sizes), _BUS_PROGRAMS)

    def gather(self, layer: int, targets: Sequence[int], layers: NDArray[np.int32], pages: NDArray[np.int32]) -> None:
        head_offsets = np.arange(len(pages))[:, None] * self._head_bytes
        sources = self._addresses(layers, pages) + head_offsets
        jobs = self._jobs(sources, self._addresses(layer, targets) + head_offsets, self._head_bytes)
        copy_memory(jobs, len(jobs))

    def _addresses(self, layers: object, pages: object) -> _Int64s:
        """Returns the address of each layer's part of each page."""
        start = self._cache.data_ptr()
        return start + np.asarray(layers, np.int64) * self._layer_bytes + np.asarray(pages, np.int64) * self._part_bytes

    def _jobs(self, sources: _Int64s, targets: _Int64s, sizes: _Int64s | int) -> Tensor:
        """Uploads the (source, target, size) triples that `copy_memory` takes."""
        return self._device.upload(np.stack(np.broadcast_arrays(sources, targets, sizes), axis=-1).reshape(-1, 3))
