"""This section shows the classifier's clean and robust accuracy, without any detector."""

from advjury.reports.blocks import Line, Section, Table, count_cell, percent_cell
from advjury.reports.run import Run

_RATES = {"clean": "Clean accuracy", "robust": "Robust accuracy", "success": "Attack success"}


def accuracy_table(run: Run) -> Table:
    """Return the table of the classifier's accuracy, with a row for each group."""
    rows: list[Line] = []
    for row in run.accuracy_rows:
        rates = (percent_cell(row[key]) for key in _RATES)
        rows.append([row["suite"], row["cell"], count_cell(row["images"]), *rates, row["budget"]])
    header = ("Suite", "Group", "Images", *_RATES.values(), "Budget")
    caption = (
        "In percent, without any detector. An image is robust if it is classified correctly under every "
        "untargeted attack of the group. Success is counted on the correctly classified images."
    )
    return Table("accuracy", "Clean and robust accuracy", caption, header, rows)


def accuracy_section(run: Run) -> list[Section]:
    """Return the section, or none for a run of format 1 that has only DSS's protocol."""
    table = accuracy_table(run)
    return [Section("classifier", "The classifier", [table])] if table.rows else []
