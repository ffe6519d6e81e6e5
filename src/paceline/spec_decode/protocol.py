"""What the engine asks of a drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from paceline.backends.protocol import Activations
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.tree import TokenTree


@dataclass(frozen=True)
class DraftRequest:
    request_id: int
    sampler: RequestSampler  # a drafter that draws with the target's noise is accepted more often
    max_depth: int  # deeper tokens would pass the end of the answer
    prediction: Sequence[int] = ()  # the prompt's last tokens, then the answer that the caller expects
    hint: TokenTree = field(default_factory=TokenTree)  # another drafter's guesses, to build on


@dataclass(frozen=True)
class HiddenStateSpan:
    """One request's share of a pass's features: those of `rows` tokens from `start` on, whose next tokens are known."""

    request_id: int
    tokens: Sequence[int]  # all that are known; valid only during the call
    start: int
    rows: int
    exact: int  # features from here on come from partial verification, and may come again


class Drafter(Protocol):
    """A drafter owns its KV. Whatever it returns or raises costs the target only time."""

    aux_layers: Sequence[int] = ()  # the target's layers whose inputs it wants

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        """The tokens that follow those observed so far, beginning with the prompt."""

    def observe_hidden_states(self, features: Sequence[Activations], spans: Sequence[HiddenStateSpan]) -> None:
        """After each pass, if it has taps: a matrix for each, with the spans' rows in turn.

        A request's first span may begin late, after a prefix-cache hit.
        """
        return

    def submit(self, orders: Sequence[DraftRequest], budget: Budget) -> None:
        """Asks for continuations of what was observed, in place of any earlier orders. Does not wait."""

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        """The drafts that are ready by `deadline`, a time.monotonic() value. A late draft is no draft.

        A drafter that computes in this thread begins no pass after the deadline. It may propose more than the
        budget buys: the policy prunes.
        """

    def predraft(self, orders: Sequence[DraftRequest], verifying: Mapping[int, TokenTree], budget: Budget) -> None:
        """The target now starts its pass, so a drafter that runs elsewhere has time to spare. Does not wait.

        The orders are for every request in the pass, also those whose prompts are still being read.
        """
        return

    def release(self, request_id: int) -> None:
        """Forgets a request, known or not."""
