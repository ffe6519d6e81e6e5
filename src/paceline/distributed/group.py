"""The ranks' collectives. The groups are made directly, so a program's own torch.distributed is left alone."""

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

from paceline.backends.protocol import Activations, Backend
from paceline.distributed.heartbeat import DriverHeartbeat, Gloo, start_worker_heartbeat
from paceline.distributed.rank import RankInfo
from paceline.distributed.shard import Shard, TensorParallelGroup
from paceline.errors import ModelError, first_line
from paceline.models.config import ModelConfig

JOIN_TIME = timedelta(minutes=10)
_FOREVER = timedelta(days=3650)
_VERDICT_SECONDS = 5.0
_FIRST_FRAME = 4096  # bytes; most commands then need no second broadcast
_LENGTH_BYTES = 8


class DistributedGroup(TensorParallelGroup):
    def __init__(self, store: dist.Store, rank_info: RankInfo, backend: Backend) -> None:
        self.shard, self.local_ranks = Shard(rank_info.rank, rank_info.size), rank_info.local_size
        self._store, self._rank_info, self._backend = store, rank_info, backend
        self._control = self._gloo("control", rank_info.rank, rank_info.size)
        self._data = self._control
        if backend.device.type == "cuda":
            # Or NCCL's monitor polls the store for ever, and holds up the exit once the store is gone.
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
            options = dist.ProcessGroupNCCL.Options()
            self._data = dist.ProcessGroupNCCL(dist.PrefixStore("data", store), rank_info.rank, rank_info.size, options)
        self._sum, self._min = _patient(dist.AllreduceOptions()), _patient(dist.AllreduceOptions())
        self._min.reduceOp = dist.ReduceOp.MIN
        self._gather, self._from_first = _patient(AllgatherOptions()), _patient(dist.BroadcastOptions())

    def all_reduce(self, x: Activations) -> Activations:
        values = self._backend.to_tensor(x)
        if values.numel():
            self._wait(self._data.allreduce([values], self._sum))
        return self._backend.from_tensor(values)

    def all_gather(self, x: Activations, total: int) -> Activations:
        own, size = self._backend.to_tensor(x), self.shard.size
        widths = [len(Shard(rank, size).part(total)) for rank in range(size)]
        parts = list(own.new_empty((size, len(own), max(widths))))
        if own.numel():
            padded = torch.nn.functional.pad(own, (0, max(widths) - own.shape[1]))
            self._wait(self._data.allgather([parts], [padded], self._gather))
        return self._backend.from_tensor(
            torch.cat([one[:, :width] for one, width in zip(parts, widths, strict=True)], 1)
        )

    def all_gather_blocks(self, own: NDArray[np.int32], config: ModelConfig) -> NDArray[np.int32]:
        tables = self.shard.heads(config).tables
        joined = np.zeros((len(own), max(config.kv_heads, self.shard.size), own.shape[2]), np.int32)
        joined[:, tables.start : tables.stop] = own
        self._wait(self._control.allreduce([torch.from_numpy(joined)], self._sum))
        return joined

    def all_reduce_min(self, value: int) -> int:
        found = torch.tensor([value])
        self._wait(self._control.allreduce([found], self._min))
        return int(found)

    def broadcast(self, message: bytes = b"") -> bytes:
        """Rank 0's message."""
        framed = len(message).to_bytes(_LENGTH_BYTES) + message
        first = self._share(framed[:_FIRST_FRAME], _FIRST_FRAME)
        end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES])
        rest = self._share(framed[_FIRST_FRAME:], end - _FIRST_FRAME) if end > _FIRST_FRAME else b""
        return (first + rest)[_LENGTH_BYTES:end]

    def _share(self, part: bytes, size: int) -> bytes:
        frame = bytearray(part.ljust(size, b"\0"))
        self._wait(self._control.broadcast([torch.frombuffer(frame, dtype=torch.uint8)], self._from_first))
        return bytes(frame)

    def _wait(self, work: dist.Work) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            self._await_verdict()
            raise ModelError(f"the model's ranks lost touch ({first_line(error)}); start the model again") from error

    def _await_verdict(self) -> None:
        """The pulse knows better what went wrong."""
        time.sleep(_VERDICT_SECONDS)

    def _new_pair(self, name: str, rank: int) -> Gloo:
        return self._gloo(name, rank, 2)

    def _gloo(self, name: str, rank: int, size: int) -> Gloo:
        gloo: Gloo = dist.ProcessGroupGloo
        store = dist.PrefixStore(name, self._store)
        if self._rank_info.by_torchrun:
            return gloo(store, rank, size, JOIN_TIME)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], JOIN_TIME
        return gloo(store, rank, size, options)


class WorkerGroup(DistributedGroup):
    def __init__(self, store: dist.Store, rank_info: RankInfo, backend: Backend) -> None:
        super().__init__(store, rank_info, backend)
        start_worker_heartbeat(rank_info, self._new_pair)


class DriverGroup(DistributedGroup):
    def __init__(
        self,
        store: dist.Store,
        rank_info: RankInfo,
        backend: Backend,
        on_loss: Callable[[str], None],
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(store, rank_info, backend)
        self._fault: str | None = None
        self._heartbeat = DriverHeartbeat(store, rank_info.size, self._new_pair, on_loss)
        self._end = weakref.finalize(self, _end, self._heartbeat, on_end)

    def check(self) -> None:
        if fault := self._heartbeat.loss or self._fault:
            raise ModelError(fault)

    def close(self, reason: str = "the model's ranks have ended") -> None:
        self._fault = self._fault or reason
        self._end()

    def _await_verdict(self) -> None:
        self._heartbeat.decided.wait(_VERDICT_SECONDS)
        self.check()


def _end(heartbeat: DriverHeartbeat, on_end: Callable[[], None]) -> None:
    heartbeat.end()
    on_end()


def _patient(options: Any) -> Any:
    options.timeout = _FOREVER
    return options
