"""`report.html`: one self-contained file."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml
from PIL import Image

from advjury.reports.figures import roc_curves
from advjury.reports.pictures import image_grid
from advjury.reports.results import Row, attack_rows, by_suite, percent, summarise
from advjury.tables import ScoreTable


def render_page(tables: Sequence[ScoreTable], rows: Sequence[Row], about: Mapping[str, Any]) -> str:
    """The report of one run. `about` holds what `run.json` does."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(percent=percent, shade=_shade, attack_rows=attack_rows)
    environment.filters["roc"] = lambda table: _embedded(roc_curves(table))
    environment.filters["examples"] = lambda table: _embedded(image_grid(table.examples))
    environment.filters["yaml"] = lambda value: yaml.safe_dump(value, sort_keys=False)
    suites = {name: (group, summarise(group, rows)) for name, group in by_suite(tables).items()}
    return environment.get_template("report.html.jinja").render(suites=suites, **about)


def _shade(auroc: float) -> str:
    """Red at chance and below, through white, to blue at 100."""
    if math.isnan(auroc):
        return "transparent"
    level = max(-1.0, (auroc - 0.75) * 4)
    return f"rgba({'60,130,220' if level > 0 else '225,90,70'},{0.55 * abs(level):.2f})"


def _embedded(picture: Image.Image) -> str:
    png = io.BytesIO()
    picture.save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
