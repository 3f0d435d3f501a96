"""This section shows the classifier's clean and robust accuracy, without any detector."""

import math
from operator import itemgetter
from statistics import fmean

from advjury.evaluation.results import vary
from advjury.reports.blocks import Line, Section, Table, count_cell, spread_cell
from advjury.reports.run import Run, grouped

_RATES = {"clean": "Clean accuracy", "robust": "Robust accuracy", "success": "Attack success"}


def accuracy_table(*runs: Run) -> Table:
    """Return the table of the classifier's accuracy, with a row for each group of these runs."""
    rows: list[Line] = []
    results = (row for run in runs for row in run.accuracy_rows)
    for names, alike in grouped(results, itemgetter("suite", "cell")).items():
        absent = [math.nan] * (len(runs) - len(alike))
        varied = vary(alike, list(_RATES))
        rates = (spread_cell([row[key] for row in alike] + absent, varied) for key in _RATES)
        images = count_cell(round(fmean(row["images"] for row in alike)))
        rows.append(
            [*names, images, *rates, " or ".join(dict.fromkeys(row["budget"] for row in alike))]
        )
    header = ("Suite", "Group", "Images", *_RATES.values(), "Budget")
    caption = (
        "In percent, without any detector. An image is robust if it is classified correctly under "
        "every untargeted attack of the group. Success is counted on the correctly classified "
        "images. A dash means that the attacks were all targeted, or got zero or non-finite "
        "gradients."
    )
    return Table("accuracy", "Clean and robust accuracy", caption, header, rows)


def accuracy_section(run: Run) -> list[Section]:
    """Return the section, or none for a run of format 1 that has only DSS's protocol."""
    table = accuracy_table(run)
    return [Section("classifier", "The classifier", [table])] if table.rows else []
