"""This section shows the adaptive attacks."""

from collections.abc import Sequence
from math import isfinite, isnan, nan

from advjury.evaluation.adaptive import ATTACKS, VERY_LARGE
from advjury.evaluation.results import Row, percent
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table, auroc_cell, count_cell
from advjury.reports.charts import BOLD, Chart, Figure, Series, pen, point_axis, rate_axis
from advjury.reports.run import Run, grouped
from advjury.reports.sections.groups import group_section, norm_name
from advjury.reports.sections.threshold import EVADED, shortness

_LISTED = 3
_PENS = {"ordinary": pen(0), "paper": pen(4), "singly": pen(2), "stronger": pen(1)}
_PENS["all"] = BOLD._replace(width=1.5, dashes=(4, 3))  # it often lies on another line


def survival(run: Run) -> list[Section]:
    """Return the checks, and each suite's adaptive figures beside its non-adaptive ones."""
    if not run.adaptive:
        return []
    lead = (
        "These attacks know the detector. An image counts as misclassified and accepted if any "
        "attack of the column fools the classifier with a score at or below the detector's "
        "threshold. None of these groups enters a suite's means."
    )
    blocks: list[Block] = [Note(f"{lead} {shortness(run)}".strip())]
    blocks += [Note(failure, "alarm") for failure in failures(run)]
    for suite, tables in grouped(run.adaptive, lambda table: table.suite).items():
        rows = [row for row in run.adaptive_rows if row["suite"] == suite]
        parts: list[Block] = [_side_by_side(rows), *_against_budget(rows)] if rows else []
        parts += [group_section(run, table) for table in tables]
        blocks.append(Section(suite, f"Suite {suite}", parts, open=suite == run.adaptive[0].suite))
    blocks.append(_checks(run))
    return [Section("adaptive", "Adaptive attacks", blocks)]


def failures(run: Run) -> list[str]:
    """Return a sentence for each kind of check that failed."""
    sentences = []
    for name, checks in grouped(run.failed_checks, lambda check: check.name).items():
        cases = [f"{check.detector} in {check.suite} ({check.found})" for check in checks]
        more = f"; and {len(cases) - _LISTED} more" if cases[_LISTED:] else ""
        doubt = "The attack is too weak there, so the detector looks better than it is."
        sentences.append(f"Check failed: “{name}”, for {'; '.join(cases[:_LISTED])}{more}. {doubt}")
    return sentences


def outcomes(run: Run, detector: str, kind: str) -> list[Row]:
    """Return a detector's rows under one kind of `ATTACKS`, in each group that is aimed at it."""
    return [
        row for row in run.adaptive_rows if (row["detector"], row["attacks"]) == (detector, kind)
    ]


def headline(cases: Sequence[Row]) -> Row:
    """Return the worst case. A budget that erases the image counts only if there is no other."""
    real = [row for row in cases if not (row["norm"] == "inf" and row["eps"] >= VERY_LARGE)]
    return max(real or cases, key=lambda row: (row["evaded"], -row["auroc"]))


def evaded_cell(row: Row, note: str = "") -> Cell:
    """Return a cell that is the redder, the more images get through."""
    return Cell(f"{percent(row['evaded'])}%", note, -row["evaded"])


def paired(rows: Sequence[Row]) -> tuple[list[str], dict[tuple[str, str], dict[str, Row]]]:
    """Return the kinds of attack in a suite's rows, and the rows by detector and group, then kind."""
    detectors = list(dict.fromkeys(row["detector"] for row in rows))
    results: dict[tuple[str, str], dict[str, Row]] = {}
    for row in sorted(rows, key=lambda row: detectors.index(row["detector"])):
        results.setdefault((row["detector"], row["cell"]), {})[row["attacks"]] = row
    kinds = [kind for kind in ATTACKS if any(kind in by_kind for by_kind in results.values())]
    if len(kinds) == 2 and all(_same(*by_kind.values()) for by_kind in results.values()):
        kinds.remove("all")
    return kinds, results


def _same(row: Row, *others: Row) -> bool:
    return bool(others) and all(other | {"attacks": row["attacks"]} == row for other in others)


def _side_by_side(rows: Sequence[Row]) -> Table:
    kinds, results = paired(rows)
    header: Line = ["Detector", "Group"]
    header += [Cell(name, ATTACKS[kind]) for name in ("Got through", "AUROC") for kind in kinds]
    body: list[Line] = []
    for labels, by_kind in results.items():
        evaded, aurocs = [], []
        for row in map(by_kind.get, kinds):
            evaded.append(evaded_cell(row) if row else Cell(""))
            aurocs.append(auroc_cell(row["auroc"], f"n = {row['positives']}") if row else Cell(""))
        body.append([*labels, *evaded, *aurocs, count_cell(by_kind["all"]["images"])])
    caption = f"Got through: the share of images that are {EVADED}. n counts the positives."
    return Table("side-by-side", "Adaptive beside non-adaptive", caption, [*header, "Images"], body)


def _against_budget(rows: Sequence[Row]) -> list[Figure]:
    bounded = (row for row in rows if row["norm"] and isfinite(row["eps"] or nan))
    panels = grouped(bounded, lambda row: (row["detector"], row["norm"]))
    panels = {key: panel for key, panel in panels.items() if len({row["eps"] for row in panel}) > 1}
    figures, kinds = [], paired(rows)[0]
    for metric, name, worst in (("evaded", EVADED.capitalize(), max), ("auroc", "AUROC", min)):
        charts = []
        for (detector, norm), panel in panels.items():
            series: list[Series] = []
            for kind in kinds:
                known = (row for row in panel if row["attacks"] == kind and not isnan(row[metric]))
                points = grouped(known, lambda row: row["eps"])
                if radii := sorted(points):
                    values = [worst(row[metric] for row in points[eps]) for eps in radii]
                    series.append(Series(ATTACKS[kind], radii, values, _PENS[kind]))
            budgets = (row["eps"] for row in panel)
            x = point_axis(f"{norm_name(norm)} budget", budgets, norm == "inf")
            chance = (0.5, 0.5) if metric == "auroc" else None
            charts.append(Chart(detector, x, rate_axis(f"{name}, %"), series, chance))
        figures.append(Figure(metric, f"{name} against the budget", "", charts))
    return figures if panels else []


def _checks(run: Run) -> Block:
    if not run.checks:
        return Note(
            "No check of these attacks was possible: that takes several budgets or step counts, "
            "or a query-based attack."
        )
    rows: list[Line] = []
    for check in sorted(run.checks, key=lambda check: check.passed):
        result = Cell("passed") if check.passed else Cell("FAILED", "", -1)
        rows.append([check.detector, check.suite, check.name, result, check.found])
    header = ("Detector", "Suite", "Check", "Result", "Closest case")
    caption = "A failed check means that the attack is too weak, not that the detector is strong."
    table = Table("checks", "", caption, header, rows)
    tally = f"{len(rows) - len(run.failed_checks)} of {len(rows)} passed"
    unfolded = bool(run.failed_checks) or len(rows) <= 12
    return Section("checks", "Checks that the attacks work", [table], tally, unfolded)
