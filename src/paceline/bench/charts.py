"""Describes the charts of a benchmark. `html_report` draws them, so that no benchmark depends on matplotlib."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

# The name of a series, x (a number or a category), and y. A point whose y is None is left out.
Point = tuple[str, float | str, float | None]


@dataclass(frozen=True)
class Chart:
    """A line chart if the x values are numbers, and a bar chart if they are categories."""

    title: str
    x_label: str
    y_label: str
    series: dict[str, dict[float | str, float]]  # y, by series name and x
    reference: tuple[str, float] | None = None  # the label and y value of a dashed reference line

    @classmethod
    def of(
        cls, title: str, x_label: str, y_label: str, points: Iterable[Point], reference: tuple[str, float] | None = None
    ) -> Self:
        series: dict[str, dict[float | str, float]] = {}
        for name, x, y in points:
            if y is not None:
                series.setdefault(name, {})[x] = y
        return cls(title, x_label, y_label, series, reference)
