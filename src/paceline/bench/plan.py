"""Estimates by simulation whether a remote drafter would pay, and how many targets it could serve."""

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
_DEFAULT_CONTENDERS = ("plain", "local", "serial", "ordinary", "parallel", "hybrid")
# A simulation runs about this many rounds, summed over all its requests, but at least `_MIN_ROUNDS` for each.
_REQUEST_ROUNDS = 1500
_MIN_ROUNDS = 24
_MIN_USEFUL_SPEEDUP = 1.05
_MIN_GAIN_KEPT = 0.8  # a shared drafter is advised only while each target keeps this fraction of its gain
_HOST_NOTE = "They include the time that the host spends in Python, as measured beside an H100."


@dataclass(frozen=True)
class Case:
    """One situation to simulate. The field names are JSON keys."""

    latencies: Latencies
    requests: int
    drafter_traffic: float = 0.0
    measured: dict[str, float] | None = None  # tokens per second by contender, if the case is from `bench remote`


def checked_latencies(values: dict[str, Any]) -> Latencies:
    minimums = {"verify_seconds": 1e-6, "verify_row_seconds": 1e-9, "draft_seconds": 1e-6, "draft_row_seconds": 1e-9}
    # The host of a release that did not store this always waited for its device.
    checked: dict[str, Any] = {"is_asynchronous": bool(values.get("is_asynchronous"))}
    for field in fields(Latencies)[:-1]:
        maximum = 1 if field.name == "acceptance" else 1000
        checked[field.name] = check_number(field.name, values.get(field.name), minimums.get(field.name, 0), maximum)
    return Latencies(**checked)


def read_cases(path: Path) -> list[Case]:
    """Reads the JSON of `bench remote`, and returns a case for each hybrid run that measured its latencies."""
    remedy = "give a file that `paceline bench remote --output` wrote"
    document = read_json_object(path, "a benchmark's result", remedy, version=FORMAT_VERSION, max_bytes=2**26)
    try:
        cells = document["results"]["cells"]
        for cell in cells:
            check_choice("contender", cell["contender"], CONTENDERS)
        cases = [_case_of(cell, cells) for cell in cells if cell["contender"] == "hybrid" and cell["latencies"]]
    except (LookupError, TypeError, AttributeError, OptionError) as error:
        raise FileError(f"{path} is not a result of bench remote ({error}); {remedy}") from error
    if not cases:
        raise FileError(f"{path} has no run of the hybrid contender with drafts; {remedy}")
    return cases


def _case_of(hybrid: dict[str, Any], cells: list[dict[str, Any]]) -> Case:
    """Returns the case of a hybrid cell, with the measured speed of every contender that ran under the same load."""
    return Case(
        latencies=checked_latencies(hybrid["latencies"]),
        requests=check_integer("concurrency", hybrid["concurrency"], 1, MAX_REQUESTS),
        drafter_traffic=check_number("drafter_traffic", hybrid["drafter_traffic"], 0, 0.95),
        measured={
            cell["contender"]: check_number("tokens_per_second", cell["tokens_per_second"], 0, 1e9, above=True)
            for cell in cells
            if all(cell[key] == hybrid[key] for key in ("concurrency", "drafter_traffic"))
        },
    )


