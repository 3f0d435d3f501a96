"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any


def csv_text(rows: Sequence[Mapping[str, Any]], header: bool = True) -> str:
    """Rows under the union of their keys. Text that a spreadsheet would run gets an apostrophe."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in (*[columns] * header, *([row.get(key, "") for key in columns] for row in rows)):
        writer.writerow(map(_inert, cells))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if formula else cell
