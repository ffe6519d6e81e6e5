"""Flags and output that the benchmark commands share."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import Flag, flag_group
from paceline.errors import OptionError
from paceline.utils.textfiles import check_writable, write_atomically

if TYPE_CHECKING:
    from paceline.bench.report import Report
    from paceline.build import Runtime

Quiet = Annotated[bool, typer.Option("--quiet", help="Hide progress bars.")]
Repeats = Annotated[int, typer.Option(min=1, help="Number of times to repeat each measurement.")]
Dataset = Annotated[
    Path | None, typer.Option(help="JSONL file of prompts in Spec-Bench's format. Default: a few built-in prompts.")
]
NumPrompts = Annotated[
    int | None,
    typer.Option(min=1, help="Number of prompts, taken from the dataset's categories in turn. Default: one of each."),
]
Temperature = Annotated[float, typer.Option(help="Sampling temperature. 0 is greedy.")]
ContinuationTemperature = Annotated[
    float, typer.Option(help="Sampling temperature. At 0 the text soon repeats itself, which overstates the speedup.")
]
MaxTokens = Annotated[int, typer.Option(min=2, help="Number of tokens to generate for each request.")]
Peers = Annotated[
    list[str] | None,
    typer.Option(
        "--peer",
        metavar="[NAME=]URL",
        help="Also measure this OpenAI-compatible server, such as http://127.0.0.1:8080/v1, in turns with "
        "Paceline. Its API key is read from PACELINE_PEER_API_KEY. Repeatable.",
    ),
]


@dataclass(frozen=True)
class Output:
    """Where a benchmark's results go. The paths are checked at once, so that nothing is measured in vain."""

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


output_flags = flag_group(
    "output",
    [
        Flag("json", bool, "Print the results as JSON instead of a table."),
        Flag("output", Path, "Also write the results to this file as JSON."),
        Flag("report", Path, "Also write a report with plots to this HTML file."),
    ],
    lambda given: Output(**given),
)
