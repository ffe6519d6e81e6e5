"""A GPU that computes nothing, and knows when its work would end."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.modelled_gpu import layout
from benchmarks.modelled_gpu.attention import modelled_attention
from benchmarks.modelled_gpu.clock import Host
from benchmarks.modelled_gpu.constants import BUS_BYTES_PER_SECOND, CALL_SECONDS, ELEMENTWISE, ROUND_KERNELS, Gpu
from paceline.backends.cuda.device import Device, Work
from paceline.backends.cuda.kernels import sampling
from paceline.backends.cuda.layout import Layout

_WORST_PASS_BYTES = 4 * 2**30  # about three arrays of 2,048 rows of logits

Duration = float | Callable[[], float]  # A graph's attention takes a time that depends on the layout at each replay.


class ModelledDevice(Device):
    """Its memory is the host's, so layouts and page tables are really written."""

    def __init__(self, gpu: Gpu, host: Host) -> None:
        self.torch = torch.device("cpu")
        self.name = f"a modelled {gpu.name}"
        self.multiprocessors = gpu.multiprocessors
        self.shared_bytes = 228 * 2**10
        self.is_hopper = self.has_fp8 = self.has_humming = True
        self.gpu, self.host = gpu, host
        self.counts: Counter[str] = Counter()  # of the calls into the driver, and of recordings
        self.busy_seconds = 0.0
        self.seats: NDArray[Any] | None = None  # the memory of its seat table
        self._is_beside_queue = False
        self._idle_from = self._side_idle_from = 0.0
        self._recording: list[Duration] | None = None

    def launch(self, call: str, duration: Duration | None = None) -> None:
        """`call` is triton or torch. With no duration, the kernel has next to nothing to do."""
        if self._recording is None:
            self.call("launches", call)
        else:
            self.host.spend(CALL_SECONDS[call])
        self.occupy(ELEMENTWISE.latency * self.gpu.kernel_seconds if duration is None else duration)

    def launch_aside(self, seconds: float) -> Work:
        """Stands for `run_on_side_stream` with one kernel."""
        self.call("launches", "triton")
        self.call("events")
        done = self._side_idle_from = max(self._side_idle_from, self._queue_end()) + seconds

        def wait() -> None:
            self.call("events")
            self.occupy(max(done - self._queue_end(), 0.0))

        return wait

    def occupy(self, duration: Duration) -> None:
        """Adds to the device's work at no cost to the host."""
        if self._recording is not None:
            self._recording.append(duration)
        elif duration and not self._is_beside_queue:
            with self.host:
                seconds = duration() if callable(duration) else duration
                self._idle_from = self._queue_end() + seconds
                self.busy_seconds += seconds

    def free_bytes(self) -> int:
        return self.gpu.memory_bytes

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        self.call("uploads")
        self.occupy(self.gpu.kernel_seconds + values.nbytes / BUS_BYTES_PER_SECOND)
        with self.host:
            if into is None:
                return torch.from_numpy(values.copy())
            into.numpy()[:] = values
            return into

    def start_download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        self.call("downloads")
        self.occupy(self.gpu.kernel_seconds + values.nbytes / BUS_BYTES_PER_SECOND)
        done = self.host.now() if self._is_beside_queue else self._queue_end()

        def wait() -> NDArray[Any]:
            self._wait_until(done)
            with self.host:  # The engine reads each download before it queues the next of the same buffer.
                return values.numpy().copy()

        return wait

    @contextmanager
    def beside_queue(self) -> Iterator[None]:
        """The few small kernels there take less time than the host takes to launch them."""
        self.call("events")  # for changing the stream and back
        self._is_beside_queue = True
        try:
            yield
        finally:
            self._is_beside_queue = False

    def mark_time(self) -> float:
        self.call("events")
        return self._queue_end()

    def seconds_between(self, start: float, end: float) -> float:
        if end > self.host.now():
            self._wait_until(end)
        return end - start

    def synchronize(self) -> None:
        self._wait_until(self._queue_end())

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
            self.call("replays")
            self.occupy(lambda: fixed + sum(duration() for duration in varying))

        return replay

    def _queue_end(self) -> float:
        return max(self._idle_from, self.host.now())

    def _wait_until(self, moment: float) -> None:
        self.host.wait_until(moment)
        self.call("waits")

    def call(self, kind: str, launcher: str | None = None) -> None:
        """Counts a call into the driver, and spends the host's time on it."""
        assert self._recording is None, "a recording cannot reach the host"
        self.counts[kind] += 1
        self.host.spend(CALL_SECONDS[launcher or kind])


@contextmanager
def modelled_launches(devices: dict[Host, ModelledDevice]) -> Iterator[None]:
    """Turns Triton's kernels, and those of torch that the back end uses between its operations, into mere launches."""

    def launch(first: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Returns the first tensor, which has the right number of rows wherever that is looked at."""
        devices[Host._running].launch("torch")
        return first

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        device, units = devices[Host._running], ROUND_KERNELS.get(kernel.__name__)
        return lambda *arguments, **keywords: device.launch("triton", units and units * device.gpu.kernel_seconds)

    def send(own: Layout, segments: Any, *arguments: Any, long_chunks: Any = (), **keywords: Any) -> None:
        real_send(own, segments, *arguments, long_chunks=long_chunks, **keywords)
        with Host._running:
            layout.lay_out(own, segments, long_chunks, devices[Host._running].seats)

    def index_select(source: Tensor, axis: int, index: Tensor) -> Tensor:
        if source.is_floating_point():
            return launch(index)
        with Host._running:
            selected = torch.index_select(source, axis, index)
        return launch(selected)

    def cat(parts: list[Tensor], dim: int = 0) -> Tensor:
        with Host._running:
            joined = real_cat(parts, dim)
        return launch(joined)

    real_cat, real_send = torch.cat, Layout.send
    with (
        mock.patch.object(Layout, "send", send),
        mock.patch.object(torch, "cat", cat),
        modelled_attention(lambda: devices[Host._running]),
        mock.patch.object(type(sampling._edit), "__getitem__", launcher),
        mock.patch.multiple(Tensor, clone=launch, copy_=launch, index_copy_=launch, index_select=index_select),
    ):
        yield
