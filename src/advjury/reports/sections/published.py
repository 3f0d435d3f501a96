"""This section shows a paper's study: the published figures beside ours, and sweeps."""

from collections.abc import Mapping, Sequence
from itertools import chain, product
from typing import Any

from advjury.evaluation.adaptive import ATTACKS
from advjury.evaluation.results import Row, counted, mean_known, percent
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table, auroc_cell, result_cell
from advjury.reports.charts import BOLD, Chart, Figure, Series, auroc_axis, pen, point_axis
from advjury.reports.run import Run
from advjury.reports.sections.adaptive import outcomes
from advjury.reports.sections.suites import STARRED

_MOST_CURVES = 10
_UNFOLDED = 4
_MEAN = "mean"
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


def _beside(run: Run, suite: str, source: str, figures: Mapping[str, Mapping[str, Any]]) -> Table:
    """Return the published figures that this run repeats beside ours, or all if it repeats none."""
    theirs = {
        name: {group: _as_row(given) for group, given in by_group.items()}
        for name, by_group in figures.items()
    }
    ours = {name: _results(run, suite, name) for name in figures}
    listed = list(dict.fromkeys(chain(*figures.values())))
    shown = [
        (name, group)
        for name in figures
        for group in listed
        if group in ours[name] or (group == _MEAN and ours[name])
    ]
    shown = shown or list(product(figures, listed))
    names, groups = (list(dict.fromkeys(column)) for column in zip(*shown, strict=True))
    left = [name for name in figures if name not in names]
    left += [group for group in listed if group not in groups]
    groups = [group for group in groups if group != _MEAN]
    has_mean = _MEAN in listed or len(groups) > 1
    has_fpr95 = any("fpr95" in row for name in names for row in theirs[name].values())

    header: Line = ["Group"]
    rows: list[Line] = [[group] for group in groups + [_MEAN] * has_mean]
    for name, metric in product(names, ("auroc", "fpr95") if has_fpr95 else ("auroc",)):
        sides = (f"published {metric.upper()}", f"our {metric.upper()}")
        header += [Cell(name, side) for side in (sides if has_fpr95 else ("published", "ours"))]
        published = {group: row[metric] for group, row in theirs[name].items() if metric in row}
        pairs = [
            (_published_cell(published.get(g), metric), _our_cell(run, ours[name].get(g), metric))
            for g in groups
        ]
        pairs += [_means(published, ours[name], metric)] * has_mean
        for cells, pair in zip(rows, pairs, strict=True):
            cells += pair
    caption = "AUROC, and FPR95, where lower is better." if has_fpr95 else "AUROC."
    caption += f" The published figures are from {source}, and ours from suite {suite}. {STARRED}"
    if left:
        caption += f" Published, but not run here: {', '.join(left)}."
    return Table("published", "", caption, header, rows)


def _as_row(given: float | Sequence[float]) -> Row:
    """Return a published AUROC, or the pair of it and its FPR95, by metric."""
    if isinstance(given, Sequence):
        return dict(zip(("auroc", "fpr95"), given, strict=True))
    return {"auroc": given}


def _results(run: Run, suite: str, detector: str) -> dict[str, Row]:
    """Return a detector's result in each group of a suite that judges it."""
    # The last kind that a group has counts. The published adaptive figures are of AGREE's own
    # attack, and those on single members lack the attack that every run adds against its guard.
    attacked = chain(*(outcomes(run, detector, kind) for kind in ("all", "paper", "singly")))
    tables = (table for table in run.suites.get(suite, ()) if detector in table.detectors)
    rows = (*attacked, *(run.row(table, detector) for table in tables))
    return {row["cell"]: row for row in rows if row["suite"] == suite}


def _means(
    published: Mapping[str, float], ours: Mapping[str, Row], metric: str
) -> tuple[Cell, Cell]:
    """Return the published mean and ours. Unless one is given, both are over the same groups."""
    if _MEAN in published:
        rows = [row for row in ours.values() if "attacks" not in row] or list(ours.values())
        their_cell = _published_cell(published[_MEAN], metric)
    else:
        rows = [row for group, row in ours.items() if group in published and row["positives"]]
        groups = [row["cell"] for row in rows] or list(published)
        their_mean = mean_known(published[group] / 100 for group in groups)
        their_cell = _cell(their_mean, metric, counted(len(groups), "group"))
    if not rows:
        return their_cell, Cell("–") if ours else _NOT_RUN
    note = counted(len(rows), "adaptive group" if "attacks" in rows[0] else "group")
    return their_cell, _cell(mean_known(row[metric] for row in rows), metric, note)


def _published_cell(figure: float | None, metric: str) -> Cell:
    return Cell("–") if figure is None else _cell(figure / 100, metric)._replace(text=str(figure))


def _our_cell(run: Run, row: Row | None, metric: str) -> Cell:
    if row is None:
        return _NOT_RUN
    if metric != "auroc":
        return _cell(row[metric], metric)
    if "attacks" in row:
        return auroc_cell(row[metric], ATTACKS[row["attacks"]])
    return result_cell(row, run.fitted_here(row))


def _cell(rate: float, metric: str, note: str = "") -> Cell:
    return auroc_cell(rate, note) if metric == "auroc" else Cell(percent(rate), note)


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
