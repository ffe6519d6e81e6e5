"""The outcome of `bench long`."""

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

_WORTHWHILE = 1.05


class Step(NamedTuple):
    kind: str
    drafting: float
    verifying: float


@dataclass
class Run:
    context: int
    contender: str
    decoded: Decoded = field(default_factory=lambda: Decoded(0, 0.0))
    steps: list[Step] = field(default_factory=list)  # a peer has none
    partial: PartialMetrics = field(default_factory=PartialMetrics)


def long_report(runs: Sequence[Run], settings: dict[str, Any], notes: Sequence[str]) -> Report:
    groups: dict[tuple[int, str], list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.context):
        groups.setdefault((run.context, run.contender), []).append(run)
    cells = [_cell(group, groups.get((context, "full"))) for (context, _), group in groups.items()]

    times = ["drafting", "verifying", "partial_step", "refresh_step"]
    table = [["context", "", "tokens/s", "over full", "by repeat", "tokens a step"]]
    table[0] += [*(name.replace("_", " ") + " ms" for name in times), "drift"]
    for cell in cells:
        row = [str(cell["context"]), cell["contender"], f"{cell['tokens_per_second']:.1f}"]
        row += [f"{cell['over_full']:.2f}", str(Spread(**cell["by_repeat"]))] if cell["over_full"] else ["", ""]
        row += [f"{cell['tokens_per_step']:.2f}" if cell["tokens_per_step"] else ""]
        row += ["" if (seconds := cell[f"{name}_seconds"]) is None else f"{1000 * seconds:.0f}" for name in times]
        table.append([*row, percent(cell["drift"])])

    pays_from = dict(_pays_from(cells))
    verdicts = [
        f"{name} gains {_WORTHWHILE - 1:.0%} or more over full "
        + (f"from {context:,} tokens on, of the lengths tried." if context else "at no length up to the longest tried.")
        for name, context in pays_from.items()
    ]
    return Report(
        "long", settings, {"cells": cells, "pays_from": pays_from}, table, [*verdicts, *notes], _charts(cells)
    )


def _charts(cells: Sequence[dict[str, Any]]) -> list[Chart]:
    def chart(title: str, unit: str, key: str, scale: int = 1, mark: tuple[str, float] | None = None) -> Chart:
        points = ((cell["contender"], cell["context"], cell[key] and scale * cell[key]) for cell in cells)
        return Chart.of(f"{title} against context", "tokens of context", unit, points, mark)

    return [
        chart("Speed", "tokens/s", "tokens_per_second"),
        chart("Speed-up", "speed over full verification", "over_full", mark=("full", 1)),
        chart("Drift", "% of checked tokens", "drift", 100),
    ]


def _cell(runs: Sequence[Run], full: Sequence[Run] | None) -> dict[str, Any]:
    def mean_of(seconds: list[float]) -> float | None:
        return mean(seconds) if seconds else None

    decoded, steps = Decoded.total(run.decoded for run in runs), [step for run in runs for step in run.steps]
    pairs = [] if full is runs else [(a.decoded, b.decoded) for a, b in zip(runs, full or (), strict=False)]
    each = [ours.rate / theirs.rate for ours, theirs in pairs if theirs.rate]
    return {
        "context": runs[0].context,
        "contender": runs[0].contender,
        "tokens_per_second": decoded.rate,
        "over_full": decoded.rate / Decoded.total(theirs for _, theirs in pairs).rate if each else None,
        "by_repeat": asdict(Spread.of(each)) if each else None,
        "tokens_per_step": decoded.tokens / len(steps) if steps else None,
        "drafting_seconds": mean_of([step.drafting for step in steps]),
        "verifying_seconds": mean_of([step.verifying for step in steps]),
        **{
            f"{kind}_step_seconds": mean_of([step.drafting + step.verifying for step in steps if step.kind == kind])
            for kind in ("partial", "refresh")
        },
        "drift": sum((run.partial for run in runs), PartialMetrics()).drift,
    }


def _pays_from(cells: Sequence[dict[str, Any]]) -> Iterator[tuple[str, int | None]]:
    for name in REFRESHES:
        if own := [cell for cell in cells if cell["contender"] == name and cell["over_full"]]:
            paying = takewhile(
                lambda cell: cell["over_full"] >= _WORTHWHILE and cell["partial_step_seconds"], own[::-1]
            )
            yield name, min((cell["context"] for cell in paying), default=None)
