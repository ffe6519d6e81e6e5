"""The costs and limits that the policy sets for one round of speculation."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from paceline.backends.rounds.choice import Choice
from paceline.backends.rounds.tree import Bools, TreeBatch
from paceline.backends.segments import Floats, Ints
from paceline.spec_decode.policy.acceptance import AcceptanceEstimator


@dataclass(frozen=True, eq=False)
class Budget:
    """Lets a drafter judge whether more drafting would gain more tokens than it costs.

    `Policy.plan` gives one for each step. The drafter uses it to decide when to stop, and the device to decide
    which nodes are verified. Costs are in tokens, so that they can be subtracted from expected gains.
    """

    # Entry n is the cost of verifying n draft tokens in the whole batch. No more are verified than it has entries for.
    row_costs: Floats
    max_tokens_per_request: int
    tokens_per_second: float  # The cost of a second of drafting. It is 0 under a fixed policy, which ignores time.
    wait_seconds: float  # How long the target waits for drafts.
    acceptance: AcceptanceEstimator
    weights: Floats  # Scales a request's gains, by its seat.
    # Entry n is the predicted time of this step's forward pass with n draft tokens.
    pass_seconds: Floats = field(default_factory=lambda: np.zeros(1))
    plain_seconds: float = 0.0  # The predicted time of a plain step: one with no drafts, prefill or refresh.

    @property
    def allows_drafts(self) -> bool:
        """Whether this step can verify any draft token."""
        return len(self.row_costs) > 1

    @cached_property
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

    def expected_gains(self, seats: Ints, trees: TreeBatch) -> Floats:
        """Returns the tokens that verifying each node is expected to gain."""
        gains: Floats = self.acceptance.corrections(seats).accept_probs(trees) * self.weights[seats, None]
        return gains

    def choice(self, seats: Ints, max_nodes: Ints, row_costs: Floats, is_forced: Bools) -> Choice:
        return Choice(seats, max_nodes, self.weights[seats], self.acceptance.corrections(seats), row_costs, is_forced)
