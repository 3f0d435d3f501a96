"""This module reads what the columns of a user's score table mean, and checks every value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from advjury.errors import InputError, require, unknown
from advjury.scorefiles.not_detectors import SUCCESS, describes_rows, plain_name
from advjury.scorefiles.numerals import Numbers, is_number, read_numbers
from advjury.scorefiles.spreadsheets import Sheet, quoted, read_sheet
from advjury.scorefiles.string_column import ROWS, Packed
from advjury.support.sheets import NEEDS_ESCAPE, csv_text

AGGREGATE = "agree"
MAX_CELLS = 1_000

_ROLES = ("id", "attack", "cell", "fooled")
_NATURAL = {"", "clean", "natural"}
_MISSING = {"", "-", "–", "—", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_UNCLEAR = _MISSING | {"benign", "original", "normal", "no attack", "no", "false", "0", "0.0"}
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai"), "True")
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux"), "False")
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_INDEX = re.compile(r"|index|unnamed: \d+(\.\d+)?")
_PERCENT_NAME = re.compile(r"(.+?) ?(?:\(%\)|\[%\]|%)")
_BROKEN_NUMBER = re.compile(r"[-+−]?(?:nan|inf|infinity|∞|\d[\d.,' \xa0\u202f]*%?)|#\S+[!?]", re.I)
_GROUPED = re.compile(r"[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class Marks:
    """These arrays [N] say what MEAD needs to know of each row."""

    natural: np.ndarray
    successful: np.ndarray
    sources: np.ndarray
    """The versions of one image have the same number here."""
    cells: np.ndarray
    """Each row has a place in `cell_names`, or −1 for a natural image that serves every cell."""
    cell_names: list[str]


@dataclass
class ScoreFile:
    sheet: Sheet
    places: dict[str, int]
    """Each column's name maps to its place in the sheet."""
    texts: dict[str, Packed] = field(default_factory=dict)
    """These columns are printed again in the output."""
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    numeric: set[str] = field(default_factory=set)
    marks: Marks | None = None
    notes: list[str] = field(default_factory=list)

    def csv_blocks(self, aggregate: np.ndarray) -> Iterator[bytes]:
        """Yield the table as plain CSV, with `aggregate` [N] as its last column."""
        columns = [
            column if name in self.numeric else _escaped(column)
            for name, column in self.texts.items()
        ]
        yield (",".join(map(_as_text, [*self.texts, AGGREGATE])) + "\n").encode()
        for place, block in enumerate(zip(*(column.unpacked() for column in columns), strict=True)):
            last = map(repr, aggregate[place * ROWS : (place + 1) * ROWS].tolist())
            yield ("\n".join(map(",".join, zip(*block, last, strict=True))) + "\n").encode()


def read_scores(
    path: Path, ignore: Sequence[str] = (), only: Collection[str] | None = None
) -> ScoreFile:
    """Read a table whose numeric columns are detectors, except `ignore` and any not in `only`.

    The row of a clean image is a negative, whatever its `fooled` says. A column counts as numeric
    if at least half of its filled values are numbers, so one bad value cannot turn it into text.
    """
    sheet = read_sheet(path, _ROLES)
    _refuse_summary_row(sheet)
    table = ScoreFile(sheet, _places(sheet))
    if sheet.header_row > 1:
        table.notes.append(f"The header is row {sheet.header_row}; what is above it is left out.")
    ignored = choose(ignore, table.places)
    if only is not None:
        wanted = {_key(name) for name in only} | set(_ROLES)
        table.places = {name: place for name, place in table.places.items() if _key(name) in wanted}
    for name, column in table.places.items():
        cells = sheet.columns[column]
        if name == AGGREGATE:
            table.notes.append(f"The file's own '{AGGREGATE}' column is replaced.")
            continue
        numbers = None if name in _ROLES else _numbers(sheet, column, name in ignored)
        table.texts[name] = numbers.texts if numbers else cells
        if numbers:
            table.numeric.add(name)
            if name not in ignored:
                table.scores[name] = numbers.values
    if not table.scores:
        raise InputError(f"'{path}' has no column of scores. Give each detector a numeric column.")
    _refuse_grouped_digits(sheet, [table.places[name] for name in table.scores])
    roles = {name: table.places[name] for name in _ROLES if name in table.texts.keys() - ignored}
    if "fooled" in roles:
        table.texts["fooled"] = _truths(sheet, roles["fooled"])
    if "attack" in roles:
        table.marks = _marks(table, roles)
    if only is None:
        _keep_to_detectors(table, ignored)
    return table


