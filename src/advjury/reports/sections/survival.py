"""The report's section on adaptive attacks."""

import math
from collections.abc import Sequence

from advjury.evaluation.adaptive import ATTACKS, VERY_LARGE
from advjury.evaluation.results import Row, percent
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table, auroc_cell
from advjury.reports.charts import BOLD, Chart, Figure, Series, pen, point_axis, rate_axis
from advjury.reports.run import Run
from advjury.reports.sections.groups import group_section, norm_name
from advjury.reports.sections.operation import EVADED, shortness

_LISTED = 3
_PENS = {"ordinary": pen(0), "paper": pen(4), "stronger": pen(1)}
_PENS["all"] = BOLD._replace(width=1.5, dashes=(4, 3))  # it often lies on another line


def survival(run: Run) -> list[Section]:
    """The checks, and each suite's adaptive figures beside its non-adaptive ones."""
    if not run.adaptive:
        return []
    lead = (
        "These attacks know the detector. An image counts as misclassified and accepted if any "
        "attack of the column fools the classifier with a score at or below the detector's "
        "threshold. None of these groups enters a suite's means."
    )
    blocks: list[Block] = [Note(f"{lead} {shortness(run)}".strip())]
    blocks += [Note(failure, "alarm") for failure in failures(run)]
    suites = list(dict.fromkeys(table.suite for table in run.adaptive))
    for suite in suites:
        rows = [row for row in run.adaptive_rows if row["suite"] == suite]
        own: list[Block] = [_side_by_side(rows), *_against_budget(rows)] if rows else []
        own += [group_section(run, table) for table in run.adaptive if table.suite == suite]
        blocks.append(Section(suite, f"Suite {suite}", own, open=suite == suites[0]))
    blocks.append(_checks(run))
    return [Section("adaptive", "Adaptive attacks", blocks)]


def failures(run: Run) -> list[str]:
    """A sentence for each kind of check that failed."""
    failed: dict[str, list[str]] = {}
    for check in (check for check in run.checks if not check.passed):
        failed.setdefault(check.name, []).append(
            f"{check.detector} in {check.suite} ({check.found})"
        )
    sentences = []
    for name, cases in failed.items():
        more = f"; and {len(cases) - _LISTED} more" if cases[_LISTED:] else ""
        doubt = "The attack is too weak there, so the detector looks better than it is."
        sentences.append(f"Check failed: “{name}”, for {'; '.join(cases[:_LISTED])}{more}. {doubt}")
    return sentences


def outcomes(run: Run, detector: str, kind: str) -> list[Row]:
    """Its rows under one kind of `ATTACKS`, in each group that is aimed at it."""
    return [r for r in run.adaptive_rows if r["detector"] == detector and r["attacks"] == kind]


def headline(cases: Sequence[Row]) -> Row:
    """The worst of them; a budget that erases the image counts only if there is no other."""
    real = [r for r in cases if not (r["norm"] == "inf" and r["eps"] >= VERY_LARGE)]
    return max(real or cases, key=lambda row: (row["evaded"], -row["auroc"]))


def evaded_cell(row: Row, note: str = "") -> Cell:
    """The redder, the more images get through."""
    return Cell(f"{percent(row['evaded'])}%", note, -row["evaded"])


def paired(rows: Sequence[Row]) -> tuple[list[str], dict[tuple[str, str], dict[str, Row]]]:
    """The kinds of attack in one suite's rows; and the rows by detector and group, then by kind."""
    detectors = list(dict.fromkeys(row["detector"] for row in rows))
    lines: dict[tuple[str, str], dict[str, Row]] = {}
    for row in sorted(rows, key=lambda row: detectors.index(row["detector"])):
        lines.setdefault((row["detector"], row["cell"]), {})[row["attacks"]] = row
    kinds = [kind for kind in ATTACKS if any(kind in line for line in lines.values())]
    if len(kinds) == 2 and all(_same(*line.values()) for line in lines.values()):
        kinds.remove("all")
    return kinds, lines


def _same(row: Row, *others: Row) -> bool:
    return bool(others) and all(o | {"attacks": row["attacks"]} == row for o in others)


def _side_by_side(rows: Sequence[Row]) -> Table:
    kinds, lines = paired(rows)
    header: Line = ["Detector", "Group"]
    header += [Cell(name, ATTACKS[kind]) for name in ("Got through", "AUROC") for kind in kinds]
    body = []
    for (detector, group), line in lines.items():
        found = [line.get(kind) for kind in kinds]
        cells: Line = [detector, group]
        cells += [evaded_cell(row) if row else Cell("") for row in found]
        cells += [auroc_cell(r["auroc"], f"n = {r['positives']}") if r else Cell("") for r in found]
        body.append([*cells, Cell(f"{line['all']['images']:,}")])
    caption = f"Got through: the share of images that are {EVADED}. n counts the positives."
    return Table("side-by-side", "Adaptive beside non-adaptive", caption, [*header, "Images"], body)


def _against_budget(rows: Sequence[Row]) -> list[Figure]:
    panels: dict[tuple[str, str], list[Row]] = {}
    for row in (row for row in rows if row["norm"] and math.isfinite(row["eps"] or math.nan)):
        panels.setdefault((row["detector"], row["norm"]), []).append(row)
    panels = {key: own for key, own in panels.items() if len({row["eps"] for row in own}) > 1}
    figures, kinds = [], paired(rows)[0]
    for metric, name, worst in (("evaded", EVADED.capitalize(), max), ("auroc", "AUROC", min)):
        charts = []
        for (detector, norm), own in panels.items():
            series: list[Series] = []
            for kind in kinds:
                points: dict[float, list[float]] = {}
                for row in (r for r in own if r["attacks"] == kind and not math.isnan(r[metric])):
                    points.setdefault(row["eps"], []).append(row[metric])
                if radii := sorted(points):
                    values = [worst(points[eps]) for eps in radii]
                    series.append(Series(ATTACKS[kind], radii, values, _PENS[kind]))
            x = point_axis(f"{norm_name(norm)} budget", (r["eps"] for r in own), norm == "inf")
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
    rows: list[Line] = [
        [
            c.detector,
            c.suite,
            c.name,
            Cell("passed") if c.passed else Cell("FAILED", "", -1),
            c.found,
        ]
        for c in sorted(run.checks, key=lambda check: check.passed)
    ]
    header = ("Detector", "Suite", "Check", "Result", "Closest case")
    caption = "A failed check means that the attack is too weak, not that the detector is strong."
    table = Table("checks", "", caption, header, rows)
    failed = sum(not check.passed for check in run.checks)
    tally = f"{len(rows) - failed} of {len(rows)} passed"
    return Section(
        "checks",
        "Checks that the attacks work",
        [table],
        tally,
        open=bool(failed) or len(rows) <= 12,
    )
