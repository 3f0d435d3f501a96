"""A report is made of these blocks. All text is plain, and each output format escapes it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor

from advjury.evaluation.results import Row, mean_known, percent, spread_known
from advjury.reports.charts import Figure


class Cell(NamedTuple):
    """A cell holds a figure in a table. A plain string in a table stands for words."""

    text: str
    note: str = ""
    level: float = 0.0
    """The colour runs from red and bad at -1, through white at 0, to blue at 1."""
    best: bool = False
    """The best figure of a row is set in bold."""
    numbers: tuple[float, ...] = ()
    """A CSV file gets these: the figure and then, if it has one, the ends of its interval."""
    spread: float | None = None
    """A mean over runs has this standard deviation, which a CSV file gets too."""

    @property
    def colour(self) -> str:
        level = 0.0 if math.isnan(self.level) else max(-1.0, min(1.0, self.level))
        tint = (140, 185, 238) if level > 0 else (240, 150, 135)
        return "#" + "".join(f"{round(255 + abs(level) * (part - 255)):02x}" for part in tint)


Line = list[str | Cell]


@dataclass
class Table:
    """A table has rows under a header. `key` names an exported file or label."""

    key: str
    title: str
    caption: str
    header: Sequence[str | Cell]
    rows: Sequence[Sequence[str | Cell]]
    look: Literal["plain", "heat-map", "cards"] = "plain"

    @property
    def words(self) -> list[bool]:
        """Return whether each column holds words, and so is aligned left."""
        columns = zip(*self.rows, strict=True)
        return [all(isinstance(entry, str) for entry in column) for column in columns]


@dataclass
class Strip:
    """A strip shows uint8 images [rows, columns, C, H, W], with a label for each row and column."""

    key: str
    title: str
    caption: str
    images: Tensor
    rows: Sequence[str]
    columns: Sequence[Cell]


@dataclass
class Note:
    """A note is a paragraph, a warning or a listing."""

    text: str
    look: Literal["plain", "alarm", "listing"] = "plain"
    link: str = ""
    """The page links to this file beside it, after the text."""


@dataclass
class Section:
    """A section has blocks under a heading. Inside another one it folds away, unless it is `open`."""

    key: str
    title: str
    blocks: Sequence["Block"]
    note: str = ""
    open: bool = False


Block = Table | Figure | Strip | Note | Section


def without_images(section: Section) -> Section:
    """Return a section without the pictures of the user's images, at any depth."""
    kept = (block for block in section.blocks if not isinstance(block, Strip))
    return replace(
        section, blocks=[without_images(b) if isinstance(b, Section) else b for b in kept]
    )


def walk(
    blocks: Iterable[Block], trail: tuple[Section, ...] = ()
) -> Iterator[tuple[tuple[Section, ...], Table | Figure | Strip | Note]]:
    """Yield every block that is no section, with the sections around it."""
    for block in blocks:
        if isinstance(block, Section):
            yield from walk(block.blocks, (*trail, block))
        else:
            yield trail, block


def as_cell(entry: str | Cell) -> Cell:
    """Return a table's entry as a cell. Words get no note and no colour."""
    return Cell(entry) if isinstance(entry, str) else entry


def auroc_cell(auroc: float, note: str = "") -> Cell:
    """Return a cell that is red at an AUROC of chance and below, white at 75, and blue at 100."""
    return Cell(percent(auroc), note, (auroc - 0.75) * 4)


def count_cell(count: int) -> Cell:
    """Return a cell that shows a number of images."""
    return Cell(f"{count:,}", numbers=(count,))


def percent_cell(rate: float, *interval: float) -> Cell:
    """Return a cell that shows a fraction in percent, with the ends of any interval as its note."""
    numbers = (
        () if math.isnan(rate) else tuple(round(100 * share, 1) for share in (rate, *interval))
    )
    return Cell(percent(rate), "–".join(map(percent, interval)), numbers=numbers)


def spread_cell(rates: Sequence[float], varied: bool = False) -> Cell:
    """Return the mean ± the standard deviation of one fraction for each run, without those of NaN."""
    known = [rate for rate in rates if not math.isnan(rate)]
    cell = percent_cell(mean_known(known))
    if 0 < len(known) < len(rates):
        cell = cell._replace(note=f"{len(known)} of {len(rates)} runs")
    if math.isnan(spread := spread_known(known, varied)):
        return cell
    return cell._replace(text=f"{cell.text} ± {percent(spread)}", spread=round(100 * spread, 1))


def result_cell(row: Row, fitted_here: bool) -> Cell:
    """Return a result's AUROC over its interval, starred if it was fitted on these attacks."""
    if math.isnan(row["auroc"]):
        return Cell(percent(math.nan))
    cell = auroc_cell(row["auroc"], f"{100 * row['auroc_low']:.0f}–{100 * row['auroc_high']:.0f}")
    return cell._replace(text=f"{cell.text}*") if fitted_here else cell
