"""Everything that needs a real GPU, and a stand-in for it on the CPU for Triton's interpreter."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from importlib.util import find_spec
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.utils.resources import available_memory, total_memory

Work = Callable[[], object]  # a function that queues operations on the device
_FP8_CAPABILITY = (8, 9)  # Ada
_PROGRAMS_PER_MULTIPROCESSOR = 4  # enough to keep reads in flight
_MAX_SPOILED_BYTES = 2**20  # Larger tensors are caches, whose pages are best left untouched.


class Device:
    """One GPU's memory, streams and graphs. Only downloads, measurements and `synchronize` make the host wait."""

    max_warm_up_rows = sys.maxsize
    has_libraries = True  # whether Humming, cuDNN and cuBLAS's fp8 product could run here

    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.torch = torch.device("cuda", index)
        self.name: str = properties.name
        self.multiprocessors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_multiprocessor
        self.is_hopper: bool = properties.major == 9  # the generation that tiles were tuned on
        self.has_fp8: bool = (properties.major, properties.minor) >= _FP8_CAPABILITY
        self._side_stream = torch.cuda.Stream(self.torch)  # type: ignore[no-untyped-call]
        self._reading_stream = torch.cuda.Stream(self.torch)  # type: ignore[no-untyped-call]
        # torch's shared capture stream will not do: its cuBLAS workspace is freed with any engine's graphs.
        self._recording_stream = torch.cuda.Stream(self.torch)  # type: ignore[no-untyped-call]
        self._graph_memory = torch.cuda.graph_pool_handle()
        # They are all kept, since torch refuses to record into a memory pool whose graphs have all gone.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @cached_property
    def has_humming(self) -> bool:
        return self.has_libraries and find_spec("humming") is not None

    @cached_property
    def counters(self) -> Tensor:
        """The zeros that `matmul` needs."""
        return self.empty(_PROGRAMS_PER_MULTIPROCESSOR * self.multiprocessors, dtype=torch.int32).zero_()

    def as_current(self) -> AbstractContextManager[object]:
        """Makes this the GPU of a further thread."""
        return torch.cuda.device(self.torch)

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch)[0]

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.torch)[1]

    def peak_bytes(self, work: Work) -> int:
        """Runs `work`, and returns the most memory that it took from torch's allocator.

        The device's free memory would not do, since other processes change it too.
        """
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.torch)
        reserved_bytes = torch.cuda.memory_reserved(self.torch)
        work()
        return torch.cuda.max_memory_reserved(self.torch) - reserved_bytes

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch)

    def pinned(self, size: int) -> Tensor:
        """Allocates `size` bytes of pinned host memory, which kernels can reach by its address."""
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Queues a copy of `values` into a new tensor on the device, or into `into`."""
        # A copy from memory that is not pinned would wait for all queued work.
        staged = torch.from_numpy(values).pin_memory()
        return staged.to(self.torch, non_blocking=True) if into is None else into.copy_(staged, non_blocking=True)

    def start_download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        """Queues a copy to the host, and returns a function that waits for it, and for nothing that is queued later."""
        staged = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values, non_blocking=True)
        done = torch.cuda.current_stream(self.torch).record_event()

        def wait() -> NDArray[Any]:
            done.synchronize()
            return staged.numpy()

        return wait

    def download(self, values: Tensor) -> NDArray[Any]:
        return self.start_download(values)()

    def beside_queue(self) -> AbstractContextManager[object]:
        """Uses a stream that waits for no other.

        The allocator keeps each stream's memory apart, and knows nothing of this one's reads. So whatever is queued
        inside must end in a download that is waited for, before the tensors that it reads are freed.
        """
        return torch.cuda.stream(self._reading_stream)

    def mark_time(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        return torch.cuda.current_stream(self.torch).record_event(event)

    def seconds_between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.torch).synchronize()

    def multiply(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns x @ weight.T through cuBLAS. `dtype` is that of x, or float32."""
        return torch.mm(x, weight.T) if dtype == x.dtype else torch.mm(x, weight.T, out_dtype=dtype)

    def record(self, work: Work) -> Work:
        """Captures `work` as a CUDA graph without running it, and returns a function that replays it.

        The work's kernels must have run once already. It must write its results into tensors that exist beforehand.
        """
        graph = torch.cuda.CUDAGraph()
        gc_was_enabled = gc.isenabled()
        gc.disable()  # freeing an old graph during a capture would invalidate the capture
        try:
            with torch.cuda.graph(graph, self._graph_memory, self._recording_stream, capture_error_mode="thread_local"):
                work()
        finally:
            if gc_was_enabled:
                gc.enable()
        self._graphs.append(graph)
        return graph.replay

    def drop_recordings(self) -> None:
        while self._graphs:
            self._graphs.pop().reset()

    def run_on_side_stream(self, work: Callable[[], None], reads: Tensor) -> Callable[[], None]:
        """Runs `work` on a side stream, after the work that is already queued. `reads` is kept alive for it.

        Returns a function that makes the main stream wait for the work.
        """
        self._side_stream.wait_stream(torch.cuda.current_stream(self.torch))
        reads.record_stream(self._side_stream)
        with torch.cuda.stream(self._side_stream):
            work()
            done = self._side_stream.record_event()
        return lambda: done.wait()


