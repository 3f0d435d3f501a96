"""This module renders `report.html` and `mistakes.html`, each one file without scripts."""

import base64
import functools
import io
from pathlib import Path

import jinja2
from PIL import Image

from advjury.reports import svg
from advjury.reports.blocks import as_cell, walk
from advjury.reports.charts import Figure
from advjury.reports.mistakes import load_mistakes
from advjury.reports.outline import Report
from advjury.reports.pictures import contact_sheet, image_grid


def render_page(report: Report) -> str:
    """Return the whole page as HTML."""
    figures = [block for _, block in walk(report.sections) if isinstance(block, Figure)]
    most = max((len(figure.legend) for figure in figures), default=0)
    return _template("report").render(report=report, most_series=most)


def render_mistakes(title: str, path: Path) -> str:
    """Return the page of the mistakes that are stored at `path`, as HTML."""
    mistakes, threshold = load_mistakes(path)
    page = _template("mistakes")
    return page.render(title=title, mistakes=mistakes, threshold=threshold, most_series=0)


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(draw=svg.draw, swatch=svg.swatch, cell=as_cell)
    environment.filters["embedded"] = lambda strip: _embedded(contact_sheet(strip.images))
    environment.filters["picture"] = lambda image: _embedded(image_grid(image[None, None]))
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template(f"{name}.html.jinja")


def _embedded(picture: Image.Image) -> str:
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=3)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
