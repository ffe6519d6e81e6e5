"""paceline bench long, and paceline bench quality"""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli.bench_options import MaxTokens, Output, Repeats, TensorParallelGroup, output_flags
from paceline.cli.options import Model, engine_flags
from paceline.config import EngineOptions
from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import check_choice, check_known
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import read_text

_SWEPT: tuple[str, ...] = ("kv_budget", "kv_sink", "kv_window", "kv_score", "kv_reduction", "kv_lookahead")
_SWEPT += ("refresh", "refresh_interval", "temperature")
_SWEEP = (
    "",
    *(f"kv_budget={budget}" for budget in (16, 512, 1024)),
    *(f"kv_reduction={reduction}" for reduction in ("max", "last")),
    *(f"kv_score=summary,kv_reduction={reduction}" for reduction in ("mean", "max", "last")),
    *(f"kv_lookahead={blocks}" for blocks in (0, 2)),
    "refresh=reselect",
    *(f"refresh_interval={tokens}" for tokens in (8, 64)),
    "temperature=0.7",
)


@engine_flags
@output_flags
def long(
    model: Model,
    text_file: Annotated[Path, typer.Argument(help="Plain text to continue.", metavar="FILE")],
    *,
    contexts: Annotated[
        list[int] | None,
        typer.Option("--context", min=1, help="A prompt's tokens. Repeatable. Default: 2000, 4000 and 7000."),
    ] = None,
    contenders: Annotated[
        list[str] | None, typer.Option("--contender", help="Of plain, full, rectify, reselect. Default: all.")
    ] = None,
    max_tokens: MaxTokens = 128,
    temperature: Annotated[float, typer.Option(help="At 0 a text soon loops, which flatters drafting.")] = 0.8,
    repeats: Repeats = 3,
    peers: TensorParallelGroup = None,
    output: Output,
    options: EngineOptions,
) -> None:
    """Decode speed by the length of the context: plain, with full verification, and with partial."""
    params = SamplingParams(max_tokens=max_tokens, min_tokens=max_tokens, temperature=temperature)
    text = read_text(text_file)
    check_caching(options)

    from paceline.bench.long import CONTENDERS, measure_long
    from paceline.bench.peer import connect_peers
    from paceline.build import build

    for name in contenders or ():
        check_choice("--contender", name, CONTENDERS)
    with connect_peers(peers or [], taken=list(CONTENDERS)) as others, closing(build(model, options)) as runtime:
        report = measure_long(
            runtime,
            options,
            others,
            text=text,
            contexts=sorted(set(contexts or (2000, 4000, 7000))),
            contenders=list(dict.fromkeys(contenders or CONTENDERS)),
            params=params,
            repeats=repeats,
        )
        output.show(report, runtime)


@engine_flags
@output_flags
def quality(
    model: Model,
    dataset: Annotated[Path, typer.Argument(help="JSONL in the layout of QMSum or LongBench.", metavar="FILE")],
    *,
    context: Annotated[int, typer.Option(min=1, help="Each document is cut to this many tokens.")] = 7000,
    documents: Annotated[int, typer.Option(min=1, help="How many, spread evenly over the file.")] = 8,
    questions: Annotated[int, typer.Option(min=1, help="The most summaries of each.")] = 3,
    facts: Annotated[int, typer.Option(min=0, max=16, help="Planted in each, at even depths.")] = 5,
    max_tokens: MaxTokens = 96,
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--setting",
            metavar="NAME=VALUE,...",
            help=f"A row of the table: changes to {', '.join(_SWEPT)}. Repeatable. Default: a sweep of them.",
        ),
    ] = None,
    output: Output,
    options: EngineOptions,
) -> None:
    """ROUGE-L, planted facts and drift under partial verification, against full."""
    rows = {text or "partial": _read_changes(text, options) for text in changes or _SWEEP}
    check_caching(options)

    from paceline.bench.documents import read_documents
    from paceline.bench.quality import Sample, Setting, measure_quality
    from paceline.build import build

    everything = read_documents(dataset)
    count = min(documents, len(everything))
    chosen = [everything[index * len(everything) // count] for index in range(count)]
    settings, sample = (
        [Setting(name, *row) for name, row in rows.items()],
        Sample(context, questions, facts, max_tokens),
    )
    with closing(build(model, replace(options, verify="full"))) as runtime:
        output.show(measure_quality(runtime, chosen, settings, sample, Reporter(options.quiet)), runtime)


def check_caching(options: EngineOptions) -> None:
    if not options.enable_prefix_caching:
        raise OptionError("this benchmark reads each long prompt once, so it needs prefix caching")


def _read_changes(text: str, options: EngineOptions) -> tuple[EngineOptions, float]:
    changes: dict[str, Any] = {}
    for pair in filter(None, text.split(",")):
        name, _, value = (part.strip() for part in pair.partition("="))
        changes[name := name.replace("-", "_")] = value
        with suppress(ValueError):  # text that is no number is for the options to judge
            changes[name] = float(value) if name == "temperature" else int(value)
    check_known(changes, _SWEPT, "setting")
    temperature = SamplingParams(temperature=changes.pop("temperature", 0.0)).temperature
    return replace(options, verify="partial", **changes), temperature or 0.0
