"""A finished run, as the report reads it."""

import csv
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from advjury.errors import require
from advjury.evaluation.accuracy import accuracy_rows
from advjury.evaluation.adaptive import Check, adaptive_rows, checks
from advjury.evaluation.results import Row, by_suite, is_adaptive, result_rows
from advjury.reports.charts import BOLD, Pen, pen
from advjury.reports.trajectories import Trajectories
from advjury.support.storage import file_hash, read_json
from advjury.tables import ScoreTable


class Run:
    """Score tables, their rows of `results.csv`, and in `about` what `run.json` holds."""

    def __init__(
        self,
        folder: Path,
        tables: Sequence[ScoreTable],
        rows: Sequence[Row],
        about: Mapping[str, Any],
    ) -> None:
        self.folder, self.tables, self.rows, self.about = folder, tables, rows, about
        self.chosen: str = about["guard"].get("detector", "")
        """Empty in a run without detectors."""
        self.suites = by_suite(tables)
        """The non-adaptive groups."""
        self.adaptive = [table for table in tables if is_adaptive(table)]
        self._rows = {(row["suite"], row["cell"], row["detector"]): row for row in rows}
        self._tables = {(table.suite, table.group): table for table in tables}

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the score tables that `run.json` lists, and judge them."""
        about = read_json(folder / "run.json") if (folder / "run.json").is_file() else {}
        paths = [folder / name for name in about.get("tables", ())]
        require(
            paths and all(path.is_file() for path in paths),
            f"'{folder}' holds no finished run. Finish it with `advjury run`, or check the path.",
        )
        tables = [ScoreTable.load(path) for path in paths]
        earlier, rows = _earlier_rows(folder, about), list[Row]()
        for table in tables:
            rows += result_rows(table, earlier[len(rows) :])
        return cls(folder, tables, rows, about)

    def row(self, table: ScoreTable, detector: str) -> Row:
        """A detector's result on one group."""
        return self._rows[table.suite, table.group, detector]

    def fitted_here(self, row: Row) -> bool:
        """Return whether a result's detector learnt from some of the attacks that it is judged on."""
        return self._tables[row["suite"], row["cell"]].detectors[row["detector"]]["fitted_here"]

    def suite_settings(self, suite: str) -> Mapping[str, Any]:
        """Return the settings of a suite, or of the suite whose features a derived one reuses."""
        listed = self.about["settings"]["suites"]
        derived = {f"{name}-unseen": name for name in listed}
        derived |= {f"{name}-from-{listed[name]['transfer_from']}": name for name in listed}
        return listed[suite if suite in listed else derived[suite]]

    @cached_property
    def accuracy_rows(self) -> list[Row]:
        """Of the suites that were run. Those that only fit heads anew have the same images."""
        return accuracy_rows(t for t in self.tables if t.suite in self.about["settings"]["suites"])

    @cached_property
    def adaptive_rows(self) -> list[Row]:
        return [row for table in self.adaptive for row in adaptive_rows(table)]

    @cached_property
    def checks(self) -> list[Check]:
        return checks(self.adaptive, self.about.get("binarization", ()))

    @cached_property
    def pens(self) -> dict[str, Pen]:
        """A detector looks the same in every chart, and the guard's stands out."""
        others = dict.fromkeys(r["detector"] for r in self.rows if r["detector"] != self.chosen)
        return {name: pen(index) for index, name in enumerate(others)} | {self.chosen: BOLD}

    @cached_property
    def trajectories(self) -> Trajectories | None:
        name = self.about.get("trajectories")
        stored = name and (self.folder / name).is_file()
        return Trajectories.load(self.folder / str(name)) if stored else None


def _earlier_rows(folder: Path, about: Mapping[str, Any]) -> list[Row]:
    """Those of `results.csv`, while it is as the run wrote it."""
    path = folder / "results.csv"
    if not path.is_file() or file_hash(path) != about.get("files", {}).get(path.name):
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
