"""`advjury aggregate`: AGREE and MEAD for a table of anyone's detector scores."""

import argparse
import gc
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advjury.cli.output_arguments import add_force
from advjury.errors import InputError, StorageError
from advjury.support.private_paths import without_folders

if TYPE_CHECKING:
    import numpy as np

    from advjury.scorefiles.files import ScoreFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "scores",
        type=Path,
        metavar="SCORES.csv",
        help="a table with a column of probabilities for each detector; the columns id (the "
        "source image), attack, cell (a group of attacks) and fooled are optional",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="where to write the table with its new `agree` column (default: standard output)",
    )
    parser.add_argument(
        "--metrics",
        type=Path,
        metavar="FILE",
        help="save AUROC and FPR95 (the false-positive rate at 95%% detection) as CSV",
    )
    columns: dict[str, Any] = {"action": "extend", "metavar": "COLUMN"}
    parser.add_argument(
        "--flip",
        nargs="+",
        default=[],
        help="detectors whose lower scores are the suspicious ones",
        **columns,
    )
    parser.add_argument(
        "--ignore", nargs="+", default=[], help="columns to copy but not to use", **columns
    )
    parser.add_argument(
        "--calibrate",
        nargs="*",
        help="turn these columns' raw scores into probabilities, cross-validated by id "
        "(without names: every detector's)",
        **columns,
    )
    parser.add_argument(
        "--calibration-file",
        type=Path,
        metavar="FILE",
        help="calibrate on this table of other images, in place of cross-validation",
    )
    add_force(parser)


def run(options: argparse.Namespace) -> None:
    """Print the table with its aggregate, then how it was made and its figures on standard error."""
    # Millions of strings form no cycles, and the collector would walk them again and again.
    collecting = gc.isenabled()
    gc.disable()
    try:
        _aggregate(options)
    finally:
        if collecting:
            gc.enable()


def _aggregate(options: argparse.Namespace) -> None:
    from advjury.scorefiles.files import choose, read_scores
    from advjury.support.outputs import Outputs

    inputs = filter(None, (options.scores, options.calibration_file))
    outputs, files = Outputs("aggregate", options.force, inputs), {}
    outputs.check(filter(None, (options.out, options.metrics)))
    table = read_scores(options.scores, options.ignore)
    flipped = choose(options.flip, table.scores, "detector")
    raw = choose(options.calibrate or [], table.scores, "detector")
    if not raw and (options.calibrate is not None or options.calibration_file):
        raw = set(table.scores)
    _check_probabilities(table, raw)
    if options.metrics and (table.marks is None or table.marks.natural.all()):
        raise InputError("--metrics needs attacks. Mark them in an 'attack' column.")

    # Only now, so that a refusal does not wait for torch.
    from advjury.scorefiles.metrics import judge
    from advjury.support.sheets import csv_text

    signs = {name: -1 if name in flipped else 1 for name in table.scores if name in raw}
    calibrated, method = _calibrate(table, signs, options.calibration_file)
    judgement = judge(table, flipped, calibrated)
    if options.metrics:
        fitted = {*raw, "agree"}
        rows = [
            row | {"calibration": method if row["detector"] in fitted else "none"}
            for row in judgement.figures
        ]
        files[options.metrics] = csv_text(rows).encode()
    blocks = table.csv_blocks(judgement.aggregate)
    if options.out:
        files[options.out] = b"".join(blocks)
    outputs.write(files)
    if not options.out and not _print(blocks):
        return
    summary = _summary(table, flipped, raw, method) + _aligned(judgement.figures)
    print("\n".join(summary), file=sys.stderr)


def _check_probabilities(table: "ScoreFile", raw: set[str]) -> None:
    for name, scores in table.scores.items():
        if name not in raw and (outside := (scores < 0) | (scores > 1)).any():
            raise table.sheet.error(
                int(outside.argmax()),
                table.places[name],
                "{} is outside [0, 1]. Correct it, or --calibrate or --ignore the column.",
            )


def _calibrate(
    table: "ScoreFile", signs: dict[str, int], path: Path | None
) -> tuple[dict[str, "np.ndarray"], str]:
    """Return the raw columns' log-odds, and in words where the scaling came from."""
    if not signs:
        return {}, "none"
    from advjury.scorefiles.calibration import FOLDS, cross_validated, from_file
    from advjury.scorefiles.files import read_scores

    if path is None:
        return cross_validated(table, signs), f"{FOLDS}-fold cross-validation by id"
    examples = read_scores(path, only=signs)
    return from_file(table, examples, signs), f"fitted on '{without_folders(str(path))}'"


def _print(blocks: Iterable[bytes]) -> bool:
    """Write UTF-8 whatever the locale. False if the reader has left, as `head` does."""
    try:
        for block in blocks:
            sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return False
        raise StorageError(f"Cannot print the table: {error.strerror}. Try --out FILE.") from None
    return True


def _summary(table: "ScoreFile", flipped: set[str], raw: set[str], method: str) -> list[str]:
    others = table.texts.keys() - table.scores.keys() - {"id", "attack", "cell", "fooled"}
    binary = {name for name, s in table.scores.items() if ((s == 0) | (s == 1)).all()}
    groups = {
        "Detectors": set(table.scores),
        "Not detectors": others,
        "Flipped": flipped,
        f"Calibrated ({method})": raw,
        "Columns with only 0 and 1 (pass any that are labels to --ignore)": binary,
    }
    return [
        f"{title}: {', '.join(name for name in table.texts if name in names)}"
        for title, names in groups.items()
        if names
    ] + table.notes


def _aligned(figures: list[dict[str, Any]]) -> list[str]:
    if not figures:
        return []
    rows = [["cell", "detector", "AUROC", "FPR95", "positives", "negatives"]] + [
        [f"{value:.4f}" if isinstance(value, float) else str(value) for value in row.values()]
        for row in figures
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>>>", widths, strict=True))
    return ["", *(layout.format(*row) for row in rows)]
