"""Plans the memory of a model that is one of several on its machine."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from paceline.backends.protocol import Backend
from paceline.config import EngineOptions
from paceline.loader.discovery import Checkpoints
from paceline.loader.fetching import FetchedTarget
from paceline.loader.memory_plan import USABLE_SHARE, MemoryBudget

# `auto` chooses its drafter only once the target is loaded. That has at most a quarter of the target's size.
_DEFAULT_DRAFTER_SHARE = 0.25
_MAX_SHARES = 4  # However many models there are, few are in use at once.


class Neighbours(Protocol):
    """The other models of a server. hosting/room.py describes the methods."""

    num_sharing: int

    def wait_for_room(self, num_bytes: int, free_bytes: Callable[[], int]) -> int: ...

    def reserve(self, num_bytes: int) -> None: ...


def claim_memory(
    checkpoints: Checkpoints, options: EngineOptions, backend: Backend, local_ranks: int, neighbours: Neighbours
) -> int:
    """Has other models unloaded until this one fits, and returns the most pages that its KV cache may have.

    It gets a whole context, so that the longest prompt does not depend on what else is loaded. Beyond that it takes
    only a share of the memory.
    """
    alone = partial(MemoryBudget, options=options, backend=backend, free_bytes=backend.total_bytes(local_ranks))
    alone(checkpoints)  # A model that can never fit is refused before its download, and unloads no other.
    budget = alone(replace(checkpoints, target=FetchedTarget.fetch(checkpoints.target, options, backend).checkpoint))
    margin = (1 + _DEFAULT_DRAFTER_SHARE * ("auto" in options.draft)) / USABLE_SHARE

    def num_bytes(num_pages: int) -> int:
        return int(margin * budget.num_bytes(num_pages))

    most_pages = budget.target_pages()
    least_pages = most_pages if options.kv_cache_memory_bytes else min(most_pages, budget.context_pages)
    least_bytes = num_bytes(least_pages)
    spare_bytes = neighbours.wait_for_room(least_bytes, partial(backend.free_bytes, local_ranks)) - least_bytes
    share = least_bytes + spare_bytes // min(neighbours.num_sharing, _MAX_SHARES)
    num_pages = max(least_pages, bisect_right(range(1, 1 + most_pages), share, key=num_bytes))
    if backend.device.type == "cpu":  # A GPU's memory is all taken at the start.
        neighbours.reserve(num_bytes(num_pages))
    return num_pages
