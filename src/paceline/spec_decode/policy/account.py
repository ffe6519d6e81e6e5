"""Keeps a way of decoding in use only while it is measured to be faster than the simpler one."""

_MAX_CREDIT = 8.0
_MAX_DEBT = 24.0
_MAX_RESERVE = 32.0  # So one text that drafts badly does not stop the drafts for the texts after it.
_WRITE_OFF = 1 / 64  # of what has been invested, in each round
# Closing throws an investment away, and a long rest must then pay for it. So that takes more than a few unlucky
# rounds: the account may be overdrawn by this share of what is still invested.
_OVERDRAFT = 1 / 3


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
        self._reserve = 0.0  # What was saved beyond the most credit. It pays for investments and shortens rests.

    def add(self, saved: float = 0.0, invested: float = 0.0) -> None:
        """Counts a round. Time that later rounds may profit from, as from a prefill, is charged to those."""
        self._invested = min(self._invested + invested, _MAX_DEBT)
        due = self._invested * (_WRITE_OFF if self.is_open else 1)
        self._invested -= due
        credit = self._credit + self._allowance + saved - due
        drawn = min(due if self.is_open else max(-credit, self._allowance), self._reserve)
        self._reserve = min(self._reserve - drawn + max(credit + drawn - _MAX_CREDIT, 0), _MAX_RESERVE)
        self._credit = min(max(credit + drawn, -_MAX_DEBT), _MAX_CREDIT)
        self.is_open = self._credit > (-_OVERDRAFT * self._invested if self.is_open else self._stake)
