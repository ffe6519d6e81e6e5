"""Predicts what one more forward pass of a draft model would add to the expected gain."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.tree import Node

BRANCHES = 4  # How many children an expanded node gets by default.
_NUM_SCENARIOS = 32
_SCENARIO_INDICES = np.arange(_NUM_SCENARIOS)[:, None]
_SAMPLE_STRIDE = 7  # Coprime to _NUM_SCENARIOS, so that the leaves in one scenario get different samples.
_PROBE_INTERVAL = 16
# The acceptance probabilities of the children that a typical draft model gives. It is confident about half the time.
_PRIOR_SAMPLES = np.resize(
    [
        [0.95, 0.02, 0.01, 0],
        [0.55, 0.2, 0.08, 0.04],
        [0.85, 0.08, 0.02, 0.01],
        [0.35, 0.18, 0.1, 0.06],
        [0.7, 0.15, 0.05, 0],
    ],
    (_NUM_SCENARIOS, BRANCHES),
)


class Forecast:
    """Assumes that the next nodes to be expanded will get children like those that recent nodes got.

    Each recent expansion is kept as a sample, and a scenario gives one sample to each leaf. The gain is averaged over
    scenarios. Using average children instead would underestimate it, since only the good children get verified.
    """

    def __init__(self) -> None:
        self._recent_samples = _PRIOR_SAMPLES.copy()
        self._num_recorded = 0
        self._num_idle_rounds = 0

    @property
    def _samples(self) -> NDArray[np.float64]:
        # Poor samples stop all drafting, and so would never be replaced. The prior gives the model another try.
        return _PRIOR_SAMPLES if self._num_idle_rounds > _PROBE_INTERVAL else self._recent_samples

    def begin_round(self) -> None:
        """Call in each round in which the draft model could run, whether or not it does."""
        self._num_idle_rounds += 1

    def record(self, acceptance: AcceptanceEstimator, request_id: int, children: Sequence[Node]) -> None:
        """Takes the children of a node that was just expanded as a sample, in place of the oldest one."""
        best = sorted((acceptance.estimate(request_id, child) for child in children), reverse=True)[:BRANCHES]
        self._recent_samples[self._num_recorded % _NUM_SCENARIOS] = best + [0.0] * (BRANCHES - len(best))
        self._num_recorded += 1
        self._num_idle_rounds = 0

    def max_gain_per_expansion(self, budget: Budget) -> float:
        """Bounds the gain of expanding one node, by assuming that it is accepted and that all rows cost the least."""
        return float(np.maximum(self._samples - budget.first_row_cost, 0).sum()) / _NUM_SCENARIOS

    def gain_function(
        self, drafted_gains: Sequence[float], leaf_gains: Sequence[float], budget: Budget
    ) -> Callable[[int], float]:
        """Returns a function that predicts, for any n, the extra tokens gained by expanding the first n leaves.

        `drafted_gains` are the expected gains of the nodes drafted so far, with which the children compete for rows.
        """
        num_drafted = len(drafted_gains)
        picks = (_SCENARIO_INDICES + np.arange(0, _SAMPLE_STRIDE * len(leaf_gains), _SAMPLE_STRIDE)) % _NUM_SCENARIOS
        child_gains = self._samples[picks] * np.array(leaf_gains)[:, None]
        gains = np.empty((_NUM_SCENARIOS, num_drafted + BRANCHES * len(leaf_gains)))
        gains[:, :num_drafted] = drafted_gains
        gains[:, num_drafted:] = child_gains.reshape(_NUM_SCENARIOS, -1)
        gain_so_far = float(budget.net_gains(gains[0, :num_drafted]).max()) if drafted_gains else 0.0

        def extra_gain(num_leaves: int) -> float:
            best = budget.net_gains(gains[:, : num_drafted + BRANCHES * num_leaves]).max(axis=1)
            return float(best.sum()) / _NUM_SCENARIOS - gain_so_far

        return extra_gain
