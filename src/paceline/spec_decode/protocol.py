"""What the engine asks of a drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.backends.protocol import Activations
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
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


@dataclass(frozen=True)
class Budget:
    """What drafts and time are worth this round, both in tokens."""

    row_prices: NDArray[np.float64]  # [n]: the price of verifying n draft tokens in the whole batch
    max_tokens_each: int
    tokens_per_second: float
    wait_seconds: float
    acceptance: AcceptanceEstimator
    weights: Mapping[int, float] = field(default_factory=dict)  # what a token is worth to each request, if not 1
    pass_seconds: NDArray[np.float64] = field(default_factory=lambda: np.zeros(1))  # [n]: this step, with n drafts
    plain_seconds: float = 0.0  # a step that only decodes

    def step_seconds(self, draft_tokens: float) -> float:
        return float(self.pass_seconds[min(round(draft_tokens), len(self.pass_seconds) - 1)])

    def expected_gain(self, request_id: int, tree: TokenTree) -> list[float]:
        """What verifying each node is expected to gain, always less than its parent."""
        weight = self.weights.get(request_id, 1.0)
        return [accept_prob * weight for accept_prob in self.acceptance.accept_probs(request_id, tree)]

    @property
    def first_row_price(self) -> float:
        """No node that is worth less will be verified."""
        return float(self.row_prices[1]) if len(self.row_prices) > 1 else 1.0

    def gains(self, accept_probs: NDArray[np.float64]) -> NDArray[np.float64]:
        """[..., n]: the net gain from verifying the n likeliest of the nodes whose chances are [..., nodes]."""
        best = -np.sort(-accept_probs, axis=-1)[..., : len(self.row_prices) - 1]
        gains = np.zeros((*best.shape[:-1], best.shape[-1] + 1))
        gains[..., 1:] = best.cumsum(axis=-1) - self.row_prices[1 : best.shape[-1] + 1]
        return gains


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
