"""This module reads numbers as spreadsheets spell them, a column at a time."""

import re
from dataclasses import dataclass

import numpy as np

from advjury.scorefiles.string_column import Packed

_NUMBER = re.compile(
    r"([-+−]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+))(?:[eE]([-+−]?[0-9]{1,4}))?\s*(%?)"
)


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray
    texts: Packed
    """These spell the values with decimal points, alike whatever the file's dialect."""


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with a point or a comma, an exponent or a percent sign."""
    return _NUMBER.fullmatch(cell) is not None


def read_numbers(cells: Packed) -> Numbers | None:
    """Return a column's numbers, or None unless every cell is one."""
    values, texts = [], Packed()
    for block in cells.unpacked():
        if (read := _read_block(block)) is None:
            return None
        values.append(read[0])
        texts.add(read[1])
    return Numbers(np.concatenate(values), texts)


def _read_block(cells: list[str]) -> tuple[np.ndarray, list[str]] | None:
    try:
        return _plain(cells)
    except ValueError:
        matches = [_NUMBER.fullmatch(cell) for cell in cells]
    spelled = [_spelled(match) for match in matches if match]
    return _plain(spelled) if len(spelled) == len(cells) else None


def _spelled(match: re.Match[str]) -> str:
    digits, exponent, percent = (part.replace("−", "-") for part in match.groups("0"))
    return f"{digits}e{int(exponent) - 2 * len(percent)}"


def _plain(cells: list[str]) -> tuple[np.ndarray, list[str]]:
    """Read the common spellings without a step in Python for each cell."""
    joined = "\n".join(cells)
    # An exponent, unlike a division by 100, gives 12.3% exactly the value of 0.123.
    plain = joined.replace(",", ".").replace("%", "e-2")
    raw = f"{plain}\n\n".encode()
    texts = cells.copy() if plain == joined else plain.split("\n")
    if raw.translate(None, b"0123456789.eE+-\n") or len(texts) != len(cells):
        raise ValueError("float() would also take nan, inf and 1_000")
    if "%" in joined and joined.count("%") != (joined + "\n").count("%\n"):
        raise ValueError("a percent sign is not last")
    values = np.fromiter(map(float, texts), np.float64, len(texts))

    # Printing floats is slow, so a cell that already looks like Python's 0.123 is kept.
    codes = np.frombuffer(raw, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))[:-1]
    starts = np.append(0, ends[:-1] + 1)
    kept = (codes[starts] == ord("0")) & (codes[starts + 1] == ord("."))
    kept &= (codes[ends - 1] != ord("0")) & (values >= 1e-4)
    kept[np.searchsorted(ends, np.flatnonzero(codes > ord("9")))] = False
    others = np.flatnonzero(~kept)
    distinct, places = np.unique(values[others] + 0.0, return_inverse=True)
    spellings = list(map(repr, distinct.tolist()))
    for row, place in zip(others.tolist(), places.tolist(), strict=True):
        texts[row] = spellings[place]
    return values, texts
