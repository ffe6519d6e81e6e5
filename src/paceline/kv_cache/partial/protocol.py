"""The interface between the engine and partial verification."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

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
    holds_tokens: bool = False  # whether the step's tokens wait for a refresh to confirm them
    # Held tokens that were taken back, each with why it was drafted. If they are given, they are the step's draft.
    unconfirmed: Sequence[tuple[int, int]] | None = None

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
        """Puts the sink before the blocks that this refresh retrieved, and the recent ones after them."""
        assert self.retrieval is not None
        candidates = self.retrieval.blocks

        def for_every_head(start: int, end: int) -> Blocks:
            return np.broadcast_to(np.arange(start, end, dtype=np.int32), (*retrieved.shape[:-1], end - start))

        sink = for_every_head(0, candidates.start)
        recent = for_every_head(candidates.stop, self.tail)
        return np.concatenate([sink, retrieved, recent], axis=-1)


class Sampled(NamedTuple):
    """What a step has given one request."""

    tokens: Sequence[int]  # all of the request's, which end with the new ones
    sources: Sequence[int]  # for each new token: why it was drafted, or 0
    masks: Sequence[bytes]  # for each new token, as in `KvSelection.rechecks`
    rechecked: Sequence[int]  # a token for each of `KvSelection.rechecks`
    retrieved: Blocks | None = None
    has_ended: bool = False  # whether the last token ends the answer
    lacks_bonus_token: bool = False


class ViewQuestion(NamedTuple):
    """What it depends on whether one request should take partial steps, and for how many tokens."""

    num_slots: int  # that a full step attends to, roughly
    num_partial_slots: int
    is_offloaded: bool
    checks: PartialMetrics  # the request's own, so far
    interval: int = 0  # the tokens between two refreshes, unless that is to be chosen too


ChooseInterval = Callable[[ViewQuestion], int]  # It gives 0 for full verification.


class KvView(Protocol):
    """Decides which KV blocks a request attends to in each step, and where its computation resumes.

    Each request has a view of its own. In a step the scheduler calls `chunk_end` and `select`. If that gives a
    selection, the verifier then calls `advance`.
    """

    footprint: Footprint

    @property
    def metrics(self) -> PartialMetrics | None:
        """The request's counts so far, or None under full verification."""

    def restart(self) -> None:
        """Forgets what was tied to the request's pages. The scheduler calls this whenever it admits the request."""

    def first_uncached(self, num_tokens: int) -> int:
        """The first position that must be computed even if the prefix cache has its KV."""

    def chunk_end(self, kv: RequestKv, num_tokens: int, max_rows: int) -> int:
        """Where this step's rows end, given that they start at `kv.computed` and that `max_rows` are left for them."""

    def steady_until(self) -> int:
        """A length of the text up to which `select` gives what it last gave, so that the host need not know it."""

    def select(self, kv: RequestKv, end: int, num_tokens: int) -> KvSelection | None:
        """Chooses the blocks for the rows from `kv.computed` to `end`, and for any draft after them.

        None stands for every block, in a step that the view need not hear of.
        """

    def advance(self, kv: RequestKv, selection: KvSelection, sampled: Sampled) -> int:
        """Takes note of a step, once `kv` counts its tokens. Returns how many of the last tokens to take back.

        A view may lower `kv.computed`, to have some tokens computed again.
        """

    def interrupt(self, kv: RequestKv) -> int:
        """Is called before the request is preempted. Returns how many of its last tokens to take back."""
