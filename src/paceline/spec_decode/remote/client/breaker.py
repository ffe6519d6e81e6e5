"""The circuit breaker for one drafter: how long to wait for it, and when to stop using it. It reads no clock."""

from enum import IntEnum

MAX_MISSES = 3  # The paper's C_max.
MAX_LOST_SECONDS = 0.8  # The most time that consecutive misses may waste in all.
_INITIAL_TIMEOUT = 0.25
_MIN_TIMEOUT = 0.05
_INITIAL_BACKOFF = 0.25
_MAX_BACKOFF = 8.0
_REPLIES_TO_RESET_BACKOFF = 32
_SMOOTHING = 0.125


class State(IntEnum):
    CLOSED = 0  # The drafter is in use.
    HALF_OPEN = 1  # The drafter is on trial, and one miss opens the breaker again.
    OPEN = 2  # The drafter is not in use. That is also the state before the first handshake.


class Breaker:
    """Derives a timeout from the measured latency, as TCP does, and counts the waits that end with no reply."""

    def __init__(self) -> None:
        self.state = State.OPEN
        self.retry_at = 0.0  # When an open breaker allows the next attempt to connect.
        self._backoff = _INITIAL_BACKOFF
        self._latency = _INITIAL_TIMEOUT / 4
        self._deviation = _INITIAL_TIMEOUT / 8
        self._num_misses = 0
        self._num_replies = 0
        self._lost_seconds = 0.0
        self._was_too_slow = False

    @property
    def timeout(self) -> float:
        """The seconds to wait for a reply: well above the usual latency, and twice as long after each miss."""
        base_timeout = max(2 * self._latency + 4 * self._deviation, _MIN_TIMEOUT)
        return float(min(base_timeout * 2**self._num_misses, MAX_LOST_SECONDS - self._lost_seconds))

    def record_handshake(self) -> None:
        """Puts the drafter back in use. The handshake serves as the probe, so no request has to wait for one."""
        self.state = State.HALF_OPEN if self._was_too_slow else State.CLOSED

    def record_reply(self, waited: float | None = None) -> None:
        """`waited` is None for a reply that arrived before it was needed, which says nothing about the latency."""
        if waited is not None:
            self._deviation += _SMOOTHING * (abs(waited - self._latency) - self._deviation)
            self._latency += _SMOOTHING * (waited - self._latency)
        self.state = State.CLOSED
        self._num_misses = 0
        self._lost_seconds = 0.0
        self._was_too_slow = False
        self._num_replies += 1
        if self._num_replies >= _REPLIES_TO_RESET_BACKOFF:
            self._backoff = _INITIAL_BACKOFF

    def record_miss(self, waited: float) -> bool:
        """Returns True if the breaker should open.

        A wait that the policy's deadline cut short counts as lost time, but not as a miss.
        """
        self._num_misses += waited >= self.timeout
        self._lost_seconds += waited
        max_misses = 1 if self.state is State.HALF_OPEN else MAX_MISSES
        self._was_too_slow = self._num_misses >= max_misses or self._lost_seconds >= MAX_LOST_SECONDS - _MIN_TIMEOUT
        return self._was_too_slow

    def open(self, now: float) -> None:
        """Takes the drafter out of use. The time until the retry doubles for as long as the drafter keeps failing."""
        self.state = State.OPEN
        self.retry_at = now + self._backoff
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF)
        self._num_misses = 0
        self._num_replies = 0
        self._lost_seconds = 0.0
