"""The `paceline bench remote`, `paceline bench combined` and `paceline bench plan` commands."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.bench.remote_setup import CONTENDERS
from paceline.cli.bench_long import require_prefix_caching
from paceline.cli.bench_options import (
    ContinuationTemperature,
    Dataset,
    MaxTokens,
    NumPrompts,
    Output,
    Quiet,
    Repeats,
    Temperature,
    output_flags,
)
from paceline.cli.options import Model, one_model_flags
from paceline.config import DRAFT_MAX_REQUESTS, MAX_DRAFT_TOKENS, MAX_FANOUT, EngineOptions
from paceline.errors import ModelError, OptionError
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import check_choice, check_number
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import read_text

if TYPE_CHECKING:
    from paceline.bench.drafter_process import DrafterProcess
    from paceline.build import Runtime

DrafterCores = Annotated[
    int | None,
    typer.Option(min=1, help="Number of CPU cores for the drafter. Default: a quarter of them, and at least one."),
]
Concurrency = Annotated[
    list[int] | None,
    typer.Option(min=1, max=1024, help="Number of requests that run at once. Repeatable. Default: 1, 4 and 16."),
]
DrafterTraffic = Annotated[
    list[float] | None,
    typer.Option(
        help="Fraction of the drafter's capacity that its own HTTP clients use. Repeatable. Default: 0, and in "
        "`bench remote` also 1/3."
    ),
]


@one_model_flags
@output_flags
def remote(
    model: Model,
    *,
    dataset: Dataset = None,
    num_prompts: NumPrompts = None,
    max_tokens: MaxTokens = 64,
    temperature: Temperature = 0.0,
    concurrency: Concurrency = None,
    drafter_traffic: DrafterTraffic = None,
    contenders: Annotated[
        list[str] | None,
        typer.Option(
            "--contender",
            help="Configuration to measure: plain (no speculation), local (the draft model in this process), "
            "serial (a remote drafter that prepares no draft during verification), ordinary, parallel or "
            "hybrid (that --draft-mode), fixed (ordinary with a fixed draft length) or fixed-fanout-1 (the "
            "same with --draft-fanout 1). Repeatable. Default: all.",
        ),
    ] = None,
    drafter_cores: DrafterCores = None,
    target_price: Annotated[
        float | None,
        typer.Option(help="Price of a million tokens from the target. It adds revenue per core to the table."),
    ] = None,
    draft_price: Annotated[
        float, typer.Option(help="Price of a million tokens that the drafter generates for its own clients.")
    ] = 0.0,
    repeats: Repeats = 1,
    output: Output,
    options: EngineOptions,
) -> None:
    """Measure remote drafting against local drafting and none.

    It starts the draft model as a server on separate CPU cores, and measures each --draft-mode.
    """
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

    max_requests = max(batches) * len(CONTENDERS)
    with _target_and_drafter(model, options, drafter_cores, max_requests) as (runtime, target_options, drafter):
        from paceline.bench.remote import Sweep, measure_remote
        from paceline.bench.remote_report import Prices

        prices = Prices(target_price, draft_price, len(os.sched_getaffinity(0)), len(drafter.cores))
        sweep = Sweep(list(dict.fromkeys(contenders or CONTENDERS)), batches, traffic, params, prices)
        output.show(measure_remote(runtime, target_options, drafter, sweep, Reporter(options.quiet)), runtime)


@one_model_flags
@output_flags
def combined(
    model: Model,
    text_file: Annotated[
        Path, typer.Argument(help="Plain text file that is cut into the documents to continue.", metavar="FILE")
    ],
    *,
    context: Annotated[int, typer.Option(min=1, help="Number of tokens in each document.")] = 7000,
    concurrency: Annotated[
        list[int] | None,
        typer.Option(min=1, max=64, help="Number of requests that run at once. Repeatable. Default: 1 and 4."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=32, help="Number of tokens to generate for each request.")] = 96,
    temperature: ContinuationTemperature = 0.8,
    drafter_cores: DrafterCores = None,
    repeats: Repeats = 2,
    output: Output,
    options: EngineOptions,
) -> None:
    """Measure partial verification with a remote drafter.

    It compares the two methods together with each one alone, on several long documents at once.
    """
    params = SamplingParams(max_tokens=max_tokens, min_tokens=max_tokens, temperature=temperature)
    text = read_text(text_file)
    sizes = sorted(set(concurrency or (1, 4)))
    require_prefix_caching(options)
    with _target_and_drafter(model, options, drafter_cores, DRAFT_MAX_REQUESTS) as (runtime, target_options, drafter):
        from paceline.bench.combined import cut_documents, measure_combined

        documents = cut_documents(runtime, text, context, sizes[-1])
        output.show(
            measure_combined(runtime, target_options, drafter.address, documents, sizes, params, repeats), runtime
        )


@contextmanager
def _target_and_drafter(
    model: str, options: EngineOptions, drafter_cores: int | None, max_requests: int
) -> Iterator[tuple["Runtime", EngineOptions, "DrafterProcess"]]:
    """Loads the target with its draft model, and starts a server of that draft model on other cores.

    Yields the target's runtime, engine options that name the draft model, and the drafter's process.
    """
    if options.draft_tokens == 0 or not (options.draft_model or options.draft == ("auto",)):
        raise OptionError("this benchmark starts the drafter itself, so draft must name a model", "draft")
    from paceline.bench.drafter_process import split_cores, start_drafter

    options = replace(options, draft_quantization=options.draft_format())  # The local drafter is to be like the remote.
    with split_cores(drafter_cores) as reserved_cores:
        from paceline.build import build

        draft_model = options.draft_model or _default_draft_model(model, options)
        options = options if options.draft_model else replace(options, draft=(draft_model,))
        with closing(build(model, options)) as runtime:
            if runtime.loaded.draft_head:
                raise OptionError("a head drafts only beside its target, so draft must name a model", "draft")
            flags = ["--quantization", options.draft_quantization, "--dtype", options.dtype, "--draft", "lookup"]
            flags += ["--backend", options.backend, "--load-format", options.load_format, "--device", options.device]
            flags += ["--draft-max-requests", str(max_requests), "--kv-cache-dtype", options.kv_cache_dtype]
            with start_drafter(draft_model, flags, reserved_cores) as drafter:
                yield runtime, options, drafter


def _default_draft_model(model: str, options: EngineOptions) -> str:
    """Returns the first of `auto`'s draft models that can be had. Its heads cannot be served."""
    from paceline.loader.discovery import open_target
    from paceline.loader.optional_downloads import OptionalDownloads
    from paceline.loader.siblings import default_draft_models

    target = open_target(model, replace(options, chat_template=None))  # It may be a pipe, which the engine must read.
    downloads = OptionalDownloads()
    for name in default_draft_models(target.spec, target.vocabulary):
        try:
            downloads.find(name, has_tokenizer=True)
        except ModelError as error:
            Reporter(options.quiet).notice(f"Not drafting with {name}: {error}")
        else:
            return name
    raise OptionError(f"no small sibling of {model} can be had, so draft must name a model", "draft")


