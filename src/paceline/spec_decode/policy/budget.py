"""The costs and limits that the policy sets for one round of speculation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from paceline.backends.growth import Floats
from paceline.backends.segments import Ints
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.tree import TreeBatch, keep_best

_MIN_GAIN = 1e-100  # Far above where rounding could make a node's gain equal to its parent's.


@dataclass(frozen=True)
class Budget:
    """Lets a drafter judge whether more drafting would gain more tokens than it costs.

    `Policy.plan` makes one for each step. The drafter uses it to decide when to stop, and `choose` to decide
    which nodes are verified. Costs are in tokens, so that they can be subtracted from expected gains.
    """

    # Entry n is the cost of verifying n draft tokens in the whole batch. No more are verified than it has entries for.
    row_costs: Floats
    max_tokens_per_request: int
    tokens_per_second: float  # The cost of a second of drafting. It is 0 under a fixed policy, which ignores time.
    wait_seconds: float  # How long the target waits for drafts.
    acceptance: AcceptanceEstimator
    weights: Mapping[int, float] = field(default_factory=dict)  # Scales a request's gains, by its id. The default is 1.
    # Entry n is the predicted time of this step's forward pass with n draft tokens.
    pass_seconds: Floats = field(default_factory=lambda: np.zeros(1))
    plain_seconds: float = 0.0  # The predicted time of a plain step: one with no drafts, prefill or refresh.

    @property
    def allows_drafts(self) -> bool:
        """Whether this step can verify any draft token."""
        return len(self.row_costs) > 1

    @property
    def min_row_cost(self) -> float:
        """The least that a row costs on average. A node whose expected gain is lower will not be verified."""
        return float((self.row_costs[1:] / np.arange(1, len(self.row_costs))).min(initial=1.0))

    def step_seconds(self, num_draft_tokens: float) -> float:
        """Predicts the time of this step's forward pass. The count may be an average, and is rounded."""
        return float(self.pass_seconds[min(round(num_draft_tokens), len(self.pass_seconds) - 1)])

    def share(self, batch_share: float, time_share: float) -> "Budget":
        """Returns the budget of a drafter that has a share of the batch, and is to bear a share of the cost of time.

        The row costs assume that the other requests get as many drafts each.
        """
        row_costs = self.row_costs
        if batch_share < 1:
            rows = np.arange(len(row_costs))
            row_costs = batch_share * np.interp(rows[: 1 + int(batch_share * rows[-1])] / batch_share, rows, row_costs)
        return replace(self, row_costs=row_costs, tokens_per_second=time_share * self.tokens_per_second)

    def weights_of(self, request_ids: Sequence[int]) -> Floats:
        return np.array([self.weights.get(request_id, 1.0) for request_id in request_ids])

    def expected_gains(self, request_ids: Sequence[int], trees: TreeBatch) -> Floats:
        """Returns the tokens that verifying each node is expected to gain.

        A node always gains less than its parent, so the best n nodes of a tree form a tree themselves.
        """
        return self.acceptance.accept_probs(request_ids, trees) * self.weights_of(request_ids)[:, None]

    def choose(self, request_ids: Sequence[int], proposed: TreeBatch, max_depths: Ints) -> TreeBatch:
        """Prunes the proposed trees to the nodes that give the whole batch the highest net gain."""
        if not proposed.width:
            return proposed
        gains = self.expected_gains(request_ids, proposed)
        if max_depths.min() < proposed.width:
            gains *= proposed.depths <= max_depths[:, None]
        gains = keep_best(gains, self.max_tokens_per_request).ravel()
        candidates = (gains > _MIN_GAIN).nonzero()[0]
        best = candidates[(-gains[candidates]).argsort()[: len(self.row_costs) - 1]]
        net_gains = np.zeros(len(best) + 1)
        net_gains[1:] = gains[best].cumsum() - self.row_costs[1 : len(best) + 1]
        is_chosen = np.zeros(proposed.tokens.shape, bool)
        is_chosen.put(best[: net_gains.argmax()], True)
        return proposed.pruned(is_chosen)
