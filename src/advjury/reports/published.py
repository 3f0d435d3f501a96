"""The report's section on a paper's study: published figures beside ours, and sweeps."""

from collections.abc import Mapping

from advjury.reports.adaptive import ATTACKS
from advjury.reports.blocks import Block, Cell, Note, Section, Table, auroc_cell, result_cell
from advjury.reports.charts import BOLD, Chart, Figure, Series, auroc_axis, pen, point_axis
from advjury.reports.results import Row, counted, mean_known
from advjury.reports.run import Run

_MOST_CURVES = 10
_NOT_RUN = Cell("–", "not run")


def study_section(run: Run) -> list[Section]:
    """Nothing for an experiment without a `study`."""
    study = run.about.get("study", {})
    blocks: list[Block] = []
    if study.get("differences"):
        blocks.append(Note(f"Differences from the published set-up: {study['differences']}"))
    for suite, sources in study.get("published", {}).items():
        for source, figures in sources.items():
            blocks.append(_beside(run, suite, source, figures))
    for quantity, values in study.get("sweeps", {}).items():
        blocks.append(_sweep(run, quantity, values))
    title = "Beside the published figures" if study.get("published") else "The study"
    return [Section("study", title, blocks)] if blocks else []


def _beside(run: Run, suite: str, source: str, figures: Mapping[str, Mapping[str, float]]) -> Table:
    groups = dict.fromkeys(group for own in figures.values() for group in own)
    header = [Cell(name, side) for name in figures for side in ("published", "ours")]
    rows = []
    for group in sorted(groups, key=lambda group: group == "mean"):
        cells: list[str | Cell] = [group]
        for name, own in figures.items():
            cells.append(Cell(f"{own[group]:g}") if group in own else Cell("–"))
            cells.append(_ours(run, suite, name, group))
        rows.append(cells)
    caption = (
        f"AUROC. Published: {source}. Ours: suite {suite}, with its 95% interval; "
        "* fitted on the group's attacks, or some of them."
    )
    return Table(f"{suite}-{source}", source, caption, ["Group", *header], rows)


def _ours(run: Run, suite: str, detector: str, group: str) -> Cell:
    tables = [t for t in run.suites.get(suite, ()) if detector in t.detectors]
    ordinary = {table.group: run.row(table, detector) for table in tables}
    # The published adaptive figures are those of AGREE's own attack, so that is preferred.
    adaptive: dict[str, Row] = {}
    for kind in ("all", "paper"):
        own = (r for r in run.adaptive_rows if (r["suite"], r["detector"]) == (suite, detector))
        adaptive |= {row["cell"]: row for row in own if row["attacks"] == kind}
    if group in ordinary:
        return result_cell(ordinary[group])
    if group in adaptive:
        return auroc_cell(adaptive[group]["auroc"], ATTACKS[adaptive[group]["attacks"]])
    if group != "mean" or not (rows := ordinary or adaptive):
        return _NOT_RUN
    note = counted(len(rows), "group" if ordinary else "adaptive group")
    return auroc_cell(mean_known(row["auroc"] for row in rows.values()), note)


def _sweep(run: Run, quantity: str, values: Mapping[str, float]) -> Block:
    charts = []
    for suite, tables in run.suites.items():
        names = sorted((n for n in values if n in tables[0].detectors), key=values.__getitem__)
        x = [values[name] for name in names]
        if len(set(x)) < 2:
            continue
        curves = {t.group: [run.row(t, name)["auroc"] for name in names] for t in tables}
        groups = list(dict.fromkeys(t.group for own in run.suites.values() for t in own))
        series = [Series(group, x, y, pen(groups.index(group))) for group, y in curves.items()]
        if len(tables) > 1:
            means = [mean_known(point) for point in zip(*curves.values(), strict=True)]
            series = [
                *(series if len(series) <= _MOST_CURVES else ()),
                Series("mean", x, means, BOLD),
            ]
        charts.append(Chart(suite, point_axis(quantity, x), auroc_axis(series), series))
    if not charts:
        return Note(f"No suite has two of the detectors that vary the {quantity}.")
    return Figure(quantity, f"AUROC against the {quantity}", "", charts)
