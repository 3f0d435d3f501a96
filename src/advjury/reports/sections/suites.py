"""A suite's section of the report, over its non-adaptive groups."""

from collections.abc import Sequence

from advjury.evaluation.results import Summary, attack_rows, counted, percent, summarise, worst_row
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table, auroc_cell, result_cell
from advjury.reports.charts import Chart, Figure, Series, auroc_axis, point_axis
from advjury.reports.run import Run
from advjury.reports.sections.groups import group_section, norm_name
from advjury.reports.sections.members import member_sections
from advjury.tables import ScoreTable

STARRED = "The ranges are 95% intervals. * Fitted on this group's attacks, or some of them."


def suite_section(run: Run, tables: Sequence[ScoreTable], first: bool) -> Section:
    """The `first` suite unfolds the group in which the guard's detector does worst."""
    lines = summarise(tables, run.rows)
    blocks: list[Block] = [Note(_protocol(run, tables[0])), _heat_map(run, tables, lines)]
    blocks += [_summary(run, lines), *_against_budget(run, tables), *member_sections(run, tables)]
    own = next((line for line in lines if line.detector == run.chosen), lines[0])
    worst = worst_row(own.cells) if first else None
    groups = [group_section(run, t, row is worst) for t, row in zip(tables, own.cells, strict=True)]
    if stalled := [t.group for t in tables if any(arm["stalled"] for arm in attack_rows(t))]:
        doubt = "Some attacks met zero or non-finite gradients, which is not robustness, in"
        blocks.append(Note(f"{doubt} {', '.join(stalled)}.", "alarm"))
    blocks.append(Section("groups", "Group by group", groups, open=first or len(groups) <= 8))
    note = f"non-adaptive attacks, {counted(len(tables), 'group')}"
    return Section(tables[0].suite, f"Suite {tables[0].suite}", blocks, note)


def _protocol(run: Run, table: ScoreTable) -> str:
    text = "All attacks of a group hit each image, and each that succeeds must be caught."
    if table.protocol == "dss":
        text = (
            "One attack at a time. The negatives are clean images and noisy copies, and heads are "
            "cross-validated by source image."
        )
    for name, suite in run.about["settings"]["suites"].items():
        if table.suite == f"{name}-unseen" and suite["leave_families_out"]:
            text += " For each group, heads were fitted again without its families of attacks."
        if table.suite == f"{name}-from-{suite['transfer_from']}":
            text += f" All heads were fitted on {suite['transfer_from']}."
    kept = "kept" if table.keep_misclassified else "dropped"
    return f"{text} Misclassified natural images are {kept}."


def _heat_map(run: Run, tables: Sequence[ScoreTable], lines: Sequence[Summary]) -> Table:
    rows: list[Line] = []
    for table, *own in zip(tables, *(line.cells for line in lines), strict=True):
        counts = Cell(f"{own[0]['positives']:,}", f"{own[0]['negatives']:,}")
        rows.append([table.group, counts, *(result_cell(row, run.fitted_here(row)) for row in own)])
    if len(tables) > 1:
        rows.append(["mean", Cell(""), *(auroc_cell(line.auroc) for line in lines)])
    header: Line = ["Group", Cell("positives", "negatives")]
    header += [
        Cell(line.detector, "guard" if line.detector == run.chosen else "") for line in lines
    ]
    return Table("heat-map", "AUROC by group and detector", STARRED, header, rows, "heat-map")


def _summary(run: Run, lines: Sequence[Summary]) -> Table:
    rows: list[Line] = []
    for line in sorted(lines, key=lambda line: -line.auroc):
        worst, seconds = worst_row(line.cells), run.about["costs"].get(line.detector)
        cells = [auroc_cell(line.auroc), auroc_cell(line.worst), worst["cell"] if worst else ""]
        cost = Cell("" if seconds is None else f"{1000 * seconds:.2f}")
        rows.append(
            [
                line.detector,
                Cell(percent(line.caught)),
                *cells,
                Cell(percent(line.fpr95)),
                cost,
                line.best_member,
            ]
        )
    header = [
        "Detector",
        "Mean caught",
        "Mean AUROC",
        "Worst",
        "in group",
        "Mean FPR95",
        "ms per image",
    ]
    caption = (
        "Caught: the share of positives above the threshold that a guard with this detector has. "
        "Groups without positives are left out of the means."
    )
    return Table("summary", "Detectors, best first", caption, [*header, "Best member"], rows)


def _against_budget(run: Run, tables: Sequence[ScoreTable]) -> list[Figure]:
    charts = []
    for (norm, attacks), own in _ladders(tables).items():
        radii = sorted({_radius(table) for table in own})
        series = []
        for name in tables[0].detectors:
            rungs = ([run.row(t, name) for t in own if _radius(t) == eps] for eps in radii)
            points = [(worst_row(rung) or rung[0])["auroc"] for rung in rungs]
            series.append(Series(name, radii, points, run.pens[name]))
        if len(radii) > 1:
            x = point_axis(f"{norm_name(norm)} budget", radii, norm == "inf")
            title = f"{norm_name(norm)} {attacks}".strip()
            charts.append(Chart(title, x, auroc_axis(series), series, (0.5, 0.5)))
    return [Figure("budget", "AUROC against the budget", "", charts)] if charts else []


def _ladders(tables: Sequence[ScoreTable]) -> dict[tuple[str, str], list[ScoreTable]]:
    """Groups with a budget, by norm; and by their attacks too, where several share a budget."""
    by_norm: dict[str, list[ScoreTable]] = {}
    for table in tables:
        norms = {arm["norm"] for arm in table.arms}
        if len(norms) == 1 and all(arm["norm"] and arm["eps"] is not None for arm in table.arms):
            by_norm.setdefault(norms.pop(), []).append(table)
    ladders: dict[tuple[str, str], list[ScoreTable]] = {}
    for norm, own in by_norm.items():
        shared = len(set(map(_radius, own))) < len(own)
        for table in own:
            attacks = ", ".join(dict.fromkeys(arm["attack"] for arm in table.arms))
            ladders.setdefault((norm, attacks if shared else ""), []).append(table)
    return ladders


def _radius(table: ScoreTable) -> float:
    return max(arm["eps"] for arm in table.arms)
