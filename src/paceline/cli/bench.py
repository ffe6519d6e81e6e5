"""paceline bench"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli import bench_long, bench_remote
from paceline.cli.bench_options import (
    Dataset,
    MaxTokens,
    NumPrompts,
    Output,
    Quiet,
    Repeats,
    TensorParallelGroup,
    output_flags,
)
from paceline.cli.options import Model, engine_flags
from paceline.config import EngineOptions
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import check_number
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import read_text

if TYPE_CHECKING:
    from paceline.bench.report import Report
    from paceline.build import Runtime

app = typer.Typer(help="Measure speed and quality.", rich_markup_mode=None)

StopAtEos = Annotated[bool, typer.Option("--stop-at-eos", help="Let an answer end sooner.")]


@app.command()
@engine_flags
@output_flags
def decode(
    model: Model,
    *,
    dataset: Dataset = None,
    num_prompts: NumPrompts = None,
    max_tokens: MaxTokens = 128,
    stop_at_eos: StopAtEos = False,
    temperature: float = 0.0,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 1,
    repeats: Repeats = 3,
    peers: TensorParallelGroup = None,
    output: Output,
    options: EngineOptions,
) -> None:
    """Decode speed with drafting, without it, and of other servers, in turns."""
    from paceline.bench.decode import measure_decode
    from paceline.bench.peer import connect_peers
    from paceline.bench.prompts import choose_prompts

    params = SamplingParams(max_tokens=max_tokens, min_tokens=0 if stop_at_eos else max_tokens, temperature=temperature)
    prompts = choose_prompts(dataset, num_prompts, concurrency)
    with connect_peers(peers or []) as others:
        _run(
            model,
            options,
            output,
            lambda runtime, reporter: measure_decode(runtime, others, prompts, params, concurrency, repeats, reporter),
        )


@app.command()
@engine_flags
@output_flags
def prefill(
    model: Model,
    *,
    prompt_tokens: Annotated[int, typer.Option(min=2, help="The prompt's length.")] = 512,
    repeats: Repeats = 3,
    peers: TensorParallelGroup = None,
    output: Output,
    options: EngineOptions,
) -> None:
    """How fast a new prompt is read, here and by other servers, in turns."""
    from paceline.bench.peer import connect_peers
    from paceline.bench.prefill import measure_prefill

    with connect_peers(peers or []) as others:
        _run(
            model,
            options,
            output,
            lambda runtime, reporter: measure_prefill(runtime, others, prompt_tokens, repeats, reporter),
        )


@app.command()
@engine_flags
@output_flags
def rows(
    model: Model,
    *,
    context: Annotated[int, typer.Option(min=0, help="Tokens before the rows.")] = 256,
    repeats: Repeats = 15,
    output: Output,
    options: EngineOptions,
) -> None:
    """The time of one forward pass by its rows, which is what verifying a draft costs."""
    from paceline.bench.rows import measure_rows

    _run(model, options, output, lambda runtime, reporter: measure_rows(runtime, context, repeats, reporter))


@app.command()
@engine_flags
@output_flags
def perplexity(
    model: Model,
    text_file: Annotated[Path, typer.Argument(help="Plain text.", metavar="FILE")],
    *,
    windows: Annotated[int, typer.Option(min=1, help="How many stretches to score, spread evenly over the text.")] = 16,
    window_tokens: Annotated[int, typer.Option(min=2, help="The length of each.")] = 512,
    output: Output,
    options: EngineOptions,
) -> None:
    """Perplexity on a text, to compare quantizations."""
    text = read_text(text_file)

    from paceline.bench.perplexity import measure_perplexity

    _run(
        model,
        options,
        output,
        lambda runtime, reporter: measure_perplexity(runtime, text, windows, window_tokens, reporter),
    )


@app.command()
@output_flags
def serve(
    urls: Annotated[
        list[str], typer.Argument(metavar="[NAME=]URL...", help="Servers. A key is read from PACELINE_PEER_API_KEY.")
    ],
    *,
    model: Annotated[str | None, typer.Option(help="Default: the first that each server lists.")] = None,
    dataset: Dataset = None,
    num_prompts: Annotated[int, typer.Option(min=1, help="Requests in each repeat.")] = 16,
    max_tokens: MaxTokens = 128,
    stop_at_eos: StopAtEos = False,
    temperature: float = 0.0,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=4096, help="The most requests at once. Default: 1, or 1024 with a rate.")
    ] = None,
    request_rate: Annotated[float | None, typer.Option(help="Requests a second, arriving at random.")] = None,
    prefix_words: Annotated[int, typer.Option(min=0, help="Begin a repeat's prompts with the same new words.")] = 0,
    repeats: Repeats = 3,
    output: Output,
    quiet: Quiet = False,
) -> None:
    """Time to first token, time per token and throughput of running servers, in turns."""
    from paceline.bench.peer import connect_peers
    from paceline.bench.prompts import choose_prompts
    from paceline.bench.serve import Traffic, measure_serve

    if request_rate is not None:
        check_number("--request-rate", request_rate, 0.001, 1e6)
    params = SamplingParams(max_tokens=max_tokens, min_tokens=0 if stop_at_eos else max_tokens, temperature=temperature)
    traffic = Traffic(concurrency or (1024 if request_rate else 1), request_rate, prefix_words, repeats)
    prompts = choose_prompts(dataset, num_prompts * repeats, 1)
    with connect_peers(urls, model, taken=()) as servers:
        output.show(measure_serve(servers, prompts, params, traffic, Reporter(quiet)), None)


app.command()(bench_remote.remote)
app.command()(bench_remote.plan)
app.command()(bench_long.long)
app.command()(bench_long.quality)
app.command()(bench_remote.combined)


def _run(model: str, options: EngineOptions, output: Output, measure: Callable[[Runtime, Reporter], Report]) -> None:
    from paceline.build import build

    with closing(build(model, options)) as runtime:
        output.show(measure(runtime, Reporter(options.quiet)), runtime)
