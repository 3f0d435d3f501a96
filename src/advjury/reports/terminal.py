"""This module prints a run's results on the command line."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from advjury.evaluation.adaptive import ATTACKS
from advjury.evaluation.results import Row, counted, percent, summarise
from advjury.reports.blocks import Cell, Line, Table, as_cell
from advjury.reports.run import Run, grouped
from advjury.reports.sections.accuracy import accuracy_table
from advjury.reports.sections.adaptive import failures, paired
from advjury.reports.sections.rates import interval_sentence, rates_table
from advjury.reports.sections.suites import cost_cell
from advjury.reports.sections.threshold import (
    EVADED,
    NOT_ROBUST,
    attacks_table,
    false_alarms_table,
    shortness,
)
from advjury.tables import ScoreTable

MOST_COLUMNS = 6


def print_table(console: Console, table: Table) -> None:
    """Print a table that has rows, between its title and its caption."""
    if not table.rows:
        return
    grid = rich.table.Table(
        box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False
    )
    for place, (header, words) in enumerate(zip(table.header, table.words, strict=True)):
        grid.add_column(
            _text(header), justify="left" if words else "right", overflow="fold", no_wrap=not place
        )
    for row in table.rows:
        grid.add_row(*map(_text, row))
    console.print(Text(f"\n{table.title}".rstrip(), "bold"), grid)
    if table.caption:
        console.print(Text(table.caption, "dim"))


def plain_console(quiet: bool = False, stderr: bool = False) -> Console:
    """Return a console that prints names as they are, and leaves long lines whole."""
    console = Console(
        quiet=quiet, stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True
    )
    if not console.is_terminal:
        console.width = 140
    return console


def print_rates(console: Console, trade_off: Sequence[Row], count: int, rate: float) -> None:
    """Print the interval of a `rate` that was set on `count` images, and what other rates catch."""
    console.print(interval_sentence(count, rate))
    print_table(console, rates_table(trade_off, rate))


def _print_guard(console: Console, guard: Mapping[str, Any]) -> None:
    """Print which detector the guard uses, its false alarms, and what other rates would catch."""
    title = f"guard: {guard['detector']}, set to {100 * guard['false_alarm_rate']:g}% false alarms"
    print_table(console, replace(false_alarms_table(guard), title=title, caption=""))
    if count := guard.get("calibration_images"):
        print_rates(console, guard["trade_off"], count, guard["false_alarm_rate"])


def print_run(console: Console, run: Run) -> None:
    """Print the classifier's accuracy, and then the guard's and every detector's results."""
    accuracy = accuracy_table(run)
    without_budgets = [row[:-1] for row in accuracy.rows]
    print_table(console, replace(accuracy, header=accuracy.header[:-1], rows=without_budgets))
    if not run.chosen:
        return
    _print_guard(console, run.about["guard"])
    if run.about.get("has_opinion"):
        console.print(NOT_ROBUST)
    if not run.tables:
        console.print("No attack was tried on the test split. Add `suites` to measure the guard.")
    title = "Attacks on the guard, at its threshold"
    print_table(console, replace(attacks_table(run), title=title, caption=shortness(run)))
    for groups in run.suites.values():
        print_table(console, _suite_table(run, groups))
    for suite, rows in grouped(run.adaptive_rows, lambda row: row["suite"]).items():
        print_table(console, _adaptive_table(suite, rows))
    if run.checks:
        passed = len(run.checks) - len(run.failed_checks)
        console.print(f"Checks of the attacks: {passed} of {len(run.checks)} passed.", style="dim")
    for failure in failures(run):
        console.print(failure, style="bold red")


def _suite_table(run: Run, groups: Sequence[ScoreTable]) -> Table:
    """Return each detector's AUROC in a suite's non-adaptive groups, with counts and budgets."""
    summaries = summarise(groups, run.rows)
    shown = groups if len(groups) <= MOST_COLUMNS else []
    rows: list[Line] = []
    for summary in summaries:
        results = summary.cells[: len(shown)]
        figures = [
            percent(row["auroc"]) + ("*" if run.fitted_here(row) else " ") for row in results
        ]
        figures += map(percent, (summary.auroc, summary.worst, summary.fpr95, summary.caught))
        cost = cost_cell(run, summary.detector)
        rows.append([summary.detector, *map(Cell, figures), cost, summary.best_member])
    header = ["detector", *(table.group for table in shown)]
    header += ["mean", "worst", "FPR95", "caught", "ms/image", "best member"]
    notes = [
        f"{row['cell']}: {row['positives']} positives, {row['negatives']} negatives; {row['budget']}"
        for row in summaries[0].cells[: len(shown)]
    ]
    legend = "* fitted on this group's attacks, or on some of them"
    details = "results.csv has each group's figures, counts and budget, and what was fitted on."
    suite = groups[0].suite
    title = f"{suite}: AUROC in percent, over {counted(len(groups), 'non-adaptive group')}"
    return Table(suite, title, "\n".join([*notes, legend if shown else details]), header, rows)


def _adaptive_table(suite: str, adaptive_rows: Sequence[Row]) -> Table:
    """Return a suite's adaptive figures beside its non-adaptive ones."""
    kinds, results = paired(adaptive_rows)
    header = ["detector", "group", "images"]
    header += [textwrap.fill(ATTACKS[kind], len("100.0% 100.0")) for kind in kinds]
    rows: list[Line] = [
        [*labels, Cell(str(by_kind["all"]["images"])), *map(_outcome, map(by_kind.get, kinds))]
        for labels, by_kind in results.items()
    ]
    return Table(suite, f"{suite}: adaptive attacks. Share {EVADED}, and AUROC", "", header, rows)


def _outcome(row: Row | None) -> Cell:
    return Cell(f"{percent(row['evaded'])}% {percent(row['auroc']):>5}" if row else "")


def _text(entry: str | Cell) -> Text:
    cell = as_cell(entry)
    return Text(f"{cell.text} ({cell.note})" if cell.note else cell.text)
