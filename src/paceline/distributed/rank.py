"""Finds out which rank this process is."""

import os
from dataclasses import dataclass
from typing import Self

from paceline.errors import OptionError


@dataclass(frozen=True)
class RankInfo:
    """This process's place in the tensor-parallel group. The `local_` fields count only the ranks on this host."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    by_torchrun: bool = False

    @classmethod
    def find(cls, size: int) -> Self:
        """Reads torchrun's environment variables. Without them, this process is the driver and starts the workers."""
        if size == 1 or not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls(size=size, local_size=size)
        try:
            rank = int(os.environ["RANK"])
            world_size = int(os.environ["WORLD_SIZE"])
            local_rank = int(os.environ.get("LOCAL_RANK", "0"))
            local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        except ValueError as error:
            raise OptionError(f"torchrun's variables must be numbers ({error}); unset RANK to do without") from error
        if world_size != size:
            raise OptionError(
                f"tensor_parallel_size must be {world_size}, the number of processes that torchrun started, not {size}",
                "tensor_parallel_size",
            )
        return cls(rank=rank, size=size, local_rank=local_rank, local_size=local_size, by_torchrun=True)
