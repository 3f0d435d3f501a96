"""This module makes the tables that `attack` and `evaluate` print."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from advjury.evaluation.results import Row, percent
from advjury.reports.blocks import Cell, Line, Table, count_cell, percent_cell
from advjury.reports.sections.threshold import EVADED
from advjury.support.budget_text import levels_text


def attack_summary(summary: Sequence[Row]) -> Table:
    """Return the counts of each attack, from what `attack` returns."""
    keys = [key for key in ("images", "correct", "fooled", "evaded") if key in summary[0]]
    rows: list[Line] = [
        [row["attack"], *(count_cell(row[key]) for key in keys), row["budget"]] for row in summary
    ]
    caption = (
        "correct: classified correctly before the attack. fooled: the attack succeeds on the "
        "saved PNG."
    )
    caption += f" evaded: {EVADED}." * ("evaded" in keys)
    return Table("attacks", "", caption, ["attack", *keys, "budget"], rows)


def evaluated_sets(result: Mapping[str, Any]) -> list[Row]:
    """Return the rows of the attacked sets and of all together, from what `evaluate` returns."""
    return [*result["attacked"], *filter(None, [result["together"]])]


def false_alarms_sentence(result: Mapping[str, Any]) -> str:
    """Return the false alarms as a sentence, from what `evaluate` returns."""
    share, low, high = (percent(result[f"false_alarms{end}"]) for end in ("", "_low", "_high"))
    return (
        f"False alarms of {result['detector']}: {share}% ({low}–{high}), {result['rejected']:,} of "
        f"{result['clean_images']:,} clean images. The threshold is set to "
        f"{100 * result['false_alarm_rate']:g}%."
    )


def evaluation_table(result: Mapping[str, Any]) -> Table:
    """Return each set's counts, figures and size of perturbation, from what `evaluate` returns."""
    rows: list[Line] = []
    for row in evaluated_sets(result):
        counts = [count_cell(row[key]) for key in ("images", "fooled")]
        figures = [_with_interval(row, key) for key in ("caught", "auroc")]
        linf, l2 = row.get("linf", math.nan), row.get("l2", math.nan)
        sizes = ["", ""] if math.isnan(linf) else [levels_text(linf), f"{l2:.3g}"]
        rows.append(
            [row["name"], *counts, *figures, percent_cell(row["evaded"]), *map(Cell, sizes)]
        )
    header = ["attacked", "images", "fooled", "caught, %", "AUROC, %", "evaded, %", "L∞", "L2"]
    notes = [
        "The ranges are 95% intervals. caught: fooled and rejected, as a share of fooled. evaded: "
        f"{EVADED}. L∞, L2: the largest change.",
        f"The labels are {result['labels']}.",
    ]
    if wrong := max(row["misclassified"] for row in evaluated_sets(result)):
        notes.append(
            f"{wrong:,} of the images are misclassified before any attack. --drop-misclassified "
            "leaves them out."
        )
    if result["together"]:
        notes.append(
            "together: an image is caught if every paired attack that fools it is rejected."
        )
    if rounded := [row["name"] for row in result["attacked"] if row["rounded"]]:
        notes.append(f"Rounded to 8 bits, unless --keep-floats is given: {', '.join(rounded)}.")
    return Table("evaluation", "", "\n".join(notes), header, rows)


def _with_interval(row: Row, key: str) -> Cell:
    ends = () if math.isnan(row[key]) else (row[f"{key}_low"], row[f"{key}_high"])
    return percent_cell(row[key], *ends)
