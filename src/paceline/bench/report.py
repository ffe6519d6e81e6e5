"""The result of a benchmark, and its two plain forms: a table and a JSON document."""

from __future__ import annotations

import io
import platform
import re
import resource
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from paceline import __version__
from paceline.bench.charts import Chart
from paceline.utils.resources import format_bytes, usable_cores

if TYPE_CHECKING:
    from paceline.build import Runtime

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Spread:
    """The median, minimum and maximum of repeated measurements. The field names are JSON keys."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        return cls(statistics.median(values), min(values), max(values))

    def __format__(self, style: str) -> str:
        style = style or ".2f"
        return f"{self.median:{style}} ({self.least:{style}} to {self.most:{style}})"

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class Report:
    """What a benchmark returns. `settings` and `results` go into the JSON, and the rest is for people to read."""

    benchmark: str
    settings: dict[str, Any]
    results: dict[str, Any]
    table: list[list[str]]  # the first row is the heading
    notes: Sequence[str] = ()
    charts: Sequence[Chart] = ()

    def document(self, runtime: Runtime | None) -> dict[str, Any]:
        """Returns the JSON document. `runtime` is None for a benchmark that loads no model."""
        return {
            "version": FORMAT_VERSION,
            "benchmark": self.benchmark,
            "paceline": __version__,
            "engine": runtime and runtime.description,
            "processor": _processor_name(),
            "cores": usable_cores(),
            "host_memory_bytes": psutil.virtual_memory().total,
            "settings": self.settings,
            "memory": runtime and _memory(runtime),
            "results": self.results,
        }

    def text(self, runtime: Runtime | None) -> str:
        """Returns the table in Markdown, followed by the notes and the memory use."""
        table = Table(*self.table[0], box=box.MARKDOWN)
        for row in self.table[1:]:
            table.add_row(*row)
        buffer = io.StringIO()
        Console(file=buffer, width=400, markup=False, emoji=False, color_system=None).print(table)
        lines = [*(line for line in buffer.getvalue().splitlines() if line.strip()), "", *self.notes]
        if runtime:
            peak, weights, kv = map(format_bytes, _memory(runtime).values())
            lines.append(f"Peak memory {peak}, with {weights} of weights and {kv} of KV.")
        return "\n".join(lines)


def without_password(text: str) -> str:
    """Removes the credentials from any URL in the text, since results get shared."""
    return re.sub(r"://[^/]*@", "://", text)


def percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.0%}"


def _memory(runtime: Runtime) -> dict[str, int]:
    rss_unit = 1 if sys.platform == "darwin" else 1024  # macOS reports bytes, and Linux kibibytes
    return {
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit,
        "weight_bytes": sum(model.weight_bytes for model in runtime.loaded.all_models),
        "kv_bytes": sum(
            model.kv_cache.layout.num_bytes(model.backend, model.allocator.touched)
            for model in runtime.loaded.all_models
        ),
    }


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.machine()
