"""Measures decode speed. The contenders alternate on each prompt, since a machine's speed drifts."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from paceline.bench.charts import Chart
from paceline.bench.peer import Peer
from paceline.bench.preflight import check_concurrency
from paceline.bench.prompts import WARM_UP, Prompt
from paceline.bench.report import Report, Spread
from paceline.bench.timing import Arrival, Decoded
from paceline.build import Runtime
from paceline.errors import PacelineError
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Reporter


@dataclass(frozen=True)
class _Trial:
    """One batch of prompts, run by every contender. The field names are keys of the JSON's "turns"."""

    category: str
    decoded: dict[str, Decoded]  # by contender
    tokens_per_step: float  # with drafting
    same_tokens: bool  # whether drafting left the tokens unchanged


class EngineTimer:
    """Times the decode phase of an engine in this process, and keeps the results of its latest batch."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.decoded = Decoded.total([])
        # The token ids of each step of each request. The key is whether the batch ran with drafting.
        self._steps: dict[bool, list[list[list[int]]]] = {}

    def decode(self, prompts: Sequence[Prompt], params: SamplingParams, *, speculative: bool) -> Decoded:
        """Runs the prompts as one batch, to the end."""
        for _ in self.decode_in_steps(prompts, params, speculative=speculative):
            pass
        return self.decoded

    def decode_in_steps(self, prompts: Sequence[Prompt], params: SamplingParams, *, speculative: bool) -> Iterator[int]:
        """Yields the number of tokens so far after each output. The clock stops while the generator is suspended."""
        input_processor = self.runtime.input_processor
        sync_engine = self.runtime.sync_engine
        encoded = [input_processor.encode_chat(prompt.messages) for prompt in prompts]
        if len(prompts) > 1:
            # Fill the prefix cache first, so that no request prefills while the others decode.
            prefills = [input_processor.create_requests(tokens, SamplingParams(max_tokens=1)) for tokens in encoded]
            list(sync_engine.complete(prefills))
        params = replace(params, speculative=speculative)
        requests = [input_processor.create_requests(tokens, params)[0] for tokens in encoded]
        times: dict[int, list[float]] = {request.request_id: [] for request in requests}
        steps: dict[int, list[list[int]]] = {request_id: [] for request_id in times}
        paused_seconds = 0.0
        num_tokens = 0
        for output in sync_engine.run(requests):
            if output.error:
                raise PacelineError(output.error)
            now = time.perf_counter()
            times[output.request_id].append(now - paused_seconds)
            steps[output.request_id].append(output.token_ids)
            num_tokens += len(output.token_ids)
            yield num_tokens
            paused_seconds += time.perf_counter() - now
        self._steps[speculative] = list(steps.values())
        arrivals = [
            Arrival(times[request_id][0], times[request_id][-1], sum(map(len, steps[request_id][1:])))
            for request_id in times
        ]
        self.decoded = Decoded.from_arrivals(arrivals)

    def token_ids(self, *, speculative: bool) -> list[list[int]]:
        """Returns each request's answer in the latest batch that ran with drafting, or without."""
        return [[token for step in answer for token in step] for answer in self._steps[speculative]]

    def num_steps(self, *, speculative: bool) -> int:
        """Returns the steps of that same batch, summed over its requests. Each request's first step counts too."""
        return sum(map(len, self._steps[speculative]))


