"""This section shows a paper's study: the published figures beside ours, and sweeps."""

from collections.abc import Mapping
from itertools import chain

from advjury.evaluation.adaptive import ATTACKS
from advjury.evaluation.results import counted, mean_known
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table, auroc_cell, result_cell
from advjury.reports.charts import BOLD, Chart, Figure, Series, auroc_axis, pen, point_axis
from advjury.reports.run import Run
from advjury.reports.sections.adaptive import outcomes
from advjury.reports.sections.suites import STARRED

_MOST_CURVES = 10
_UNFOLDED = 4
_NOT_RUN = Cell("–", "not run")


def study_section(run: Run) -> list[Section]:
    """Return the section, or none for an experiment without a `study`."""
    study = run.about.get("study", {})
    blocks: list[Block] = []
    if study.get("differences"):
        blocks.append(Note(f"Differences from the published set-up: {study['differences']}"))
    sources = study.get("published", {})
    for suite, by_source in sources.items():
        for source, figures in (pair for pair in by_source.items() if any(pair[1].values())):
            table = _beside(run, suite, source, figures)
            unfolded = sum(map(len, sources.values())) <= _UNFOLDED or len(blocks) <= 1
            blocks.append(Section(source, source, [table], f"beside suite {suite}", unfolded))
    for quantity, values in study.get("sweeps", {}).items():
        blocks.append(_sweep(run, quantity, values))
    title = "Beside the published figures" if study.get("published") else "The study"
    return [Section("study", title, blocks)] if blocks else []


def _beside(run: Run, suite: str, source: str, figures: Mapping[str, Mapping[str, float]]) -> Table:
    """Return the published figures that this run repeats beside ours, or all if it repeats none."""
    listed = list(dict.fromkeys(group for by_group in figures.values() for group in by_group))
    ours = {(name, group): _ours(run, suite, name, group) for name in figures for group in listed}
    shown = [pair for pair, cell in ours.items() if cell is not _NOT_RUN] or list(ours)
    names, groups = (list(dict.fromkeys(column)) for column in zip(*shown, strict=True))
    rows = []
    for group in sorted(groups, key=lambda group: group == "mean"):
        cells: Line = [group]
        for name in names:
            cells += [_published_cell(figures[name].get(group)), ours[name, group]]
        rows.append(cells)
    caption = (
        f"AUROC. The published figures are from {source}, and ours from suite {suite}. {STARRED}"
    )
    left = [name for name in figures if name not in names]
    left += [group for group in listed if group not in groups]
    if left:
        caption += f" Published, but not run here: {', '.join(left)}."
    header = [Cell(name, side) for name in names for side in ("published", "ours")]
    return Table("published", "", caption, ["Group", *header], rows)


def _published_cell(auroc: float | None) -> Cell:
    return Cell("–") if auroc is None else auroc_cell(auroc / 100)._replace(text=str(auroc))


def _ours(run: Run, suite: str, detector: str, group: str) -> Cell:
    tables = [table for table in run.suites.get(suite, ()) if detector in table.detectors]
    ordinary = {table.group: run.row(table, detector) for table in tables}
    # The published adaptive figures are those of AGREE's own attack, so that is preferred.
    attacked = (*outcomes(run, detector, "all"), *outcomes(run, detector, "paper"))
    adaptive = {row["cell"]: row for row in attacked if row["suite"] == suite}
    if group in ordinary:
        return result_cell(ordinary[group], run.fitted_here(ordinary[group]))
    if group in adaptive:
        return auroc_cell(adaptive[group]["auroc"], ATTACKS[adaptive[group]["attacks"]])
    if group != "mean" or not (rows := ordinary or adaptive):
        return _NOT_RUN
    note = counted(len(rows), "group" if ordinary else "adaptive group")
    return auroc_cell(mean_known(row["auroc"] for row in rows.values()), note)


def _sweep(run: Run, quantity: str, values: Mapping[str, float]) -> Block:
    groups = list(dict.fromkeys(table.group for table in chain(*run.suites.values())))
    charts = []
    for suite, tables in run.suites.items():
        names = [
            name for name in sorted(values, key=values.__getitem__) if name in tables[0].detectors
        ]
        x = [values[name] for name in names]
        if len(set(x)) < 2:
            continue
        curves = {
            table.group: [run.row(table, name)["auroc"] for name in names] for table in tables
        }
        series = [Series(group, x, y, pen(groups.index(group))) for group, y in curves.items()]
        if len(tables) > 1:
            means = [mean_known(point) for point in zip(*curves.values(), strict=True)]
            series = series if len(series) <= _MOST_CURVES else []
            series.append(Series("mean", x, means, BOLD))
        charts.append(Chart(suite, point_axis(quantity, x), auroc_axis(series), series))
    if not charts:
        return Note(f"No suite has two of the detectors that vary the {quantity}.")
    return Figure(quantity, f"AUROC against the {quantity}", "", charts)
