"""This module Platt-scales a score file's raw columns, never fitting on the row that it scales."""

from collections import Counter

import numpy as np
import torch

from advjury.detectors.heads import platt
from advjury.errors import InputError
from advjury.scorefiles.files import Marks, ScoreFile, choose

FOLDS = 5
_ENOUGH = 20_000  # examples of each class, for two parameters


def from_file(
    table: ScoreFile, examples: ScoreFile, signs: dict[str, int]
) -> dict[str, np.ndarray]:
    """Return log-odds [N], fitted on `examples`, for each column in `signs` (−1 if it is flipped)."""
    path, marks = examples.sheet.path, examples.marks
    if marks is None:
        raise InputError(f"'{path}' cannot calibrate: add an 'attack' column.")
    columns = {}
    for name in signs:
        (column,) = choose([name], examples.scores, f"score column of '{path}':")
        columns[name] = column
        if np.array_equal(examples.scores[column], table.scores[name]):
            raise InputError(
                f"'{path}' holds the same scores as the table to be calibrated. Give a file of "
                "other images, or leave out --calibration-file to cross-validate."
            )
    judged = _judged_rows(table, examples, marks, columns)
    rows = _fitting_rows(
        marks,
        ~judged,
        f"'{path}'" + ", without the images that are in both files," * bool(judged.any()),
    )
    log_odds = {}
    for name, sign in signs.items():
        slope, intercept = _fit(sign * examples.scores[columns[name]][rows], marks.successful[rows])
        log_odds[name] = slope * sign * table.scores[name] + intercept
    return log_odds


def _judged_rows(
    table: ScoreFile, examples: ScoreFile, marks: Marks, columns: dict[str, str]
) -> np.ndarray:
    """Mark the rows [M] of `examples` whose images `table` has too, and say so in its notes.

    Two files may number different images alike, so one of an image's rows must also score the same.
    """
    if "id" not in table.texts or "id" not in examples.texts:
        return np.zeros_like(marks.natural)
    shared = set(table.texts["id"]) & set(examples.texts["id"])
    if not shared:
        return np.zeros_like(marks.natural)
    judged = list(zip(*(table.scores[name].tolist() for name in columns), strict=True))
    repeats = Counter(judged)  # coarse scores agree by chance
    known = {row for row in zip(table.texts["id"], judged, strict=True) if repeats[row[1]] == 1}
    scores = zip(*(examples.scores[column].tolist() for column in columns.values()), strict=True)
    rows = zip(examples.texts["id"], scores, strict=True)
    same = np.unique(marks.sources[[row in known for row in rows]])
    if len(same):
        table.notes.append(
            f"{len(same)} images are in both files, and calibration leaves them out."
        )
    if others := len(shared) - len(same):
        table.notes.append(
            f"{others} ids are in both files, but with different scores, so they are taken for "
            "different images."
        )
    return np.isin(marks.sources, same)


def cross_validated(table: ScoreFile, signs: dict[str, int]) -> dict[str, np.ndarray]:
    """Return log-odds as `from_file` does, but fitted for each source image on the other folds."""
    if table.marks is None or "id" not in table.texts:
        raise InputError(
            "Cross-validating a calibration needs 'id' and 'attack' columns. Add them, or give "
            "--calibration-file."
        )
    marks = table.marks
    # Dealt by name, so that row order is of no account; fooled images are spread evenly.
    column = list(table.texts["id"])
    ids = [column[row] for row in np.unique(marks.sources, return_index=True)[1]]
    order = np.array(sorted(range(len(ids)), key=ids.__getitem__))
    fooled = np.bincount(marks.sources, marks.successful) > 0
    order = order[np.argsort(fooled[order], kind="stable")]
    folds = (np.argsort(order) % FOLDS)[marks.sources]
    log_odds = {name: np.empty(len(folds)) for name in signs}
    for fold in range(FOLDS):
        held = folds == fold
        rows = _fitting_rows(marks, ~held, f"a fold of '{table.sheet.path}'")
        for name, sign in signs.items():
            slope, intercept = _fit(sign * table.scores[name][rows], marks.successful[rows])
            log_odds[name][held] = slope * sign * table.scores[name][held] + intercept
    return log_odds


def _fitting_rows(marks: Marks, allowed: np.ndarray, where: str) -> np.ndarray:
    random, chosen = np.random.default_rng(0), []
    for kind, mask in (("natural image", marks.natural), ("successful attack", marks.successful)):
        rows = np.flatnonzero(mask & allowed)
        if len(rows) == 0:
            raise InputError(f"Cannot calibrate: {where} has no {kind} to fit on. Add more images.")
        chosen.append(rows if len(rows) <= _ENOUGH else random.choice(rows, _ENOUGH, replace=False))
    return np.concatenate(chosen)


def _fit(scores: np.ndarray, adversarial: np.ndarray) -> list[float]:
    """Return the slope and intercept of Platt scaling."""
    return platt(torch.from_numpy(scores), torch.from_numpy(adversarial)).tolist()
