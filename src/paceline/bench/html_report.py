"""Renders a benchmark's report as one self-contained HTML page."""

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
# Series differ in marker or hatch too, so that colour is never the only difference.
_MARKERS = "os^Dv<>P"
_HATCHES = ("", "//", "..", "xx", "\\\\", "oo")
_MAX_LABEL_LENGTH = 40


def html_report(report: Report, document: dict[str, Any], arguments: Sequence[str]) -> str:
    """`document` is the report's JSON form, and `arguments` is the command line that the page quotes."""
    source = (files("paceline.bench") / "report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    command = shlex.join(["paceline", *map(without_password, arguments)])
    series_names = list(dict.fromkeys(name for chart in report.charts for name in chart.series))
    charts = [(chart, base64.b64encode(_draw(chart, series_names)).decode()) for chart in report.charts if chart.series]
    return template.render(report=report, document=document, command=command, charts=charts)


def _draw(chart: Chart, series_names: list[str]) -> bytes:
    """Returns the chart as SVG. A series' index in `series_names` sets its style, so that all charts agree."""
    xs = list(dict.fromkeys(x for values in chart.series.values() for x in values))
    has_bars = isinstance(xs[0], str)
    # matplotlib warns about every glyph that its font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        height = 1.4 + len(xs) * (0.12 + 0.16 * len(chart.series)) if has_bars else 3.6
        figure = Figure(figsize=(6.4, min(height, 40)), layout="constrained")
        axes = figure.subplots()
        draw_series = _draw_bars if has_bars else _draw_lines
        draw_series(axes, chart, xs, series_names)
        if chart.reference:
            draw_line = axes.axvline if has_bars else axes.axhline
            label, value = chart.reference
            draw_line(value, label=label, color="black", linestyle="--", linewidth=1)
        figure.legend(loc="outside upper center", ncols=4)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg")
    return svg.getvalue()


def _draw_bars(axes: Axes, chart: Chart, xs: list[float | str], series_names: list[str]) -> None:
    thickness = 0.8 / len(chart.series)
    for index, (name, values) in enumerate(chart.series.items()):
        style_index = series_names.index(name)
        style: Any = {"color": f"C{style_index}", "hatch": _HATCHES[style_index % len(_HATCHES)], "edgecolor": "white"}
        rows = [xs.index(x) - 0.4 + (index + 0.5) * thickness for x in values]
        bars = axes.barh(rows, list(values.values()), thickness, label=_safe_label(name), **style)
        axes.bar_label(bars, fmt="{:.3g}", padding=2, fontsize=8)
    axes.set_yticks(range(len(xs)), [_safe_label(str(x)) for x in xs])
    axes.set(xlabel=chart.y_label, ylabel=chart.x_label, ylim=(len(xs) - 0.5, -0.5))
    axes.grid(axis="x")


def _draw_lines(axes: Axes, chart: Chart, xs: list[float | str], series_names: list[str]) -> None:
    for name, values in chart.series.items():
        style_index = series_names.index(name)
        style: Any = {"color": f"C{style_index}", "marker": _MARKERS[style_index % len(_MARKERS)]}
        axes.plot(*zip(*sorted(values.items()), strict=True), label=_safe_label(name), **style)
    if len(xs) <= 12:
        axes.set_xticks([float(x) for x in xs])
    highest = max(
        chart.reference[1] if chart.reference else 0, *(max(values.values()) for values in chart.series.values())
    )
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label, ylim=(0, 1.1 * highest or 1))
    axes.grid()


def _safe_label(text: str) -> str:
    """SVG cannot hold control characters, and a legend leaves out a label that begins with an underscore."""
    return "".join(character if character.isprintable() else " " for character in text[:_MAX_LABEL_LENGTH]).lstrip("_")
