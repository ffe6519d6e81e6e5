"""The part of a model that one rank holds under tensor parallelism, and how the parts' results meet."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.backends.protocol import Activations
from paceline.errors import OptionError
from paceline.models.config import ModelConfig

_ALIGNMENT = 64  # of a cut through a wide matrix, which keeps its rows aligned for vector loads


class Heads(NamedTuple):
    queries: range
    keys: range
    tables: range  # among those of all ranks: a KV head that several ranks hold has a page table on each


@dataclass(frozen=True)
class Shard:
    """The parts need not be equal, so any number of ranks will do, up to that of the attention heads."""

    rank: int = 0
    size: int = 1

    def check(self, name: str, config: ModelConfig) -> None:
        most = min(
            config.heads, config.vocab_size, config.intermediate, config.moe.intermediate if config.moe else 2**23
        )
        if self.size > most:
            raise OptionError(
                f"tensor_parallel_size must be at most {most} for {name}, not {self.size}", "tensor_parallel_size"
            )

    def part(self, total: int) -> range:
        unit = _ALIGNMENT if total % _ALIGNMENT == 0 and total >= 8 * _ALIGNMENT * self.size else 1
        units = _share(total // unit, self.rank, self.size)
        return range(units.start * unit, units.stop * unit)

    def heads(self, config: ModelConfig) -> Heads:
        group = config.heads // config.kv_heads
        if self.size <= config.kv_heads:
            keys = _share(config.kv_heads, self.rank, self.size)
            return Heads(range(keys.start * group, keys.stop * group), keys, keys)
        holders = (_share(self.size, key, config.kv_heads) for key in range(config.kv_heads))
        key, ranks = next((key, ranks) for key, ranks in enumerate(holders) if self.rank in ranks)
        own = _share(group, self.rank - ranks.start, len(ranks))
        queries = range(key * group + own.start, key * group + own.stop)
        return Heads(queries, range(key, key + 1), range(self.rank, self.rank + 1))


class TensorParallelGroup:
    """All ranks of a model, which make the same calls in the same order. This class is a rank that is alone."""

    shard = Shard()
    local_ranks = 1  # on this host

    def all_reduce(self, x: Activations) -> Activations:
        return x

    def all_gather(self, x: Activations, total: int) -> Activations:
        """Each rank has its `part` of the columns."""
        return x

    def all_gather_blocks(self, own: NDArray[np.int32], config: ModelConfig) -> NDArray[np.int32]:
        """Along the second axis, of which each rank has its `Heads.tables`."""
        return own

    def all_reduce_min(self, value: int) -> int:
        return value

    def check(self) -> None:
        """Raises an error once a rank has been lost."""

    def close(self) -> None:
        """Ends the other ranks."""


def _share(total: int, index: int, parts: int) -> range:
    """Later parts are the larger, since the first rank has other work too."""
    return range(total * index // parts, total * (index + 1) // parts)
