"""How the host calls recorded kernels: it uploads their arguments as one message, and replays their graph.

A recording fixes the addresses of its tensors. So whatever varies from call to call is in the message, by address.
"""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.cuda.device import Device, Work

Part: TypeAlias = "array[Any] | NDArray[np.int64] | NDArray[np.float64]"  # Each element has eight bytes.


class Buffer:
    """A vector on the device, of which a copy takes only the beginning."""

    def __init__(self, device: Device, capacity: int, dtype: torch.dtype = torch.int64) -> None:
        self.values = device.empty(_rounded_up(capacity), dtype=dtype)
        self._views: dict[int, Tensor] = {}

    def first(self, count: int) -> Tensor:
        """Returns that many elements, or a few more. The views are kept, since torch is slow to make one."""
        if (size := _rounded_up(count)) not in self._views:
            self._views[size] = self.values[:size]
        return self._views[size]


class Message(Buffer):
    """A buffer that kernels only read."""

    def __init__(self, device: Device, capacity: int) -> None:
        super().__init__(device, capacity)
        self._device = device
        self._sent = bytearray()

    def send(self, parts: Sequence[Part]) -> None:
        """Uploads the parts one after another, unless the buffer has them already."""
        assert {part.itemsize for part in parts} == {8}
        joined = bytearray().join([part.tobytes() for part in parts])
        count = len(joined) // 8
        joined += bytes(8 * (_rounded_up(count) - count))
        if joined != self._sent:
            self._device.upload(np.frombuffer(joined, np.int64), into=self.first(count))
            self._sent = joined


class Recordings:
    """Graphs by key. Each is recorded after its first run, which compiles its kernels."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._replays: dict[Hashable, Work] = {}

    def run(self, key: Hashable, work: Work) -> None:
        """`work` must not hold the owner of this object, or a cycle would delay freeing the graphs."""
        if replay := self._replays.get(key):
            replay()
        else:
            work()
            self._replays[key] = self._device.record(work)


def words(values: Iterable[int]) -> "array[int]":
    return array("q", values)


def bits(values: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.asarray(values, np.float64).view(np.int64)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _rounded_up(count: int) -> int:
    """There are four sizes for each power of two."""
    return count + -count % (1 << max(count.bit_length() - 3, 0))
