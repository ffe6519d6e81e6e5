"""Progress bars and notices, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

Advance = Callable[[float], None]

_SECONDS_BETWEEN_LOG_LINES = 5.0


class Pace:
    """Spaces the news of a long run: soon at first, then every two minutes."""

    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), 15.0

    def is_due(self) -> bool:
        if is_due := time.monotonic() - self._last >= self._seconds:
            self._last, self._seconds = time.monotonic(), min(2 * self._seconds, 120.0)
        return is_due


@dataclass(frozen=True)
class Reporter:
    quiet: bool = False

    def notice(self, text: str) -> None:
        if not self.quiet:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        """A bar on a terminal; in a log, a line every few seconds."""
        if self.quiet or not sys.stderr.isatty():
            yield self._log_lines(description, total)
            return
        from rich.console import Console  # only here, so that `make gpu-check` runs without it
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
        )
        with Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=2
        ) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)

    def _log_lines(self, description: str, total: float) -> Advance:
        done, last_line = 0.0, time.monotonic()

        def advance(amount: float) -> None:
            nonlocal done, last_line
            done += amount
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
                last_line = time.monotonic()
                self.notice(f"{description}: {done / total:.0%}")

        return advance
