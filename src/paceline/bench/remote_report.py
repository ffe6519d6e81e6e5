"""Turns the trials of `bench remote` into its report."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from paceline.bench.drafter_process import UserTraffic
from paceline.bench.remote_setup import CONTENDERS, Latencies, has_fixed_length, mode_charts
from paceline.bench.report import Report, Spread, percent
from paceline.bench.timing import Decoded


@dataclass(frozen=True)
class Prices:
    """The inputs of the revenue estimate. The field names are JSON keys."""

    target: float | None  # the price of a million of the target's tokens; None leaves the estimate out
    drafter: float  # the price of a million tokens that the drafter generates for its own users
    target_devices: int  # CPU cores
    drafter_devices: int


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One contender's run of one batch."""

    contender: str
    concurrency: int
    drafter_traffic: float
    batch_index: int  # trials with the same index had the same prompts and seed
    decoded: Decoded
    num_steps: int  # summed over the requests, without each request's first step
    counters: dict[str, float]  # of remote drafting; empty for a contender that does none
    user_traffic: UserTraffic
    latencies: Latencies | None
    token_ids: list[list[int]]


def remote_report(trials: Sequence[Trial], settings: dict[str, Any], prices: Prices) -> Report:
    groups: dict[tuple[int, float, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault((trial.concurrency, trial.drafter_traffic, trial.contender), []).append(trial)
    order = sorted(groups, key=lambda key: (*key[:2], list(CONTENDERS).index(key[2])))
    groups = {key: groups[key] for key in order}
    cells = [_cell(group, prices) for group in groups.values()]

    ratios = {}
    notes = []
    for title, group, baseline in _comparisons(groups):
        if all(trial.decoded.rate for trial in baseline):
            overall = _rate(group) / _rate(baseline)
            spread = Spread.of(
                [trial.decoded.rate / other.decoded.rate for trial, other in zip(group, baseline, strict=True)]
            )
            ratios[title] = {"overall": overall, **asdict(spread)}
            notes.append(f"{title}: {overall:.2f} overall; by trial {spread}")
    expected: dict[int, list[list[int]]] = {}  # by batch: the tokens of its first trial
    same_tokens = all(expected.setdefault(trial.batch_index, trial.token_ids) == trial.token_ids for trial in trials)
    notes.append(f"The contenders' tokens were {'the same' if same_tokens else 'NOT the same'}.")
    results = {"cells": cells, "ratios": ratios, "same_tokens": same_tokens}
    table = _table(cells, has_revenue=bool(prices.target))
    return Report("remote", settings | {"prices": asdict(prices)}, results, table, notes, list(mode_charts(cells)))


def _table(cells: list[dict[str, Any]], *, has_revenue: bool) -> list[list[str]]:
    heading = ["requests", "drafter's traffic", "", "tokens/s", "accepted length", "survival", "parallel rounds"]
    heading += ["waiting", "user latency s", "worst"]
    if has_revenue:
        heading.append("revenue an hour a core")
    table = [heading]
    for cell in cells:
        user_latency = cell["own_latency_seconds"]
        row = [str(cell["concurrency"]), percent(cell["drafter_traffic"]), cell["contender"]]
        row += [f"{cell['tokens_per_second']:.1f}", f"{cell['accepted_length']:.2f}"]
        row += [percent(cell[key]) for key in ("survival", "parallel_share", "waiting_share")]
        row += [f"{user_latency[key]:.2f}" if user_latency else "" for key in ("median", "most")]
        if has_revenue:
            row.append(f"{cell['revenue_per_device_hour']:.4g}")
        table.append(row)
    return table


def _cell(trials: list[Trial], prices: Prices) -> dict[str, Any]:
    """Summarizes the trials of one contender at one concurrency and one level of traffic."""
    first = trials[0]
    decoded = Decoded.total(trial.decoded for trial in trials)
    counters = {key: sum(trial.counters[key] for trial in trials) for key in first.counters}

    def share(part: str, rest: str) -> float | None:
        total = counters[part] + counters[rest] if counters else 0
        return counters[part] / total if total else None

    traffic = [trial.user_traffic for trial in trials]
    user_latencies = [latency for users in traffic for latency in users.latencies]
    user_rate = sum(users.tokens for users in traffic) / sum(users.seconds for users in traffic)
    num_devices = prices.target_devices
    if counters or first.drafter_traffic:  # the drafter's cores count only if they have work
        num_devices += prices.drafter_devices
    revenue = prices.target and (prices.target * decoded.rate + prices.drafter * user_rate) * 3600 / 1e6 / num_devices
    measured = [asdict(trial.latencies) for trial in trials if trial.latencies]
    latencies = {key: statistics.mean(sample[key] for sample in measured) for key in measured[0]} if measured else None
    return {
        "concurrency": first.concurrency,
        "drafter_traffic": first.drafter_traffic,
        "contender": first.contender,
        "tokens_per_second": decoded.rate,
        "accepted_length": decoded.tokens / max(1, sum(trial.num_steps for trial in trials)),
        "survival": share("survived", "rolled_back"),
        "parallel_share": share("parallel_rounds", "ordinary_rounds"),
        "waiting_share": counters["wait_seconds"] / decoded.seconds if counters and decoded.seconds else None,
        "missed_deadlines": counters.get("missed_deadlines"),
        "own_tokens_per_second": user_rate,
        "own_latency_seconds": asdict(Spread.of(user_latencies)) if user_latencies else None,
        "revenue_per_device_hour": revenue,
        "latencies": latencies,
        "turns": [asdict(trial.decoded) for trial in trials],
    }


def _comparisons(groups: dict[tuple[int, float, str], list[Trial]]) -> Iterator[tuple[str, list[Trial], list[Trial]]]:
    """Yields a title, trials and their baseline: hybrid against each other contender, and against itself when idle."""
    for (concurrency, traffic, name), group in groups.items():
        if name == "hybrid":
            if traffic and (idle := groups.get((concurrency, 0.0, name))):
                yield f"hybrid with traffic {traffic:.0%} / with none, {concurrency} at once", group, idle
        elif not has_fixed_length(name) and (hybrid := groups.get((concurrency, traffic, "hybrid"))):
            yield f"hybrid / {name}, {concurrency} at once, traffic {traffic:.0%}", hybrid, group


def _rate(trials: list[Trial]) -> float:
    return Decoded.total(trial.decoded for trial in trials).rate
