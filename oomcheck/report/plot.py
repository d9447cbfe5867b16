"""A chart without scripts. The shapes are SVG that stretches, and the labels are HTML, so they read at any width."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oomcheck.report.markup import Markup, fill

Point = tuple[float, float]
_SIDE = 1000


def ticks(low: float, high: float, most: int, *, whole: bool = True) -> list[float]:
    """Round values between `low` and `high`."""
    rough = max((high - low) / most, 1 if whole else 1e-9)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


class _Shape(NamedTuple):
    kind: str
    points: str
    style: str
    title: str = ""


class _Label(NamedTuple):
    text: str
    style: str
    place: str
    side: str = ""


class Plot:
    def __init__(self, left: float, right: float, top: float) -> None:
        self._left, self._right, self._top = left, max(right, left + 1), max(top, 1)
        self._shapes: list[_Shape] = []
        self._labels: list[_Label] = []

    def _x(self, value: float) -> float:
        return (value - self._left) / (self._right - self._left)

    def _y(self, value: float) -> float:
        return 1 - value / self._top

    def _path(self, points: Iterable[Point]) -> str:
        return " ".join(f"{self._x(x) * _SIDE:.1f},{self._y(y) * _SIDE:.1f}" for x, y in points)

    def line(self, points: Iterable[Point], style: str) -> None:
        self._shapes.append(_Shape("polyline", self._path(points), style))

    def area(self, points: Iterable[Point], style: str, title: str) -> None:
        self._shapes.append(_Shape("polygon", self._path(points), style, title))

    def box(self, left: float, right: float, height: float | None, style: str, title: str) -> None:
        """Draws a box up from the axis. A `height` of None is the whole height."""
        top = self._top if height is None else height
        self.area([(left, 0), (left, top), (right, top), (right, 0)], style, title)

    def level(self, value: float, text: str, style: str) -> None:
        """Labels a horizontal line at the height `value`."""
        self._labels.append(_Label(text, style, f"top:{self._y(value):.2%}"))

    def mark(self, value: float, text: str, style: str) -> None:
        """Labels the place `value` on the horizontal axis."""
        side = "left" if self._x(value) > 0.5 else "right"
        self._labels.append(_Label(text, style, f"left:{self._x(value):.2%}", side))

    def count_across(self) -> None:
        for value in ticks(self._left, self._right, 6):
            self.mark(value, f"{value:,.0f}", "x-tick")

    def count_up(self) -> None:
        for value in ticks(0, self._top, 5):
            self.level(value, f"{value:,.0f}", "y-tick")

    def bytes_up(self) -> None:
        unit, name = (2**30, "GiB") if self._top >= 2**30 else (2**20, "MiB")
        for value in ticks(0, self._top / unit, 5, whole=False):
            self.level(value * unit, f"{value:g} {name}" if value else "0", "y-tick")

    def figure(self, title: str, legend: Sequence[tuple[str, str]], axis: str, caption: str = "") -> Markup:
        return fill(
            "chart.html",
            title=title,
            legend=legend,
            shapes=self._shapes,
            labels=self._labels,
            axis=axis,
            caption=caption,
        )
