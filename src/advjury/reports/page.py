"""This module renders `report.html`, one self-contained file without scripts."""

import base64
import functools
import io
from pathlib import Path

import jinja2

from advjury.reports import svg
from advjury.reports.blocks import Strip, as_cell, walk
from advjury.reports.charts import Figure
from advjury.reports.outline import Report
from advjury.reports.pictures import contact_sheet


def render_page(report: Report) -> str:
    """Return the whole page as HTML."""
    figures = [block for _, block in walk(report.sections) if isinstance(block, Figure)]
    most = max((len(figure.legend) for figure in figures), default=0)
    return _template().render(report=report, most_series=most)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(draw=svg.draw, swatch=svg.swatch, cell=as_cell, embedded=_embedded)
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("report.html.jinja")


def _embedded(strip: Strip) -> str:
    png = io.BytesIO()
    contact_sheet(strip.images).save(png, "PNG", compress_level=3)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
