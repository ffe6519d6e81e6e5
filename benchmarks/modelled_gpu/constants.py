"""Every constant of the model. They describe one H100 and its host, and `compare` shows how well."""

import math
from typing import NamedTuple

# The host. Its calls were timed one by one.
PROBE_SECONDS = 48.5e-6  # for `clock.probe`
# By the probe alone the engine's Python would be too fast, perhaps because only the probe stays in the CPU's caches.
# This factor is fitted to the host's time in `measured.HEAD_ROUND`.
ENGINE_SLOWDOWN = 1.7
CALL_SECONDS = {
    "triton": 25e-6,
    "torch": 9e-6,
    "uploads": 17e-6,
    "downloads": 31e-6,
    "events": 9e-6,
    "waits": 9e-6,
    "replays": 6e-6,
}


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    bytes_per_second: float  # the data sheet's, of which each kernel reaches a share
    flops: float = 989e12  # likewise, in bfloat16
    kernel_seconds: float = 1.3e-6  # the least that a kernel takes in a graph
    multiprocessors: int = 132


H100 = Gpu("H100", 79 * 2**30, 3.35e12)
H200 = Gpu("H200", 139 * 2**30, 4.8e12)  # It was not measured. It has the H100's cores, so it borrows their shares.
BUS_BYTES_PER_SECOND = 50e9  # from the host's pinned memory, over 16 lanes of PCIe 5


class Kernel(NamedTuple):
    """How near a kernel comes to the GPU's limits."""

    latency: float  # for starting and draining, in units of `Gpu.kernel_seconds`
    bandwidth_share: float
    flops_share: float = 1.0


class Tile(NamedTuple):
    """A product's launch settings. A tile takes as long however few of its rows are used."""

    max_rows: float  # of the products that use it
    rows: int
    outputs: int
    kernel: Kernel


class Product(NamedTuple):
    tiles: tuple[Tile, ...]
    call: str = "triton"
    max_splits: int = 8  # along the inputs, if the tiles alone would not fill the GPU. Another kernel sums the parts.
    quantizes_inputs: bool = False


def _triton_tiles(latency: float, bandwidth_share: float, *flops_shares: float) -> tuple[Tile, ...]:
    sizes = (16, 16, 32), (128, 64, 64), (math.inf, 128, 128)
    return tuple(
        Tile(*size, Kernel(latency, bandwidth_share, share)) for size, share in zip(sizes, flops_shares, strict=True)
    )


# The shares and latencies below are a least-squares fit to the kernels and the passes in measured.py.
ELEMENTWISE = Kernel(1.4, 0.65)
ATTENTION = {64: Kernel(9.5, 0.81, 0.26), 128: Kernel(9.5, 0.81, 0.35)}  # by a tile's most pairs of a row and a head
MERGE_SECONDS_PER_PAIR = 6.6e-9
SCORING = Kernel(1, 0.3)  # A refresh at 60K reads 3.9 GB of keys in 3.9 ms.
_K_QUANTS = Product(_triton_tiles(11.6, 0.8, 0.03, 0.134, 0.155))  # Unpacking sets their speed, whatever their bits.
PRODUCTS = {
    "bfloat16": Product((Tile(math.inf, 16, 32, Kernel(4.5, 0.89, 0.79)),), call="torch", max_splits=1),
    "fp8": Product(_triton_tiles(5.4, 0.85, 0.9, 0.9, 0.85), quantizes_inputs=True),
    "int8": Product(_triton_tiles(3.6, 0.81, 0.2, 0.2, 0.276)),
    "q4_k": _K_QUANTS,
    "q5_k": _K_QUANTS,
    "q6_k": _K_QUANTS,
}