def measure_decode(
    runtime: Runtime,
    peers: Sequence[Peer],
    prompts: Sequence[Prompt],
    params: SamplingParams,
    concurrency: int,
    repeats: int,
    reporter: Reporter,
) -> Report:
    """Compares Paceline with drafting ("paceline"), Paceline without it ("plain"), and the peers."""
    check_concurrency(runtime, concurrency)
    timer = EngineTimer(runtime)
    contenders: dict[str, Callable[[Sequence[Prompt], SamplingParams], Decoded]] = {
        "paceline": partial(timer.decode, speculative=True),
        "plain": partial(timer.decode, speculative=False),
        **{peer.name: peer.decode for peer in peers},
    }
    # Refuse a prompt that cannot run before minutes are spent on measuring.
    for prompt in prompts:
        runtime.input_processor.create_requests(runtime.input_processor.encode_chat(prompt.messages), params)
    for decode in contenders.values():
        decode([WARM_UP], replace(params, max_tokens=16, min_tokens=16, seed=0))

    names = list(contenders)
    batches = [prompts[start : start + concurrency] for start in range(0, len(prompts), concurrency)] * repeats
    trials = []
    with reporter.task("Measuring", len(batches) * len(names)) as advance:
        for index, batch in enumerate(batches):
            decoded = {}
            for offset in range(len(names)):
                # The order rotates, so that no contender always runs first.
                name = names[(index + offset) % len(names)]
                decoded[name] = contenders[name](batch, replace(params, seed=index))
                advance(1)
            drafted = timer.token_ids(speculative=True)
            trial = _Trial(
                category=batch[0].category if concurrency == 1 else "mixed",
                decoded=decoded,
                tokens_per_step=sum(map(len, drafted)) / timer.num_steps(speculative=True),
                same_tokens=drafted == timer.token_ids(speculative=False),
            )
            trials.append(trial)

    settings = {
        "prompts": len(prompts),
        "concurrency": concurrency,
        "repeats": repeats,
        "temperature": params.temperature,
        "max_tokens": params.max_tokens,
        "stop_at_eos": not params.min_tokens,
    }
    return _report(trials, names, settings)


def _report(trials: list[_Trial], names: list[str], settings: dict[str, Any]) -> Report:
    def summarize(group: list[_Trial]) -> dict[str, Any]:
        return {
            "tokens_per_second": {name: Decoded.total(trial.decoded[name] for trial in group).rate for name in names},
            "tokens_per_step": sum(trial.tokens_per_step for trial in group) / len(group),
        }

    categories = {
        category: summarize([trial for trial in trials if trial.category == category])
        for category in dict.fromkeys(trial.category for trial in trials)
    }
    overall = summarize(trials)
    table = [["tokens/s", *names, "tokens a step"]]
    for category, summary in [*categories.items(), ("all", overall)]:
        rates = [f"{rate:.1f}" for rate in summary["tokens_per_second"].values()]
        table.append([category, *rates, f"{summary['tokens_per_step']:.2f}"])

    ratios = {}
    notes = []
    comparisons = [("paceline", name) for name in names[1:]] + [("plain", peer_name) for peer_name in names[2:]]
    for name, baseline in comparisons:
        rate_pairs = [(trial.decoded[name].rate, trial.decoded[baseline].rate) for trial in trials]
        speedups = [rate / baseline_rate for rate, baseline_rate in rate_pairs if rate and baseline_rate]
        if speedups:
            speedup = overall["tokens_per_second"][name] / overall["tokens_per_second"][baseline]
            spread = Spread.of(speedups)
            ratios[f"{name} / {baseline}"] = {"overall": speedup, **asdict(spread)}
            notes.append(f"{name} / {baseline}: {speedup:.2f} overall; median of {len(speedups)} trials {spread}")
    same_tokens = all(trial.same_tokens for trial in trials)
    notes.append(f"plain is Paceline with no drafts. Its tokens were {'the same' if same_tokens else 'NOT the same'}.")
    results = {
        **overall,
        "ratios": ratios,
        "same_tokens": same_tokens,
        "categories": categories,
        "turns": [asdict(trial) for trial in trials],
    }
    return Report("decode", settings, results, table, notes, _charts(categories | {"all": overall}))


def _charts(categories: dict[str, dict[str, Any]]) -> list[Chart]:
    rates = {category: row["tokens_per_second"] for category, row in categories.items()}
    speeds = [(name, category, rate) for category, row in rates.items() for name, rate in row.items()]
    speedups = (
        (f"over {name}", category, rates[category]["paceline"] / rate)
        for name, category, rate in speeds
        if name != "paceline" and rate
    )
    return [
        Chart.of(
            "Speed-up by prompt category", "", "Paceline's speed over the other's", speedups, ("the same speed", 1)
        ),
        Chart.of("Speed by prompt category", "", "tokens/s", speeds),
    ]
