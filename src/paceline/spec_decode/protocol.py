"""The interface between the engine and a drafter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from paceline.backends.handles import Activations
from paceline.backends.outcome import Outcome
from paceline.backends.segments import Ints
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.tree import TreeBatch


@dataclass(frozen=True)
class DraftBatch:
    """Asks a drafter to continue the tokens that it has observed for each of some requests."""

    request_ids: Sequence[int]
    # The drafter must not change the requests' samplers. Sampling with the target's noise raises acceptance.
    samplers: Sequence[RequestSampler]
    max_depths: Ints  # Deeper tokens would lie past a request's last token.
    hints: TreeBatch  # A cheaper drafter's drafts, for this one to score and extend.
    salts: Mapping[int, bytes]  # By request id. Requests may share KV or history only if these are equal.
    # By request id: the output that the caller predicts.
    predictions: Mapping[int, Sequence[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.request_ids)

    def take(self, rows: Sequence[int]) -> "DraftBatch":
        """Returns the batch of these rows, which must rise."""
        if len(rows) == len(self):
            return self
        request_ids, samplers = [self.request_ids[row] for row in rows], [self.samplers[row] for row in rows]
        max_depths, hints = self.max_depths[list(rows)], self.hints.take(rows)
        return DraftBatch(request_ids, samplers, max_depths, hints, self.salts, self.predictions)


def needs_masks(num_grammars: int, num_requests: int) -> bool:
    """Whether drafting should return to the host for the grammars' masks.

    Without them, the target drops the nodes that a grammar forbids. That loses too much if most requests have one.
    """
    return 2 * num_grammars > num_requests


class HiddenStateSpan(NamedTuple):
    """Says which rows of hidden states belong to a run of one request's tokens. The token after each is known."""

    request_id: int
    tokens: Sequence[int]  # All of the request's known tokens. The sequence is valid only during the call.
    start: int  # The position of the first row's token.
    rows: Sequence[int]
    exact: int  # Hidden states from this position on come from partial verification, and may be sent again.
    salt: bytes = b""  # As in `KvState`.


class DraftedAhead(NamedTuple):
    """The next step's trees, whose drafting is queued behind this step's verification."""

    request_ids: Sequence[int]
    wait: Callable[[], tuple[TreeBatch, float]]  # returns the trees, and the seconds that they took on the device
    learn: Callable[[], None]  # is called after `wait`, once the next pass is queued, so that it delays nothing


class Drafter(Protocol):
    """Proposes continuations for the target to verify. Only `truncate` and `release` are for a single request.

    In each step the engine calls `observe` and `propose`, and `predraft` as the target's forward pass starts. While
    drafting does not pay, it leaves those three out for many steps. It calls `combine_hidden_states` for every pass,
    and `observe_hidden_states` once that pass's tokens are committed. If `draft_ahead` has given a step's trees,
    the engine calls `complete` in place of `propose`.

    All calls come from the engine's thread. A drafter manages its own KV cache. Whatever it returns or raises costs
    the target only time, since the engine checks every draft.
    """

    aux_layers: Sequence[int] = ()  # The target's layers whose inputs the drafter needs, as auxiliary hidden states.
    drafts_ahead: bool = False  # Whether the engine is to call `draft_ahead`, which takes an asynchronous back end.

    def warm_up(self, max_requests: int) -> None:
        """Does at startup whatever would make the first rounds slow, for batches of up to this size."""
        return

    def observe(self, new_tokens: Mapping[int, Sequence[int]]) -> None:
        """Appends tokens to the drafter's copy of each request, by id. The first call has the whole prompt."""

    def propose(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        """Returns a tree for each request, which is empty unless its draft is ready by `deadline`.

        The deadline is a `time.monotonic()` value. A drafter that computes in this thread must begin no forward pass
        that it expects to begin after it. It may propose more nodes than the budget allows, since the policy prunes.
        """

    def predraft(self, batch: DraftBatch, verifying: TreeBatch, budget: Budget) -> None:
        """Announces the target's forward pass, during which a remote drafter can prepare the next step's drafts.

        `batch` includes the requests that are still in prefill. `verifying` holds the draft that the pass verifies for
        each request. Must not block.
        """
        return

    def draft_ahead(
        self, batch: DraftBatch, outcome: Outcome, hidden_states: Activations, budget: Budget, deadline: float
    ) -> DraftedAhead | None:
        """Queues the next step's drafting, for texts that end with `outcome`. It must not wait for the device.

        The trees then come to the host in the verification's own download, and the device does not wait for the host
        in between. `hidden_states` is the running pass's result of `combine_hidden_states`. The outcome's tokens are
        observed later, like any others.
        """
        return None

    def complete(self, batch: DraftBatch, drafted: TreeBatch, budget: Budget, deadline: float) -> TreeBatch:
        """Takes the place of `propose` in a step whose trees were drafted ahead. It must not use the device."""
        return drafted

    def combine_hidden_states(self, hidden_states: Sequence[Activations]) -> Activations:
        """Makes one matrix of the pass's matrices for `aux_layers`. Called only if there are such layers.

        The pass may still be running, so this must only queue operations.
        """
        raise TypeError("only a drafter with aux_layers takes hidden states")

    def observe_hidden_states(self, hidden_states: Activations, spans: Sequence[HiddenStateSpan]) -> None:
        """Receives the result of `combine_hidden_states`, with the rows of it that belong to committed tokens.

        After a prefix-cache hit, a request's first span begins past position 0.
        """
        return

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """Forgets a request's tokens from index `num_tokens` on, because the target has taken them back.

        Later drafts must be as if those tokens had never been observed. The call never cuts into the request's first
        tokens. It does nothing for an unknown request, or for a length at or past the end.

        The drafter may have no draft for the request until the next forward pass. If it has `aux_layers`, the next
        span must begin no later than the last token that is kept.
        """

    def release(self, request_id: int) -> None:
        """Frees everything that is held for a request. An unknown request is ignored."""
