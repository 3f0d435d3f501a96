"""Charts are data: `svg` draws them for the page, and `figures` for PDF files and dashboards."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from advjury.support.budget_text import levels_text

_COLOURS = (
    *("#2f6fd0", "#e0532f", "#1d9a6c", "#9150c8", "#d99a00"),
    *("#12a5c0", "#d8489a", "#8a5a3c", "#7d9c1c", "#76808f"),
)
_DASHES = ((), (5, 2), (1, 2), (6, 2, 1, 2))
_LETTER = 0.027  # of the axis: the room that one sign of a tick's label takes


class Pen(NamedTuple):
    """A pen says how a series is drawn."""

    colour: str
    dashes: tuple[int, ...] = ()
    width: float = 1.4


BOLD = Pen("#111827", (), 2.6)


def pen(index: int) -> Pen:
    """Return one of forty different pens: ten colours, solid and then in three kinds of dashes."""
    return Pen(_COLOURS[index % 10], _DASHES[index // 10 % 4])


class Series(NamedTuple):
    """A series is a curve, a line through marked points, or an area. NaN points are left out."""

    label: str
    x: ArrayLike
    y: ArrayLike
    pen: Pen
    kind: Literal["curve", "points", "area"] = "points"


class Axis(NamedTuple):
    """An axis is a range, with the label of each tick by its value."""

    label: str
    low: float
    high: float
    ticks: Mapping[float, str]
    log: bool = False

    def share(self, values: ArrayLike) -> np.ndarray:
        """Return where values lie on the axis, from 0 at `low` to 1 at `high`."""
        scale = np.log if self.log else np.asarray
        low, high = scale([self.low, self.high])
        return (scale(values) - low) / (high - low)


class Chart(NamedTuple):
    """A chart is one panel. `chance` is the height of a grey line at its left and its right edge."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    chance: tuple[float, float] | None = None


@dataclass
class Figure:
    """A figure holds charts that share a legend. `key` names an exported file."""

    key: str
    title: str
    caption: str
    charts: Sequence[Chart]
    small: bool = False

    @property
    def legend(self) -> dict[str, Series]:
        return {series.label: series for chart in self.charts for series in chart.series}


def rate_axis(label: str, tenths: int = 0) -> Axis:
    """Return an axis of fractions from `tenths` / 10 to 1, labelled in percent."""
    ticks = range(10, tenths - 1, -1 if tenths > 3 else -2)
    return Axis(label, tenths / 10, 1.0, {tick / 10: str(10 * tick) for tick in ticks})


def auroc_axis(series: Iterable[Series]) -> Axis:
    """Return an AUROC axis from chance upwards, or from the lowest point if that is below chance."""
    lowest = np.nanmin(np.concatenate([[0.5], *(curve.y for curve in series)]))
    return rate_axis("AUROC, %", math.floor(10 * lowest))


def value_axis(label: str, low: float, high: float, most_ticks: int = 5) -> Axis:
    """Return a linear axis with round ticks."""
    high = high if high - low > 1e-9 * abs(low) else low + max(1.0, abs(low))
    power = 10 ** math.floor(math.log10((high - low) / most_ticks))
    factors = (1, 2, 2.5, 5, 10, 20)
    step = next(factor * power for factor in factors if (high - low) / factor / power < most_ticks)
    places = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(label, low, high, {place * step: f"{place * step:.4g}" for place in places})


def point_axis(label: str, values: Iterable[float], in_255ths: bool = False) -> Axis:
    """Return an axis with ticks at two or more values, logarithmic if that spreads them better."""
    points = sorted(set(values))
    axis = Axis(label, points[0], points[-1], {})
    if points[0] > 0:
        spreads = (axis, axis._replace(log=True))
        axis = max(spreads, key=lambda spread: np.diff(spread.share(points)).min().round(6))
    ticks, free = {}, -math.inf
    for value in points:
        text = levels_text(value) if in_255ths else f"{value:.4g}"
        place, half = float(axis.share(value)), len(text) * _LETTER / 2
        if place - half >= free:
            ticks[value], free = text, place + half
    return axis._replace(ticks=ticks)
