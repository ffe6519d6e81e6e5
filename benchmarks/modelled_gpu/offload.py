"""Offloaded KV that is only a size, and a bus that knows when its copies would end."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from benchmarks.modelled_gpu import kernels
from benchmarks.modelled_gpu.constants import BUS_BYTES_PER_SECOND
from benchmarks.modelled_gpu.device import ModelledDevice


class ModelledStore:
    size = 0

    def grow(self, size: int) -> None:
        self.size = max(self.size, size)

    def shrink(self, size: int) -> None:
        self.size = min(self.size, size)

    def close(self) -> None:
        self.size = 0


class ModelledMover:
    """Each copy is an upload of its addresses, and a kernel."""

    def __init__(self, device: ModelledDevice, cache: Tensor) -> None:
        self._device = device
        self._num_layers = len(cache)
        self._part_bytes = cache[0, 0].numel() * cache.itemsize  # of one layer's part of a page

    def fetch(self, offsets: Sequence[int], layers: Sequence[int], pages: Sequence[int]) -> Callable[[], None]:
        if not offsets:
            return lambda: None
        self._device.call("uploads")
        return self._device.launch_aside(len(offsets) * self._part_bytes / BUS_BYTES_PER_SECOND)

    def store(self, page: int, offset: int) -> None:
        self._device.call("uploads")
        self._device.launch("triton", self._num_layers * self._part_bytes / BUS_BYTES_PER_SECOND)

    def gather(self, layer: int, targets: Sequence[int], layers: Any, pages: Any) -> None:
        self._device.call("uploads")
        self._device.launch(*kernels.elementwise(self._device.gpu, 2 * len(targets) * self._part_bytes))
