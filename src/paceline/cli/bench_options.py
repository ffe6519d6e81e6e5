"""What the benchmarks' commands share."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import Flag, gathering
from paceline.errors import OptionError
from paceline.utils.textfiles import check_writable, write_atomically

if TYPE_CHECKING:
    from paceline.bench.report import Report
    from paceline.build import Runtime

Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
Repeats = Annotated[int, typer.Option(min=1, help="How often to measure everything.")]
Dataset = Annotated[Path | None, typer.Option(help="Prompts in Spec-Bench's JSONL format. Default: a few of our own.")]
NumPrompts = Annotated[int | None, typer.Option(min=1, help="Taken from the categories in turn. Default: one of each.")]
MaxTokens = Annotated[int, typer.Option(min=2, help="Tokens in each answer.")]
TensorParallelGroup = Annotated[
    list[str] | None,
    typer.Option(
        "--peer",
        metavar="[NAME=]URL",
        help="An OpenAI-compatible server to alternate with, such as http://127.0.0.1:8080/v1. Repeatable.",
    ),
]


@dataclass(frozen=True)
class Output:
    """Checked when it is made, so that nothing is measured in vain."""

    json: bool = False
    output: Path | None = None
    report: Path | None = None

    def __post_init__(self) -> None:
        for path in filter(None, (self.output, self.report)):
            check_writable(path)
        if self.report and self.output and self.report.resolve() == self.output.resolve():
            raise OptionError("--report and --output name the same file; give two")
        if self.report and not find_spec("matplotlib"):
            raise OptionError("--report needs matplotlib; pip install 'paceline[report]'")

    def show(self, report: Report, runtime: Runtime | None) -> None:
        document = report.document(runtime)
        print(json.dumps(document, indent=2) if self.json else report.text(runtime))
        if self.output:
            write_atomically(self.output, json.dumps(document, indent=2) + "\n")
        if self.report:
            from paceline.bench.html_report import html_report

            write_atomically(self.report, html_report(report, document, sys.argv[1:]))


output_flags = gathering(
    "output",
    [
        Flag("json", bool, "Print JSON in place of the table."),
        Flag("output", Path, "Also write the JSON to this file."),
        Flag("report", Path, "Also write a page of plots to this HTML file."),
    ],
    lambda given: Output(**given),
)
