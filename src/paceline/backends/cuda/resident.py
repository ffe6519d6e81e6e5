"""Keeps the device's copies of page tables and sampler state in step with the host's arrays."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.resident import write_words
from paceline.backends.resident import ResidentArray


class _DeviceCopy(NamedTuple):
    address: int
    memory: Tensor  # which the arrays that were uploaded together share


def addresses_of(device: Device, arrays: Sequence[ResidentArray]) -> list[int]:
    """Returns where each array is on the device. One upload brings those that are new, and one all the changes."""
    return addresses_and_writes(device, arrays, 0)[0]


def addresses_and_writes(
    device: Device, arrays: Sequence[ResidentArray], max_writes: int
) -> tuple[list[int], "array[int]"]:
    """Like `addresses_of`, but leaves up to `max_writes` changes to the caller: their addresses, then their values.

    Only arrays of integers ever change.
    """
    writes = array("q")
    if outdated := [one for one in arrays if one.changed or one.device_copy is None]:
        if new := dict.fromkeys([one for one in outdated if one.device_copy is None]):
            memory = device.upload(np.concatenate([one.values.ravel().view(np.int32) for one in new]))
            address = memory.data_ptr()
            for one in new:
                one.device_copy = _DeviceCopy(address, memory)
                address += one.values.nbytes
        writes.extend([one.device_copy.address + 4 * index for one in outdated for index in one.changed])
        writes.extend([one.values.item(index) for one in outdated for index in one.changed])
        for one in outdated:
            one.changed = []
        if len(writes) > 2 * max_writes:
            write_words(device.upload(np.array(writes).reshape(2, -1)))
            writes = array("q")
    return [one.device_copy.address for one in arrays], writes
