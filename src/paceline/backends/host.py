"""The code that the reference and native CPU back ends share."""

import math
import time
from pathlib import Path
from typing import Generic

import numpy as np
import torch

from paceline.backends.file_mover import FileMover
from paceline.backends.handles import (
    ActivationsT,
    AttentionPlanT,
    AttentionT,
    DeltaNetT,
    ExpertsT,
    HostIndices,
    IndicesT,
    KvCacheT,
    LinearT,
    NormT,
    StatesT,
)
from paceline.backends.interfaces.device import DeviceOps, Traits
from paceline.backends.interfaces.kv_memory import KvMemory, KvStore
from paceline.backends.interfaces.operations import ModelOps
from paceline.backends.interfaces.sampling import SamplingOps
from paceline.backends.kv_file import KvFile
from paceline.backends.sampling import Logprobs
from paceline.backends.segments import Ints, ints
from paceline.errors import OptionError
from paceline.utils.resources import available_memory, total_memory


class HostBackend(
    ModelOps[
        ActivationsT,
        LinearT,
        ExpertsT,
        NormT,
        AttentionT,
        DeltaNetT,
        IndicesT,
        AttentionPlanT,
        StatesT,
    ],
    KvMemory[KvCacheT, AttentionPlanT, StatesT],
    SamplingOps[ActivationsT, KvCacheT],
    DeviceOps[ActivationsT, float],
    Generic[ActivationsT, LinearT, ExpertsT, NormT, AttentionT, DeltaNetT, IndicesT, KvCacheT, AttentionPlanT, StatesT],
):
    """The base of the back ends whose weights, activations and KV cache are in host memory."""

    traits = Traits(
        default_max_num_batched_tokens=256,
        shared_prefill_rows=64,
        default_max_kv_bytes=4 * 2**30,
        workspace_bytes=256 * 2**20,
        num_probe_rows=8,
        num_probe_pages=128,
        records_collectives=False,
    )
    device = torch.device("cpu")

    def free_bytes(self, local_ranks: int) -> int:
        return available_memory() // local_ranks

    def total_bytes(self, local_ranks: int) -> int:
        return total_memory() // local_ranks

    def new_store(self, place: str) -> KvFile:
        if place == "cpu":
            raise OptionError("kv_offload cpu is for a model on a GPU; on a CPU, give a folder", "kv_offload")
        return KvFile(Path(place))

    def new_mover(self, cache: KvCacheT, store: KvStore) -> FileMover:
        assert isinstance(store, KvFile)
        return FileMover(self.cache_memory(cache).numpy(), store, self.synchronize)

    def embed_part(self, table: LinearT, token_ids: HostIndices | IndicesT, token_range: range) -> ActivationsT:
        table_rows = np.array(token_ids) - token_range.start
        clipped = table_rows.clip(0, len(token_range) - 1)
        embedded = self.to_host(self.embed(table, clipped))
        return self.from_host(np.where((table_rows == clipped)[:, None], embedded, np.float32(0)))

    def logprobs(self, logits: ActivationsT, rows: Ints, tokens: Ints, num_top: int) -> Logprobs:
        scored = []
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):  # a row at a time stays in the CPU's cache
            (values,) = self.to_host(self.take_rows(logits, [row]))
            peak = values.max()
            normalizer = float(peak) + math.log(np.exp(values - peak).sum(dtype=np.float64))
            top = np.argpartition(values, -num_top)[-num_top:] if num_top else ints([])
            rank = np.count_nonzero(values > values[token]) + 1
            scored.append((float(values[token]) - normalizer, rank, top, values[top].astype(np.float64) - normalizer))
        return Logprobs._make(map(np.array, zip(*scored, strict=True)))

    def mark_time(self) -> float:
        self.synchronize()
        return time.perf_counter()

    def seconds_between(self, start: float, end: float) -> float:
        return end - start

    def to_tensor(self, x: ActivationsT) -> torch.Tensor:
        return torch.from_numpy(self.to_host(x))

    def from_tensor(self, values: torch.Tensor) -> ActivationsT:
        return self.from_host(values.numpy())