@output_flags
def plan(
    *,
    measured: Annotated[
        Path | None,
        typer.Option(
            "--from",
            help="Take the latencies, acceptance and load from this JSON output of `bench remote`, and compare the "
            "simulation with what it measured.",
        ),
    ] = None,
    verify_ms: Annotated[
        float | None, typer.Option(help="Milliseconds that the target's shortest forward pass takes.")
    ] = None,
    verify_row_ms: Annotated[
        float | None,
        typer.Option(help="Milliseconds per token in a large forward pass of the target. Default: --verify-ms / 200."),
    ] = None,
    draft_ms: Annotated[
        float | None, typer.Option(help="Milliseconds that the drafter's shortest forward pass takes.")
    ] = None,
    draft_row_ms: Annotated[
        float | None,
        typer.Option(help="Milliseconds per token in a large forward pass of the drafter. Default: --draft-ms / 200."),
    ] = None,
    round_trip_ms: Annotated[
        float | None, typer.Option(help="Network round trip between target and drafter, in milliseconds. Default: 1.")
    ] = None,
    acceptance: Annotated[
        float | None,
        typer.Option(help="Probability that the target accepts the drafter's first choice of token. Default: 0.7."),
    ] = None,
    concurrency: Concurrency = None,
    drafter_traffic: DrafterTraffic = None,
    targets_per_drafter: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=64, help="Also simulate hybrid mode with this many targets sharing the drafter. Repeatable."
        ),
    ] = None,
    draft_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_DRAFT_TOKENS,
            help="Fixed number of draft tokens per request in each step. Default: as many as are expected to make "
            "the step faster.",
        ),
    ] = None,
    draft_fanout: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=MAX_FANOUT,
            help="Number of possible verification results for which the drafter prepares the next draft. Default: "
            "as many as time allows.",
        ),
    ] = None,
    output: Output,
    quiet: Quiet = False,
) -> None:
    """Simulate remote drafting, without loading a model.

    It estimates whether a remote drafter speeds a target up, and how many targets one drafter can serve. It includes
    an estimate of the time that the host spends in Python. Unless --from says otherwise, both models run on GPUs.
    """
    from paceline.bench.plan import Case, read_cases
    from paceline.bench.plan import plan as simulate_cases
    from paceline.bench.remote_setup import Latencies

    def seconds(flag: str, milliseconds: float | None, default: float, minimum: float = 1e-6) -> float:
        return default if milliseconds is None else check_number(flag, milliseconds, minimum, 1e6) / 1000

    load_and_latency_flags = (
        verify_ms,
        verify_row_ms,
        draft_ms,
        draft_row_ms,
        round_trip_ms,
        acceptance,
        concurrency,
        drafter_traffic,
    )
    if measured is not None:
        if any(value not in (None, []) for value in load_and_latency_flags):
            raise OptionError("--from gives the latencies, the acceptance and the load; leave out the flags for them")
        cases = read_cases(measured)
    elif verify_ms is None or draft_ms is None:
        raise OptionError("give --verify-ms and --draft-ms, or --from with the output of bench remote")
    else:
        verify = seconds("--verify-ms", verify_ms, default=0, minimum=0.001)
        draft = seconds("--draft-ms", draft_ms, default=0, minimum=0.001)
        latencies = Latencies(
            verify_seconds=verify,
            verify_row_seconds=seconds("--verify-row-ms", verify_row_ms, default=verify / 200),
            verify_kv_seconds=0.0,
            draft_seconds=draft,
            draft_row_seconds=seconds("--draft-row-ms", draft_row_ms, default=draft / 200),
            draft_kv_seconds=0.0,
            round_trip_seconds=seconds("--round-trip-ms", round_trip_ms, default=0.001, minimum=0),
            acceptance=0.7 if acceptance is None else check_number("--acceptance", acceptance, 0, 1),
        )
        traffic = _checked_traffic(drafter_traffic or [0.0])
        cases = [Case(latencies, size, share) for size in dict.fromkeys(concurrency or (1, 4, 16)) for share in traffic]
    output.show(simulate_cases(cases, targets_per_drafter or (), draft_tokens, draft_fanout, Reporter(quiet)), None)


def _checked_traffic(shares: list[float]) -> list[float]:
    return sorted({check_number("--drafter-traffic", share, 0, 0.95) for share in shares})
