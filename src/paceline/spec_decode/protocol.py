"""The interface between the engine and a drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from paceline.backends.protocol import Activations
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.tree import TokenTree


@dataclass(frozen=True)
class DraftRequest:
    """Asks a drafter to continue the tokens that it has observed for one request."""

    request_id: int
    # The request's sampler, which the drafter must not change. Sampling with the target's noise raises acceptance.
    sampler: RequestSampler
    max_depth: int  # Deeper tokens would lie past the request's last token.
    prediction: Sequence[int] = ()  # The last tokens of the prompt, followed by the output that the caller predicts.
    hint: TokenTree = field(default_factory=TokenTree)  # A cheaper drafter's draft, for this one to score and extend.


@dataclass(frozen=True)
class HiddenStateSpan:
    """Says which tokens of one request a run of hidden-state rows belongs to. The token after each of them is known."""

    request_id: int
    tokens: Sequence[int]  # All of the request's known tokens. The sequence is valid only during the call.
    start: int  # The position of the first row's token.
    rows: int
    exact: int  # Hidden states from this position on come from partial verification, and may be sent again.


class Drafter(Protocol):
    """Proposes continuations for the target to verify.

    In each step the engine calls `observe`, `submit`, `collect` and `predraft`, runs the target's forward pass, and
    then calls `observe_hidden_states`. All calls come from the engine's thread. A drafter manages its own KV cache.
    Whatever it returns or raises costs the target only time, since the engine checks every draft.
    """

    aux_layers: Sequence[int] = ()  # The target's layers whose inputs the drafter needs, as auxiliary hidden states.

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        """Appends tokens to the drafter's copy of a request. The first call for a request includes its whole prompt."""

    def observe_hidden_states(self, hidden_states: Sequence[Activations], spans: Sequence[HiddenStateSpan]) -> None:
        """Receives the auxiliary hidden states of a forward pass. Called only if `aux_layers` is not empty.

        There is one matrix for each of those layers, and it holds the rows of all spans in order. After a prefix-cache
        hit, a request's first span begins past position 0.
        """
        return

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """Forgets a request's tokens from index `num_tokens` on, because the target has taken them back.

        Later drafts must be as if those tokens had never been observed. The call never comes between `submit` and
        `collect`, and never cuts into the tokens of the first `observe`. It does nothing for an unknown request, or
        for a length at or past the end.

        The drafter may have no draft for the request until the next forward pass. If it has `aux_layers`, the next
        span must begin no later than the last token that is kept.
        """

    def submit(self, requests: Sequence[DraftRequest], budget: Budget) -> None:
        """Asks for drafts for this step, replacing any earlier submission. Must not block."""

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        """Returns, by request id, the submitted drafts that are ready by `deadline`, a `time.monotonic()` value.

        A draft is returned at most once, and a late one is left out. A drafter that computes in this thread must begin
        no forward pass after the deadline. It may propose more nodes than the budget allows, since the policy prunes.
        """

    def predraft(self, requests: Sequence[DraftRequest], verifying: Mapping[int, TokenTree], budget: Budget) -> None:
        """Announces the target's forward pass, during which a remote drafter can prepare the next step's drafts.

        `requests` includes those that are still in prefill. `verifying` holds the draft that the pass verifies for
        each request. Must not block.
        """
        return

    def release(self, request_id: int) -> None:
        """Frees everything that is held for a request. An unknown request is ignored."""
