"""Tables that list the class of each image file."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from advjury.errors import InputError
from advjury.support.text_files import read_text

_TABLE = re.compile(r".*(?:label|annot|solution|truth|gt-|metadata).*\.(?:csv|txt|mat|json)")
_LABEL_COLUMN = re.compile(
    r"(?:true[-_ ]?)?(?:label|class|category|target|breed|species)(?:[-_ ]?(?:id|index|idx|name))?"
)
_MOST_BYTES = 100_000_000


def label_tables(folder: Path) -> list[Path]:
    """Return the files in `folder` whose names suggest labels."""
    return sorted(path for path in folder.iterdir() if _TABLE.fullmatch(path.name.lower()))


def read_labels(table: Path, files: Sequence[Path]) -> list[str] | None:
    """Return the class of each file, or None unless `table` clearly gives one to most of them."""
    rows = _rows(table)
    if not rows or len({file.stem for file in files}) < len(files):
        return None
    stems = {name: file.stem for file in files for name in (file.stem, file.name)}
    named = [[stems.get(re.split(r"[/\\]", cell)[-1]) for cell in row] for row in rows]
    places = range(min(map(len, rows)))
    key = max(places, key=lambda place: len({row[place] for row in named} - {None}))
    has_header = named[0][key] is None
    columns = [n for n in places if has_header and _LABEL_COLUMN.fullmatch(rows[0][n].lower())]
    is_pairs = len(places) == 2 and "label" in table.name.lower()
    if not columns and (is_pairs or table.name == "val_annotations.txt"):
        columns = [1 - key]  # Tiny ImageNet's has boxes after it
    if not columns or columns[0] == key:
        return None
    pairs = {
        (cells[key], row[columns[0]]) for cells, row in zip(named, rows, strict=True) if cells[key]
    }
    labels = {stem: label for stem, label in pairs if label}
    if 2 * len(labels) < len(files) or len(dict(pairs)) < len(pairs):  # a row for each object
        return None
    for file in files:
        if file.stem not in labels:
            raise InputError(f"'{table}' does not list '{file.name}'. Add its class, or remove it.")
    return [labels[file.stem] for file in files]


def _rows(table: Path) -> list[list[str]]:
    if table.suffix.lower() not in (".csv", ".txt"):
        return []
    try:
        lines = [line.strip(" ") for line in read_text(table, _MOST_BYTES, "").splitlines()]
        lines = [line for line in lines if line.strip(" \t,;") and not line.startswith("sep=")]
        delimiter = next((mark for mark in "\t;," if lines and mark in lines[0]), " ")
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except (InputError, csv.Error):  # it may be no table at all
        return []
    return [[cell.strip() for cell in row] for row in rows if len(row) > 1]