def _keep_to_detectors(table: ScoreFile, ignored: set[str]) -> None:
    """Take labels and attack settings out of the scores, since one such column decides AGREE."""
    marks, path = table.marks, table.sheet.path
    for name in table.texts.keys() - ignored if marks and "fooled" not in table.texts else ():
        require(
            not SUCCESS.fullmatch(plain_name(name)),
            f"In '{path}', {quoted(name)} may say which attacks succeeded. Call the column "
            "'fooled', or --ignore it to count every attack as successful.",
        )
    natural = marks.natural if marks else None
    for name, values in list(table.scores.items()):
        if len(table.scores) > 1 and describes_rows(name, values, natural):
            del table.scores[name]
            if copied := _numbers(table.sheet, table.places[name], ignored=True):
                table.texts[name] = copied.texts
            table.notes.append(
                f"{quoted(name)} looks like a label or a setting, and is not used as a detector. "
                "If it is one, rename the column."
            )


def choose(asked: Iterable[str], names: Iterable[str], kind: str = "column") -> set[str]:
    """Return the `names` that a user asked for, in any letter case."""
    by_key = {_key(name): name for name in names}
    chosen = set()
    for name in asked:
        if (key := _key(name)) not in by_key:
            raise unknown(kind, name, by_key)
        chosen.add(by_key[key])
    return chosen


