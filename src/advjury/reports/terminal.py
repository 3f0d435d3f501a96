"""The results as the command line prints them."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from advjury.evaluation.adaptive import ATTACKS
from advjury.evaluation.results import (
    Row,
    by_suite,
    counted,
    fitted_here,
    percent,
    summarise,
)
from advjury.evaluation.tables import ScoreTable
from advjury.reports.run import Run
from advjury.reports.sections.operation import EVADED, attacker, operations, shortness
from advjury.reports.sections.survival import failures, paired

MOST_COLUMNS = 6


def print_results(
    console: Console, tables: Sequence[ScoreTable], rows: Sequence[Row], costs: Mapping[str, float]
) -> None:
    """A table for each suite's non-adaptive groups, with their counts and budgets under it."""
    for suite, groups in by_suite(tables).items():
        lines = summarise(groups, rows)
        shown = groups if len(groups) <= MOST_COLUMNS else []
        table = plain_table()
        table.add_column("detector", no_wrap=True)
        for header in (
            *(group.group for group in shown),
            "mean",
            "worst",
            "FPR95",
            "caught",
            "ms/image",
        ):
            table.add_column(Text(header), justify="right", overflow="fold")
        table.add_column("best member", overflow="fold")
        for line in lines:
            cells = [percent(row["auroc"]) + _mark(row) for row in line.cells[: len(shown)]]
            means = map(percent, (line.auroc, line.worst, line.fpr95, line.caught))
            cost = f"{1000 * costs[line.detector]:.2f}" if line.detector in costs else ""
            table.add_row(*map(Text, (line.detector, *cells, *means, cost, line.best_member)))
        console.print(
            f"\n{suite}: AUROC in percent, over {counted(len(groups), 'non-adaptive group')}",
            style="bold",
        )
        console.print(table)
        for row in lines[0].cells[: len(shown)]:
            counts = f"{row['positives']} positives, {row['negatives']} negatives"
            console.print(f"{row['cell']}: {counts}; {row['budget']}", style="dim")
        legend = "* fitted on this group's attacks, or on some of them"
        details = "results.csv has each group's figures, counts and budget, and what was fitted on."
        console.print(legend if shown else details, style="dim")


def print_adaptive(console: Console, run: Run) -> None:
    """Adaptive figures beside non-adaptive ones, and the checks of the attacks."""
    for suite in dict.fromkeys(row["suite"] for row in run.adaptive_rows):
        kinds, lines = paired([row for row in run.adaptive_rows if row["suite"] == suite])
        table = plain_table()
        for header in ("detector", "group"):
            table.add_column(header, overflow="fold")
        table.add_column("images", justify="right", no_wrap=True)
        for kind in kinds:
            caption = Text("\n".join(textwrap.wrap(ATTACKS[kind], len("100.0% 100.0"))))
            table.add_column(caption, justify="right", no_wrap=True)
        for labels, line in lines.items():
            cells = (_outcome(line[kind]) if kind in line else "" for kind in kinds)
            table.add_row(*map(Text, (*labels, str(line["all"]["images"]), *cells)))
        console.print(f"\n{suite}: adaptive attacks. Share {EVADED}, and AUROC", style="bold")
        console.print(table)
    if run.checks:
        passed = sum(check.passed for check in run.checks)
        console.print(f"Checks of the attacks: {passed} of {len(run.checks)} passed.", style="dim")
    for failure in failures(run):
        console.print(failure, style="bold red")


def print_accuracy(console: Console, run: Run) -> None:
    """The classifier's own accuracy in each group."""
    table = plain_table()
    for header in ("suite", "group"):
        table.add_column(header, overflow="fold")
    for header in ("images", "clean accuracy", "robust accuracy", "attack success"):
        table.add_column(header, justify="right")
    for row in run.accuracy_rows:
        rates = (
            f"{percent(row[key])}%".replace("–%", "–") for key in ("clean", "robust", "success")
        )
        table.add_row(*map(Text, (row["suite"], row["cell"], f"{row['images']:,}", *rates)))
    if table.rows:
        console.print("\nThe classifier by itself", style="bold")
        console.print(table)


def print_guard(console: Console, guard: Mapping[str, Any]) -> None:
    """Which detector the guard uses, and its false alarms on the test split."""
    asked = f"{100 * guard['false_alarm_rate']:g}%"
    console.print(f"\nguard: {guard['detector']}, set to {asked} false alarms", style="bold")
    for row in guard["measured"]:
        share = percent(row["rejected"] / row["of"])
        console.print(
            f"{row['images']:<26} {share:>5}% rejected ({row['rejected']} of {row['of']})"
        )


def print_operation(console: Console, run: Run) -> None:
    """What the guard catches at its threshold, in each group."""
    table = plain_table()
    for header in ("suite", "group", "attacker"):
        table.add_column(header, overflow="fold")
    for header in ("caught", "", EVADED):
        table.add_column(header, justify="right")
    for group, own in operations(run):
        labels = group.suite, group.group, attacker(group)
        caught = f"{percent(own.share_caught)}%", f"{own.caught} of {own.positives}"
        table.add_row(*map(Text, (*labels, *caught, f"{percent(own.evaded)}% of {own.images}")))
    if table.rows:
        console.print()
        console.print(table)
    if note := shortness(run):
        console.print(note, style="dim")


def _mark(row: Row) -> str:
    return "*" if fitted_here(row) else " "


def _outcome(row: Row) -> str:
    return f"{percent(row['evaded'])}% {percent(row['auroc']):>5}"


def plain_table() -> Table:
    """An empty table in the look that all printed results have."""
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
