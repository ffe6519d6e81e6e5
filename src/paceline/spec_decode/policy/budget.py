"""The costs and limits that the policy sets for one round of speculation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.tree import TokenTree


@dataclass(frozen=True)
class Budget:
    """Lets a drafter judge whether more drafting would gain more tokens than it costs.

    `Policy.plan` makes one for each step. The drafter uses it to decide when to stop, and `choose_drafts` to decide
    which nodes are verified. Costs are in tokens, so that they can be subtracted from expected gains.
    """

    # Entry n is the cost of verifying n draft tokens in the whole batch. No more are verified than it has entries for.
    row_costs: NDArray[np.float64]
    max_tokens_per_request: int
    tokens_per_second: float  # The cost of a second of drafting. It is 0 under a fixed policy, which ignores time.
    wait_seconds: float  # How long the target waits for drafts.
    acceptance: AcceptanceEstimator
    weights: Mapping[int, float] = field(default_factory=dict)  # Scales a request's gains, by its id. The default is 1.
    # Entry n is the predicted time of this step's forward pass with n draft tokens.
    pass_seconds: NDArray[np.float64] = field(default_factory=lambda: np.zeros(1))
    plain_seconds: float = 0.0  # The predicted time of a plain step: one with no drafts, prefill or refresh.

    @property
    def allows_drafts(self) -> bool:
        """Whether this step can verify any draft token."""
        return len(self.row_costs) > 1

    @property
    def first_row_cost(self) -> float:
        """The cost of the cheapest row. A node whose expected gain is lower will not be verified."""
        return float(self.row_costs[1]) if self.allows_drafts else 1.0

    def step_seconds(self, num_draft_tokens: float) -> float:
        """Predicts the time of this step's forward pass. The count may be an average, and is rounded."""
        return float(self.pass_seconds[min(round(num_draft_tokens), len(self.pass_seconds) - 1)])

    def expected_gains(self, request_id: int, tree: TokenTree) -> list[float]:
        """Returns the tokens that verifying each node is expected to gain.

        A node always gains less than its parent, so the best n nodes of a tree form a tree themselves.
        """
        weight = self.weights.get(request_id, 1.0)
        return [accept_prob * weight for accept_prob in self.acceptance.accept_probs(request_id, tree)]

    def net_gains(self, expected_gains: NDArray[np.float64]) -> NDArray[np.float64]:
        """Given the gains of some nodes, returns as entry n the gain of the best n less the cost of their rows.

        It works along the last axis, so several scenarios can be evaluated at once.
        """
        best = -np.sort(-expected_gains, axis=-1)[..., : len(self.row_costs) - 1]
        net_gains = np.zeros((*best.shape[:-1], best.shape[-1] + 1))
        net_gains[..., 1:] = best.cumsum(axis=-1) - self.row_costs[1 : best.shape[-1] + 1]
        return net_gains
