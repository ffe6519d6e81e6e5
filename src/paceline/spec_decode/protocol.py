"""The interface between the engine and a drafter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.backends.growth import MAX_NODES
from paceline.backends.handles import Activations
from paceline.backends.rounds.table import SeatTable
from paceline.backends.rounds.tree import Bools, Source, TreeBatch
from paceline.backends.segments import Ints
from paceline.kv_cache.manager import RequestKv
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.policy.budget import Budget


class DraftRequest(Protocol):
    """What a drafter may read of a request. It keeps no copy of that, and changes none of it."""

    request_id: int
    tokens: list[int]  # those that the host has read; it is always the same list
    prompt_length: int
    sampler: RequestSampler  # Sampling with the target's noise raises acceptance.
    salt: bytes  # Requests may share KV or history only if this is equal.
    is_live: bool  # If not, its rows in the last pass do not count.

    @property
    def kv(self) -> RequestKv:
        """In the target."""


class DraftBatch(NamedTuple):
    """Some requests, and their seats in the table. Each array has an entry for each request."""

    table: SeatTable
    vocab_size: int  # of the target
    requests: Sequence[DraftRequest]
    seats: Ints
    lengths: Ints  # of `DraftRequest.tokens`
    max_pending: Ints  # the most further tokens that the table may have
    max_depths: Ints  # Deeper tokens would lie past a request's last token.
    is_caught_up: bool  # whether no token is pending

    def take(self, rows: Sequence[int]) -> "DraftBatch":
        """Returns the batch of these rows, which must rise."""
        if len(rows) == len(self.requests):
            return self
        arrays = (values[list(rows)] for values in (self.seats, self.lengths, self.max_pending, self.max_depths))
        return DraftBatch._make([*self[:2], [self.requests[row] for row in rows], *arrays, self.is_caught_up])

    def add(self, trees: TreeBatch) -> None:
        """Adds candidates that were made on the host, and continue the tokens that it has read."""
        if not (trees.is_valid(self.vocab_size) and len(trees) == len(self.requests) and trees.width <= MAX_NODES):
            raise ValueError("a draft is not a valid token tree")
        if trees.width:
            self.table.add_trees(self.seats, trees, self.lengths)


class Verifying(NamedTuple):
    """A pass of the target that is about to run, or on an asynchronous back end has just begun."""

    batch: DraftBatch  # It is caught up, and includes the requests that are still in prefill.
    trees: TreeBatch
    has_model_draft: Bools  # whether each request had candidates from more than lookup
    seconds: float  # that the pass is expected to take
    # Both are values of `time.monotonic()`. A pass that is queued in time begins later, when the device is free.
    queued_at: float
    started_at: float


class PassRows(NamedTuple):
    """Where a pass of the target has the rows of each request's text. They end at the request's `kv.computed`."""

    requests: Sequence[DraftRequest]
    num_prompts: int  # Each request after these has one row.
    counts: Ints
    last_rows: Ints


class Drafter(Protocol):
    """Adds candidates to the seat table, for the target to verify.

    In each step the engine calls `draft` and `learn`, and then `announce` and `observe` for the drafters that ask for
    those. While drafting does not pay, it calls only `observe` for many steps. All calls come from the engine's thread,
    and `draft` must not wait for the device unless its batch is caught up.

    A drafter manages its own KV cache. Whatever it adds or raises costs the target only time.
    """

    aux_layers: Sequence[int] = ()  # The target's layers whose inputs the drafter needs, as auxiliary hidden states.
    # Those of the nodes that it has proposed.
    sources: Sequence[Source] = Source.MODEL, Source.RUNNER_UP, Source.AGREED
    has_prefilled: bool = False  # Whether the last `draft` caught up with a text, which later rounds profit from.
    is_remote: bool = False  # Whether it drafts during the target's pass, and so needs `announce`.

    def warm_up(self, max_requests: int) -> None:
        """Does at startup whatever would make the first rounds slow, for batches of up to this size."""
        return

    def needs_host(self, requests: Sequence[DraftRequest]) -> bool:
        """Whether the next `draft` must get a batch that is caught up. That leaves a GPU idle for a while."""
        return False

    def draft(self, batch: DraftBatch, budget: Budget, deadline: float) -> None:
        """Adds candidates for requests that have had a token from the target's last pass.

        The deadline is a `time.monotonic()` value. A drafter that computes in this thread must begin no forward pass
        that it expects to begin after it. It may add more nodes than the budget allows, since the best are chosen.
        """

    def learn(self) -> None:
        """Says that the device has done this step's drafting, and that the host has read the texts that it was for."""
        return

    def announce(self, verifying: Verifying, budget: Budget) -> None:
        """Announces the target's pass, during which a remote drafter can prepare the next step's drafts."""
        return

    def credit(self, request_ids: NDArray[np.integer], sources: NDArray[np.integer]) -> None:
        """Tells a remote drafter the source of each token that a round has given these requests, or 0."""
        return

    def take_new_names(self, request_ids: NDArray[np.integer]) -> Mapping[int, str]:
        """Names, by index, the remote drafter of each of these requests that has got a new one since it was asked."""
        return {}

    def observe(self, hidden_states: Sequence[Activations], rows: PassRows) -> None:
        """Receives a matrix for each of `aux_layers` from a pass that may still be running.

        After a prefix-cache hit, a request's first rows begin past position 0.
        """
        return

    def take_back(self, request: DraftRequest, tokens: list[int]) -> None:
        """Says that the request has lost these last tokens. Its next pass may well bring them back."""
        return

    def release(self, request: DraftRequest) -> None:
        """Frees everything that is held for a request. An unknown request is ignored."""
        return


def needs_masks(samplers: Sequence[RequestSampler]) -> bool:
    """Whether drafting should return to the host for the grammars' masks.

    Without them, many of the nodes are ones that a grammar forbids. That loses too much if most requests have one.
    """
    return 2 * len([sampler for sampler in samplers if sampler.grammar]) > len(samplers)
