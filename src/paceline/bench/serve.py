"""Measures the latency and throughput of OpenAI-compatible servers. Several servers alternate on the same requests."""

import itertools
import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from paceline.bench.charts import Chart
from paceline.bench.peer import Exchange, Peer
from paceline.bench.prompts import BUILTIN_PROMPTS, WARM_UP, Prompt
from paceline.bench.report import Report, Spread
from paceline.errors import PacelineError
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Advance, Reporter


@dataclass(frozen=True)
class Traffic:
    """The load to send. The field names are JSON keys."""

    concurrency: int  # the most requests open at once
    request_rate: float | None  # Poisson arrivals per second; None keeps `concurrency` requests open
    prefix_words: int  # the length of a random prefix that all prompts of a repeat share
    repeats: int


@dataclass(frozen=True)
class _Trial:
    """One repeat on one server."""

    seconds: float
    exchanges: list[Exchange]
    errors: list[str]

    @property
    def tokens(self) -> int:
        return sum(exchange.answer_tokens for exchange in self.exchanges)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def measure_serve(
    peers: Sequence[Peer], prompts: Sequence[Prompt], params: SamplingParams, traffic: Traffic, reporter: Reporter
) -> Report:
    """Each repeat uses a different slice of `prompts`, so that it does not hit a prefix cache by accident."""
    for peer in peers:
        peer.exchange(WARM_UP, replace(params, max_tokens=16, min_tokens=16, seed=0))
    trials: dict[str, list[_Trial]] = {peer.name: [] for peer in peers}
    num_prompts = len(prompts) // traffic.repeats
    with reporter.task("Measuring", num_prompts * traffic.repeats * len(peers)) as advance:
        for repeat in range(traffic.repeats):
            batch = _with_shared_prefix(
                prompts[repeat * num_prompts : (repeat + 1) * num_prompts], traffic.prefix_words
            )
            for peer in reversed(peers) if repeat % 2 else peers:
                trials[peer.name].append(_run_trial(peer, batch, params, traffic, random.Random(repeat), advance))
    settings = {
        "prompts": num_prompts,
        **asdict(traffic),
        "temperature": params.temperature,
        "max_tokens": params.max_tokens,
    }
    return _report(trials, settings | {"stop_at_eos": not params.min_tokens})


def _with_shared_prefix(prompts: Sequence[Prompt], num_words: int) -> list[Prompt]:
    # The prefix is not seeded, since a server's prefix cache outlives this run.
    vocabulary = [word for prompt in BUILTIN_PROMPTS for word in prompt.text.split() if word.isalpha()]
    prefix = " ".join(random.choices(vocabulary, k=num_words))
    return [replace(prompt, text=f"{prefix}\n\n{prompt.text}") if prefix else prompt for prompt in prompts]


