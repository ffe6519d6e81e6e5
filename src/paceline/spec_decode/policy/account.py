"""Keeps a way of decoding in use only while it is measured to be faster than the simpler one."""

_MAX_CREDIT = 8.0
_MAX_DEBT = 24.0
_WRITE_OFF = 1 / 64  # of what has been invested, in each round


class Account:
    """Adds up the time that has been saved, in rounds of the simpler way. It closes when that is used up.

    Every round adds the `allowance`, and a closed account opens again once it has the `stake` for another trial.
    So the allowance is the most that is lost in the long run, whatever the trials cost.
    """

    def __init__(self, allowance: float, stake: float) -> None:
        self.is_open = True
        self._allowance = allowance
        self._stake = stake
        self._credit = 2 * stake
        self._invested = 0.0

    def add(self, saved: float = 0.0, invested: float = 0.0) -> None:
        """Counts a round. Time that later rounds may profit from, as from a prefill, is charged to those."""
        self._invested = min(self._invested + invested, _MAX_DEBT)
        due = self._invested * (_WRITE_OFF if self.is_open else 1)
        self._invested -= due
        self._credit = min(max(self._credit + self._allowance + saved - due, -_MAX_DEBT), _MAX_CREDIT)
        self.is_open = self._credit > (0 if self.is_open else self._stake)
