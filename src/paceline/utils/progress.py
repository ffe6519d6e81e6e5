"""Progress bars and notices, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

Advance = Callable[[float], None]  # adds an amount of finished work to a task's progress

_SECONDS_BETWEEN_LOG_LINES = 5.0
_FIRST_REPORT_SECONDS = 15.0
_MAX_REPORT_SECONDS = 120.0


class ReportTimer:
    """Says when a long run should report its progress. The interval doubles each time, up to two minutes."""

    def __init__(self) -> None:
        self._last_report = time.monotonic()
        self._interval = _FIRST_REPORT_SECONDS

    def is_due(self) -> bool:
        """Whether it is time to report. If so, the next interval starts."""
        now = time.monotonic()
        if now - self._last_report < self._interval:
            return False
        self._last_report = now
        self._interval = min(2 * self._interval, _MAX_REPORT_SECONDS)
        return True


@dataclass(frozen=True)
class Reporter:
    """Shows notices and progress to the user, unless it is `quiet`."""

    quiet: bool = False

    def notice(self, text: str) -> None:
        if not self.quiet:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        """Shows a task's progress: as a bar on a terminal, and otherwise as a line every few seconds."""
        if self.quiet or not sys.stderr.isatty():
            yield self._log_progress(description, total)
            return
        # Imported here so that `make gpu-check` runs without rich.
        from rich.console import Console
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

    def _log_progress(self, description: str, total: float) -> Advance:
        done = 0.0
        last_logged = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal done, last_logged
            done += amount
            if time.monotonic() - last_logged > _SECONDS_BETWEEN_LOG_LINES:
                last_logged = time.monotonic()
                self.notice(f"{description}: {done / total:.0%}")

        return advance
