"""Turns the trials of `bench long` into its report."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from statistics import mean
from typing import Any, NamedTuple

from paceline.bench.charts import Chart
from paceline.bench.report import Report, Spread, percent
from paceline.bench.timing import Decoded
from paceline.config import REFRESHES
from paceline.kv_cache.partial.drift import PartialMetrics

_MIN_USEFUL_SPEEDUP = 1.05


class Step(NamedTuple):
    """The times of one decode step."""

    kind: str  # "full", "partial" or "refresh"
    drafting_seconds: float
    verifying_seconds: float


@dataclass
class Trial:
    """One answer of one contender at one context length."""

    context: int
    contender: str
    decoded: Decoded = field(default_factory=lambda: Decoded(0, 0.0))
    steps: list[Step] = field(default_factory=list)  # empty for a peer
    num_held_steps: int = 0  # the partial steps of deferred verification, which give no output and are not in `steps`
    partial: PartialMetrics = field(default_factory=PartialMetrics)


def long_report(trials: Sequence[Trial], settings: dict[str, Any], notes: Sequence[str]) -> Report:
    groups: dict[tuple[int, str], list[Trial]] = {}
    for trial in sorted(trials, key=lambda trial: trial.context):
        groups.setdefault((trial.context, trial.contender), []).append(trial)
    cells = [_cell(group, groups.get((context, "full"))) for (context, _), group in groups.items()]

    phases = ["drafting", "verifying", "partial_step", "refresh_step"]
    table = [["context", "", "tokens/s", "over full", "by repeat", "tokens a step"]]
    table[0] += [*(name.replace("_", " ") + " ms" for name in phases), "drift"]
    for cell in cells:
        row = [str(cell["context"]), cell["contender"], f"{cell['tokens_per_second']:.1f}"]
        row += [f"{cell['over_full']:.2f}", str(Spread(**cell["by_repeat"]))] if cell["over_full"] else ["", ""]
        row += [f"{cell['tokens_per_step']:.2f}" if cell["tokens_per_step"] else ""]
        for phase in phases:
            seconds = cell[f"{phase}_seconds"]
            row.append("" if seconds is None else f"{1000 * seconds:.0f}")
        table.append([*row, percent(cell["drift"])])

    pays_from = dict(_pays_from(cells))
    verdicts = [_verdict(name, context) for name, context in pays_from.items()]
    results = {"cells": cells, "pays_from": pays_from}
    return Report("long", settings, results, table, [*verdicts, *notes], _charts(cells))


def _verdict(name: str, context: int | None) -> str:
    claim = f"{name} gains {_MIN_USEFUL_SPEEDUP - 1:.0%} or more over full"
    if context is None:
        return f"{claim} at no length up to the longest tried."
    return f"{claim} from {context:,} tokens on, of the lengths tried."


def _charts(cells: Sequence[dict[str, Any]]) -> list[Chart]:
    def chart(title: str, unit: str, key: str, scale: int = 1, reference: tuple[str, float] | None = None) -> Chart:
        points = ((cell["contender"], cell["context"], cell[key] and scale * cell[key]) for cell in cells)
        return Chart.of(f"{title} against context", "tokens of context", unit, points, reference)

    return [
        chart("Speed", "tokens/s", "tokens_per_second"),
        chart("Speed-up", "speed over full verification", "over_full", reference=("full", 1)),
        chart("Drift", "% of checked tokens", "drift", 100),
    ]


def _cell(trials: Sequence[Trial], full_trials: Sequence[Trial] | None) -> dict[str, Any]:
    """Summarizes one contender at one context length. `full_trials` are those of the baseline, if it was run."""

    def mean_of(seconds: list[float]) -> float | None:
        return mean(seconds) if seconds else None

    decoded = Decoded.total(trial.decoded for trial in trials)
    steps = [step for trial in trials for step in trial.steps]
    baseline = [trial.decoded for trial in full_trials] if full_trials and full_trials is not trials else []
    speedups = [trial.decoded.rate / full.rate for trial, full in zip(trials, baseline, strict=False) if full.rate]
    return {
        "context": trials[0].context,
        "contender": trials[0].contender,
        "tokens_per_second": decoded.rate,
        "over_full": decoded.rate / Decoded.total(baseline).rate if speedups else None,
        "by_repeat": asdict(Spread.of(speedups)) if speedups else None,
        "tokens_per_step": decoded.tokens / (len(steps) + sum(trial.num_held_steps for trial in trials))
        if steps
        else None,
        "drafting_seconds": mean_of([step.drafting_seconds for step in steps]),
        "verifying_seconds": mean_of([step.verifying_seconds for step in steps]),
        **{
            f"{kind}_step_seconds": mean_of(
                [step.drafting_seconds + step.verifying_seconds for step in steps if step.kind == kind]
            )
            for kind in ("partial", "refresh")
        },
        "drift": sum((trial.partial for trial in trials), PartialMetrics()).drift,
    }


def _pays_from(cells: Sequence[dict[str, Any]]) -> Iterator[tuple[str, int | None]]:
    """Yields each refresh mode with the shortest context from which it always beats full verification, or None.

    A context at which no step was partial does not count, since any gain there is noise.
    """
    for name in REFRESHES:
        longest_first = [cell for cell in reversed(cells) if cell["contender"] == name and cell["over_full"]]
        if longest_first:
            paying = takewhile(
                lambda cell: cell["over_full"] >= _MIN_USEFUL_SPEEDUP and cell["partial_step_seconds"], longest_first
            )
            yield name, min((cell["context"] for cell in paying), default=None)
