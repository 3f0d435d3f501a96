"""Plots of a score table."""

import io
import math
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from PIL import Image

from advjury.metrics import roc
from advjury.reports.results import classes
from advjury.tables import ScoreTable

# Users' names are text, not formulas.
_STYLE = rc_context({"text.parse_math": False, "font.size": 8, "axes.spines.top": False})


@_STYLE
def roc_curves(table: ScoreTable) -> Image.Image:
    """Every detector's ROC on one group."""
    figure = Figure((5.4, 3.6))
    figure.subplots_adjust(0.1, 0.12, 0.7, 0.97)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=0.8)
    lines = []
    for index, (name, about) in enumerate(table.detectors.items()):
        colour = colormaps["tab10"](index % 10)
        style: dict[str, Any] = {
            "linewidth": 2 if "members" in about else 1,
            "linestyle": ("-", "--")[index // 10 % 2],
        }
        lines += axes.plot(*roc(*classes(table, name).flat), color=colour, **style)
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    axes.legend(
        lines, list(table.detectors), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    return _picture(figure)


@_STYLE
def histograms(table: ScoreTable) -> Image.Image:
    """Each detector's scores of the negatives and the positives."""
    columns = min(4, len(table.detectors))
    rows = math.ceil(len(table.detectors) / columns)
    figure = Figure((2 * columns, 1.4 * rows + 0.3))
    figure.subplots_adjust(0.03, 0.25 / rows, 0.97, 1 - 0.35 / rows, hspace=0.7)
    for index, name in enumerate(table.detectors, 1):
        axes = figure.add_subplot(rows, columns, index)
        scores = [part[part.isfinite()].numpy() for part in classes(table, name).flat]
        labels = ["natural", "adversarial"]
        axes.hist(scores, 30, histtype="stepfilled", alpha=0.55, label=labels)
        axes.set(title=name, yticks=[])
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="upper right", ncols=2, frameon=False
    )
    return _picture(figure)


def _picture(figure: Figure) -> Image.Image:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return Image.open(png).convert("RGB")
