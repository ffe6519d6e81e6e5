"""Arrays that the host writes and that a device keeps a copy of, such as page tables."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray


class ResidentArray:
    """An array of four-byte elements that lasts for many passes and changes little between them.

    A back end in host memory reads `values` in place. One with memory of its own uploads the array when it first meets
    it, and after that only the elements that have changed.
    """

    __slots__ = "changed", "device_copy", "values"

    def __init__(self, values: NDArray[Any]) -> None:
        self.replace(values)

    def replace(self, values: NDArray[Any]) -> None:
        self.values = values
        self.device_copy: Any = None  # the back end's
        self.changed: list[int] = []  # the flat indices at which the device's copy is stale; the back end clears it

    def mark_changed(self, flat_indices: Iterable[int]) -> None:
        if self.device_copy is not None:
            self.changed += flat_indices
