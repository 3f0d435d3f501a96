"""The report reads a finished run through this module."""

import csv
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, Self, TypeVar

from advjury.errors import require
from advjury.evaluation.accuracy import accuracy_rows
from advjury.evaluation.adaptive import Check, adaptive_rows, checks
from advjury.evaluation.results import Row, is_adaptive, result_rows
from advjury.reports.charts import BOLD, Pen, pen
from advjury.reports.trajectories import Trajectories
from advjury.support.folder_changes import current
from advjury.support.storage import file_hash, inside, read_json, safe_name
from advjury.tables import ScoreTable

T = TypeVar("T")
K = TypeVar("K")


def grouped(values: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return the values by their keys, both in order of appearance."""
    groups: dict[K, list[T]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return groups


class Run:
    """A run has score tables, their rows of `results.csv`, and in `about` what `run.json` holds."""

    def __init__(
        self,
        folder: Path,
        tables: Sequence[ScoreTable],
        rows: Sequence[Row],
        about: Mapping[str, Any],
    ) -> None:
        self.folder, self.tables, self.rows, self.about = folder, tables, rows, about
        self.chosen: str = about["guard"].get("detector", "")
        """The guard uses this detector. The name is empty in a run without detectors."""
        self.suites = grouped(filterfalse(is_adaptive, tables), lambda table: table.suite)
        """Each suite's name maps to its non-adaptive groups. Adaptive ones join no mean."""
        self.adaptive = [table for table in tables if is_adaptive(table)]
        self._rows = {(row["suite"], row["cell"], row["detector"]): row for row in rows}
        self._tables = {(table.suite, table.group): table for table in tables}

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the score tables that `run.json` lists, and judge them."""
        manifest = _latest(folder, "run.json")
        about = read_json(manifest) if manifest.is_file() else {}
        paths = [inside(folder, str(name)) for name in about.get("tables", ())]
        require(
            "tables" in about and all(path.is_file() for path in paths),
            f"'{folder}' holds no finished run. Finish it with `advjury run`, or check the path.",
        )
        tables = [ScoreTable.load(path) for path in paths]
        earlier, rows = _earlier_rows(folder, about), list[Row]()
        for table in tables:
            rows += result_rows(table, earlier[len(rows) :])
        return cls(folder, tables, rows, about)

    def row(self, table: ScoreTable, detector: str) -> Row:
        """Return a detector's result on one group."""
        return self._rows[table.suite, table.group, detector]

    def fitted_here(self, row: Row) -> bool:
        """Return whether a result's detector learnt from some of the attacks that it is judged on."""
        return self._tables[row["suite"], row["cell"]].detectors[row["detector"]]["fitted_here"]

    def judges_guard(self, table: ScoreTable) -> bool:
        """Return whether a group has the guard's heads. DSS's protocol and derived suites refit."""
        return table.protocol == "mead" and table.suite in self.about["settings"]["suites"]

    def suite_settings(self, suite: str) -> Mapping[str, Any]:
        """Return the settings of a suite, or of the suite whose features a derived one reuses."""
        listed = self.about["settings"]["suites"]
        derived = {f"{name}-unseen": name for name in listed}
        derived |= {f"{name}-from-{listed[name]['transfer_from']}": name for name in listed}
        return listed[suite if suite in listed else derived[suite]]

    @cached_property
    def accuracy_rows(self) -> list[Row]:
        """Return the rows of `accuracy.csv`. Derived suites have none, as their images repeat."""
        listed = self.about["settings"]["suites"]
        return accuracy_rows(table for table in self.tables if table.suite in listed)

    @cached_property
    def adaptive_rows(self) -> list[Row]:
        return [row for table in self.adaptive for row in adaptive_rows(table)]

    @cached_property
    def checks(self) -> list[Check]:
        return checks(self.adaptive, self.about.get("binarization", ()))

    @property
    def failed_checks(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @cached_property
    def pens(self) -> dict[str, Pen]:
        """Return each detector's pen, which is the same in every chart. The guard's stands out."""
        others = dict.fromkeys(name for _, _, name in self._rows if name != self.chosen)
        return {name: pen(index) for index, name in enumerate(others)} | {self.chosen: BOLD}

    @cached_property
    def trajectories(self) -> Trajectories | None:
        name = self.about.get("trajectories")
        path = inside(self.folder, str(name))
        return Trajectories.load(path) if name and path.is_file() else None


def _latest(folder: Path, name: str) -> Path:
    inside(folder, name)
    return current(folder, name)


def repeats_in(folder: Path) -> list[Path]:
    """Return the runs of the `repeat` in `folder`, or `folder` itself if its own run ended later."""
    spread, results = folder / "spread.csv", folder / "results.csv"
    if not spread.is_file():
        return [folder]
    if results.is_file() and (folder / "run.json").stat().st_mtime > spread.stat().st_mtime:
        return [folder]
    with spread.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        columns = next(csv.reader(file), [])
    names = [name.removeprefix("auroc ") for name in columns if name.startswith("auroc ")]
    require(names, f"'{spread}' names no runs. Name their folders, or run the repeat again.")
    return [inside(folder, safe_name(name)) for name in names]


def _earlier_rows(folder: Path, about: Mapping[str, Any]) -> list[Row]:
    """Return the rows of `results.csv`, if it is still as the run wrote it."""
    path = _latest(folder, "results.csv")
    if not path.is_file() or file_hash(path) != about.get("files", {}).get(path.name):
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
