"""The second part of a run: optimizer steps until the time or the epochs are used, with news and saves on the way."""

import time
from collections.abc import Callable
from statistics import mean
from typing import Generic, TypeVar

from paceline.training.dataset import Dataset, leading
from paceline.training.folder import Progress
from paceline.training.trainer import Score, Trainer
from paceline.utils.progress import Pace

_BATCH_ROWS = 1024
_WARM_UP_STEPS, _DECAY_SHARE = 10, 0.7
_CHORE_SHARE = 0.05  # of the time, at most, for each

Outcome = TypeVar("Outcome")


class _Chore(Generic[Outcome]):
    """Saving and judging take a second for a small model, and minutes for a large one."""

    def __init__(self, work: Callable[[], Outcome]) -> None:
        self.seconds = self._ended = 0.0
        self._work = work

    @property
    def is_affordable(self) -> bool:
        return self.seconds <= _CHORE_SHARE * (time.monotonic() - self._ended)

    def __call__(self) -> Outcome:
        began, outcome = time.monotonic(), self._work()
        self._ended = time.monotonic()
        self.seconds = self._ended - began
        return outcome


def run_steps(
    trainer: Trainer,
    dataset: Dataset,
    progress: Progress,
    *,
    epochs: int,
    peak_rate: float,
    seconds_left: Callable[[], float],
    save: Callable[[], None],
    report: Callable[[str], None],
) -> Score:
    """The learning rate falls to nothing at whichever end comes first."""
    judging, saving = _Chore(lambda: trainer.judge(dataset.held_out)), _Chore(save)
    windows, pace, first_step = dataset.shuffled(progress.windows), Pace(), progress.steps
    losses: list[float] = []

    def tell(score: Score | None) -> None:
        news = [f"step {progress.steps:,}", f"epoch {progress.rows / dataset.rows:.1f}"]
        news += [f"loss {mean(losses):.2f}"] if losses else []
        if score:
            shares = " ".join(f"{share:.0%}" for share in score.acceptance)
            news += [f"held-out loss {score.loss:.2f}", f"acceptance by depth {shares}"]
        report(", ".join(news))
        losses.clear()

    def seconds_for_steps() -> float:
        """Leaves enough for one more step, and for the last chores."""
        return seconds_left() - 1.5 * (judging.seconds + saving.seconds) - progress.seconds / max(progress.steps, 1)

    saving()
    tell(score := judging())
    while (seconds := seconds_for_steps()) > 0:
        if (done := max(progress.seconds / (progress.seconds + seconds), progress.rows / (epochs * dataset.rows))) >= 1:
            break
        began, batch = time.monotonic(), leading(windows, min(_BATCH_ROWS, dataset.rows))
        rate = peak_rate * min(1.0, (progress.steps + 1) / _WARM_UP_STEPS, (1 - done) / _DECAY_SHARE)
        losses.append(trainer.step(batch, progress.steps + 1, rate))
        progress.add(len(batch), sum(window.rows for window in batch), time.monotonic() - began)
        if pace.is_due():
            if saving.is_affordable:
                saving()
            tell(judging() if judging.is_affordable else None)
    if progress.steps > first_step:
        tell(score := judging())
        saving()
    return score
