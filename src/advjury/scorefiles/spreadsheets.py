"""This module reads delimited text as spreadsheets save it, and finds its delimiter and header."""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from advjury.errors import InputError, require
from advjury.scorefiles.numerals import is_number
from advjury.scorefiles.string_column import ROWS, Packed
from advjury.support.text_files import read_text

MAX_BYTES = 1_000_000_000
MAX_LINES = 20_000_000
MAX_LINE_LENGTH = 1_000_000
MAX_COLUMNS = 5_000
MAX_VALUES = 100_000_000

_SAMPLE = 200


@dataclass(frozen=True)
class Sheet:
    """A sheet is a header and the columns under it, stripped of spaces and empty rows."""

    path: Path
    delimiter: str
    header_row: int
    names: list[str]
    columns: list[Packed]
    rows: Sequence[int]
    """These are the rows' numbers, as a spreadsheet shows them."""

    def error(self, row: int, column: int, problem: str) -> InputError:
        """Return an error that names the cell's place, and quotes its value in place of `{}`."""
        name = quoted(self.names[column]) if self.names[column] else column + 1
        problem = problem.replace("{}", quoted(self.columns[column][row]), 1)
        return InputError(f"'{self.path}', row {self.rows[row]}, column {name}: {problem}")


def quoted(text: str) -> str:
    """Return a user's text in quotes, short and on one line, for a message."""
    return repr(text if len(text) <= 40 else f"{text[:39]}…")


def read_sheet(path: Path, known: Collection[str]) -> Sheet:
    """Read a table. A row with one of the lower-case names `known` may be its header."""
    lines = _lines(path)
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE)
    if declared and declared[1] != '"':
        lines[0], delimiter = "", declared[1]
    else:
        delimiter = _delimiter(lines, known)
    sample = _sample(lines, delimiter)
    require(sample, f"'{path}' is empty. Save the table with a header and its rows.")
    header = _header(sample, known)
    if header is None:
        raise InputError(f"'{path}' has no header. Name each column, with words, in the first row.")
    names = sample[header]
    width = len(names)
    if width > MAX_COLUMNS:
        raise InputError(f"'{path}' has over {MAX_COLUMNS:,} columns. Put each image in a row.")
    if width * (len(lines) - header) > MAX_VALUES:
        raise InputError(f"'{path}' has over {MAX_VALUES:,} values. Split it.")
    columns, rows = [Packed() for _ in names], array("q")
    for numbers, values in _blocks(path, lines, delimiter, header, width):
        rows.extend(numbers)
        for place, column in enumerate(columns):
            column.add(map(str.strip, values[place::width]))
    require(rows, f"'{path}' has a header but no rows. Add a row for each image.")
    return Sheet(path, delimiter, header, [" ".join(name.split()) for name in names], columns, rows)


def _blocks(
    path: Path, lines: list[str], delimiter: str, header: int, width: int
) -> Iterator[tuple[list[int], list[str]]]:
    """Yield the rows under the header, some at a time: their numbers, and `width` values for each."""
    values: list[str] = []
    rows: list[int] = []
    records, row = _records(lines, delimiter, strict=True), header
    try:
        for row, record in enumerate(islice(records, header, None), header + 1):
            if not (record and record[0].strip()) and not "".join(record).strip():
                continue
            if len(record) != width:
                if len(record := _trimmed(record)) > width:
                    raise InputError(
                        f"'{path}', row {row}, column {len(record)}: {quoted(record[-1])} has no "
                        f"header. Name the column, or quote values that hold {delimiter!r}."
                    )
                record += [""] * (width - len(record))
            values += record
            rows.append(row)
            if len(rows) == ROWS:
                yield rows, values
                rows, values = [], []
    except csv.Error:
        raise InputError(
            f"'{path}', row {row + 1}: a quotation mark is misplaced, or a value has over "
            f"{csv.field_size_limit():,} characters. Correct the row."
        ) from None
    if rows:
        yield rows, values


def _lines(path: Path) -> list[str]:
    too_large = f"'{path}' is larger than {MAX_BYTES:,} bytes. Split it."
    text = read_text(path, MAX_BYTES, too_large, "CSV (UTF-8)")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    require(text.count("\n") <= MAX_LINES, f"'{path}' has over {MAX_LINES:,} lines. Split it.")
    lines = text.split("\n")
    if len(longest := max(lines, key=len)) > MAX_LINE_LENGTH:
        raise InputError(
            f"'{path}', line {lines.index(longest) + 1}: over {MAX_LINE_LENGTH:,} characters. "
            "Put each image in a row of its own."
        )
    return lines


def _records(lines: list[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    # Spaces after a closing quote are all that the strict reader should forgive.
    padded = re.compile(rf'(?<!")" +(?={re.escape(delimiter)}|$)')
    rest = iter(lines)

    def continued(first: str) -> Iterator[str]:
        line: str | None = first
        while line is not None:
            yield (padded.sub('"', line) if '" ' in line else line) + "\n"
            line = next(rest, None)

    for line in rest:
        if '"' in line:
            yield from csv.reader(
                continued(line), delimiter=delimiter, skipinitialspace=True, strict=strict
            )
        else:
            yield line.split(delimiter)  # several times as fast as the csv module


def _trimmed(record: list[str]) -> list[str]:
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _sample(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """Return the first rows that are not empty, by their numbers."""
    sample: dict[int, list[str]] = {}
    size = 0
    with suppress(csv.Error):
        for row, record in enumerate(_records(lines, delimiter, strict=False), 1):
            if cells := _trimmed(record):
                sample[row] = cells[: MAX_COLUMNS + 1]
                size += len(cells)
            if len(sample) == _SAMPLE or size > _SAMPLE * MAX_COLUMNS // 10:
                break
    return sample


def _delimiter(lines: list[str], known: Collection[str]) -> str:
    # csv.Sniffer and pandas lose their way at titles and ragged rows, CleverCSV splits at decimal
    # commas, and none of them finds the header.
    # The comma comes last, because decimal commas also split a row into numbers.
    for delimiter in "\t;|,":
        sample = _sample(lines, delimiter)
        header = _header(sample, known)
        if header is None or len(sample[header]) == 1:
            continue
        below = [cells for row, cells in sample.items() if row > header]
        split = sum(any(map(is_number, cells)) for cells in below)
        if delimiter == "," or 2 * split >= len(below) > 0:
            return delimiter
    # One column, whose commas are decimal, or no header at all.
    return ";" if header is not None else ","


def _header(sample: dict[int, list[str]], known: Collection[str]) -> int | None:
    """Return the row above the data that spans most of it. Titles and remarks are narrower."""
    named = {row for row, cells in sample.items() if any(cell.lower() in known for cell in cells)}
    data = {
        row: len(cells)
        for row, cells in sample.items()
        if row not in named and any(map(is_number, cells))
    }
    if not data:
        return max(sample, key=lambda row: len(sample[row]), default=None)
    usual = max(Counter(data.values()).items(), key=lambda pair: pair[::-1])[0]
    first = next(row for row, width in data.items() if width >= usual)
    above = [row for row in sample if row < first and row not in data]
    return max(
        above,
        key=lambda row: (
            row in named and len(sample[row]) >= usual,
            min(sum(map(bool, sample[row])), usual),
        ),
        default=None,
    )
