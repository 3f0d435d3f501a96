"""This module lays out one table of a run, or of several, for a paper."""

from collections.abc import Sequence
from statistics import fmean

from advjury.errors import require, unknown
from advjury.evaluation.adaptive import targets
from advjury.evaluation.results import Row, counted, is_adaptive, mean_known, vary
from advjury.reports.blocks import Cell, Line, Table, count_cell, percent_cell, spread_cell
from advjury.reports.comparison import differing_settings
from advjury.reports.run import Run, grouped
from advjury.reports.sections.accuracy import accuracy_table
from advjury.support.budget_text import in_levels
from advjury.tables import ScoreTable

METRICS = {"auroc": "AUROC", "fpr95": "FPR95", "caught": "Attacks caught at the threshold"}
_OPTIONS = {"target": "target {}", "restarts": "{} restarts", "eot": "{} draws"}
_OPTIONS |= {"surrogate": "on a surrogate", "quantize": "8-bit"}
_MOST_KEYS = 4  # in a caption

Results = list[tuple[Run, Row]]
"""Results are rows of `results.csv`, each with its run."""


def paper_table(
    runs: Sequence[Run],
    name: str,
    metric: str = "auroc",
    detectors: Sequence[str] = (),
    intervals: bool = False,
) -> Table:
    """Return `accuracy`, or a suite with its groups down, detectors across and each best marked.

    For several runs, each figure is their mean ± their standard deviation. In CSV the deviation of
    a column is the column `COLUMN std`. In LaTeX the table's label is `tab:NAME`.
    """
    tables = [(run, table) for run in runs for table in run.tables if table.detectors]
    suites = list(dict.fromkeys(table.suite for _, table in tables))
    if name in suites:
        require(
            not intervals or metric == "auroc", "Only AUROC has intervals. Leave --intervals out."
        )
        require(
            not intervals or len(runs) == 1,
            "Several runs give a standard deviation in place of intervals. Leave --intervals out.",
        )
        chosen = [pair for pair in tables if pair[1].suite == name]
        table = _suite_table(runs, chosen, metric, detectors, intervals)
    elif name != "accuracy" or not any(run.accuracy_rows for run in runs):
        raise unknown(
            "table", name, [*suites, *["accuracy"] * any(run.accuracy_rows for run in runs)]
        )
    else:
        require(
            not (intervals or detectors),
            "The table `accuracy` takes no --intervals or --detectors.",
        )
        table = accuracy_table(*runs)
    if len(runs) > 1:
        keys = [row[0] for row in differing_settings(runs)]
        listed = ", ".join(keys[:_MOST_KEYS]) + " and more" * (len(keys) > _MOST_KEYS)
        table.caption += f" Mean ± sample standard deviation of {len(runs)} runs"
        table.caption += f", which differ in {listed}." if keys else " with the same settings."
        table.caption += " Counts are means."
    return table


def _suite_table(
    runs: Sequence[Run],
    pairs: Sequence[tuple[Run, ScoreTable]],
    metric: str,
    detectors: Sequence[str],
    intervals: bool,
) -> Table:
    tables, groups = [table for _, table in pairs], grouped(pairs, lambda pair: pair[1].group)
    suite, known = tables[0].suite, dict.fromkeys(name for t in tables for name in t.detectors)
    for detector in set(detectors) - known.keys():
        raise unknown("detector", detector, known)
    names = detectors or [name for name in known if _judged(pairs, name)]

    rows: list[Line] = []
    for name, group in groups.items():
        cells = [_cell(runs, _judged(group, detector), metric, intervals) for detector in names]
        counts = (run.row(table, next(iter(table.detectors)))["positives"] for run, table in group)
        radii = " or ".join(dict.fromkeys(_radii(table) for _, table in group))
        rows.append([name, radii, count_cell(round(fmean(counts))), *_best_marked(cells, metric)])
    adaptive = any(map(is_adaptive, tables))
    if len(groups) > 1 and not adaptive:
        means = [spread_cell(_by_run(runs, _judged(pairs, name), metric)) for name in names]
        rows.append(["Mean", "", Cell(""), *_best_marked(means, metric)])

    splits = dict.fromkeys(run.suite_settings(suite)["split"] for run, _ in pairs)
    caption = f"On {counted(max(map(len, tables)), 'image')}"
    caption += "" if list(splits) == ["test"] else f" of the {' or '.join(splits)} split"
    caption += ". The best of each row is in bold."
    caption += " In brackets is a 95% bootstrap interval." * intervals
    if any(run.fitted_here(row) for name in names for run, row in _judged(pairs, name)):
        caption += " * Fitted on this group's attacks, or on some of them."
    caption += " The attacks know the detector." * adaptive
    for options in filter(None, dict.fromkeys(map(_options, tables))):
        caption += f" Attacks: {options}."
    header = ["Group", "Budget", "Positives", *names]
    return Table(suite, f"{METRICS[metric]} in percent, under {suite}", caption, header, rows)


def _judged(pairs: Sequence[tuple[Run, ScoreTable]], detector: str) -> Results:
    """Return a detector's results, without those of attacks that are aimed at other detectors."""
    return [
        (run, run.row(table, detector))
        for run, table in pairs
        if detector in (targets(table) if is_adaptive(table) else table.detectors)
    ]


def _by_run(runs: Sequence[Run], results: Results, metric: str) -> list[float]:
    """Return each run's mean over its results that have positives, or NaN."""
    return [
        mean_known(row[metric] for source, row in results if source is run and row["positives"])
        for run in runs
    ]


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


def _cell(runs: Sequence[Run], results: Results, metric: str, intervals: bool) -> Cell:
    cell = spread_cell(_by_run(runs, results, metric), vary([row for _, row in results]))
    if not cell.numbers:
        return cell
    if intervals:
        ((_, row),) = results
        cell = percent_cell(row[metric], row["auroc_low"], row["auroc_high"])
    return cell._replace(text=cell.text + "*" * any(run.fitted_here(row) for run, row in results))


def _best_marked(cells: Sequence[Cell], metric: str) -> list[Cell]:
    """Mark every cell that reads the same as the best one."""
    figures = [cell.numbers[0] for cell in cells if cell.numbers]
    best = (min if metric == "fpr95" else max)(figures, default=None)
    return [cell._replace(best=cell.numbers[:1] == (best,)) for cell in cells]
