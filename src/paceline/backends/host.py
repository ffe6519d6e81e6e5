"""What the back ends that compute in the host's memory share."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.backends.file_mover import FileMover
from paceline.backends.kv_file import KvFile
from paceline.backends.protocol import (
    Activations,
    Backend,
    KvCache,
    KvStore,
    Linear,
    LinearShape,
    ProgramRunner,
    Traits,
)
from paceline.errors import OptionError
from paceline.utils.resources import available_memory


class HostBackend(Backend):
    traits = Traits(step_rows=256, most_kv_bytes=4 * 2**30, working_bytes=256 * 2**20, probe_rows=8, probe_pages=128)
    device = torch.device("cpu")

    @abstractmethod
    def cache_bytes(self, cache: KvCache) -> NDArray[np.uint8]:
        """The cache's own memory, as [layers, pages, kv_heads, bytes]. Touch no part that queued work uses."""

    def free_bytes(self, local_ranks: int) -> int:
        return available_memory() // local_ranks

    def new_experts(self, shape: LinearShape, matrices: Sequence[Iterable[torch.Tensor]]) -> list[Linear]:
        return [self.new_linear(shape, rows) for rows in matrices]

    def new_indices(self, values: NDArray[np.int32]) -> NDArray[np.int32]:
        return values

    def new_store(self, place: str) -> KvFile:
        if place == "cpu":
            raise OptionError("kv_offload cpu is for a model on a GPU; on a CPU, give a folder", "kv_offload")
        return KvFile(Path(place))

    def new_mover(self, cache: KvCache, store: KvStore) -> FileMover:
        assert isinstance(store, KvFile)
        return FileMover(self.cache_bytes(cache), store, self.synchronize)

    def new_runner(self) -> ProgramRunner:
        return ProgramRunner()

    def embed_part(self, table: Linear, token_ids: Sequence[int], own: range) -> Activations:
        places = np.array(token_ids) - own.start
        clipped = places.clip(0, len(own) - 1)
        found = self.to_host(self.embed(table, clipped.tolist()))
        return self.from_host(np.where((places == clipped)[:, None], found, np.float32(0)))

    def to_tensor(self, x: Activations) -> torch.Tensor:
        return torch.from_numpy(self.to_host(x))

    def from_tensor(self, values: torch.Tensor) -> Activations:
        return self.from_host(values.numpy())