def plan(
    cases: Sequence[Case],
    targets_per_drafter: Sequence[int],
    draft_tokens: int | None,
    fanout: int | None,
    reporter: Reporter,
) -> Report:
    """Simulates every contender in every case. Hybrid is also simulated with each of `targets_per_drafter`."""
    runs = [
        (case, name, num_targets)
        for case in cases
        for name in case.measured or _DEFAULT_CONTENDERS
        for num_targets in (sorted({1, *targets_per_drafter}) if name == "hybrid" else [1])
    ]
    cells: list[dict[str, Any]] = []
    with reporter.task("Simulating", len(runs)) as advance:
        for case, name, num_targets in runs:
            settings = {"draft_tokens": draft_tokens, "draft_fanout": fanout} | CONTENDERS[name]
            outcome = _simulate(case, name, num_targets, settings)
            plain_rate = _simulate(case, "plain", 1, settings).tokens_per_second
            measured_rate = case.measured[name] if case.measured and num_targets == 1 else None
            cells.append(
                {
                    "concurrency": case.requests,
                    "drafter_traffic": case.drafter_traffic,
                    "contender": name,
                    "targets_per_drafter": num_targets,
                    **outcome._asdict(),
                    "over_plain": outcome.tokens_per_second / plain_rate,
                    "measured_tokens_per_second": measured_rate,
                    "error": outcome.tokens_per_second / measured_rate - 1 if measured_rate else None,
                }
            )
            advance(1)
    settings = {"cases": [asdict(case) for case in cases], "draft_tokens": draft_tokens, "draft_fanout": fanout}
    notes = [_advice(case, cells) for case in cases]
    if errors := [abs(cell["error"]) for cell in cells if cell["error"] is not None]:
        notes.append(
            f"Against measurement: off by {sum(errors) / len(errors):.0%} on average, {max(errors):.0%} at most."
        )
        notes.append("These figures are simulated. Only the column that says so was measured.")
    else:
        notes.append("These figures are simulated.")
    notes.append(_HOST_NOTE)
    results = {"simulated": True, "cells": cells}
    return Report("plan", settings, results, _table(cells, bool(errors)), notes, list(mode_charts(cells)))


def _simulate(case: Case, contender: str, num_targets: int, settings: dict[str, Any]) -> Outcome:
    latencies = case.latencies
    if contender == "local":
        # A local drafter is as fast as a remote one and has no round trip, but it never overlaps with the target.
        latencies = replace(latencies, round_trip_seconds=0.0)
        settings = settings | CONTENDERS["serial"]
    else:
        # Assume that the rows of the drafter's own users are spread evenly over its forward passes.
        latencies = replace(latencies, draft_row_seconds=latencies.draft_row_seconds / (1 - case.drafter_traffic))
    scenario = Scenario(
        latencies,
        case.requests,
        num_targets,
        settings.get("draft_mode", "hybrid"),
        AUTO_FANOUT if settings["draft_fanout"] is None else settings["draft_fanout"],
        0 if contender == "plain" else settings["draft_tokens"],
        is_local=contender == "local",
    )
    rounds = 1 if contender == "plain" else max(_MIN_ROUNDS, _REQUEST_ROUNDS // (case.requests * num_targets))
    return simulate(scenario, rounds)


def _table(cells: list[dict[str, Any]], has_measurements: bool) -> list[list[str]]:
    heading = ["requests", "drafter's traffic", "", "targets a drafter", "simulated tokens/s", "over plain"]
    heading += ["accepted length", "survival", "parallel rounds", "drafter busy"]
    if has_measurements:
        heading += ["measured tokens/s", "error"]
    table = [heading]
    for cell in cells:
        row = [str(cell["concurrency"]), percent(cell["drafter_traffic"]), cell["contender"]]
        row += [str(cell["targets_per_drafter"]), f"{cell['tokens_per_second']:.1f}"]
        row += [f"{cell[key]:.2f}" for key in ("over_plain", "accepted_length")]
        row += [percent(cell[key]) for key in ("survival", "parallel_share", "drafter_busy_share")]
        if has_measurements:
            measured = cell["measured_tokens_per_second"]
            row += [f"{measured:.1f}" if measured else "", percent(cell["error"])]
        table.append(row)
    return table


def _advice(case: Case, cells: list[dict[str, Any]]) -> str:
    """Returns one sentence on whether a remote drafter pays in this case, and how many targets may share it."""
    speedups = {
        cell["targets_per_drafter"]: cell["over_plain"]
        for cell in cells
        if (cell["concurrency"], cell["drafter_traffic"], cell["contender"])
        == (case.requests, case.drafter_traffic, "hybrid")
    }
    heading = f"{case.requests} at once, traffic {case.drafter_traffic:.0%}"
    if speedups[1] < _MIN_USEFUL_SPEEDUP:
        return f"{heading}: a remote drafter does not pay."
    advice = f"{heading}: a remote drafter gives {speedups[1]:.2f} times plain decoding"
    if len(speedups) > 1:
        min_gain = _MIN_GAIN_KEPT * (speedups[1] - 1)
        max_targets = max(num_targets for num_targets, speedup in speedups.items() if speedup - 1 >= min_gain)
        advice += (
            f"; of those tried, up to {max_targets} target(s) can share it and keep {_MIN_GAIN_KEPT:.0%} of that gain"
        )
    return f"{advice}."
