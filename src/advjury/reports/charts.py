"""Charts as data. `svg` draws them for the page, and `figures` for PDF files and dashboards."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_COLOURS = (
    *("#2f6fd0", "#e0532f", "#1d9a6c", "#9150c8", "#d99a00"),
    *("#12a5c0", "#d8489a", "#8a5a3c", "#7d9c1c", "#76808f"),
)
_DASHES = ((), (5, 2), (1, 2), (6, 2, 1, 2))
_TICK_GAP = 0.17  # of the axis: room for a label such as 0.03125


class Pen(NamedTuple):
    """How a series is drawn."""

    colour: str
    dashes: tuple[int, ...] = ()
    width: float = 1.4


BOLD = Pen("#111827", (), 2.6)


def pen(index: int) -> Pen:
    """Forty that differ: ten colours, solid and then in three kinds of dashes."""
    return Pen(_COLOURS[index % 10], _DASHES[index // 10 % 4])


class Series(NamedTuple):
    """A curve, a line through marked points, or an area above zero. NaN points are left out."""

    label: str
    x: ArrayLike
    y: ArrayLike
    pen: Pen
    kind: Literal["curve", "points", "area"] = "points"


class Axis(NamedTuple):
    """A range, with the label of each tick by its value."""

    label: str
    low: float
    high: float
    ticks: Mapping[float, str]
    log: bool = False

    def share(self, values: ArrayLike) -> np.ndarray:
        """Where values lie, from 0 at `low` to 1 at `high`."""
        scale = np.log if self.log else np.asarray
        low, high = scale([self.low, self.high])
        return (scale(values) - low) / (high - low)


class Chart(NamedTuple):
    """One panel. `chance` is the height of a grey line at its left and its right edge."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    chance: tuple[float, float] | None = None


@dataclass
class Figure:
    """Charts that share a legend. `key` names an exported file."""

    key: str
    title: str
    caption: str
    charts: Sequence[Chart]
    small: bool = False

    @property
    def legend(self) -> dict[str, Series]:
        return {series.label: series for chart in self.charts for series in chart.series}


def rate_axis(label: str, low: float = 0.0) -> Axis:
    """Fractions from `low` to 1, labelled in percent."""
    values = (low + (1 - low) * step / 5 for step in range(6))
    return Axis(label, low, 1.0, {value: f"{100 * value:.0f}" for value in values})


def auroc_axis(series: Iterable[Series]) -> Axis:
    """From chance upwards, unless some point is below chance."""
    below = any((np.asarray(one.y) < 0.5).any() for one in series)
    return rate_axis("AUROC, %", 0.0 if below else 0.5)


def value_axis(label: str, low: float, high: float, most_ticks: int = 5) -> Axis:
    """A linear axis with round ticks."""
    high = high if high > low else low + max(1.0, abs(low))
    power = 10 ** math.floor(math.log10((high - low) / most_ticks))
    step = next(m * power for m in (1, 2, 2.5, 5, 10, 20) if (high - low) / m / power < most_ticks)
    places = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(label, low, high, {place * step: f"{place * step:.4g}" for place in places})


def point_axis(label: str, values: Iterable[float], in_255ths: bool = False) -> Axis:
    """Ticks at two or more measured values; logarithmic if that spreads them more evenly."""
    points = sorted(set(values))
    axis = Axis(label, points[0], points[-1], {})
    if points[0] > 0:
        spreads = (axis, axis._replace(log=True))
        axis = max(spreads, key=lambda spread: np.diff(spread.share(points)).min().round(6))
    ticks, taken = {}, math.inf
    for value in reversed(points):
        if taken - (place := float(axis.share(value))) >= _TICK_GAP:
            ticks[value], taken = radius_text(value, in_255ths), place
    return axis._replace(ticks=ticks)


def radius_text(value: float, in_255ths: bool) -> str:
    """A number; optionally `8/255` for a small whole number of grey levels."""
    levels = round(255 * value)
    whole = in_255ths and 0 < levels <= 32 and abs(255 * value - levels) < 0.005
    return f"{levels}/255" if whole else f"{value:.4g}"