class InterpretedDevice(Device):
    """Stands in for a GPU in tests. It does work as late as a GPU might, so a missing wait or a stale buffer shows.

    New memory holds garbage. So does, beside the queue, every tensor that was made after the last point in the queue
    that the host has waited for.
    """

    max_warm_up_rows = 1  # Nothing is compiled, so this only tries the warm-up out.
    has_libraries = False

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.name = "interpreted, which is only for tests"
        self.multiprocessors = 4
        self.shared_bytes = 99 * 2**10
        self.is_hopper = True
        self.has_fp8 = True
        self._is_replaying = False
        self._is_beside_queue = False
        self._numbers = count()
        self._unfinished: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by their place in the queue

    def as_current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def free_bytes(self) -> int:
        return available_memory()

    def total_bytes(self) -> int:
        return total_memory()

    def peak_bytes(self, work: Work) -> int:
        return 0

    def drop_recordings(self) -> None:
        pass

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        values = super().empty(*shape, dtype=dtype)
        if values.nbytes <= _MAX_SPOILED_BYTES:
            self._unfinished[next(self._numbers)] = _spoiled(values)
        return values

    def pinned(self, size: int) -> Tensor:
        return super().empty(size, dtype=torch.uint8)

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        assert not self._is_replaying, "a recording cannot take anything from the host"
        return torch.from_numpy(values.copy()) if into is None else into.copy_(torch.from_numpy(values))

    def start_download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        assert not self._is_replaying, "a recording cannot give anything to the host"
        copied, place = values.clone(), -1 if self._is_beside_queue else next(self._numbers)

        def wait() -> NDArray[Any]:
            self._finish(place)
            return copied.numpy()

        return wait

    @contextmanager
    def beside_queue(self) -> Iterator[None]:
        hidden = [(values, values.clone()) for values in self._unfinished.values()]
        for values, _ in hidden:
            _spoiled(values)
        self._is_beside_queue = True
        try:
            yield
        finally:
            self._is_beside_queue = False
            for values, kept in hidden:
                values.copy_(kept)

    def mark_time(self) -> tuple[float, int]:
        return time.perf_counter(), next(self._numbers)

    def seconds_between(self, start: tuple[float, int], end: tuple[float, int]) -> float:
        self._finish(end[1])
        return end[0] - start[0]

    def synchronize(self) -> None:
        assert not self._is_replaying, "a recording cannot wait"
        self._unfinished.clear()

    def multiply(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return super().multiply(x.float(), weight.float(), torch.float32).to(dtype)

    def record(self, work: Work) -> Work:
        def replay() -> None:
            self._is_replaying = True
            try:
                work()
            finally:
                self._is_replaying = False

        return replay

    def run_on_side_stream(self, work: Callable[[], None], reads: Tensor) -> Callable[[], None]:
        return work

    def _finish(self, place: int) -> None:
        for number in [number for number in self._unfinished if number < place]:
            self._unfinished.pop(number, None)


def _spoiled(values: Tensor) -> Tensor:
    """Fills a tensor with NaN, or with large integers."""
    values.view(-1).view(torch.uint8).fill_(0xFF if values.is_floating_point() else 0x7F)
    return values
