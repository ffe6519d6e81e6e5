"""Moves KV between a cache in the host's memory and the offload file."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from paceline.backends.kv_file import KvFile


class FileMover:
    """The KvMover of the host back ends. A thread fetches, so that reading the file overlaps with computing."""

    def __init__(self, memory: NDArray[np.uint8], file: KvFile, synchronize: Callable[[], None]) -> None:
        self._memory = memory  # [layers, pages, kv_heads, bytes]
        self._file = file
        self._synchronize = synchronize
        self._reader = ThreadPoolExecutor(1, "paceline-offload")

    def fetch(self, offsets: Sequence[int], layers: Sequence[int], pages: Sequence[int]) -> Callable[[], None]:
        def read() -> None:
            self._file.read_ahead(offsets, self._memory[0, 0].nbytes)
            for offset, layer, page in zip(offsets, layers, pages, strict=True):
                self._file.read(offset, self._memory[layer, page].data)

        self._synchronize()
        return self._reader.submit(read).result

    def store(self, page: int, offset: int) -> None:
        self._synchronize()
        self._file.write(offset, np.ascontiguousarray(self._memory[:, page]).data)

    def gather(self, layer: int, targets: Sequence[int], layers: NDArray[np.int32], pages: NDArray[np.int32]) -> None:
        self._synchronize()
        heads = np.arange(len(pages))[:, None]
        self._memory[layer, targets, heads] = self._memory[layers, pages, heads]
