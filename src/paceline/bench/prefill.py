"""Measures prefill speed, on random prompts that miss every prefix cache."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict

from paceline.bench.charts import Chart
from paceline.bench.peer import Peer
from paceline.bench.prompts import BUILTIN_PROMPTS
from paceline.bench.report import Report, Spread
from paceline.build import Runtime
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Reporter


def measure_prefill(runtime: Runtime, peers: Sequence[Peer], length: int, repeats: int, reporter: Reporter) -> Report:
    def time_prefill(token_ids: Sequence[int]) -> float:
        started = time.perf_counter()
        requests = runtime.input_processor.create_requests(token_ids, SamplingParams(max_tokens=1, temperature=0))
        list(runtime.sync_engine.run(requests))
        return time.perf_counter() - started

    contenders: dict[str, Callable[[Sequence[int]], float]] = {
        "paceline": time_prefill,
        **{peer.name: peer.prefill for peer in peers},
    }
    text = " ".join(prompt.text for prompt in BUILTIN_PROMPTS)
    token_pool = runtime.input_processor.tokenizer.encode(text, add_special_tokens=False)
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    with reporter.task("Measuring", repeats * len(contenders)) as advance:
        # The prompts are not seeded, since a peer's prefix cache outlives this run.
        for prefill in contenders.values():  # warm-up
            prefill(random.choices(token_pool, k=min(length, 32)))
        for _ in range(repeats):
            token_ids = random.choices(token_pool, k=length)
            for name, prefill in contenders.items():
                rates[name].append(length / prefill(token_ids))
                advance(1)

    ratios = {
        peer.name: Spread.of([ours / theirs for ours, theirs in zip(rates["paceline"], rates[peer.name], strict=True)])
        for peer in peers
    }
    table = [["", "tokens/s", "paceline over it"]]
    table += [[name, f"{statistics.median(rates[name]):.1f}", str(ratios.get(name, ""))] for name in rates]
    results = {
        "tokens_per_second": rates,
        "ratios": {f"paceline / {name}": asdict(ratio) for name, ratio in ratios.items()},
    }
    medians = (("median", name, statistics.median(samples)) for name, samples in rates.items())
    chart = Chart.of(f"Prefill of {length:,} tokens", "", "tokens/s", medians)
    return Report("prefill", {"prompt_tokens": length, "repeats": repeats}, results, table, charts=[chart])
