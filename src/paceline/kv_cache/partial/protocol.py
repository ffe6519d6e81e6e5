"""The interface between the engine and partial verification."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.backends.segments import PAGE_TOKENS, Retrieval
from paceline.kv_cache.manager import Footprint, RequestKv
from paceline.kv_cache.partial.drift import PartialMetrics

Blocks = NDArray[np.int32]  # block numbers in rising order, as [..., num_kv_heads, count]


@dataclass(frozen=True, kw_only=True)
class KvSelection:
    """The KV blocks that one request attends to in one step.

    A full step attends to every block. A refresh does too, and also retrieves the blocks for the steps after it.
    A partial step attends to the `kept` blocks and to every block from `tail` on.
    """

    tail: int = 0
    kept: Blocks | None = None
    retrieval: Retrieval | None = None
    # Positions whose next token came from a partial step, with the grammar's mask for that token, or else empty
    # bytes. This step samples each again from exact logits, which measures drift. The positions are consecutive.
    rechecks: Mapping[int, bytes] = field(default_factory=dict)
    num_refresh_only_slots: int = 0  # the slots that this refresh reads and the partial steps after it will not

    @property
    def kind(self) -> Literal["full", "refresh", "partial"]:
        if self.kept is not None:
            return "partial"
        return "refresh" if self.retrieval else "full"

    @property
    def num_skipped_slots(self) -> int:
        """The number of the request's KV slots that the step does not attend to."""
        return 0 if self.kept is None else (self.tail - self.kept.shape[-1]) * PAGE_TOKENS

    def blocks_to_keep(self, retrieved: Blocks) -> Blocks:
        """Puts the sink before the blocks that this refresh retrieved, and the window after them."""
        assert self.retrieval is not None
        candidates = self.retrieval.blocks

        def for_every_head(start: int, end: int) -> Blocks:
            return np.broadcast_to(np.arange(start, end, dtype=np.int32), (*retrieved.shape[:-1], end - start))

        sink = for_every_head(0, candidates.start)
        window = for_every_head(candidates.stop, self.tail)
        return np.concatenate([sink, retrieved, window], axis=-1)


class KvView(Protocol):
    """Decides which KV blocks a request attends to in each step, and where its computation resumes.

    Each request has a view of its own. In a step the scheduler calls `chunk_end` and `select`, and the verifier
    calls `record_samples` and `advance`.
    """

    footprint: Footprint
    # Whether the view always selects every block, and only counts all KV as exact. The engine then need not call it.
    is_trivial: bool
    holds_tokens: bool  # whether the tokens of a partial step are held back until a refresh has confirmed them

    @property
    def metrics(self) -> PartialMetrics | None:
        """The request's counts so far, or None under full verification."""

    def restart(self) -> None:
        """Forgets what was tied to the request's pages. The scheduler calls this whenever it admits the request."""

    def first_uncached(self, num_tokens: int) -> int:
        """The first position that must be computed even if the prefix cache has its KV."""

    def chunk_end(self, kv: RequestKv, num_tokens: int, max_rows: int) -> int:
        """Where this step's rows end, given that they start at `kv.computed` and that `max_rows` are left for them."""

    def select(self, kv: RequestKv, end: int, num_tokens: int) -> KvSelection:
        """Chooses the blocks for the rows from `kv.computed` to `end`, and for any draft after them."""

    def record_samples(
        self, selection: KvSelection, tokens: Sequence[int], rechecked: Sequence[int], masks: Sequence[bytes]
    ) -> None:
        """Takes note of what a step sampled.

        `rechecked` has a token for each of `selection.rechecks`. `masks` has an entry like theirs for each token that
        the step added to the end of `tokens`.
        """

    def advance(self, kv: RequestKv, selection: KvSelection, computed: int, retrieved: Blocks | None) -> None:
        """Updates `kv.exact` and `kv.computed` after a step that left KV for the first `computed` tokens.

        A view may set `kv.computed` lower than that, to have those tokens computed again.
        """

    def end_partial_steps(self, kv: RequestKv) -> None:
        """Makes the next step a refresh, as a full buffer does."""
