"""Decode speed against the length of the context, for each way of verifying."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from paceline.bench.long_report import Run, Step, long_report
from paceline.bench.peer import Peer
from paceline.bench.preflight import check_context, unshared_tokens
from paceline.bench.report import Report
from paceline.bench.timing import Decoded, alternate
from paceline.build import Runtime, assemble
from paceline.config import EngineOptions
from paceline.errors import OptionError, PacelineError
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Reporter
from paceline.utils.resources import format_bytes

# Each one's changes to the engine options.
CONTENDERS: dict[str, dict[str, Any]] = {
    "plain": {"verify": "full", "draft": ("none",)},
    "full": {"verify": "full"},
    "rectify": {"verify": "partial", "refresh": "rectify"},
    "reselect": {"verify": "partial", "refresh": "reselect"},
}
_REPEAT_SHIFT = 24  # each repeat's prompt is this much shorter, so that it has another continuation


def measure_long(
    runtime: Runtime,
    options: EngineOptions,
    peers: Sequence[Peer],
    *,
    text: str,
    contexts: Sequence[int],
    contenders: Sequence[str],
    params: SamplingParams,
    repeats: int,
) -> Report:
    """The prompts are starts of one text, so the longest is read once and the prefix cache has the rest."""
    tokens, longest, reporter = runtime.input_processor.tokenizer.encode(text), max(contexts), Reporter(options.quiet)
    if len(tokens) < longest:
        raise OptionError(f"the text has {len(tokens):,} tokens, too few for a context of {longest:,}")
    check_context(runtime, longest, params)
    with ExitStack() as stack:
        engines = {
            (context, name): stack.enter_context(
                closing(assemble(runtime.loaded, replace(options, **CONTENDERS[name])))
            )
            for context in sorted(contexts, reverse=True)
            for name in contenders
        }
        for (context, _), engine in engines.items():  # refused now, not after minutes of reading
            engine.input_processor.create_requests(tokens[:context], params)
        reporter.notice(f"Reading {longest:,} tokens, once.")
        list(
            runtime.sync_engine.run(
                runtime.input_processor.create_requests(tokens[:longest], SamplingParams(max_tokens=1))
            )
        )

        needed = longest + unshared_tokens((context for context, _ in engines), params)
        together = needed <= runtime.models[0].allocator.capacity
        runs: list[Run] = []
        with reporter.task("Measuring", repeats) as advance:
            for number in range(repeats):
                prompts = {context: tokens[: max(1, context - number * _REPEAT_SHIFT)] for context, _ in engines}
                seeded, ours = replace(params, seed=number), {key: Run(*key) for key in engines}
                steps = {key: _decode(engines[key], prompts[key[0]], seeded, ours[key]) for key in engines}
                for group in [steps] if together else [{key: one} for key, one in steps.items()]:
                    list(alternate(group))
                runs += ours.values()
                for peer in peers:
                    for context, prompt in prompts.items():
                        runs.append(Run(context, peer.name, Decoded.together([peer.continue_text(prompt, seeded)])))
                advance(1)

    names = "kv_budget", "kv_score", "kv_reduction", "kv_lookahead", "refresh_interval", "kv_cache_memory_bytes"
    settings = {name: getattr(options, name) for name in names}
    settings |= {"max_tokens": params.max_tokens, "temperature": params.temperature, "repeats": repeats}
    notes = [f"The contenders alternated every {'second' if together else 'answer'}."]
    if offload_pool := runtime.loaded.offload_pool:
        pool = runtime.models[0].allocator.pool
        used, limit = pool.touched * offload_pool.page_bytes, pool.size * offload_pool.page_bytes
        notes.append(f"The target's KV took {format_bytes(used)} of memory, under a limit of {format_bytes(limit)}.")
        notes.append(
            f"The offload file reached {format_bytes(offload_pool.allocator.pool.touched * offload_pool.page_bytes)}."
        )
    return long_report(runs, settings | {"offloaded": bool(offload_pool), "alternated_every_second": together}, notes)


def _decode(runtime: Runtime, prompt: Sequence[int], params: SamplingParams, run: Run) -> Iterator[int]:
    """Fills in `run`, and yields its count of tokens after each step. The first, which ends the prompt, is left out."""
    before: PartialMetrics | None = None
    started = 0.0
    for update in runtime.sync_engine.run(runtime.input_processor.create_requests(prompt, params)):
        if update.error:
            raise PacelineError(update.error)
        now = update.partial or PartialMetrics()
        if before is not None:
            run.decoded = Decoded.total([run.decoded, Decoded(len(update.token_ids), time.perf_counter() - started)])
            kind = "refresh" if now.num_refreshes > before.num_refreshes else "full"
            kind = "partial" if now.num_partial_steps > before.num_partial_steps else kind
            run.steps.append(Step(kind, *runtime.engine.last_step))
        before = run.partial = now
        yield run.decoded.tokens
        started = time.perf_counter()
