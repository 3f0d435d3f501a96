"""The spread of an experiment's results over its repeats: `spread.csv` and its printed form."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev

from rich.console import Console

from advjury.evaluation.adaptive import targets
from advjury.evaluation.results import Row, counted, mean_known, percent
from advjury.reports.blocks import Cell, Line, Table
from advjury.reports.run import Run
from advjury.reports.terminal import MOST_COLUMNS, print_table


def spread_rows(runs: Mapping[str, Sequence[Row]]) -> list[Row]:
    """A row for each suite, group and detector, from each named run's rows of `results.csv`."""
    cells: dict[tuple[str, str, str], dict[str, Row]] = {}
    for run, rows in runs.items():
        for row in rows:
            cells.setdefault((row["suite"], row["cell"], row["detector"]), {})[run] = row

    spread = []
    for (suite, cell, detector), own in cells.items():
        row = {"suite": suite, "cell": cell, "detector": detector}
        row["runs"] = len(_known(r["auroc"] for r in own.values()))
        for metric in ("auroc", "fpr95"):
            mean, std = _moments(r[metric] for r in own.values())
            row |= {f"{metric}_mean": round(mean, 6), f"{metric}_std": round(std, 6)}
        for count in ("positives", "negatives"):
            row[f"{count}_mean"] = round(fmean(r[count] for r in own.values()), 1)
        for text in ("budget", "fitted_on"):
            row[text] = " | ".join(dict.fromkeys(r[text] for r in own.values()))
        row |= {f"auroc {run}": own[run]["auroc"] if run in own else math.nan for run in runs}
        spread.append(row)
    return spread


def print_spread(console: Console, spread: Sequence[Row], runs: Mapping[str, Run]) -> None:
    """For each suite: every group's spread, and then each run's mean over the groups."""
    attacked = {(t.suite, t.group): targets(t) for run in runs.values() for t in run.adaptive}
    for suite in dict.fromkeys(row["suite"] for row in spread):
        rows = [  # an attack that is aimed at another detector says nothing of this one
            row
            for row in spread
            if row["suite"] == suite
            and row["detector"] in attacked.get((suite, row["cell"]), [row["detector"]])
        ]
        detectors = list(dict.fromkeys(row["detector"] for row in rows))
        groups: dict[str, dict[str, str]] = {}
        for row in rows:
            header = row["cell"] + (", adaptive" if (suite, row["cell"]) in attacked else "")
            cell = _plus_minus(row["auroc_mean"], row["auroc_std"])
            groups.setdefault(header, {})[row["detector"]] = cell
        title = f"AUROC in percent, mean ± standard deviation of {counted(len(runs), 'run')}"
        _print_columns(console, f"{suite}: {title}", detectors, groups)

        rows = [row for row in rows if (suite, row["cell"]) not in attacked]
        if not rows:
            continue
        means: dict[str, dict[str, str]] = {name: {} for name in ("all runs", *runs)}
        for detector in detectors:
            own = [row for row in rows if row["detector"] == detector]
            each = {run: mean_known(row[f"auroc {run}"] for row in own) for run in runs}
            means["all runs"][detector] = _plus_minus(*_moments(each.values()))
            for run, mean in each.items():
                means[run][detector] = percent(mean)
        count = counted(len({row["cell"] for row in rows}), "non-adaptive group")
        _print_columns(console, f"{suite}: mean over {count}", detectors, means)


def _print_columns(
    console: Console, title: str, detectors: Sequence[str], columns: Mapping[str, Mapping[str, str]]
) -> None:
    headers = list(columns)
    for start in range(0, len(headers), MOST_COLUMNS):
        shown = headers[start : start + MOST_COLUMNS]
        rows: list[Line] = [
            [name, *(Cell(columns[header].get(name, "")) for header in shown)] for name in detectors
        ]
        print_table(
            console, Table("spread", "" if start else title, "", ["detector", *shown], rows)
        )


def _known(values: Iterable[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


def _moments(values: Iterable[float]) -> tuple[float, float]:
    """The mean and the sample standard deviation, without the NaNs of groups with no positives."""
    known = _known(values)
    return mean_known(known), stdev(known) if len(known) > 1 else math.nan


def _plus_minus(mean: float, std: float) -> str:
    return percent(mean) if math.isnan(std) else f"{percent(mean)} ± {percent(std)}"
