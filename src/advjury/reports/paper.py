"""One of a run's tables, laid out for a paper."""

import math
from collections.abc import Sequence

from advjury.errors import require, unknown
from advjury.evaluation.adaptive import targets
from advjury.evaluation.results import Row, counted, fitted_here, is_adaptive, mean_known, percent
from advjury.evaluation.tables import ScoreTable
from advjury.reports.blocks import Cell, Line, Table
from advjury.reports.run import Run
from advjury.reports.sections.accuracy import accuracy_table

METRICS = {"auroc": "AUROC", "fpr95": "FPR95", "caught": "Attacks caught at the threshold"}


def paper_table(
    run: Run,
    name: str,
    metric: str = "auroc",
    detectors: Sequence[str] = (),
    intervals: bool = False,
) -> Table:
    """A suite's groups down and its detectors across, with each row's best marked; or `accuracy`."""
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
        """An attack that is aimed at another detector says nothing of this one."""
        spared = is_adaptive(table) and detector not in targets(table)
        return None if spared else run.row(table, detector)

    names = detectors or [n for n in tables[0].detectors if any(judged(t, n) for t in tables)]
    grid = [[judged(table, detector) for detector in names] for table in tables]
    rates = [[row[metric] if row else math.nan for row in line] for line in grid]
    rows: list[Line] = []
    for table, line, own in zip(tables, grid, rates, strict=True):
        cells = [
            _noted(c, row, intervals) for c, row in zip(_cells(own, metric), line, strict=True)
        ]
        positives = run.row(table, names[0])["positives"]
        budget = table.budget.partition(";")[0] if table.arms[0]["norm"] else ""
        rows.append([table.group, budget, Cell(f"{positives:,}"), *cells])
    if len(tables) > 1 and not any(map(is_adaptive, tables)):
        rows.append(
            ["Mean", "", Cell(""), *_cells(list(map(mean_known, zip(*rates, strict=True))), metric)]
        )
    caption = f"On {counted(max(map(len, tables)), 'image')}. The best of each row is in bold."
    caption += " In brackets is a 95% bootstrap interval." * intervals
    if any(row and fitted_here(row) for line in grid for row in line):
        caption += " * Fitted on this group's attacks, or on some of them."
    caption += " The attacks know the detector." * any(map(is_adaptive, tables))
    options = (part for table in tables for part in table.budget.split("; ")[2:])
    caption += "".join(f" Attacks: {part}." for part in dict.fromkeys(options))
    header = ["Group", "Budget", "Positives", *names]
    return Table(name, f"{METRICS[metric]} in percent, under {name}", caption, header, rows)


def _cells(rates: Sequence[float], metric: str) -> list[Cell]:
    """All that read the same as the best are marked."""
    known = [rate for rate in rates if not math.isnan(rate)]
    best = known and percent((min if metric == "fpr95" else max)(known))
    return [Cell(percent(rate), best=percent(rate) == best) for rate in rates]


def _noted(cell: Cell, row: Row | None, intervals: bool) -> Cell:
    if row is None or not row["positives"]:
        return cell
    note = f"{percent(row['auroc_low'])}–{percent(row['auroc_high'])}" if intervals else ""
    return cell._replace(text=cell.text + "*" * fitted_here(row), note=note)
