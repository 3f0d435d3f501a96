"""This module draws charts as inline SVG, which is far quicker to make than a matplotlib figure."""

from collections.abc import Iterator

import numpy as np
from markupsafe import Markup, escape

from advjury.reports.charts import Chart, Figure, Pen, Series

# Width and height, then the plot's left, top, right and bottom edge.
_LARGE = (360, 270, 48, 8, 338, 230)
_SMALL = (170, 84, 12, 2, 158, 66)


def draw(chart: Chart, figure: Figure) -> Markup:
    """Draw one panel of `figure`. Each series has the class `sN`, after its place in the legend."""
    width, height, left, top, right, bottom = _SMALL if figure.small else _LARGE

    def place(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        pixels = np.stack([left + x * (right - left), bottom + y * (top - bottom)], 1)
        return pixels[np.isfinite(pixels).all(1)].round().astype(int)

    parts, grid = [], f"M{left} {bottom}H{right}"
    for value, label in chart.x.ticks.items():
        x = round(left + float(chart.x.share(value)) * (right - left))
        grid += f"M{x} {bottom + 3}V{bottom if figure.small else top}"
        parts.append(f'<text x="{x}" y="{bottom + 15}">{escape(label)}</text>')
    for value, label in chart.y.ticks.items():
        y = round(bottom + float(chart.y.share(value)) * (top - bottom))
        grid += f"M{left - 3} {y}H{right}"
        parts.append(f'<text class="y" x="{left - 5}" y="{y + 4}">{escape(label)}</text>')
    parts.append(f'<path class="grid" d="{grid}"/>')
    if not figure.small:
        across, up = (left + right) // 2, f"translate(11 {(top + bottom) // 2}) rotate(-90)"
        parts.append(f'<text x="{across}" y="{height - 6}">{escape(chart.x.label)}</text>')
        parts.append(f'<text transform="{up}">{escape(chart.y.label)}</text>')
    if chart.chance:
        line = _path(place(np.array([0, 1]), chart.y.share(chart.chance)))
        parts.append(f'<path class="chance" d="{line}"/>')
    labels = list(figure.legend)
    for series in sorted(chart.series, key=lambda series: series.pen.width):  # bold ones on top
        points = place(chart.x.share(series.x), chart.y.share(series.y))
        if len(points):
            parts += _marks(series, points, f"s{labels.index(series.label)}")
    name = escape(": ".join(filter(None, (figure.title, chart.title))))
    opening = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{name}">'
    return Markup(f"{opening}{''.join(parts)}</svg>")


def swatch(series: Series) -> Markup:
    """Draw a series' entry in the legend."""
    mark = f'd="M0 5h26" {_stroke(series.pen)}'
    if series.kind == "area":
        mark = f'class="area" d="M4 0h18v10H4" fill="{series.pen.colour}"'
    return Markup(f'<svg viewBox="0 0 26 10" aria-hidden="true"><path {mark}/></svg>')


def _marks(series: Series, points: np.ndarray, name: str) -> Iterator[str]:
    if series.kind == "area":
        yield f'<path class="area {name}" d="{_path(points)}" fill="{series.pen.colour}"/>'
        return
    tip = f"<title>{escape(series.label)}</title>"
    yield f'<path class="{name}" d="{_path(points)}" {_stroke(series.pen)}>{tip}</path>'
    if series.kind == "points":
        dots = "".join(f"M{x} {y}h0" for x, y in points.tolist())
        dot = Pen(series.pen.colour, (), series.pen.width + 3)
        yield f'<path class="dots {name}" d="{dots}" {_stroke(dot)}>{tip}</path>'


def _stroke(pen: Pen) -> str:
    dashes = f' stroke-dasharray="{" ".join(map(str, pen.dashes))}"' if pen.dashes else ""
    return f'stroke="{pen.colour}" stroke-width="{pen.width:g}"{dashes}'


def _path(points: np.ndarray) -> str:
    """Return an SVG path of relative steps, in which those that keep their direction are joined."""
    points = points[np.r_[True, np.diff(points, axis=0).any(1)]]
    if len(points) > 2:
        dx, dy = np.diff(points, axis=0).T
        straight = (dx[:-1] * dy[1:] == dy[:-1] * dx[1:]) & (dx[:-1] * dx[1:] >= -dy[:-1] * dy[1:])
        points = points[np.r_[True, ~straight, True]]
    steps = " ".join(map(str, np.diff(points, axis=0).ravel().tolist()))
    return f"M{points[0, 0]} {points[0, 1]}l{steps or '0 0'}"
