"""The rows of `results.csv`."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from advjury.evaluation.adaptive import targets
from advjury.evaluation.metrics import Classes, auroc_interval, detection
from advjury.evaluation.operating import operation
from advjury.tables import FeatureTable, ScoreTable

Row = dict[str, Any]


def classes(table: ScoreTable, detector: str) -> Classes:
    """The scores that the metrics compare."""
    return Classes.of(
        table.values[detector], table.fooled, table.correct | table.keep_misclassified
    )


def is_adaptive(table: FeatureTable) -> bool:
    """Whether any attack of the group knows a detector."""
    return any(arm.get("against") for arm in table.arms)


def result_rows(table: ScoreTable, earlier: Sequence[Row] = ()) -> list[Row]:
    """One row for each detector. Rates are fractions.

    The bootstrap is the slow part, so an `earlier` row with the same AUROC lends its interval.
    """
    rows, attacked = list[Row](), targets(table)
    for place, (detector, about) in enumerate(table.detectors.items()):
        scores = classes(table, detector)
        found = detection(*scores.flat)
        if place < len(earlier) and float(earlier[place]["auroc"]) == round(found.auroc, 6):
            low, high = float(earlier[place]["auroc_low"]), float(earlier[place]["auroc_high"])
        else:
            low, high = auroc_interval(*scores)
        rates = {"auroc": found.auroc, "auroc_low": low, "auroc_high": high, "fpr95": found.fpr95}
        budget, counts = table.budget, operation(table, detector)
        if is_adaptive(table):
            aim = "adaptive" if detector in attacked else "adaptive against other detectors"
            budget = f"{aim}; {budget}"
        rows.append(
            {"suite": table.suite, "cell": table.group, "detector": detector}
            | {name: round(rate, 6) for name, rate in rates.items()}
            | {"positives": found.positives, "negatives": found.negatives}
            | {"budget": budget, "fitted_on": about["fitted_on"]}
            | {"caught": round(counts.share_caught, 6) if counts else math.nan}
        )
    return rows


def attack_rows(table: ScoreTable) -> list[Row]:
    """Each attack's success on correctly classified images, and its failures that prove nothing."""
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
    """One detector over a suite's groups. Groups without positives are left out of the means."""

    detector: str
    cells: list[Row]
    auroc: float
    worst: float
    fpr95: float
    best_member: str
    """Of an aggregate or fusion: its name and mean AUROC, as text."""
    caught: float


def summarise(tables: Sequence[ScoreTable], rows: Iterable[Row]) -> list[Summary]:
    """A line for each detector, over these `tables` of one suite."""
    groups = {(table.suite, table.group) for table in tables}
    own = [row for row in rows if (row["suite"], row["cell"]) in groups]
    cells = {name: [row for row in own if row["detector"] == name] for name in tables[0].detectors}

    def known(name: str, metric: str) -> list[float]:
        return [row[metric] for row in cells[name] if not math.isnan(row[metric])] or [math.nan]

    means = {name: fmean(known(name, "auroc")) for name in cells}
    lines = []
    for name, about in tables[0].detectors.items():
        best = max(about.get("members", ()), key=means.__getitem__, default=None)
        member = "" if best is None else f"{best} {percent(means[best])}"
        worst, fpr95 = min(known(name, "auroc")), fmean(known(name, "fpr95"))
        caught = fmean(known(name, "caught"))
        lines.append(Summary(name, cells[name], means[name], worst, fpr95, member, caught))
    return lines


def by_suite(tables: Iterable[ScoreTable]) -> dict[str, list[ScoreTable]]:
    """The non-adaptive tables of each suite, in their order. Adaptive ones join no mean."""
    suites: dict[str, list[ScoreTable]] = {}
    for table in tables:
        if not is_adaptive(table):
            suites.setdefault(table.suite, []).append(table)
    return suites


def mean_known(rates: Iterable[float]) -> float:
    """The mean of those that are not NaN, or NaN if there are none."""
    return fmean([rate for rate in rates if not math.isnan(rate)] or [math.nan])


def worst_row(rows: Iterable[Row]) -> Row | None:
    """The one with the lowest AUROC, if any has positives."""
    return min((row for row in rows if row["positives"]), key=lambda r: r["auroc"], default=None)


def percent(rate: float) -> str:
    """A fraction in percent, or a dash where there is none."""
    return "–" if math.isnan(rate) else f"{100 * rate:.1f}"


def counted(number: int, noun: str) -> str:
    """`1 group`, `24 groups`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
