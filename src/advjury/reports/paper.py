"""This module lays out one of a run's tables for a paper."""

import math
from collections.abc import Sequence

from advjury.errors import require, unknown
from advjury.evaluation.adaptive import targets
from advjury.evaluation.results import Row, counted, is_adaptive, mean_known
from advjury.reports.blocks import Cell, Line, Table, count_cell, percent_cell
from advjury.reports.run import Run
from advjury.reports.sections.accuracy import accuracy_table
from advjury.support.budget_text import in_levels
from advjury.tables import ScoreTable

METRICS = {"auroc": "AUROC", "fpr95": "FPR95", "caught": "Attacks caught at the threshold"}
_OPTIONS = {"target": "target {}", "restarts": "{} restarts", "eot": "{} draws"}
_OPTIONS |= {"surrogate": "on a surrogate", "quantize": "8-bit"}


def paper_table(
    run: Run,
    name: str,
    metric: str = "auroc",
    detectors: Sequence[str] = (),
    intervals: bool = False,
) -> Table:
    """Return `accuracy`, or a suite with its groups down, detectors across and each best marked."""
    suites = list(dict.fromkeys(table.suite for table in run.tables if table.detectors))
    if name not in suites:
        if name != "accuracy" or not run.accuracy_rows:
            raise unknown("table", name, [*suites, *["accuracy"] * bool(run.accuracy_rows)])
        require(
            not (intervals or detectors),
            "The table `accuracy` takes no --intervals or --detectors.",
        )
        return accuracy_table(run)
    require(not intervals or metric == "auroc", "Only AUROC has intervals. Leave --intervals out.")
    tables = [table for table in run.tables if table.suite == name]
    for detector in set(detectors) - tables[0].detectors.keys():
        raise unknown("detector", detector, tables[0].detectors)

    def judged(table: ScoreTable, detector: str) -> Row | None:
        """Return a detector's result, or None if the attacks are aimed at other detectors."""
        spared = is_adaptive(table) and detector not in targets(table)
        return None if spared else run.row(table, detector)

    names = detectors or [
        name for name in tables[0].detectors if any(judged(table, name) for table in tables)
    ]
    results = [[judged(table, detector) for detector in names] for table in tables]
    rates = [[row[metric] if row else math.nan for row in line] for line in results]
    rows: list[Line] = []
    for table, group_results in zip(tables, results, strict=True):
        cells = _best_marked([_cell(run, row, metric, intervals) for row in group_results], metric)
        positives = run.row(table, names[0])["positives"]
        rows.append([table.group, _radii(table), count_cell(positives), *cells])
    if len(tables) > 1 and not any(map(is_adaptive, tables)):
        means = [percent_cell(mean_known(column)) for column in zip(*rates, strict=True)]
        rows.append(["Mean", "", Cell(""), *_best_marked(means, metric)])

    split = run.suite_settings(name)["split"]
    caption = f"On {counted(max(map(len, tables)), 'image')}"
    caption += "" if split == "test" else f" of the {split} split"
    caption += ". The best of each row is in bold."
    caption += " In brackets is a 95% bootstrap interval." * intervals
    if any(row and run.fitted_here(row) for line in results for row in line):
        caption += " * Fitted on this group's attacks, or on some of them."
    caption += " The attacks know the detector." * any(map(is_adaptive, tables))
    for options in filter(None, dict.fromkeys(map(_options, tables))):
        caption += f" Attacks: {options}."
    header = ["Group", "Budget", "Positives", *names]
    return Table(name, f"{METRICS[metric]} in percent, under {name}", caption, header, rows)


def _radii(table: ScoreTable) -> str:
    """Return the norms and radii of a group's attacks, such as `Linf 8/255`."""
    balls = ((arm["norm"], arm["eps"]) for arm in table.arms if arm["norm"])
    texts = (f"L{norm} {'unbounded' if eps is None else format(eps, '.4g')}" for norm, eps in balls)
    return in_levels(", ".join(dict.fromkeys(texts)))


def _options(table: ScoreTable) -> str:
    """Return the options that a group's attacks use, such as `target 3, 5 restarts`."""
    texts = (
        text.format(arm[key]) for key, text in _OPTIONS.items() for arm in table.arms if key in arm
    )
    return ", ".join(dict.fromkeys(texts))


def _cell(run: Run, row: Row | None, metric: str, intervals: bool) -> Cell:
    if row is None or not row["positives"]:
        return percent_cell(math.nan)
    cell = percent_cell(row[metric], *((row["auroc_low"], row["auroc_high"]) if intervals else ()))
    return cell._replace(text=cell.text + "*" * run.fitted_here(row))


def _best_marked(cells: Sequence[Cell], metric: str) -> list[Cell]:
    """Mark every cell that reads the same as the best one."""
    figures = [cell.numbers[0] for cell in cells if cell.numbers]
    best = (min if metric == "fpr95" else max)(figures, default=None)
    return [cell._replace(best=cell.numbers[:1] == (best,)) for cell in cells]
