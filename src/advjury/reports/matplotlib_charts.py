"""This module draws the report's figures with matplotlib, for PDF files and dashboards."""

import io
import math
from functools import partial
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from PIL import Image

from advjury.reports.blocks import Cell, Strip, Table, as_cell
from advjury.reports.charts import Chart, Figure
from advjury.reports.pictures import contact_sheet

Canvas = matplotlib.figure.Figure

_LETTER = 0.068  # inches, about
_LINE = 0.16
# Users' names are text, not formulas. Type 42 fonts are what publishers ask for.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 8, "pdf.fonttype": 42}


def picture(figure: Figure) -> Image.Image:
    """Return a figure as an image for a dashboard."""
    return Image.open(_saved(figure, format="png", dpi=110)).convert("RGB")


def pdf(block: Figure | Strip | Table) -> bytes:
    """Return one PDF page, cropped to the figure and without its caption."""
    return _saved(block, format="pdf", metadata={"CreationDate": None}).getvalue()


def _saved(block: Figure | Strip | Table, **options: Any) -> io.BytesIO:
    file = io.BytesIO()
    with rc_context(_STYLE):
        if isinstance(block, Figure):
            canvas = _charts(block)
        else:
            canvas = _strip(block) if isinstance(block, Strip) else _heat_map(block)
        canvas.savefig(file, bbox_inches="tight", **options)
    return file


def _charts(figure: Figure) -> Canvas:
    columns = min(5 if figure.small else 3, len(figure.charts))
    rows = math.ceil(len(figure.charts) / columns)
    width, height = (1.7, 1.25) if figure.small else (3.3, 2.8)
    canvas = Canvas((width * columns, height * rows))
    canvas.subplots_adjust(0, 0, 1, 1, *((0.12, 0.6) if figure.small else (0.25, 0.35)))
    handles: dict[str, Any] = {}
    for place, chart in enumerate(figure.charts, 1):
        handles |= _chart(canvas.add_subplot(rows, columns, place), chart, figure.small)
    legend = canvas.legend(
        list(handles.values()),
        ["?"] * len(handles),  # matplotlib would drop a label that starts with an underscore
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        ncols=math.ceil(len(handles) * _LINE / (height * rows)),
        frameon=False,
    )
    for text, label in zip(legend.get_texts(), handles, strict=True):
        text.set_text(label)
    return canvas


def _chart(axes: Axes, chart: Chart, small: bool) -> dict[str, Any]:
    """Draw a chart, placed by shares of the axes as on the page, and return its legend's handles."""
    handles: dict[str, Any] = {}
    if chart.chance:
        axes.plot((0, 1), chart.y.share(chart.chance), color="0.6", linewidth=0.7, dashes=(3, 3))
    for series in chart.series:
        x, y, pen = chart.x.share(series.x), chart.y.share(series.y), series.pen
        if series.kind == "area":
            (handles[series.label],) = axes.fill(x, y, color=pen.colour, alpha=0.55, linewidth=0)
            continue
        known = np.isfinite(y)
        (handles[series.label],) = axes.plot(
            x[known],
            y[known],
            color=pen.colour,
            linewidth=0.75 * pen.width,
            dashes=pen.dashes,
            marker="." if series.kind == "points" else "",
            zorder=2 + pen.width,
            clip_on=False,
        )
    for drawn, axis in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        drawn.set_ticks(axis.share(list(axis.ticks)), list(axis.ticks.values()))
        drawn.set_label_text("" if small else axis.label)
    axes.set(xlim=(0, 1), ylim=(0, 1), title=chart.title)
    axes.spines[["top", "right", *(["left"] if small else [])]].set_visible(False)
    if not small:
        axes.grid(color="0.92")
    return handles


def _heat_map(table: Table) -> Canvas:
    cells = [[as_cell(entry) for entry in row[1:]] for row in table.rows]
    letters = max(len(text) for row in cells for cell in row for text in (cell.text, cell.note))
    labels = [as_cell(row[0]).text for row in table.rows]
    canvas, axes = _grid(
        labels, list(map(as_cell, table.header[1:])), _LETTER * (letters + 2), 0.32
    )
    write = partial(axes.text, ha="center", va="center", in_layout=False)
    for y, row in enumerate(cells):
        for x, cell in enumerate(row):
            axes.add_artist(Rectangle((x, y), 1, 1, facecolor=cell.colour, edgecolor="white"))
            write(x + 0.5, y + (0.35 if cell.note else 0.5), cell.text)
            write(x + 0.5, y + 0.76, cell.note, fontsize=6)
    return canvas


def _strip(strip: Strip) -> Canvas:
    height, width = strip.images.shape[3:]
    canvas, axes = _grid(list(strip.rows), list(strip.columns), 0.7, 0.7 * height / width)
    extent = (0, len(strip.columns), len(strip.rows), 0)
    axes.imshow(contact_sheet(strip.images), extent=extent, aspect="auto", interpolation="none")
    return canvas


def _grid(rows: list[str], columns: list[Cell], width: float, height: float) -> tuple[Canvas, Axes]:
    """Return a canvas with axes in which each cell is a unit square, labelled to the left and above."""
    canvas = Canvas((width * len(columns), height * len(rows)))
    axes = canvas.add_axes((0, 0, 1, 1))
    names = [f"{name.text}\n{name.note}".strip() for name in columns]
    crowded = max(len(name.text) for name in columns) * _LETTER > width
    axes.xaxis.tick_top()
    axes.set_xticks(np.arange(len(names)) + 0.5, names, rotation=90 if crowded else 0)
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.set(xlim=(0, len(names)), ylim=(len(rows), 0), frame_on=False)
    axes.tick_params(length=0)
    return canvas, axes
