"""Keeps the device's copies of page tables and sampler state in step with the host's arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.resident import write_words
from paceline.backends.resident import ResidentArray
from paceline.backends.segments import Ints, ints


class _DeviceCopy(NamedTuple):
    address: int
    memory: Tensor  # which the arrays that were uploaded together share


def addresses_of(device: Device, arrays: Sequence[ResidentArray]) -> Ints:
    """Returns where each array is on the device. One upload brings those that are new, and one all the changes."""
    if new := dict.fromkeys([array for array in arrays if array.device_copy is None]):
        memory = device.upload(np.concatenate([array.values.ravel().view(np.int32) for array in new]))
        address = memory.data_ptr()
        for array in new:
            array.device_copy = _DeviceCopy(address, memory)
            address += array.values.nbytes
    if stale := [array for array in arrays if array.changed]:
        addresses = [array.device_copy.address + 4 * index for array in stale for index in array.changed]
        words = np.concatenate([array.values.take(array.changed).view(np.int32) for array in stale])
        write_words(device.upload(np.stack([addresses, words])))
        for array in stale:
            array.changed = []
    return ints([array.device_copy.address for array in arrays])
