"""paceline bench remote, combined and plan"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.bench.remote_setup import CONTENDERS
from paceline.cli.bench_long import check_caching
from paceline.cli.bench_options import (
    Dataset,
    MaxTokens,
    NumPrompts,
    Output,
    Quiet,
    Repeats,
    output_flags,
)
from paceline.cli.options import Model, engine_flags
from paceline.config import DRAFT_MAX_REQUESTS, MAX_DRAFT_TOKENS, MAX_FANOUT, EngineOptions
from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import check_choice, check_number
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import read_text

if TYPE_CHECKING:
    from paceline.bench.drafter_process import DrafterProcess
    from paceline.build import Runtime

DrafterCores = Annotated[int | None, typer.Option(min=1, help="Default: a quarter, or one.")]
Concurrency = Annotated[
    list[int] | None, typer.Option(min=1, max=1024, help="Requests at once. Repeatable. Default: 1, 4 and 16.")
]
Traffic = Annotated[
    list[float] | None, typer.Option(help="The share of the drafter's capacity that its own users take. Repeatable.")
]


@engine_flags
@output_flags
def remote(
    model: Model,
    *,
    dataset: Dataset = None,
    num_prompts: NumPrompts = None,
    max_tokens: MaxTokens = 64,
    temperature: float = 0.0,
    concurrency: Concurrency = None,
    drafter_traffic: Traffic = None,
    contenders: Annotated[
        list[str] | None, typer.Option("--contender", help=f"Of {', '.join(CONTENDERS)}. Repeatable. Default: all.")
    ] = None,
    drafter_cores: DrafterCores = None,
    target_price: Annotated[float | None, typer.Option(help="Of a million of the target's tokens.")] = None,
    draft_price: Annotated[float, typer.Option(help="Of a million tokens for the drafter's own users.")] = 0.0,
    repeats: Repeats = 1,
    output: Output,
    options: EngineOptions,
) -> None:
    """Remote drafting by mode, against a local drafter and none. The two models run on separate cores."""
    from paceline.bench.prompts import choose_prompts

    for name in contenders or ():
        check_choice("--contender", name, CONTENDERS)
    for flag, price in ("--target-price", target_price or 0), ("--draft-price", draft_price):
        check_number(flag, price, 0, 1e9)
    traffic = _checked_traffic(drafter_traffic or [0.0, 1 / 3])
    params = SamplingParams(max_tokens=max_tokens, min_tokens=max_tokens, temperature=temperature)
    batches = {}
    for size in concurrency or (1, 4, 16):
        prompts = choose_prompts(dataset, num_prompts, size)
        batches[size] = [prompts[start : start + size] for start in range(0, len(prompts), size)] * repeats

    with _two_models(model, options, drafter_cores, max(batches) * len(CONTENDERS)) as (runtime, named, drafter):
        from paceline.bench.remote import Sweep, measure_remote
        from paceline.bench.remote_report import Prices

        prices = Prices(target_price, draft_price, len(os.sched_getaffinity(0)), len(drafter.cores))
        sweep = Sweep(list(dict.fromkeys(contenders or CONTENDERS)), batches, traffic, params, prices)
        output.show(measure_remote(runtime, named, drafter, sweep, Reporter(options.quiet)), runtime)


@engine_flags
@output_flags
def combined(
    model: Model,
    text_file: Annotated[Path, typer.Argument(help="Plain text, cut into documents to continue.", metavar="FILE")],
    *,
    context: Annotated[int, typer.Option(min=1, help="Each document's tokens.")] = 7000,
    concurrency: Annotated[
        list[int] | None, typer.Option(min=1, max=64, help="Requests at once. Repeatable. Default: 1 and 4.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=32, help="Tokens in each answer.")] = 96,
    temperature: Annotated[float, typer.Option(help="At 0 a text soon loops, which flatters drafting.")] = 0.8,
    drafter_cores: DrafterCores = None,
    repeats: Repeats = 2,
    output: Output,
    options: EngineOptions,
) -> None:
    """Partial verification fed by a remote drafter, against each alone, with several long documents at once."""
    params = SamplingParams(max_tokens=max_tokens, min_tokens=max_tokens, temperature=temperature)
    text, sizes = read_text(text_file), sorted(set(concurrency or (1, 4)))
    check_caching(options)
    with _two_models(model, options, drafter_cores, DRAFT_MAX_REQUESTS) as (runtime, named, drafter):
        from paceline.bench.combined import cut_documents, measure_combined

        documents = cut_documents(runtime, text, context, sizes[-1])
        output.show(measure_combined(runtime, named, drafter.address, documents, sizes, params, repeats), runtime)


@contextmanager
def _two_models(
    model: str, options: EngineOptions, drafter_cores: int | None, most_requests: int
) -> Iterator[tuple["Runtime", EngineOptions, "DrafterProcess"]]:
    """The target with its draft model, options that name that model, and a server of it on other cores."""
    if options.draft_tokens == 0 or not (options.draft_model or options.draft == ("auto",)):
        raise OptionError("this benchmark starts the drafter itself, so draft must name a model", "draft")
    from paceline.bench.drafter_process import split_cores, start_drafter

    with split_cores(drafter_cores) as other_cores:
        from paceline.build import build

        with closing(build(model, options)) as runtime:
            if runtime.loaded.head:
                raise OptionError("a head drafts only beside its target, so draft must name a model", "draft")
            if len(runtime.models) < 2:
                raise OptionError(f"no small sibling of {model} is known, so draft must name a model", "draft")
            small = runtime.loaded.checkpoints[1].source.name
            flags = ["--quantization", options.draft_quantization, "--dtype", options.dtype, "--draft", "lookup"]
            flags += ["--backend", options.backend, "--load-format", options.load_format, "--device", options.device]
            with start_drafter(small, [*flags, "--draft-max-requests", str(most_requests)], other_cores) as drafter:
                yield runtime, replace(options, draft=options.draft if options.draft_model else (small,)), drafter


@output_flags
def plan(
    *,
    measured: Annotated[
        Path | None, typer.Option("--from", help="Take the latencies from this output of bench remote, and compare.")
    ] = None,
    verify_ms: Annotated[float | None, typer.Option(help="The target's shortest pass.")] = None,
    verify_row_ms: Annotated[
        float | None, typer.Option(help="Each row of a wide pass. Default: a 200th of that.")
    ] = None,
    draft_ms: Annotated[float | None, typer.Option(help="The drafter's shortest pass.")] = None,
    draft_row_ms: Annotated[
        float | None, typer.Option(help="Each row of a wide pass. Default: a 200th of that.")
    ] = None,
    round_trip_ms: Annotated[float | None, typer.Option(help="Default: 1.")] = None,
    acceptance: Annotated[float | None, typer.Option(help="How often its first choice is right. Default: 0.7.")] = None,
    concurrency: Concurrency = None,
    drafter_traffic: Traffic = None,
    targets_per_drafter: Annotated[
        list[int] | None, typer.Option(min=1, max=64, help="Also try hybrid with this many. Repeatable.")
    ] = None,
    draft_tokens: Annotated[
        int | None, typer.Option(min=1, max=MAX_DRAFT_TOKENS, help="A fixed draft length. Default: as many as pay.")
    ] = None,
    draft_fanout: Annotated[int | None, typer.Option(min=0, max=MAX_FANOUT, help="Default: as time allows.")] = None,
    output: Output,
    quiet: Quiet = False,
) -> None:
    """Simulate remote drafting: would it pay, and how many targets can one drafter serve?

    The simulation leaves out the time that the host spends in Python, so its figures for a GPU are an upper bound.
    """
    from paceline.bench.plan import Case, read_cases
    from paceline.bench.plan import plan as simulate_cases
    from paceline.bench.remote_setup import Latencies

    def seconds(flag: str, milliseconds: float | None, default: float, least: float = 1e-6) -> float:
        return default if milliseconds is None else check_number(flag, milliseconds, least, 1e6) / 1000

    given = verify_ms, verify_row_ms, draft_ms, draft_row_ms, round_trip_ms, acceptance, concurrency, drafter_traffic
    if measured is not None:
        if any(value not in (None, []) for value in given):
            raise OptionError("--from gives the latencies, the acceptance and the load; leave out the flags for them")
        cases = read_cases(measured)
    elif verify_ms is None or draft_ms is None:
        raise OptionError("give --verify-ms and --draft-ms, or --from with the output of bench remote")
    else:
        verify, draft = seconds("--verify-ms", verify_ms, 0, 0.001), seconds("--draft-ms", draft_ms, 0, 0.001)
        latencies = Latencies(
            verify_seconds=verify,
            verify_row_seconds=seconds("--verify-row-ms", verify_row_ms, verify / 200),
            verify_kv_seconds=0.0,
            draft_seconds=draft,
            draft_row_seconds=seconds("--draft-row-ms", draft_row_ms, draft / 200),
            draft_kv_seconds=0.0,
            round_trip_seconds=seconds("--round-trip-ms", round_trip_ms, 0.001, 0),
            acceptance=0.7 if acceptance is None else check_number("--acceptance", acceptance, 0, 1),
        )
        traffic = _checked_traffic(drafter_traffic or [0.0])
        cases = [Case(latencies, size, share) for size in dict.fromkeys(concurrency or (1, 4, 16)) for share in traffic]
    output.show(simulate_cases(cases, targets_per_drafter or (), draft_tokens, draft_fanout, Reporter(quiet)), None)


def _checked_traffic(shares: list[float]) -> list[float]:
    return sorted({check_number("--drafter-traffic", share, 0, 0.95) for share in shares})
