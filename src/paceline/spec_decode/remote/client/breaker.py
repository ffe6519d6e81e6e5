"""How long to wait for one drafter, and when to stop asking it. It reads no clock."""

from enum import IntEnum

MAX_MISSES = 3
MAX_LOST_SECONDS = 0.8  # in waiting for nothing, over misses in a row
_FIRST_PATIENCE, _MIN_PATIENCE = 0.25, 0.05
_FIRST_REST, _MAX_REST = 0.25, 8.0
_ANSWERS_TO_FORGIVE = 32
_RATE = 0.125


class State(IntEnum):
    CLOSED = 0  # the drafter is in use
    HALF_OPEN = 1  # on trial: one miss opens it again
    OPEN = 2


class Breaker:
    def __init__(self) -> None:
        self.state = State.OPEN
        self.rest_until = 0.0
        self._rest = _FIRST_REST
        self._latency, self._deviation = _FIRST_PATIENCE / 4, _FIRST_PATIENCE / 8
        self._misses = self._answers = 0
        self._lost_seconds = 0.0
        self._was_late = False

    @property
    def patience(self) -> float:
        """Seconds to wait for a reply: well past the usual, and twice as long after each miss."""
        usual = max(2 * self._latency + 4 * self._deviation, _MIN_PATIENCE)
        return float(min(usual * 2**self._misses, MAX_LOST_SECONDS - self._lost_seconds))

    def greeted(self) -> None:
        """The handshake is the probe: no request waits for it."""
        self.state = State.HALF_OPEN if self._was_late else State.CLOSED

    def answered(self, waited: float | None = None) -> None:
        if waited is not None:
            self._deviation += _RATE * (abs(waited - self._latency) - self._deviation)
            self._latency += _RATE * (waited - self._latency)
        self.state, self._misses, self._lost_seconds, self._was_late = State.CLOSED, 0, 0.0, False
        self._answers += 1
        if self._answers >= _ANSWERS_TO_FORGIVE:
            self._rest = _FIRST_REST

    def missed(self, waited: float) -> bool:
        """True if the breaker should open. A wait that the policy cut short costs time, but proves nothing."""
        timed_out = waited >= self.patience
        self._misses += timed_out
        self._lost_seconds += waited
        limit = 1 if self.state is State.HALF_OPEN else MAX_MISSES
        self._was_late = self._misses >= limit or self._lost_seconds >= MAX_LOST_SECONDS - _MIN_PATIENCE
        return self._was_late

    def open(self, now: float) -> None:
        """The rest doubles for as long as the drafter keeps failing."""
        self.state, self.rest_until, self._rest = State.OPEN, now + self._rest, min(2 * self._rest, _MAX_REST)
        self._misses, self._answers, self._lost_seconds = 0, 0, 0.0
