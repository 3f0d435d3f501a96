"""This module writes CSV in which text stays text, in one cell, whatever it holds."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

NEEDS_ESCAPE = re.compile(r'[=+\-@＝＋－＠,"\t\r\n]')
"""Text without any of these signs is written as it is."""
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")  # spreadsheets may trim spaces first


def csv_text(rows: Sequence[Mapping[str, Any]], header: bool = True) -> str:
    """Return rows as CSV under all their keys. Text that a spreadsheet would run gets an apostrophe."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    # The writer quotes only the line breaks of its own terminator, so that starts as both kinds.
    writer = csv.writer(text, lineterminator="\r\n")
    for cells in (*[columns] * header, *([row.get(key, "") for key in columns] for row in rows)):
        writer.writerow(map(_inert, cells))
        text.seek(text.tell() - 2)
        text.write("\n")
    # A file's name may hold bytes that are no UTF-8.
    return text.getvalue()[: text.tell()].encode(errors="backslashreplace").decode()


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str | PurePath) and _FORMULA.match(str(cell)) else cell
