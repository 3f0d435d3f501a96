"""Tables that list the class of each image file."""

import csv
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from advjury.errors import InputError
from advjury.support.text_files import read_text

_TABLE = re.compile(r".*(?:label|annot|solution|truth|gt-|metadata).*\.(?:csv|txt|mat|json)")
_LABEL_COLUMN = re.compile(
    r"(?:true[-_ ]?)?(?:label|class|category|target|breed|species)(?:[-_ ]?(?:id|index|idx|name))?"
)
_MOST_BYTES, _MOST_HEADER_ROWS = 100_000_000, 20


def label_tables(folder: Path) -> list[Path]:
    """Return the files in `folder` whose names suggest labels."""
    return sorted(path for path in folder.iterdir() if _TABLE.fullmatch(path.name.lower()))


def read_labels(table: Path, files: Sequence[Path]) -> list[str] | None:
    """Return the class of each file, or None unless `table` clearly gives one to most of them.

    A table needs a column of file names, and one called `label`, `class`, `category` or the like.
    In `labels.csv`, two columns without a header are enough. Whole numbers are class indices, and
    words count as the names of class folders.
    """
    rows = _rows(table)
    if not rows or len({file.stem for file in files}) < len(files):
        return None
    stems = {name: file.stem for file in files for name in (file.stem, file.name)}
    width = statistics.mode(map(len, rows))
    rows = [row for row in rows if len(row) >= width]  # titles and notes are shorter

    def stem_in(row: list[str], place: int) -> str | None:
        return stems.get(row[place].replace("\\", "/").rpartition("/")[2])

    # Of two columns that fit, the later is the files': a table's own index comes first.
    key = max(reversed(range(width)), key=lambda n: len({stem_in(row, n) for row in rows} - {None}))
    headers = itertools.takewhile(lambda row: not stem_in(row, key), rows[:_MOST_HEADER_ROWS])
    columns = [
        place
        for row in headers
        for place in range(width)
        if place != key and _LABEL_COLUMN.fullmatch(row[place].lower())
    ]
    is_bare_list = width == 2 and "label" in table.name.lower() and stem_in(rows[0], key)
    if key < 2 and (is_bare_list or table.name == "val_annotations.txt"):
        columns = [1 - key]  # Tiny ImageNet's has boxes after it
    if not columns:
        return None
    listed = ((stem_in(row, key), re.sub(r"^(\d+)\.0+$", r"\1", row[columns[0]])) for row in rows)
    pairs = {(stem, label) for stem, label in listed if stem}
    labels = {stem: label for stem, label in pairs if label}
    if 2 * len(labels) < len(files) or len(dict(pairs)) < len(pairs):  # a row for each object
        return None
    for file in files:
        if file.stem not in labels:
            raise InputError(
                f"'{table}' does not list '{file.name}'. Add a row with its class, or remove the "
                "image."
            )
    return [labels[file.stem] for file in files]


def _rows(table: Path) -> list[list[str]]:
    if table.suffix.lower() not in (".csv", ".txt"):
        return []
    try:
        lines = [line.strip(" ") for line in read_text(table, _MOST_BYTES, "").splitlines()]
        lines = [line for line in lines if line.strip(" \t,;") and not line.startswith("sep=")]
        delimiter = next((mark for mark in "\t;," if lines and mark in lines[len(lines) // 2]), " ")
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except (InputError, csv.Error):  # it may be no table at all
        return []
    return [[cell.strip() for cell in row] for row in rows if len(row) > 1]
