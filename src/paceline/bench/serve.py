"""Latency and throughput of OpenAI-compatible servers under load. Several take turns with the same requests."""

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
from paceline.bench.prompts import OWN_PROMPTS, WARM_UP, Prompt
from paceline.bench.report import Report, Spread
from paceline.errors import PacelineError
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Advance, Reporter


@dataclass(frozen=True)
class Traffic:
    concurrency: int  # the most requests open at once
    request_rate: float | None  # Poisson arrivals a second; None sends whenever there is room
    prefix_words: int
    repeats: int


@dataclass(frozen=True)
class _Turn:
    seconds: float
    exchanges: list[Exchange]
    errors: list[str]

    @property
    def tokens(self) -> int:
        return sum(exchange.answer_tokens for exchange in self.exchanges)


def measure_serve(
    peers: Sequence[Peer], prompts: Sequence[Prompt], params: SamplingParams, traffic: Traffic, reporter: Reporter
) -> Report:
    """Each repeat takes its own share of `prompts`, so that it does not find them in a prefix cache."""
    for peer in peers:
        peer.exchange(WARM_UP, replace(params, max_tokens=16, min_tokens=16, seed=0))
    turns: dict[str, list[_Turn]] = {peer.name: [] for peer in peers}
    each = len(prompts) // traffic.repeats
    with reporter.task("Measuring", each * traffic.repeats * len(peers)) as advance:
        for number in range(traffic.repeats):
            batch = _with_prefix(prompts[number * each : (number + 1) * each], traffic.prefix_words)
            for peer in peers[:: -1 if number % 2 else 1]:
                turns[peer.name].append(_run(peer, batch, params, traffic, random.Random(number), advance))
    settings = {"prompts": each, **asdict(traffic), "temperature": params.temperature, "max_tokens": params.max_tokens}
    return _report(turns, settings | {"stop_at_eos": not params.min_tokens})


def _with_prefix(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    # Unseeded, since a server's prefix cache outlives this run.
    words = random.choices([word for prompt in OWN_PROMPTS for word in prompt.text.split() if word.isalpha()], k=count)
    return [replace(prompt, text=f"{' '.join(words)}\n\n{prompt.text}") if count else prompt for prompt in prompts]


def _run(
    peer: Peer, prompts: list[Prompt], params: SamplingParams, traffic: Traffic, dice: random.Random, advance: Advance
) -> _Turn:
    def send(prompt: Prompt, seed: int, due: float) -> Exchange | str:
        time.sleep(max(0, due - time.perf_counter()))
        try:
            exchange = peer.exchange(prompt, replace(params, seed=seed))
            # A request that had to wait for a free connection was late all the same.
            return replace(exchange, sent=due) if traffic.request_rate else exchange
        except PacelineError as error:
            return str(error)
        finally:
            advance(1)

    started = time.perf_counter()
    gaps = [dice.expovariate(traffic.request_rate) if traffic.request_rate else 0.0 for _ in prompts[1:]]
    seeds = [dice.getrandbits(31) for _ in prompts]
    with ThreadPoolExecutor(traffic.concurrency) as pool:
        outcomes = list(pool.map(send, prompts, seeds, itertools.accumulate(gaps, initial=started)))
    exchanges = [outcome for outcome in outcomes if isinstance(outcome, Exchange)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if not exchanges:
        raise PacelineError(errors[0])
    return _Turn(time.perf_counter() - started, exchanges, errors)


def _report(turns: dict[str, list[_Turn]], settings: dict[str, Any]) -> Report:
    servers = {name: _summary(own) for name, own in turns.items()}
    table = [["", "tokens/s", "requests/s", "first token ms", "p95", "each token ms", "p95", "failed"]]
    for name, summary in servers.items():
        latencies = [summary[kind] for kind in ("time_to_first_token", "time_per_output_token")]
        cells = [f"{one[key] * 1e3:.1f}" if one else "" for one in latencies for key in ("median", "p95")]
        rates = f"{summary['output_tokens_per_second']:.1f}", f"{summary['requests_per_second']:.2f}"
        table.append([name, *rates, *cells, str(len(summary["errors"]))])

    first, *others = turns
    ratios = {
        f"{first} / {name}": Spread.of(
            [(a.tokens / a.seconds) / (b.tokens / b.seconds) for a, b in zip(turns[first], turns[name], strict=True)]
        )
        for name in others
    }
    notes = [f"{name}: {ratio} in tokens/s" for name, ratio in ratios.items()]
    for name, own in turns.items():
        if settings["prefix_words"] and (shares := [_later_share(turn) for turn in own if len(turn.exchanges) > 1]):
            servers[name]["later_over_first"] = asdict(Spread.of(shares))
            notes.append(f"{name}: time to first token, later requests over the first: {Spread.of(shares):.3f}")
        notes += [f"{name}: {error}" for error in servers[name]["errors"][:1]]
    notes.append(f"Latencies are medians. A prompt had {servers[first]['mean_prompt_tokens']:.0f} tokens on average.")
    results = {"servers": servers, "ratios": {name: asdict(ratio) for name, ratio in ratios.items()}}
    return Report("serve", settings, results, table, notes, _charts(servers))


def _charts(servers: dict[str, dict[str, Any]]) -> list[Chart]:
    rates = (("answers", name, one["output_tokens_per_second"]) for name, one in servers.items())
    charts = [Chart.of("Throughput", "", "tokens/s", rates)]
    for kind in "time_to_first_token", "time_per_output_token":
        points = (
            (rank, name, 1e3 * value) for name, one in servers.items() for rank, value in (one[kind] or {}).items()
        )
        charts.append(Chart.of(kind.replace("_", " ").capitalize(), "", "ms", points))
    return charts


def _summary(turns: list[_Turn]) -> dict[str, Any]:
    exchanges = [exchange for turn in turns for exchange in turn.exchanges]
    seconds = sum(turn.seconds for turn in turns)
    arrivals = [exchange.arrival for exchange in exchanges if exchange.arrival.later_tokens]
    return {
        "output_tokens_per_second": sum(turn.tokens for turn in turns) / seconds,
        "requests_per_second": len(exchanges) / seconds,
        "output_tokens": sum(turn.tokens for turn in turns),
        "mean_prompt_tokens": statistics.mean(exchange.prompt_tokens for exchange in exchanges),
        "time_to_first_token": _percentiles([exchange.first_token_seconds for exchange in exchanges]),
        "time_per_output_token": _percentiles([(one.last - one.first) / one.later_tokens for one in arrivals]),
        "errors": [error for turn in turns for error in turn.errors],
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return dict(zip(("median", "p95", "p99"), np.percentile(seconds, [50, 95, 99]).tolist(), strict=True))


def _later_share(turn: _Turn) -> float:
    first, *later = (exchange.first_token_seconds for exchange in turn.exchanges)
    return statistics.median(later) / first
