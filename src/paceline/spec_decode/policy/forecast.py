"""What one more pass of a draft model is likely to add to a tree."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from paceline.spec_decode.policy.acceptance import AcceptanceEstimator
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.tree import Node

BRANCHES = 4
_SCENARIOS = 32
_SCENARIO_NUMBERS = np.arange(_SCENARIOS)[:, None]
_PROBE_INTERVAL = 16
# The chances of a fair drafter's choices: sure of itself about half the time.
_FAIR_DRAFTER = np.resize(
    [
        [0.95, 0.02, 0.01, 0],
        [0.55, 0.2, 0.08, 0.04],
        [0.85, 0.08, 0.02, 0.01],
        [0.35, 0.18, 0.1, 0.06],
        [0.7, 0.15, 0.05, 0],
    ],
    (_SCENARIOS, BRANCHES),
)


class Forecast:
    """Supposes that the next nodes get children like those that recent nodes got.

    It averages over scenarios rather than using average children, since the policy will buy only the good ones.
    """

    def __init__(self) -> None:
        self._recent = _FAIR_DRAFTER.copy()
        self._recorded = 0
        self._idle_rounds = 0

    @property
    def _samples(self) -> NDArray[np.float64]:
        # A drafter that was given up on is tried again now and then.
        return _FAIR_DRAFTER if self._idle_rounds > _PROBE_INTERVAL else self._recent

    def begin_round(self) -> None:
        self._idle_rounds += 1

    def record(self, acceptance: AcceptanceEstimator, request_id: int, children: Sequence[Node]) -> None:
        best = sorted((acceptance.estimate(request_id, child) for child in children), reverse=True)[:BRANCHES]
        self._recent[self._recorded % _SCENARIOS] = best + [0.0] * (BRANCHES - len(best))
        self._recorded += 1
        self._idle_rounds = 0

    def gain_each(self, budget: Budget) -> float:
        """The most that giving children to one node can gain: as if it were certain, and no row cost more."""
        return float(np.maximum(self._samples - budget.first_row_price, 0).sum()) / _SCENARIOS

    def gains(self, drafted: Sequence[float], leaves: Sequence[float], budget: Budget) -> Callable[[int], float]:
        """Tokens gained, beside those `drafted` so far, by giving children to some count of the first `leaves`.

        Nodes are given by their chances.
        """
        picks = (_SCENARIO_NUMBERS + np.arange(0, 7 * len(leaves), 7)) % _SCENARIOS
        accept_probs = np.empty((_SCENARIOS, len(drafted) + BRANCHES * len(leaves)))
        accept_probs[:, : len(drafted)] = drafted
        accept_probs[:, len(drafted) :] = (self._samples[picks] * np.array(leaves)[:, None]).reshape(_SCENARIOS, -1)
        before = float(budget.gains(accept_probs[0, : len(drafted)]).max()) if drafted else 0.0

        def gain(count: int) -> float:
            best = budget.gains(accept_probs[:, : len(drafted) + BRANCHES * count]).max(axis=1)
            return float(best.sum()) / _SCENARIOS - before

        return gain
