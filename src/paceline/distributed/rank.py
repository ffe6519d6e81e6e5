"""Which rank this process is."""

import os
from dataclasses import dataclass
from typing import Self

from paceline.errors import OptionError


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this host
    local_size: int = 1
    by_torchrun: bool = False

    @classmethod
    def find(cls, size: int) -> Self:
        """Rank 0 of ranks that it is yet to start, unless torchrun has started them."""
        if size == 1 or not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls(0, size, 0, size)
        try:
            rank, started = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            local = int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        except ValueError as error:
            raise OptionError(f"torchrun's variables must be numbers ({error}); unset RANK to do without") from error
        if started != size:
            raise OptionError(
                f"tensor_parallel_size must be {started}, the number of processes that torchrun started, not {size}",
                "tensor_parallel_size",
            )
        return cls(rank, size, *local, by_torchrun=True)