def _run_trial(
    peer: Peer, prompts: list[Prompt], params: SamplingParams, traffic: Traffic, rng: random.Random, advance: Advance
) -> _Trial:
    def send(prompt: Prompt, seed: int, due_time: float) -> Exchange | str:
        """Returns the exchange, or the error message if the request failed."""
        time.sleep(max(0, due_time - time.perf_counter()))
        try:
            exchange = peer.exchange(prompt, replace(params, seed=seed))
            # At a fixed arrival rate, the wait for a free connection is part of the latency.
            return replace(exchange, sent_time=due_time) if traffic.request_rate else exchange
        except PacelineError as error:
            return str(error)
        finally:
            advance(1)

    started = time.perf_counter()
    gaps = [rng.expovariate(traffic.request_rate) if traffic.request_rate else 0.0 for _ in prompts[1:]]
    seeds = [rng.getrandbits(31) for _ in prompts]
    with ThreadPoolExecutor(traffic.concurrency) as pool:
        outcomes = list(pool.map(send, prompts, seeds, itertools.accumulate(gaps, initial=started)))
    exchanges = [outcome for outcome in outcomes if isinstance(outcome, Exchange)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if not exchanges:
        raise PacelineError(errors[0])
    return _Trial(time.perf_counter() - started, exchanges, errors)


def _report(trials: dict[str, list[_Trial]], settings: dict[str, Any]) -> Report:
    servers = {name: _summary(server_trials) for name, server_trials in trials.items()}
    table = [["", "tokens/s", "requests/s", "first token ms", "p95", "each token ms", "p95", "failed"]]
    for name, summary in servers.items():
        latencies = [summary[kind] for kind in ("time_to_first_token", "time_per_output_token")]
        cells = [f"{latency[key] * 1e3:.1f}" if latency else "" for latency in latencies for key in ("median", "p95")]
        rates = f"{summary['output_tokens_per_second']:.1f}", f"{summary['requests_per_second']:.2f}"
        table.append([name, *rates, *cells, str(len(summary["errors"]))])

    first, *others = trials
    ratios = {
        f"{first} / {name}": Spread.of(
            [trial.rate / other.rate for trial, other in zip(trials[first], trials[name], strict=True)]
        )
        for name in others
    }
    notes = [f"{name}: {ratio} in tokens/s" for name, ratio in ratios.items()]
    for name, server_trials in trials.items():
        if settings["prefix_words"]:
            fractions = [_later_over_first(trial) for trial in server_trials if len(trial.exchanges) > 1]
        else:
            fractions = []
        if fractions:
            servers[name]["later_over_first"] = asdict(Spread.of(fractions))
            notes.append(f"{name}: time to first token, later requests over the first: {Spread.of(fractions):.3f}")
        notes += [f"{name}: {error}" for error in servers[name]["errors"][:1]]
    notes.append(f"Latencies are medians. A prompt had {servers[first]['mean_prompt_tokens']:.0f} tokens on average.")
    results = {"servers": servers, "ratios": {name: asdict(ratio) for name, ratio in ratios.items()}}
    return Report("serve", settings, results, table, notes, _charts(servers))


def _charts(servers: dict[str, dict[str, Any]]) -> list[Chart]:
    rates = (("answers", name, summary["output_tokens_per_second"]) for name, summary in servers.items())
    charts = [Chart.of("Throughput", "", "tokens/s", rates)]
    for kind in "time_to_first_token", "time_per_output_token":
        points = (
            (percentile, name, 1e3 * value)
            for name, summary in servers.items()
            for percentile, value in (summary[kind] or {}).items()
        )
        charts.append(Chart.of(kind.replace("_", " ").capitalize(), "", "ms", points))
    return charts


def _summary(trials: list[_Trial]) -> dict[str, Any]:
    exchanges = [exchange for trial in trials for exchange in trial.exchanges]
    seconds = sum(trial.seconds for trial in trials)
    arrivals = [exchange.arrival for exchange in exchanges if exchange.arrival.num_later_tokens]
    return {
        "output_tokens_per_second": sum(trial.tokens for trial in trials) / seconds,
        "requests_per_second": len(exchanges) / seconds,
        "output_tokens": sum(trial.tokens for trial in trials),
        "mean_prompt_tokens": statistics.mean(exchange.prompt_tokens for exchange in exchanges),
        "time_to_first_token": _percentiles([exchange.first_token_seconds for exchange in exchanges]),
        "time_per_output_token": _percentiles(
            [(arrival.last_time - arrival.first_time) / arrival.num_later_tokens for arrival in arrivals]
        ),
        "errors": [error for trial in trials for error in trial.errors],
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return dict(zip(("median", "p95", "p99"), np.percentile(seconds, [50, 95, 99]).tolist(), strict=True))


def _later_over_first(trial: _Trial) -> float:
    """Returns the later requests' median time to first token over that of the first, which had no cached prefix."""
    first, *later = (exchange.first_token_seconds for exchange in trial.exchanges)
    return statistics.median(later) / first
