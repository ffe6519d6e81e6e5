"""The KV view: which of a request's KV its rows see, and where its computation resumes."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.backends.protocol import Retrieval
from paceline.kv_cache.manager import Footprint, RequestKv

Blocks = NDArray[np.int32]  # [..., kv_heads, count], rising


@dataclass(frozen=True)
class KvSelection:
    """One step. A partial one sees `kept` and all from `tail` on. A refresh sees all, and chooses what to keep."""

    tail: int = 0
    kept: Blocks | None = None
    retrieval: Retrieval | None = None

    @property
    def kind(self) -> Literal["full", "refresh", "partial"]:
        return "partial" if self.kept is not None else "refresh" if self.retrieval else "full"

    def around(self, chosen: Blocks) -> Blocks:
        """What a refresh keeps: the sink, the blocks that it chose, and the window."""
        assert self.retrieval is not None
        sink, window = (
            np.broadcast_to(np.arange(start, end, dtype=np.int32), (*chosen.shape[:-1], end - start))
            for start, end in ((0, self.retrieval.blocks.start), (self.retrieval.blocks.stop, self.tail))
        )
        return np.concatenate([sink, chosen, window], axis=-1)


class KvView(Protocol):
    """One request's."""

    footprint: Footprint
    last_rows: int  # of a prompt, that it wants in one pass
    is_exact: bool
    rectifies: bool  # it computes the rows of partial steps again later, which shows their drift

    def restart(self) -> None:
        """The request has new pages."""

    def select(self, state: RequestKv, end: int, *, samples: bool) -> KvSelection:
        """For the rows from `state.computed` to `end`, and any draft."""

    def advance(self, state: RequestKv, selection: KvSelection, computed: int, chosen: Blocks | None) -> None:
        """The step left KV for `computed` tokens. Sets `state.exact`, and `state.computed` to where to resume."""
