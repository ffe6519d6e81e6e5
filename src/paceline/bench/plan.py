"""Whether a remote drafter would pay, and how many targets it can serve. Every figure here is simulated."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from paceline.bench.remote_setup import CONTENDERS, Latencies, mode_charts
from paceline.bench.report import FORMAT_VERSION, Report, percent
from paceline.bench.simulator import Outcome, Scenario, simulate
from paceline.errors import FileError, OptionError
from paceline.spec_decode.remote.client.modes import AUTO_FANOUT
from paceline.utils.checks import check_choice, check_integer, check_number
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import read_json_object

MAX_REQUESTS = 1024
_COMPARED = ("plain", "local", "serial", "ordinary", "parallel", "hybrid")
_REQUEST_ROUNDS, _MIN_ROUNDS = 1500, 24
_WORTHWHILE = 1.05
_GAIN_KEPT = 0.8
_UPPER_BOUND_NOTE = (
    "The simulation leaves out the time that the host spends in Python, so its figures for a GPU are an upper bound."
)


@dataclass(frozen=True)
class Case:
    latencies: Latencies
    requests: int
    drafter_traffic: float = 0.0
    measured: dict[str, float] | None = None  # tokens a second, by contender


def checked_latencies(values: dict[str, Any]) -> Latencies:
    least = {"verify_seconds": 1e-6, "verify_row_seconds": 1e-9, "draft_seconds": 1e-6, "draft_row_seconds": 1e-9}
    return Latencies(
        *(
            check_number(name, values.get(name), least.get(name, 0), 1 if name == "acceptance" else 1000)
            for name in (one.name for one in fields(Latencies))
        )
    )


def read_cases(path: Path) -> list[Case]:
    """From the JSON of `bench remote`, with the latencies that its hybrid runs measured."""
    remedy = "give a file that `paceline bench remote --output` wrote"
    document = read_json_object(path, "a benchmark's result", remedy, version=FORMAT_VERSION, max_bytes=2**26)
    try:
        cells = document["results"]["cells"]
        for cell in cells:
            check_choice("contender", cell["contender"], CONTENDERS)
        cases = [
            Case(
                checked_latencies(cell["latencies"]),
                check_integer("concurrency", cell["concurrency"], 1, MAX_REQUESTS),
                check_number("drafter_traffic", cell["drafter_traffic"], 0, 0.95),
                {
                    other["contender"]: check_number(
                        "tokens_per_second", other["tokens_per_second"], 0, 1e9, above=True
                    )
                    for other in cells
                    if all(other[key] == cell[key] for key in ("concurrency", "drafter_traffic"))
                },
            )
            for cell in cells
            if cell["contender"] == "hybrid" and cell["latencies"]
        ]
    except (LookupError, TypeError, AttributeError, OptionError) as error:
        raise FileError(f"{path} is not a result of bench remote ({error}); {remedy}") from error
    if not cases:
        raise FileError(f"{path} has no run of the hybrid contender with drafts; {remedy}")
    return cases


def plan(
    cases: Sequence[Case], sharing: Sequence[int], draft_tokens: int | None, fanout: int | None, reporter: Reporter
) -> Report:
    """`sharing` lists how many targets one drafter is to serve."""
    runs = [
        (case, name, targets)
        for case in cases
        for name in case.measured or _COMPARED
        for targets in (sorted({1, *sharing}) if name == "hybrid" else [1])
    ]
    cells: list[dict[str, Any]] = []
    with reporter.task("Simulating", len(runs)) as advance:
        for case, name, targets in runs:
            settings = {"draft_tokens": draft_tokens, "draft_fanout": fanout} | CONTENDERS[name]
            outcome = _simulate(case, name, targets, settings)
            plain = _simulate(case, "plain", 1, settings).tokens_per_second
            cell = {"concurrency": case.requests, "drafter_traffic": case.drafter_traffic, "contender": name}
            cell |= {
                "targets_per_drafter": targets,
                **outcome._asdict(),
                "over_plain": outcome.tokens_per_second / plain,
            }
            measured = case.measured[name] if case.measured and targets == 1 else None
            cell |= {
                "measured_tokens_per_second": measured,
                "error": measured and outcome.tokens_per_second / measured - 1,
            }
            cells.append(cell)
            advance(1)
    settings = {"cases": [asdict(case) for case in cases], "draft_tokens": draft_tokens, "draft_fanout": fanout}
    notes = [_advice(case, cells) for case in cases]
    if errors := [abs(cell["error"]) for cell in cells if cell["error"] is not None]:
        notes.append(
            f"Against measurement: off by {sum(errors) / len(errors):.0%} on average, {max(errors):.0%} at most."
        )
    notes.append("These figures are simulated." + " Only the column that says so was measured." * bool(errors))
    notes.append(_UPPER_BOUND_NOTE)
    results = {"simulated": True, "cells": cells}
    return Report("plan", settings, results, _table(cells, bool(errors)), notes, list(mode_charts(cells)))


def _simulate(case: Case, contender: str, targets: int, settings: dict[str, Any]) -> Outcome:
    given = case.latencies
    if contender == "local":  # as fast as the remote one, but in turns with the target
        given, settings = replace(given, round_trip_seconds=0.0), settings | CONTENDERS["serial"]
    else:  # its own users' rows are taken to be spread evenly over its passes
        given = replace(given, draft_row_seconds=given.draft_row_seconds / (1 - case.drafter_traffic))
    scenario = Scenario(
        given,
        case.requests,
        targets,
        settings.get("draft_mode", "hybrid"),
        AUTO_FANOUT if settings["draft_fanout"] is None else settings["draft_fanout"],
        0 if contender == "plain" else settings["draft_tokens"],
    )
    rounds = 1 if contender == "plain" else max(_MIN_ROUNDS, _REQUEST_ROUNDS // (case.requests * targets))
    return simulate(scenario, rounds)


def _table(cells: list[dict[str, Any]], has_measurements: bool) -> list[list[str]]:
    heading = ["requests", "drafter's traffic", "", "targets a drafter", "simulated tokens/s", "over plain"]
    heading += ["accepted length", "survival", "parallel rounds", "drafter busy"]
    table = [heading + ["measured tokens/s", "error"] * has_measurements]
    for cell in cells:
        row = [str(cell["concurrency"]), percent(cell["drafter_traffic"]), cell["contender"]]
        row += [str(cell["targets_per_drafter"]), f"{cell['tokens_per_second']:.1f}"]
        row += [f"{cell[key]:.2f}" for key in ("over_plain", "accepted_length")]
        row += [percent(cell[key]) for key in ("survival", "parallel_share", "drafter_busy_share")]
        measured = cell["measured_tokens_per_second"]
        table.append(row + [f"{measured:.1f}" if measured else "", percent(cell["error"])] * has_measurements)
    return table


def _advice(case: Case, cells: list[dict[str, Any]]) -> str:
    gains = {
        cell["targets_per_drafter"]: cell["over_plain"]
        for cell in cells
        if (cell["concurrency"], cell["drafter_traffic"], cell["contender"])
        == (case.requests, case.drafter_traffic, "hybrid")
    }
    start = f"{case.requests} at once, traffic {case.drafter_traffic:.0%}: "
    if gains[1] < _WORTHWHILE:
        return start + "a remote drafter does not pay."
    most = max(count for count, gain in gains.items() if gain - 1 >= _GAIN_KEPT * (gains[1] - 1))
    sharing = f"; of those tried, {most} a drafter is the most targets that keep {_GAIN_KEPT:.0%} of that gain"
    return start + f"a remote drafter gives {gains[1]:.2f} times plain decoding{sharing * (len(gains) > 1)}."
