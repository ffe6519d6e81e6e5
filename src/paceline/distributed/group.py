"""The collectives of tensor parallelism.

The process groups are created directly, so that they do not disturb a program's own use of torch.distributed.
"""

import os
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.distributed_c10d import AllgatherOptions

from paceline.backends.handles import Activations
from paceline.backends.interfaces.device import DeviceOps
from paceline.distributed.heartbeat import DriverHeartbeat, Gloo, start_worker_heartbeat
from paceline.distributed.rank import RankInfo
from paceline.errors import ModelError, first_line
from paceline.sharding import HeadShard, Shard, TensorParallelGroup

JOIN_TIMEOUT = timedelta(minutes=10)
_NO_TIMEOUT = timedelta(days=3650)
_HEARTBEAT_WAIT_SECONDS = 5.0
_FIRST_FRAME_BYTES = 4096  # most messages fit in this, and so need only one broadcast
_LENGTH_BYTES = 8


class DistributedGroup(TensorParallelGroup):
    """A group of several processes. Activations go over NCCL on a GPU, and everything else goes over Gloo."""

    def __init__(self, store: dist.Store, rank_info: RankInfo, backend: DeviceOps) -> None:
        self.shard = Shard(rank_info.rank, rank_info.size)
        self.local_ranks = rank_info.local_size
        self._store = store
        self._rank_info = rank_info
        self._backend = backend
        self._control = self._new_gloo_group("control", rank_info.rank, rank_info.size)
        self._data = self._control
        if backend.device.type == "cuda":
            # Otherwise NCCL's monitor polls the store for ever, and delays the exit once the store is gone.
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
            options = dist.ProcessGroupNCCL.Options()
            self._data = dist.ProcessGroupNCCL(dist.PrefixStore("data", store), rank_info.rank, rank_info.size, options)
        self._sum_options = _without_timeout(dist.AllreduceOptions())
        self._min_options = _without_timeout(dist.AllreduceOptions())
        self._min_options.reduceOp = dist.ReduceOp.MIN
        self._gather_options = _without_timeout(AllgatherOptions())
        self._broadcast_options = _without_timeout(dist.BroadcastOptions())

    def all_reduce(self, x: Activations) -> Activations:
        values = self._backend.to_tensor(x)
        if values.numel():
            self._wait(self._data.allreduce([values], self._sum_options))
        return self._backend.from_tensor(values)

    def all_gather(self, x: Activations, total: int) -> Activations:
        local = self._backend.to_tensor(x)
        size = self.shard.size
        # The shards may differ in width, but the collective needs equal shapes.
        widths = [len(Shard(rank, size).part(total)) for rank in range(size)]
        parts = list(local.new_empty((size, len(local), max(widths))))
        if local.numel():
            padded = torch.nn.functional.pad(local, (0, max(widths) - local.shape[1]))
            self._wait(self._data.allgather([parts], [padded], self._gather_options))
        unpadded = [part[:, :width] for part, width in zip(parts, widths, strict=True)]
        return self._backend.from_tensor(torch.cat(unpadded, 1))

    def all_gather_blocks(self, blocks: NDArray[np.int32], heads: HeadShard) -> NDArray[np.int32]:
        num_layers, _, count = blocks.shape
        joined = np.zeros((num_layers, heads.num_tables, count), np.int32)
        joined[:, heads.tables.start : heads.tables.stop] = blocks
        self._wait(self._control.allreduce([torch.from_numpy(joined)], self._sum_options))
        return joined

    def all_reduce_min(self, value: int) -> int:
        minimum = torch.tensor([value])
        self._wait(self._control.allreduce([minimum], self._min_options))
        return int(minimum)

    def broadcast(self, message: bytes = b"") -> bytes:
        """Returns the driver's message on every rank. Workers pass no argument."""
        framed = len(message).to_bytes(_LENGTH_BYTES) + message
        first = self._broadcast_frame(framed[:_FIRST_FRAME_BYTES], _FIRST_FRAME_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES])
        rest = (
            self._broadcast_frame(framed[_FIRST_FRAME_BYTES:], end - _FIRST_FRAME_BYTES)
            if end > _FIRST_FRAME_BYTES
            else b""
        )
        return (first + rest)[_LENGTH_BYTES:end]

    def _broadcast_frame(self, part: bytes, size: int) -> bytes:
        frame = bytearray(part.ljust(size, b"\0"))
        self._wait(self._control.broadcast([torch.frombuffer(frame, dtype=torch.uint8)], self._broadcast_options))
        return bytes(frame)

    def _wait(self, work: dist.Work) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            self._wait_for_heartbeat()
            raise ModelError(f"the model's ranks lost touch ({first_line(error)}); start the model again") from error

    def _wait_for_heartbeat(self) -> None:
        """Gives the heartbeat time to report a failed collective, since it knows which rank was lost."""
        time.sleep(_HEARTBEAT_WAIT_SECONDS)

    def _new_pair(self, name: str, rank: int) -> Gloo:
        return self._new_gloo_group(name, rank, 2)

    def _new_gloo_group(self, name: str, rank: int, size: int) -> Gloo:
        gloo: Gloo = dist.ProcessGroupGloo
        store = dist.PrefixStore(name, self._store)
        if self._rank_info.by_torchrun:
            return gloo(store, rank, size, JOIN_TIMEOUT)
        # Ranks that the driver started are all on this host, so they listen only on loopback.
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = JOIN_TIMEOUT
        return gloo(store, rank, size, options)


class WorkerGroup(DistributedGroup):
    """A worker's side of the group. Its heartbeat ends the process when the group closes or loses a rank."""

    def __init__(self, store: dist.Store, rank_info: RankInfo, backend: DeviceOps) -> None:
        super().__init__(store, rank_info, backend)
        start_worker_heartbeat(rank_info, self._new_pair)


class DriverGroup(DistributedGroup):
    """The driver's side of the group.

    `on_loss` is called from a heartbeat thread with the error message when a worker is lost. `on_close` is called once,
    when the group is closed or garbage-collected.
    """

    def __init__(
        self,
        store: dist.Store,
        rank_info: RankInfo,
        backend: DeviceOps,
        *,
        on_loss: Callable[[str], None],
        on_close: Callable[[], None],
    ) -> None:
        super().__init__(store, rank_info, backend)
        self._close_reason: str | None = None
        self._heartbeat = DriverHeartbeat(store, rank_info.size, self._new_pair, on_loss)
        self._finalizer = weakref.finalize(self, _shut_down, self._heartbeat, backend, self._data, on_close)

    def check(self) -> None:
        if error := self._heartbeat.error or self._close_reason:
            raise ModelError(error)

    def close(self, reason: str = "the model's ranks have ended") -> None:
        self._close_reason = self._close_reason or reason
        self._finalizer()

    def _wait_for_heartbeat(self) -> None:
        self._heartbeat.stopped.wait(_HEARTBEAT_WAIT_SECONDS)
        self.check()


def _shut_down(heartbeat: DriverHeartbeat, backend: DeviceOps, data_group: Any, on_close: Callable[[], None]) -> None:
    heartbeat.shut_down()
    backend.drop_recordings()  # NCCL's teardown waits for every graph that holds one of its collectives.
    if backend.device.type == "cuda":
        data_group.abort()  # The workers have ended, so an orderly shutdown would wait for ever.
    on_close()


def _without_timeout(options: Any) -> Any:
    """A forward pass may take any time, so the heartbeat, not the collective, detects a lost rank."""
    options.timeout = _NO_TIMEOUT
    return options
