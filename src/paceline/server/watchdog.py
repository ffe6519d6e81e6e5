"""A timeout that is cheap enough to restart for each chunk of each stream."""

import asyncio
import time
from collections.abc import Callable


class Watchdog:
    """Calls `on_timeout` once `since` is `seconds` old, and then after each further such time.

    To restart it, set `since` to `time.monotonic()`, or to None for a pause. Its one timer is moved only when it fires.
    """

    def __init__(self, seconds: float, on_timeout: Callable[[], object]) -> None:
        self.since: float | None = None
        self._seconds = seconds
        self._on_timeout = on_timeout
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        seconds_left = self._seconds if self.since is None else self.since + self._seconds - time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(
            seconds_left if seconds_left > 0 else self._seconds, self._check
        )
        if seconds_left <= 0:
            self._on_timeout()