def _key(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case or Unicode spelling."""
    return unicodedata.normalize("NFKC", name.strip()).casefold()


def _places(sheet: Sheet) -> dict[str, int]:
    """Return each column's place by name, without row numbers and empty columns that have no name."""
    places: dict[str, int] = {}
    seen: dict[str, int] = {}
    for column, (name, cells) in enumerate(zip(sheet.names, sheet.columns, strict=True)):
        if _INDEX.fullmatch(name.lower()):
            if not any(cells) or (not places and all(map(str.isdecimal, cells))):
                continue
            if not name and any(map(is_number, cells)):
                raise sheet.error(_first(cells, is_number), column, "{} has no header. Name it.")
            name = name or f"column {column + 1}"
        if percent := _PERCENT_NAME.fullmatch(name):
            name = percent[1]
        if name.lower() in (*_ROLES, AGGREGATE):
            name = name.lower()
        if seen.setdefault(_key(name), column) != column:
            raise InputError(
                f"'{sheet.path}', row {sheet.header_row}: columns {seen[_key(name)] + 1} and "
                f"{column + 1} are both called {quoted(name)}. Rename one."
            )
        places[name] = column
    return places


def _numbers(sheet: Sheet, column: int, ignored: bool) -> Numbers | None:
    """Return a column's numbers, or None for text. A blend of the two is refused."""
    cells = sheet.columns[column]
    if _PERCENT_NAME.fullmatch(sheet.names[column]):
        cells = cells.mapped(lambda cell: cell.removesuffix("%") + "%")
    numbers = read_numbers(cells)
    if ignored:
        if numbers and all(cell.removeprefix("-").isdecimal() for cell in set(cells)):
            return Numbers(numbers.values, cells)  # a float would round a long seed or hash
        return numbers if numbers and np.isfinite(numbers.values).all() else None
    if numbers:
        if len(huge := np.flatnonzero(np.abs(numbers.values) > 1e150)):
            raise sheet.error(huge[0], column, "{} is too large. Rescale the column.")
        return numbers
    cells, balance, numeric = sheet.columns[column], 0, False
    for cell, count in Counter(iter(cells)).items():
        if is_number(cell) or _BROKEN_NUMBER.fullmatch(cell):
            balance, numeric = balance + count, True
        elif cell.lower() not in _MISSING:
            balance -= count
    if not numeric or balance < 0:
        return None
    row = _first(cells, lambda cell: not is_number(cell))
    problem = "{} is not a plain number. Correct it" if cells[row] else "no score. Fill it in"
    raise sheet.error(row, column, f"{problem}, or --ignore the column.")


def _refuse_grouped_digits(sheet: Sheet, columns: list[int]) -> None:
    """Refuse numbers such as 1.234, unless the others show whether that is a thousand and more."""
    marks = [mark for mark in ".," if any(sheet.columns[column].holds(mark) for column in columns)]
    if not marks or (marks == ["."] and sheet.delimiter == ","):
        return
    cells = (cell for column in columns for cell in sheet.columns[column])
    if len(marks) == 1 and any(marks[0] in cell and not _GROUPED.fullmatch(cell) for cell in cells):
        return
    for column in columns:
        if any(map(_GROUPED.fullmatch, sheet.columns[column])):
            raise sheet.error(
                _first(sheet.columns[column], _GROUPED.fullmatch),
                column,
                "{} may be thousands (1234) or a decimal (1.234). Save the file as comma-separated, "
                "with '.' for decimals and no thousands separators.",
            )


def _refuse_summary_row(sheet: Sheet) -> None:
    """Refuse a spreadsheet's last row of averages, which would pass for one more natural image."""
    row = len(sheet.rows) - 1
    column = next(place for place, cells in enumerate(sheet.columns) if cells[row])
    cells = sheet.columns[column]
    if cells[row].lower().rstrip(":") in _SUMMARIES and _first(cells, cells[row].__eq__) == row:
        raise sheet.error(row, column, "{} looks like a summary, not an image. Delete the row.")


def _truths(sheet: Sheet, column: int) -> Packed:
    cells = sheet.columns[column]
    meanings = {
        cell: "" if cell.lower() in _MISSING else _TRUTH.get(cell.lower(), "?")
        for cell in set(cells)
    }
    truths = cells.mapped(meanings.__getitem__)
    if "?" in meanings.values():
        raise sheet.error(_first(truths, "?".__eq__), column, "{} is unclear. Write true or false.")
    return truths


def _marks(table: ScoreFile, roles: dict[str, int]) -> Marks:
    sheet, count = table.sheet, len(table.sheet.rows)

    def refuse(rows: np.ndarray, role: str, problem: str) -> None:
        if rows.any():
            raise sheet.error(int(rows.argmax()), roles[role], problem)

    codes, attacks = _codes(table.texts["attack"])
    natural = np.array([name.lower() in _NATURAL for name in attacks])[codes]
    unclear = np.array([name.lower() in _UNCLEAR for name in attacks])[codes]
    refuse(unclear & ~natural, "attack", "{} is unclear. Write 'clean', or the attack's name.")

    successful = ~natural
    if "fooled" in roles:
        codes, truths = _codes(table.texts["fooled"])
        truth = np.array(truths)[codes]
        refuse(~natural & (truth == ""), "fooled", "an attack needs a value. Write true or false.")
        successful &= truth == "True"
    elif successful.any():
        table.notes.append("Without a 'fooled' column, every attack counts as successful.")

    sources = np.arange(count)
    if "id" in roles:
        sources, ids = _codes(table.texts["id"])
        if not "".join(ids).isascii():
            places, ids = _codes([unicodedata.normalize("NFC", name) for name in ids])
            sources = places[sources]
        if "" in ids:
            refuse(sources == ids.index(""), "id", "no id. Name the row's source image.")
    elif successful.any():
        table.notes.append("Without an 'id' column, every attacked row is an image of its own.")

    cells, names = np.where(natural, -1, 0), ["all"]
    if "cell" in roles and any(table.texts["cell"]):
        codes, spellings = _codes(table.texts["cell"])
        places, keys = _codes(list(map(_key, spellings)))
        first = np.unique(places, return_index=True)[1]
        cells, names = places[codes], [spellings[place] for place in first]
        if "" in keys:
            blank = keys.index("")
            refuse(
                ~natural & (cells == blank),
                "cell",
                "an attack needs a cell, the name of its group of attacks. Fill it in.",
            )
            cells = np.where(cells == blank, -1, cells - (cells > blank))
            del names[blank]
        require(
            len(names) <= MAX_CELLS,
            f"'{sheet.path}' has over {MAX_CELLS:,} different values in its 'cell' column. Give "
            "attacks that are judged together the same value, or remove the column.",
        )
    return Marks(natural, successful, sources, cells, names)


def _codes(cells: Iterable[str]) -> tuple[np.ndarray, list[str]]:
    """Return each cell's place among the distinct values, and those values in order of appearance."""
    places = {cell: place for place, cell in enumerate(dict.fromkeys(cells))}
    return np.fromiter(map(places.__getitem__, cells), np.int64), list(places)


def _first(cells: Packed, test: Callable[[str], object]) -> int:
    return next(row for row, cell in enumerate(cells) if test(cell))


def _escaped(cells: Packed) -> Packed:
    if not any(map(NEEDS_ESCAPE.search, cells.blocks)):
        return cells
    return cells.mapped({cell: _as_text(cell) for cell in set(cells)}.__getitem__)


def _as_text(cell: str) -> str:
    """Escape text as `csv_text` does. Nearly all needs no change, and is not passed through it."""
    return csv_text([{"": cell}], header=False)[:-1] if NEEDS_ESCAPE.search(cell) else cell
