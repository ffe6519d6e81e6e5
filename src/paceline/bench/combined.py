"""Partial verification and remote drafting together, against each alone, on several long documents at once."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from paceline.bench.charts import Chart
from paceline.bench.preflight import check_concurrency, check_context, check_kv, unshared_tokens
from paceline.bench.report import Report, Spread, percent
from paceline.bench.timing import Decoded, alternate
from paceline.build import Runtime, assemble
from paceline.config import EngineOptions
from paceline.errors import OptionError, PacelineError
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.sampling.params import SamplingParams
from paceline.spec_decode.policy.compression import MIN_TOKENS
from paceline.utils.progress import Reporter

# Each one's drafter, and how it verifies.
CONTENDERS = {
    "plain": ("none", "full"),
    "local": ("local", "full"),
    "remote": ("remote", "full"),
    "partial": ("local", "partial"),
    "both": ("remote", "partial"),
}


@dataclass
class _Run:
    decoded: Decoded = field(default_factory=lambda: Decoded(0, 0.0))
    steps: int = 0  # of all requests
    partial: PartialMetrics = field(default_factory=PartialMetrics)


def cut_documents(runtime: Runtime, text: str, context: int, count: int) -> list[list[int]]:
    tokens = runtime.input_processor.tokenizer.encode(text)
    if len(tokens) < count * context:
        raise OptionError(f"the text has {len(tokens):,} tokens, too few for {count} documents of {context:,}")
    return [tokens[index * context : (index + 1) * context] for index in range(count)]


def measure_combined(
    runtime: Runtime,
    options: EngineOptions,
    address: str,
    documents: Sequence[list[int]],
    sizes: Sequence[int],
    params: SamplingParams,
    repeats: int,
) -> Report:
    """`options` name the draft model that `runtime` has loaded and that is served at `address`."""
    reporter, context = Reporter(options.quiet), len(documents[0])
    check_context(runtime, context, params)
    check_concurrency(runtime, len(documents))
    check_kv(runtime, len(documents) * (context + unshared_tokens([context] * len(CONTENDERS), params)))
    if options.draft_context_ratio == "auto":  # which would cut each contender's prompt in another place
        options = replace(options, draft_context_ratio=min(1.0, MIN_TOKENS / context))
    drafts = {"none": ("none",), "local": options.draft, "remote": (address, *{"lookup"} & set(options.draft))}
    runs: dict[tuple[int, str], list[_Run]] = {(size, name): [] for size in sizes for name in CONTENDERS}
    with ExitStack() as stack:

        def engine(draft: str, verify: str, **changes: Any) -> Runtime:
            own = replace(options, draft=drafts[draft], draft_key=None, verify=verify, **changes)
            return stack.enter_context(closing(assemble(runtime.loaded, own)))

        engines = {name: engine(*how) for name, how in CONTENDERS.items()}
        with reporter.task("Reading the documents, once for each model", len(documents)) as advance:
            # With a fixed draft length, or the drafter would not find so short an answer worth reading for.
            readers = [engine(draft, "full", draft_tokens=1) for draft in ("remote", "local")]
            for document in documents:
                for reader in readers:
                    list(_decode(reader, [document], replace(params, max_tokens=8, min_tokens=8), _Run()))
                advance(1)
        with reporter.task("Measuring", repeats * len(sizes)) as advance:
            for number in range(repeats):
                for size in sizes:
                    chosen = [documents[(number * size + index) % len(documents)] for index in range(size)]
                    seeded, own = replace(params, seed=number), {name: _Run() for name in engines}
                    list(alternate({name: _decode(engines[name], chosen, seeded, own[name]) for name in engines}))
                    for name, run in own.items():
                        runs[size, name].append(run)
                    advance(1)
    settings = {name: getattr(options, name) for name in ("kv_budget", "refresh", "draft_context_ratio")}
    settings |= {"context": context, "max_tokens": params.max_tokens, "temperature": params.temperature}
    return _report(runs, settings | {"repeats": repeats})


def _decode(runtime: Runtime, prompts: Sequence[list[int]], params: SamplingParams, run: _Run) -> Iterator[int]:
    """Fills in `run`, and yields its count of tokens after each step. The clock starts once every prompt is read."""
    engine, begun = runtime.engine, set[int]()
    for prompt in prompts:
        engine.add(*runtime.input_processor.create_requests(prompt, params))
    while engine.scheduler.concurrency:
        counts, started = len(begun) == len(prompts), time.perf_counter()
        updates = engine.step()
        if counts:
            step = Decoded(sum(len(update.token_ids) for update in updates), time.perf_counter() - started)
            run.decoded, run.steps = Decoded.total([run.decoded, step]), run.steps + len(updates)
        for update in updates:
            if update.error:
                raise PacelineError(update.error)
            begun.add(update.request_id)
            if update.is_last and update.partial:
                run.partial += update.partial
        yield run.decoded.tokens


def _report(runs: dict[tuple[int, str], list[_Run]], settings: dict[str, Any]) -> Report:
    cells: list[dict[str, Any]] = []
    table = [
        ["requests", "", "drafter", "verifying", "tokens/s", "both over it", "by repeat", "tokens a step", "drift"]
    ]
    for (size, name), own in runs.items():
        total, both = (Decoded.total(run.decoded for run in group) for group in (own, runs[size, "both"]))
        each = Spread.of(
            [top.decoded.rate / run.decoded.rate for top, run in zip(runs[size, "both"], own, strict=True)]
        )
        cell: dict[str, Any] = {"concurrency": size, "contender": name, "tokens_per_second": total.rate}
        cell |= {"both_over_it": both.rate / total.rate, "by_repeat": asdict(each)}
        cell |= {"tokens_per_step": total.tokens / sum(run.steps for run in own)}
        cells.append(cell | {"drift": sum((run.partial for run in own), PartialMetrics()).drift})
        ratios = ["", ""] if name == "both" else [f"{cell['both_over_it']:.2f}", str(each)]
        figures = f"{total.rate:.1f}", *ratios, f"{cell['tokens_per_step']:.2f}", percent(cells[-1]["drift"])
        table.append([str(size), name, *CONTENDERS[name], *figures])
    points = ((cell["contender"], cell["concurrency"], cell["tokens_per_second"]) for cell in cells)
    chart = Chart.of(f"Speed at {settings['context']:,} tokens of context", "requests at once", "tokens/s", points)
    return Report("combined", settings, {"cells": cells}, table, charts=[chart])
