"""A benchmark's outcome as one page that needs nothing else."""

import base64
import io
import shlex
import warnings
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from paceline.bench.charts import Chart
from paceline.bench.report import Report, without_password

_STYLE: Any = {
    "text.parse_math": False,  # a category may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}
# So that colour is never the only sign.
_MARKERS, _HATCHES = "os^Dv<>P", ("", "//", "..", "xx", "\\\\", "oo")
_MAX_LABEL = 40


def html_report(report: Report, document: dict[str, Any], arguments: Sequence[str]) -> str:
    source = (files("paceline.bench") / "report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    command = shlex.join(["paceline", *map(without_password, arguments)])
    names = list(dict.fromkeys(name for chart in report.charts for name in chart.series))
    charts = [(chart, base64.b64encode(_draw(chart, names)).decode()) for chart in report.charts if chart.series]
    return template.render(report=report, document=document, command=command, charts=charts)


def _draw(chart: Chart, names: list[str]) -> bytes:
    """A series looks the same in every chart, by its place among `names`."""
    places = list(dict.fromkeys(place for values in chart.series.values() for place in values))
    has_bars = isinstance(places[0], str)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that its font lacks
        height = 1.4 + len(places) * (0.12 + 0.16 * len(chart.series)) if has_bars else 3.6
        figure = Figure(figsize=(6.4, min(height, 40)), layout="constrained")
        axes = figure.subplots()
        (_draw_bars if has_bars else _draw_lines)(axes, chart, places, names)
        if chart.mark:
            draw_mark = axes.axvline if has_bars else axes.axhline
            draw_mark(chart.mark[1], label=chart.mark[0], color="black", linestyle="--", linewidth=1)
        figure.legend(loc="outside upper center", ncols=4)
        figure.savefig(drawn := io.BytesIO(), format="svg")
    return drawn.getvalue()


def _draw_bars(axes: Axes, chart: Chart, places: list[float | str], names: list[str]) -> None:
    thickness = 0.8 / len(chart.series)
    for index, (name, values) in enumerate(chart.series.items()):
        look = names.index(name)
        style: Any = {"color": f"C{look}", "hatch": _HATCHES[look % len(_HATCHES)], "edgecolor": "white"}
        rows = [places.index(place) - 0.4 + (index + 0.5) * thickness for place in values]
        bars = axes.barh(rows, list(values.values()), thickness, label=_label(name), **style)
        axes.bar_label(bars, fmt="{:.3g}", padding=2, fontsize=8)
    axes.set_yticks(range(len(places)), [_label(str(place)) for place in places])
    axes.set(xlabel=chart.y_label, ylabel=chart.x_label, ylim=(len(places) - 0.5, -0.5))
    axes.grid(axis="x")


def _draw_lines(axes: Axes, chart: Chart, places: list[float | str], names: list[str]) -> None:
    for name, values in chart.series.items():
        look = names.index(name)
        style: Any = {"color": f"C{look}", "marker": _MARKERS[look % len(_MARKERS)]}
        axes.plot(*zip(*sorted(values.items()), strict=True), label=_label(name), **style)
    if len(places) <= 12:
        axes.set_xticks([float(place) for place in places])
    highest = max(chart.mark[1] if chart.mark else 0, *(max(values.values()) for values in chart.series.values()))
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label, ylim=(0, 1.1 * highest or 1))
    axes.grid()


def _label(text: str) -> str:
    """SVG cannot hold control characters, and a legend leaves out a label that begins with an underscore."""
    return "".join(one if one.isprintable() else " " for one in text[:_MAX_LABEL]).lstrip("_")
