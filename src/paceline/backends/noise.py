"""Keyed Gumbel noise: a pure function of (seed, position, token id), which every back end reproduces.

Changing it changes the text of every seeded request, and a remote drafter must use the same noise as its target.
"""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1


def seed_key(seed: int) -> int:
    """Returns the part of `noise_key` that depends on the seed alone. The kernels compute the rest."""
    return _split_mix(seed)


def noise_key(seed: int, position: int) -> int:
    """Returns the 64-bit key of the noise for the token at `position` of a request."""
    return _split_mix(seed_key(seed) + position)


def gumbel_noise(key: int, vocab_size: int, noise_ids: NDArray[np.int32] | None = None) -> NDArray[np.float64]:
    """Returns the noise of every token id. The C++ and Triton samplers compute the same values."""
    tokens = np.arange(vocab_size, dtype=np.uint32) if noise_ids is None else noise_ids[:vocab_size].view(np.uint32)
    bits = _mix(_mix(tokens ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    noise: NDArray[np.float64] = -np.log(-np.log((bits + 0.5) / 2**32))
    return noise


def _split_mix(x: int) -> int:
    """The SplitMix64 hash."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The lowbias32 hash. It uses only 32-bit operations, so it is cheap in any kernel language."""
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x7FEB352D)
    x = (x ^ x >> np.uint32(15)) * np.uint32(0x846CA68B)
    return x ^ x >> np.uint32(16)
