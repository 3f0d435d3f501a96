"""The classifier by itself: its clean and robust accuracy."""

from advjury.reports.blocks import Line, Section, Table, count_cell, percent_cell
from advjury.reports.run import Run


def accuracy_table(run: Run) -> Table:
    """A row for each group."""
    rows: list[Line] = [
        [
            row["suite"],
            row["cell"],
            count_cell(row["images"]),
            *(percent_cell(row[key]) for key in ("clean", "robust", "success")),
            row["budget"],
        ]
        for row in run.accuracy_rows
    ]
    header = (
        "Suite",
        "Group",
        "Images",
        "Clean accuracy",
        "Robust accuracy",
        "Attack success",
        "Budget",
    )
    caption = (
        "In percent, without any detector. An image is robust if it is classified correctly under every "
        "untargeted attack of the group. Success is counted on the correctly classified images."
    )
    return Table("accuracy", "Clean and robust accuracy", caption, header, rows)


def accuracy_section(run: Run) -> list[Section]:
    """Empty for a run of format 1 that has only DSS's protocol."""
    return (
        [Section("classifier", "The classifier", [accuracy_table(run)])]
        if run.accuracy_rows
        else []
    )
