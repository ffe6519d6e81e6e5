"""Sets the size of a pass before its candidates are known, as a back end that replays graphs needs it."""

import numpy as np

from paceline.backends.segments import Floats
from paceline.config import MAX_DRAFT_TOKENS

_NODES = np.append(0, np.geomspace(1 / 64, MAX_DRAFT_TOKENS, 73))  # for each request, at which the gain is kept
_LEARNING_RATES = 0.2, 0.7  # for one request, and for a batch so large that one round shows its gains
_PRICE = 0.002  # in tokens. A row that the pass has anyway still adds to its attention, and to its experts.


class RoundSizer:
    """Assumes that a round's candidates will gain what those of the last rounds would have, at each size."""

    def __init__(self) -> None:
        self._gains = 2 * (1 - 0.6**_NODES)  # for each request; it starts hopeful

    def row_costs(self, row_costs: Floats, num_requests: int, *, is_fixed: bool) -> Floats:
        """Takes a budget's costs, and returns those of the pass with the highest net gain, whose rows are paid for."""
        counts = np.arange(len(row_costs))
        if not is_fixed:
            gains = num_requests * np.interp(counts / num_requests, _NODES, self._gains)
            counts = counts[: (gains - row_costs).argmax() + 1]
        return counts.astype(np.float64) * (0 if is_fixed else _PRICE)

    def observe(self, gains: Floats) -> None:
        """Takes `Chosen.gains`."""
        totals = np.append(0, -np.sort(-gains[gains > 0]).cumsum())
        mean_gains = np.interp(_NODES * len(gains), np.arange(len(totals)), totals) / len(gains)
        self._gains += min(_LEARNING_RATES[0] + (len(gains) - 1) / 64, _LEARNING_RATES[1]) * (mean_gains - self._gains)
