"""This section shows a suite's non-adaptive groups."""

from collections.abc import Sequence

from advjury.evaluation.results import Summary, attack_rows, counted, percent, summarise, worst_row
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table, auroc_cell, result_cell
from advjury.reports.charts import Chart, Figure, Series, auroc_axis, point_axis
from advjury.reports.run import Run, grouped
from advjury.reports.sections.groups import group_section, norm_name
from advjury.reports.sections.members import member_sections
from advjury.tables import ScoreTable

STARRED = "The ranges are 95% intervals. * Fitted on this group's attacks, or some of them."


def suite_section(run: Run, tables: Sequence[ScoreTable], first: bool) -> Section:
    """Return a suite's section. The `first` one unfolds the group where the guard does worst."""
    summaries = summarise(tables, run.rows)
    blocks: list[Block] = [Note(_protocol(run, tables[0])), _heat_map(run, tables, summaries)]
    blocks.append(_summary(run, summaries))
    blocks += [*_against_budget(run, tables), *member_sections(run, tables)]
    shown = run.chosen if run.chosen in tables[0].detectors else summaries[0].detector
    worst = worst_row(run.row(table, shown) for table in tables) if first else None
    groups = [group_section(run, table, run.row(table, shown) is worst) for table in tables]
    if stalled := [table.group for table in tables if _stalled(table)]:
        doubt = "Some attacks met zero or non-finite gradients, which is not robustness, in"
        blocks.append(Note(f"{doubt} {', '.join(stalled)}.", "alarm"))
    blocks.append(Section("groups", "Group by group", groups, open=first or len(groups) <= 8))
    note = f"non-adaptive attacks, {counted(len(tables), 'group')}"
    return Section(tables[0].suite, f"Suite {tables[0].suite}", blocks, note)


def _stalled(table: ScoreTable) -> bool:
    return any(arm["stalled"] for arm in attack_rows(table))


def _protocol(run: Run, table: ScoreTable) -> str:
    text = "All attacks of a group hit each image, and each that succeeds must be caught."
    if table.protocol == "dss":
        text = (
            "One attack at a time. The negatives are clean images and noisy copies, and heads are "
            "cross-validated by source image."
        )
    if table.suite not in run.about["settings"]["suites"]:
        if source := run.suite_settings(table.suite)["transfer_from"]:
            text += f" All heads were fitted on {source}."
        else:
            text += " For each group, heads were fitted again without its families of attacks."
    kept = "kept" if table.keep_misclassified else "dropped"
    return f"{text} Misclassified natural images are {kept}."


def _heat_map(run: Run, tables: Sequence[ScoreTable], summaries: Sequence[Summary]) -> Table:
    rows: list[Line] = []
    for table, *results in zip(tables, *(summary.cells for summary in summaries), strict=True):
        counts = Cell(f"{results[0]['positives']:,}", f"{results[0]['negatives']:,}")
        cells = (result_cell(row, run.fitted_here(row)) for row in results)
        rows.append([table.group, counts, *cells])
    if len(tables) > 1:
        rows.append(["mean", Cell(""), *(auroc_cell(summary.auroc) for summary in summaries)])
    header: Line = ["Group", Cell("positives", "negatives")]
    header += [Cell(name, "guard" if name == run.chosen else "") for name in tables[0].detectors]
    return Table("heat-map", "AUROC by group and detector", STARRED, header, rows, "heat-map")


def cost_cell(run: Run, detector: str) -> Cell:
    """Return a cell with a detector's milliseconds per image, if they were measured."""
    seconds = run.about["costs"].get(detector)
    return Cell("" if seconds is None else f"{1000 * seconds:.2f}")


def _summary(run: Run, summaries: Sequence[Summary]) -> Table:
    rows: list[Line] = []
    for summary in sorted(summaries, key=lambda summary: -summary.auroc):
        worst = worst_row(summary.cells)
        row: Line = [summary.detector, Cell(percent(summary.caught)), auroc_cell(summary.auroc)]
        row += [auroc_cell(summary.worst), worst["cell"] if worst else ""]
        row += [Cell(percent(summary.fpr95)), cost_cell(run, summary.detector), summary.best_member]
        rows.append(row)
    header = ["Detector", "Mean caught", "Mean AUROC", "Worst", "in group"]
    header += ["Mean FPR95", "ms per image", "Best member"]
    caption = (
        "Caught: the share of positives above the threshold that a guard with this detector has. "
        "Groups without positives are left out of the means."
    )
    return Table("summary", "Detectors, best first", caption, header, rows)


def _against_budget(run: Run, tables: Sequence[ScoreTable]) -> list[Figure]:
    charts = []
    for (norm, attacks), ladder in _ladders(tables).items():
        by_radius = grouped(sorted(ladder, key=_radius), _radius)
        radii = list(by_radius)
        series = []
        for name in tables[0].detectors:
            rungs = ([run.row(table, name) for table in rung] for rung in by_radius.values())
            points = [(worst_row(rung) or rung[0])["auroc"] for rung in rungs]
            series.append(Series(name, radii, points, run.pens[name]))
        if len(radii) > 1:
            x = point_axis(f"{norm_name(norm)} budget", radii, norm == "inf")
            title = f"{norm_name(norm)} {attacks}".strip()
            charts.append(Chart(title, x, auroc_axis(series), series, (0.5, 0.5)))
    return [Figure("budget", "AUROC against the budget", "", charts)] if charts else []


def _ladders(tables: Sequence[ScoreTable]) -> dict[tuple[str, str], list[ScoreTable]]:
    """Return the groups with a budget by norm, and by their attacks too where budgets repeat."""
    by_norm: dict[str, list[ScoreTable]] = {}
    for table in tables:
        norms = {arm["norm"] for arm in table.arms}
        if len(norms) == 1 and all(arm["norm"] and arm["eps"] is not None for arm in table.arms):
            by_norm.setdefault(norms.pop(), []).append(table)
    ladders: dict[tuple[str, str], list[ScoreTable]] = {}
    for norm, groups in by_norm.items():
        shared = len(set(map(_radius, groups))) < len(groups)
        for table in groups:
            attacks = ", ".join(dict.fromkeys(arm["attack"] for arm in table.arms))
            ladders.setdefault((norm, attacks if shared else ""), []).append(table)
    return ladders


def _radius(table: ScoreTable) -> float:
    return max(arm["eps"] for arm in table.arms)
