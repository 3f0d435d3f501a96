"""This module makes the rows of `results.csv`, and summarises them."""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from statistics import fmean, stdev
from typing import NamedTuple

from advjury.evaluation.adaptive import Row, targets
from advjury.evaluation.at_threshold import operation
from advjury.evaluation.metrics import Classes, auroc_interval, detection
from advjury.tables import FeatureTable, ScoreTable


def classes(table: ScoreTable, detector: str) -> Classes:
    """Return the negatives' and positives' scores that a detector's metrics compare."""
    return Classes.of(table.values[detector], table.fooled, table.counted)


def is_adaptive(table: FeatureTable) -> bool:
    """Return whether any attack of the group knows a detector."""
    return any(arm.get("against") for arm in table.arms)


def result_rows(table: ScoreTable, earlier: Sequence[Row] = ()) -> list[Row]:
    """Return a row of `results.csv` for each detector. Rates are fractions.

    The bootstrap is the slow part, so an `earlier` row with the same AUROC lends its interval.
    """
    rows, attacked = list[Row](), targets(table)
    for place, (detector, about) in enumerate(table.detectors.items()):
        scores = classes(table, detector)
        metrics = detection(*scores.flat)
        auroc = metrics.auroc
        if place < len(earlier) and float(earlier[place]["auroc"]) == round(auroc, 6):
            low, high = float(earlier[place]["auroc_low"]), float(earlier[place]["auroc_high"])
        else:
            low, high = auroc_interval(*scores)
        rates = {"auroc": auroc, "auroc_low": low, "auroc_high": high, "fpr95": metrics.fpr95}
        budget, counts = table.budget, operation(table, detector)
        if is_adaptive(table):
            aim = "adaptive" if detector in attacked else "adaptive against other detectors"
            budget = f"{aim}; {budget}"
        rows.append(
            {"suite": table.suite, "cell": table.group, "detector": detector}
            | {name: round(rate, 6) for name, rate in rates.items()}
            | {"positives": metrics.positives, "negatives": metrics.negatives}
            | {"budget": budget, "fitted_on": about["fitted_on"]}
            | {"caught": round(counts.share_caught, 6) if counts else math.nan}
        )
    return rows


def attack_rows(table: ScoreTable) -> list[Row]:
    """Return each attack's success on correctly classified images, and its stalled failures."""
    fooled, stalled = table.fooled[table.correct], table.stalled[table.correct]
    return [
        {
            "attack": arm["name"],
            "success": float(fooled[:, index].double().mean()),
            "stalled": int((stalled & ~fooled)[:, index].sum()),
        }
        for index, arm in enumerate(table.arms)
    ]


class Summary(NamedTuple):
    """This sums up one detector over a suite. Groups without positives are left out of the means."""

    detector: str
    cells: list[Row]
    auroc: float
    worst: float
    fpr95: float
    best_member: str
    """For an aggregate or fusion, this text gives its best member's name and mean AUROC."""
    caught: float


def summarise(tables: Sequence[ScoreTable], rows: Iterable[Row]) -> list[Summary]:
    """Return a summary for each detector, over these `tables` of one suite."""
    groups = {(table.suite, table.group) for table in tables}
    rows = [row for row in rows if (row["suite"], row["cell"]) in groups]
    cells = {name: [row for row in rows if row["detector"] == name] for name in tables[0].detectors}
    aurocs = {name: mean_known(row["auroc"] for row in cells[name]) for name in cells}
    summaries = []
    for name, about in tables[0].detectors.items():
        best = max(about.get("members", ()), key=aurocs.__getitem__, default=None)
        member = "" if best is None else f"{best} {percent(aurocs[best])}"
        worst = lowest["auroc"] if (lowest := worst_row(cells[name])) else math.nan
        fpr95, caught = (mean_known(row[key] for row in cells[name]) for key in ("fpr95", "caught"))
        summaries.append(Summary(name, cells[name], aurocs[name], worst, fpr95, member, caught))
    return summaries


def mean_known(rates: Iterable[float]) -> float:
    """Return the mean of the rates that are not NaN, or NaN if there are none."""
    return fmean([rate for rate in rates if not math.isnan(rate)] or [math.nan])


def spread_known(rates: Iterable[float], varied: bool = False) -> float:
    """Return the sample standard deviation of one rate for each run, without those of NaN.

    Runs that repeat one imperfect rate are one measurement, and give NaN, unless their other
    figures have `varied`.
    """
    known = [rate for rate in rates if not math.isnan(rate)]
    if len(known) < 2:
        return math.nan
    return stdev(known) if varied or len(set(known)) > 1 or known[0] in (0, 1) else math.nan


def vary(rows: Sequence[Row], keys: Sequence[str] = ("auroc", "fpr95", "positives")) -> bool:
    """Return whether these `rows`, one from each run, differ in a figure that is not NaN."""
    return any(len({row[key] for row in rows if not math.isnan(row[key])}) > 1 for key in keys)


def worst_row(rows: Iterable[Row]) -> Row | None:
    """Return the row with the lowest AUROC, or None if no row has positives."""
    return min((row for row in rows if row["positives"]), key=itemgetter("auroc"), default=None)


def percent(rate: float) -> str:
    """Format a fraction in percent, or NaN as a dash."""
    return "–" if math.isnan(rate) else f"{100 * rate:.1f}"


def counted(number: int, noun: str) -> str:
    """Format a number with its noun, as in `1 group` and `24 groups`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
