"""Each round's choice between waiting for repaired drafts and going on at once. It reads no clock."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Mode = Literal["ordinary", "parallel"]

AUTO_FANOUT = 16  # the time that verifying takes is the usual limit
REPAIR_SHARE = 0.75  # of the time that the target would wait, so that a reply has slack

_RATE = 0.12
_REMEMBERED_ROUNDS = 60
_MIN_GAIN = 1.02  # tokens for a request with a valid draft; below it, drafting cannot pay
_PROBE_INTERVAL, _PROBE_ROUNDS = 32, 4


def rollback_threshold(
    tokens_each: float, *, verify_all: float, verify_survivors: float, repair: float, ahead: float
) -> float:
    """r*: the share of rollbacks at which both modes gain as many tokens a second.

    With L tokens for each valid draft, an ordinary round gains L in `verify_all + repair`, and a parallel one
    r + (1 - r) L in the longer of `verify_survivors` and `ahead`. The paper's formula is the case in which verifying
    takes T_T whatever its rows, a repair is the draft steps alone, and drafting ahead is always hidden.
    """
    if tokens_each <= 1:
        return 1.0
    ordinary, parallel = verify_all + repair, max(verify_survivors, ahead)
    return tokens_each * (1 - parallel / max(ordinary, 1e-9)) / (tokens_each - 1)


@dataclass
class _Smoothed:
    value: float
    count: int = 0

    def add(self, sample: float) -> None:
        """A plain mean at first, so that the opening guess is soon forgotten."""
        self.count += 1
        self.value += max(_RATE, 1 / (self.count + 1)) * (sample - self.value)


@dataclass
class _Record:
    """For batches of about one size."""

    tokens_each: _Smoothed = field(default_factory=lambda: _Smoothed(2.0))  # L
    rows_each: _Smoothed = field(default_factory=lambda: _Smoothed(2.0))  # the draft's
    rollback_ratio: _Smoothed = field(default_factory=lambda: _Smoothed(0.5))
    repair_seconds: _Smoothed = field(default_factory=lambda: _Smoothed(0.0))  # draft steps and the round trip
    ahead_seconds: _Smoothed = field(default_factory=lambda: _Smoothed(0.0))  # the same, until the first pre-drafts
    rounds_since_repair: int = 0


class Choice(NamedTuple):
    number: int
    mode: Mode
    rollback_ratio: float
    threshold: float


class ModeController:
    def __init__(self, setting: str) -> None:
        self.rounds: dict[Mode, int] = {"ordinary": 0, "parallel": 0}
        self.threshold = 0.0  # of the last round
        self.recent: deque[Choice] = deque(maxlen=_REMEMBERED_ROUNDS)
        self._setting = setting
        self._records: dict[int, _Record] = {}
        self._record = _Record()
        self._requests = self._idle_rounds = 0
        self._is_adaptive = False
        self._step_seconds: Callable[[float], float] = lambda draft_tokens: 0.0

    @property
    def rollback_ratio(self) -> float:
        return self._record.rollback_ratio.value

    @property
    def tokens_per_draft(self) -> float:
        return self._record.tokens_each.value

    @property
    def is_drafting(self) -> bool:
        """While drafts gain nothing, only a few rounds now and then ask for them."""
        return self._idle_rounds % _PROBE_INTERVAL < _PROBE_ROUNDS

    def begin_round(self, requests: int, step_seconds: Callable[[float], float], *, is_adaptive: bool) -> None:
        """`step_seconds` gives the time of this round's pass by its draft tokens, which an adaptive policy chooses."""
        self._requests, self._step_seconds, self._is_adaptive = requests, step_seconds, is_adaptive
        self._record = self._records.setdefault(requests.bit_length(), _Record())
        self._idle_rounds = self._idle_rounds + 1 if is_adaptive and self.tokens_per_draft < _MIN_GAIN else 0

    def awaits_late_predrafts(self) -> bool:
        """If the round will probably need repairs anyway, it is quicker to ask for them now."""
        return self._mode(self.rollback_ratio, self._record.ahead_seconds.value) == "parallel"

    def choose(self, rollback_ratio: float) -> Mode:
        """Call with the pre-drafts in hand, so that the time they took is spent whatever the mode."""
        record = self._record
        record.rollback_ratio.add(rollback_ratio)
        record.rounds_since_repair += rollback_ratio > 0
        mode = self._mode(rollback_ratio, 0.0)
        if self._setting == "hybrid" and record.rounds_since_repair >= _PROBE_INTERVAL:
            mode = "ordinary"  # or a repair that once was slow would never be timed again
        self.rounds[mode] += 1
        self.recent.append(Choice(sum(self.rounds.values()), mode, rollback_ratio, self.threshold))
        return mode

    def observe_repair(self, seconds: float) -> None:
        self._record.repair_seconds.add(seconds)
        self._record.rounds_since_repair = 0

    def observe_ahead(self, seconds: float) -> None:
        self._record.ahead_seconds.add(seconds)

    def observe_gain(self, tokens_each: float, rows_each: float) -> None:
        """The means over the requests that had a valid draft in the last round."""
        self._record.tokens_each.add(tokens_each)
        self._record.rows_each.add(rows_each)

    def _mode(self, rollback_ratio: float, ahead_seconds: float) -> Mode:
        rows = self._requests * self._record.rows_each.value
        everyone, survivors = self._step_seconds(rows), self._step_seconds(rows * (1 - rollback_ratio))
        if self._is_adaptive:  # the survivors take the rows that are left free, which is worth what the last row costs
            respent = everyone - (everyone - self._step_seconds(max(rows - 1, 0))) * rows * rollback_ratio
            survivors += (1 - rollback_ratio) * (min(respent, survivors) - survivors)
        threshold = rollback_threshold(
            self.tokens_per_draft,
            verify_all=everyone,
            verify_survivors=survivors,
            repair=self._record.repair_seconds.value,
            ahead=ahead_seconds,
        )
        self.threshold = min(max(threshold, 0.0), 1.0)
        if self._setting == "hybrid":
            return "parallel" if rollback_ratio <= self.threshold else "ordinary"
        return "parallel" if self._setting == "parallel" else "ordinary"
