"""A GPU that computes nothing, and knows when its work would end."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.modelled_gpu.clock import Host
from paceline.backends.cuda.device import Device, Work
from paceline.backends.cuda.kernels import sampling
from paceline.backends.cuda.plan import Plan

# The host's time for each call into the driver. None of the constants here has been calibrated on a real GPU.
_CALL_SECONDS = {"uploads": 20e-6, "launches": 20e-6, "downloads": 20e-6, "replays": 30e-6, "waits": 15e-6}
_WORST_PASS_BYTES = 4 * 2**30  # about three arrays of 2,048 rows of logits
_KNEE = 4  # The smooth maximum of two times is their norm of this order.


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    bytes_per_second: float
    flops: float = 650e12
    layer_seconds: float = 22e-6  # for starting a layer's kernels, and for the small ones among them

    def seconds(self, num_bytes: float, num_flops: float) -> float:
        return ((num_bytes / self.bytes_per_second) ** _KNEE + (num_flops / self.flops) ** _KNEE) ** (1 / _KNEE)


H100 = Gpu("H100", 79 * 2**30, 2.75e12)
H200 = Gpu("H200", 139 * 2**30, 3.9e12)

Duration = float | Callable[[], float]  # A graph's attention takes a time that depends on the layout at each replay.


class ModelledDevice(Device):
    """Its memory is the host's, so layouts and page tables are really written."""

    def __init__(self, gpu: Gpu, host: Host) -> None:
        self.torch = torch.device("cpu")
        self.name = f"a modelled {gpu.name}"
        self.multiprocessors = 132
        self.shared_bytes = 228 * 2**10
        self.gpu, self.host = gpu, host
        self.counts: Counter[str] = Counter()  # of the keys of _CALL_SECONDS, and of recordings
        self.busy_seconds = 0.0
        self._idle_from = 0.0
        self._recording: list[Duration] | None = None

    def launch(self, duration: Duration = 0.0) -> None:
        if self._recording is not None:
            self._recording.append(duration)
        else:
            self._call("launches")
            self.occupy(duration)

    def occupy(self, duration: Duration) -> None:
        """Adds to the device's work at no cost to the host."""
        if self._recording is not None:
            self._recording.append(duration)
        elif duration:
            with self.host:
                seconds = duration() if callable(duration) else duration
                self._idle_from = self.mark_time() + seconds
                self.busy_seconds += seconds

    def free_bytes(self) -> int:
        return self.gpu.memory_bytes

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        self._call("uploads")
        with self.host:
            if into is None:
                return torch.from_numpy(values.copy())
            into.numpy()[:] = values
            return into

    def start_download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        self._call("downloads")
        done = self.mark_time()

        def wait() -> NDArray[Any]:
            self._wait_until(done)
            return values.numpy()

        return wait

    def mark_time(self) -> float:
        return max(self._idle_from, self.host.now())

    def seconds_between(self, start: float, end: float) -> float:
        if end > self.host.now():
            self._wait_until(end)
        return end - start

    def synchronize(self) -> None:
        self._wait_until(self.mark_time())

    def peak_bytes(self, work: Work) -> int:
        work()
        return _WORST_PASS_BYTES

    def drop_recordings(self) -> None:
        pass

    def record(self, work: Work) -> Work:
        self.counts["recordings"] += 1
        durations = self._recording = []
        try:
            work()
        finally:
            self._recording = None
        fixed = sum(duration for duration in durations if not callable(duration))
        varying = list(filter(callable, durations))

        def replay() -> None:
            self._call("replays")
            self.occupy(lambda: fixed + sum(duration() for duration in varying))

        return replay

    def _wait_until(self, moment: float) -> None:
        self.host.wait_until(moment)
        self._call("waits")

    def _call(self, kind: str) -> None:
        assert self._recording is None, "a recording cannot reach the host"
        self.counts[kind] += 1
        self.host.spend(_CALL_SECONDS[kind])


@contextmanager
def modelled_launches(devices: dict[Host, ModelledDevice]) -> Iterator[None]:
    """Turns Triton's kernels, and those of torch that the back end uses between its operations, into mere launches."""

    def launch(first: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Returns the first tensor, which has the right number of rows wherever that is looked at."""
        devices[Host._running].launch()
        return first

    def launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
        return launch

    def choose_blocks(plan: Plan) -> None:
        """`ModelledBackend.chosen_blocks` stands for this work."""

    def index_select(source: Tensor, axis: int, index: Tensor) -> Tensor:
        return launch(index)

    def cat(parts: list[Tensor], dim: int = 0) -> Tensor:
        with Host._running:
            joined = real_cat(parts, dim)
        return launch(joined)

    real_cat = torch.cat
    with (
        mock.patch.object(torch, "cat", cat),
        mock.patch.object(Plan, "choose_blocks", choose_blocks),
        mock.patch.object(type(sampling._edit), "__getitem__", launcher),
        mock.patch.multiple(Tensor, clone=launch, copy_=launch, index_copy_=launch, index_select=index_select),
    ):
        yield
