"""This report compares several runs."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from advjury.evaluation.results import Row, counted, mean_known, percent, spread_known, worst_row
from advjury.reports.blocks import Block, Cell, Line, Note, Section, Table, auroc_cell, result_cell
from advjury.reports.outline import Report
from advjury.reports.run import Run
from advjury.reports.sections.adaptive import evaded_cell
from advjury.reports.sections.suites import STARRED
from advjury.reports.sections.summary import findings
from advjury.reports.sections.threshold import EVADED
from advjury.support.budget_text import in_levels
from advjury.support.private_paths import without_folders

Runs = Mapping[str, Run]


def compare(given: Sequence[Run]) -> Report:
    """Return the report on two or more runs, each named by the end of its path."""
    runs = dict(zip(_names([run.folder.resolve() for run in given]), given, strict=True))
    differences = differing_settings(given)
    repeats = [row[0] for row in differences] == ["seed"]
    sections = [_answers(runs)]
    for suite in dict.fromkeys(suite for run in given for suite in run.suites):
        having = {name: run for name, run in runs.items() if suite in run.suites}
        sections.append(_suite(suite, having, repeats))
    sections += _adaptive(runs)
    versions = dict.fromkeys(part for run in given for part in run.about["environment"])
    rows = [[part, *(run.about["environment"].get(part, "") for run in given)] for part in versions]
    blocks: list[Block] = [
        Table("settings", "Settings that differ", "", ["Setting", *runs], differences)
        if differences
        else Note("The settings are the same."),
        Table("versions", "Hardware and versions", "", ["Part", *runs], rows),
    ]
    sections.append(Section("set-up", "Set-up", blocks))
    return Report(f"{len(runs)} runs compared", ", ".join(runs), sections)


def differing_settings(runs: Sequence[Run]) -> list[list[str]]:
    """Return each setting that differs between the runs: its key, and then its value in each."""
    return list(_differences("", [run.about["settings"] for run in runs]))


def _names(folders: Sequence[Path]) -> list[str]:
    """Return the shortest ends of these paths that tell them apart."""
    for length in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = ["/".join(folder.parts[1:][-length:]) for folder in folders]
        if len(set(names)) == len(names):
            break
    return names


def _answers(runs: Runs) -> Section:
    figures, conditions = [], []
    for name, run in runs.items():
        labels, cells, texts = zip(*findings(run), strict=True)
        figures.append([name, run.chosen, *cells])
        conditions.append([name, *texts])
    blocks: list[Block] = [Table("answers", "", "", ["Run", "Guard", *labels], figures)]
    if doubted := [name for name, run in runs.items() if run.failed_checks]:
        doubt = f"The adaptive attacks failed checks in {', '.join(doubted)}."
        blocks.append(Note(f"{doubt} Each run's own report says which.", "alarm"))
    table = Table("conditions", "", "", ["Run", *labels], conditions)
    blocks.append(Section("conditions", "Conditions", [table], "groups, budgets and counts"))
    return Section("answers", "Each run's answer", blocks)


def _suite(suite: str, runs: Runs, repeats: bool) -> Section:
    budgets = [{table.group: table.budget for table in run.suites[suite]} for run in runs.values()]
    groups = list(dict.fromkeys(group for by_group in budgets for group in by_group))
    shared = [group for group in groups if len({by_group.get(group) for by_group in budgets}) == 1]
    results: dict[str, dict[str, dict[str, Row]]] = {}  # by detector, run and group
    for name, run in runs.items():
        for table in run.suites[suite]:
            for detector in table.detectors:
                by_run = results.setdefault(detector, {name: {} for name in runs})
                by_run[name][table.group] = run.row(table, detector)

    blocks: list[Block] = [_means(results, shared, repeats)] if shared else []
    if unlike := [group for group in groups if group not in shared]:
        cause = "Left out of the means, because their budgets differ or some runs lack them"
        blocks.append(Note(f"{cause}: {', '.join(unlike)}."))
    rows: list[Line]
    for detector, by_run in results.items():
        rows = [
            [group, *(_result(runs[name], by_run[name].get(group)) for name in runs)]
            for group in groups
        ]
        caption = f"{STARRED} n counts the positives."
        heat_map = Table("heat-map", "AUROC", caption, ["Group", *runs], rows, "heat-map")
        blocks.append(Section(detector, detector, [heat_map], "by group", not shared))
    rows = [[group, *(by_group.get(group, "") for by_group in budgets)] for group in groups]
    blocks.append(Section("budgets", "Budgets", [Table("budgets", "", "", ["Group", *runs], rows)]))
    return Section(suite, f"Suite {suite}", blocks, "non-adaptive attacks")


def _result(run: Run, row: Row | None) -> Cell:
    if row is None:
        return Cell("")
    cell = result_cell(row, run.fitted_here(row))
    return cell._replace(note=", ".join(filter(None, (cell.note, f"n = {row['positives']}"))))


def _means(
    results: Mapping[str, Mapping[str, Mapping[str, Row]]], groups: Sequence[str], repeats: bool
) -> Table:
    rows = []
    for detector, by_run in results.items():
        cells: Line = [detector]
        means = []
        for by_group in by_run.values():
            shared = [by_group[group] for group in groups if group in by_group]
            if worst := worst_row(shared):
                means.append(mean_known(row["auroc"] for row in shared))
            note = f"worst {percent(worst['auroc'])}" if worst else ""
            cells.append(auroc_cell(means[-1], note) if worst else Cell(""))
        if repeats:
            note = "" if math.isnan(spread := spread_known(means)) else f"± {percent(spread)}"
            cells.append(auroc_cell(mean_known(means), note))
        rows.append(cells)
    header: Line = ["Detector", *next(iter(results.values()))]
    header += [Cell("over seeds", "± standard deviation")] if repeats else []
    return Table("means", f"Mean AUROC over {counted(len(groups), 'group')}", "", header, rows)


def _adaptive(runs: Runs) -> list[Section]:
    cells: dict[tuple[str, str, str], dict[str, Cell]] = {}
    for name, run in runs.items():
        for row in (row for row in run.adaptive_rows if row["attacks"] == "all"):
            cell = evaded_cell(row, f"of {row['images']:,}; AUROC {percent(row['auroc'])}")
            cells.setdefault((row["detector"], row["suite"], row["cell"]), {})[name] = cell
    rows: list[Line] = [
        [*key, *(cells[key].get(name, Cell("")) for name in runs)]
        for key in sorted(cells, key=lambda key: key[0])
    ]
    caption = f"The share of images that are {EVADED}, in the worst case of all attacks."
    table = Table("evaded", "", caption, ["Detector", "Suite", "Group", *runs], rows)
    return [Section("adaptive", "Adaptive attacks", [table])] if rows else []


def _differences(key: str, values: Sequence[Any]) -> Iterator[list[str]]:
    """Yield a table's row for each setting under `key` whose `values` differ between the runs."""
    if all(isinstance(value, Mapping) for value in values):
        for name in dict.fromkeys(name for value in values for name in value):
            inner, shown = [value.get(name, ...) for value in values], without_folders(name)
            yield from _differences(f"{key}.{shown}" if key else shown, inner)
    elif any(value != values[0] for value in values):
        yield [key, *map(_text, values)]


def _text(value: Any) -> str:
    if value is ...:  # this run lacks the setting
        return "–"
    value = without_folders(value)
    return in_levels(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
