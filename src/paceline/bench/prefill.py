"""How fast a prompt that no cache has seen is read."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict

from paceline.bench.charts import Chart
from paceline.bench.peer import Peer
from paceline.bench.prompts import OWN_PROMPTS
from paceline.bench.report import Report, Spread
from paceline.build import Runtime
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Reporter


def measure_prefill(runtime: Runtime, peers: Sequence[Peer], length: int, repeats: int, reporter: Reporter) -> Report:
    def ours(token_ids: Sequence[int]) -> float:
        started = time.perf_counter()
        list(
            runtime.sync_engine.run(
                runtime.input_processor.create_requests(token_ids, SamplingParams(max_tokens=1, temperature=0))
            )
        )
        return time.perf_counter() - started

    contenders: dict[str, Callable[[Sequence[int]], float]] = {
        "paceline": ours,
        **{peer.name: peer.prefill for peer in peers},
    }
    words = runtime.input_processor.tokenizer.encode(
        " ".join(prompt.text for prompt in OWN_PROMPTS), add_special_tokens=False
    )
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    with reporter.task("Measuring", repeats * len(contenders)) as advance:
        # Unseeded, since a peer's prefix cache outlives this run.
        for prefill in contenders.values():
            prefill(random.choices(words, k=min(length, 32)))
        for _ in range(repeats):
            token_ids = random.choices(words, k=length)
            for name, prefill in contenders.items():
                rates[name].append(length / prefill(token_ids))
                advance(1)

    ratios = {
        peer.name: Spread.of([a / b for a, b in zip(rates["paceline"], rates[peer.name], strict=True)])
        for peer in peers
    }
    table = [["", "tokens/s", "paceline over it"]]
    table += [[name, f"{statistics.median(rates[name]):.1f}", str(ratios.get(name, ""))] for name in rates]
    results = {
        "tokens_per_second": rates,
        "ratios": {f"paceline / {name}": asdict(ratio) for name, ratio in ratios.items()},
    }
    medians = (("median", name, statistics.median(each)) for name, each in rates.items())
    chart = Chart.of(f"Reading {length:,} tokens", "", "tokens/s", medians)
    return Report("prefill", {"prompt_tokens": length, "repeats": repeats}, results, table, charts=[chart])
