"""What the policy offers to pay for drafts in one round."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.tree import TokenTree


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
