"""How tensor parallelism splits a model among the ranks, and the collectives that join their results."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.backends.handles import Activations
from paceline.backends.shapes import DeltaNetShape

_ALIGNMENT = 64  # a wide matrix is cut at multiples of this, which keeps its rows aligned for vector loads


class HeadShard(NamedTuple):
    """The attention heads of one layer that one rank holds."""

    queries: range
    keys: range
    # Under partial verification each KV head has a page table on every rank that holds it. These are this rank's,
    # out of `num_tables` on all ranks.
    tables: range
    num_tables: int


class DeltaNetShard(NamedTuple):
    """The part of a recurrent layer that one rank holds."""

    shape: DeltaNetShape
    key_heads: range
    value_heads: range


@dataclass(frozen=True)
class Shard:
    """One rank's place in the split. Parts need not be equal, so any number of ranks up to that of the heads works."""

    rank: int = 0
    size: int = 1

    def part(self, total: int, block: int = 1) -> range:
        """This rank's share of the rows or columns of a matrix, in whole blocks if there is one for each rank."""
        unit = _ALIGNMENT if total % _ALIGNMENT == 0 and total >= 8 * _ALIGNMENT * self.size else 1
        if total % block == 0 and total >= block * self.size:
            unit = math.lcm(unit, block)
        units = _share(total // unit, self.rank, self.size)
        return range(units.start * unit, units.stop * unit)

    def heads(self, num_heads: int, num_kv_heads: int) -> HeadShard:
        """Splits the KV heads among the ranks. With more ranks than KV heads, those are replicated."""
        group = num_heads // num_kv_heads
        if self.size <= num_kv_heads:
            keys = _share(num_kv_heads, self.rank, self.size)
            return HeadShard(range(keys.start * group, keys.stop * group), keys, keys, num_kv_heads)
        ranks_by_key = (_share(self.size, key, num_kv_heads) for key in range(num_kv_heads))
        key, ranks = next((key, ranks) for key, ranks in enumerate(ranks_by_key) if self.rank in ranks)
        within_group = _share(group, self.rank - ranks.start, len(ranks))
        queries = range(key * group + within_group.start, key * group + within_group.stop)
        return HeadShard(queries, range(key, key + 1), range(self.rank, self.rank + 1), self.size)

    def delta_net(self, shape: DeltaNetShape) -> DeltaNetShard:
        """Splits the key heads among the ranks, each with its value heads."""
        values, keys, _, _ = self.heads(shape.num_value_heads, shape.num_key_heads)
        return DeltaNetShard(replace(shape, num_key_heads=len(keys), num_value_heads=len(values)), keys, values)


UNSHARDED = Shard()


class TensorParallelGroup:
    """The ranks of one model, which all make the same calls in the same order.

    This base class is a group of one rank, in which every collective returns its input.
    """

    shard = UNSHARDED
    local_ranks = 1  # the number of ranks on this host

    def all_reduce(self, x: Activations) -> Activations:
        """Sums the ranks' matrices."""
        return x

    def all_gather(self, x: Activations, total: int) -> Activations:
        """Joins the ranks' columns. Each rank has its `Shard.part` of the `total`."""
        return x

    def all_gather_blocks(self, blocks: NDArray[np.int32], heads: HeadShard) -> NDArray[np.int32]:
        """Joins the blocks that the ranks retrieved, from [layers, `heads.tables`, count] along the second axis."""
        return blocks

    def all_reduce_min(self, value: int) -> int:
        return value

    def check(self) -> None:
        """Raises an error if a rank has been lost."""

    def close(self) -> None:
        """Ends the other ranks."""


def _share(total: int, index: int, parts: int) -> range:
    """Splits as evenly as possible. The later parts are the larger ones, since rank 0 has other work too."""
    return range(total * index // parts, total * (index + 1) // parts)
