"""Writing a run's results, and showing them on its dashboards."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from advjury.callbacks.dashboards import log_images, log_picture, log_table
from advjury.evaluation.accuracy import accuracy_rows
from advjury.evaluation.adaptive import adaptive_rows
from advjury.evaluation.results import (
    Row,
    attack_rows,
    counted,
    is_adaptive,
    result_rows,
    summarise,
)
from advjury.experiment.folder import RunFolder
from advjury.reports.charts import pen
from advjury.reports.mistakes import PAGE
from advjury.reports.outline import outline
from advjury.reports.page import render_mistakes, render_page
from advjury.reports.run import Run
from advjury.reports.sections import groups
from advjury.reports.terminal import print_run
from advjury.support.sheets import csv_text
from advjury.tables import ScoreTable

_FEW_POSITIVES = 10
_METRICS = ("auroc", "fpr95", "caught")


class Publisher:
    """Takes score tables as they are finished, and adds them to `tables`. Use it on rank zero only."""

    def __init__(
        self, folder: RunFolder, loggers: Sequence[Logger], tables: list[ScoreTable]
    ) -> None:
        self.folder, self.loggers, self.tables = folder, loggers, tables
        self.paths: list[Path] = []
        self.rows: list[Row] = []
        self.accuracies: list[Row] = []

    def add(self, path: Path) -> None:
        """Judge one group, and log it."""
        table = ScoreTable.load(path)
        rows, step = result_rows(table), len(self.tables)
        self.paths.append(path)
        self.tables.append(table)
        self.rows += rows

        prefix = f"{table.suite}/{table.group}"
        metrics = {f"{prefix}/{r['detector']}/{m}": r[m] for r in rows for m in _METRICS}
        if is_adaptive(table):  # only figures that say which attacks they are of
            metrics = {
                f"{prefix}/{row['detector']}/{row['attacks']}/{metric}": row[metric]
                for row in adaptive_rows(table)
                for metric in ("auroc", "evaded")
            }
        if rows and 0 < (positives := rows[0]["positives"]) < _FEW_POSITIVES:
            self.folder.console.print(
                f"Warning: the figures of {prefix} rest on "
                f"{counted(positives, 'successful attack')}. Use more images or a larger budget "
                "(`eps`)."
            )
        for row in accuracy_rows([table]):
            metrics |= {f"{prefix}/{key}_accuracy": row[key] for key in ("clean", "robust")}
        for arm in attack_rows(table):
            metrics[f"{prefix}/success/{arm['attack']}"] = arm["success"]
            if arm["stalled"]:
                self.folder.console.print(
                    f"Warning: in {prefix}, {arm['attack']} failed on {arm['stalled']} images "
                    "after zero or non-finite gradients. That is not robustness: add an attack "
                    "without gradients, such as `square`."
                )
        for logger in self.loggers:
            logger.log_metrics(metrics, step)
        if dashboards := self.loggers[1:]:  # for CSV alone, the report has the pictures
            from advjury.reports.matplotlib_charts import picture  # matplotlib is slow to import

            pens = {
                n: pen(i) for i, n in enumerate(groups.plotted_detectors(table) if rows else ())
            }
            if pens and rows[0]["positives"]:
                for figure in (groups.roc_figure(table, pens), groups.histograms(table)):
                    log_picture(dashboards, f"{prefix}/{figure.key}", picture(figure), step)
            log_images(dashboards, f"{prefix}/examples", table.examples, step)

    def finish(self, about: Mapping[str, Any], mistakes: Path | None) -> None:
        """Write the result files, the report and the page of stored `mistakes`. Print the results."""
        about = {**about, "pages": [PAGE] if mistakes else []}
        run = Run(self.folder.path, self.tables, self.rows, about)
        means = {
            f"{suite}/{line.detector}/{metric}": getattr(line, metric)
            for suite, tables in run.suites.items()
            for line in summarise(tables, self.rows)
            for metric in _METRICS
        }
        for logger in self.loggers:
            logger.log_metrics(means, len(self.tables))
        self.accuracies = run.accuracy_rows
        if self.tables:
            log_table(self.loggers, "results", self.rows or self.accuracies)

        timings = [
            {"what": "stage", "name": s.name, "seconds": s.seconds} for s in self.folder.stages
        ]
        for name, cost in about["costs"].items():
            timings.append({"what": "detector, per image", "name": name, "seconds": round(cost, 8)})
        files: dict[str, Callable[[], str]] = {
            "timings.csv": lambda: csv_text(timings),
            "report.html": lambda: render_page(outline(run)),
        }
        for name, rows in (("accuracy.csv", self.accuracies), ("results.csv", self.rows)):
            files |= {name: partial(csv_text, rows)} if rows else {}
        if mistakes:
            files[PAGE] = partial(render_mistakes, about["name"], mistakes)
        if run.adaptive_rows:
            log_table(self.loggers, "adaptive", run.adaptive_rows)
            files["adaptive.csv"] = lambda: csv_text(run.adaptive_rows)
        self.folder.publish(self.paths, about, files)
        console, path = self.folder.console, self.folder.path
        print_run(console, run)
        results = "results.csv" if self.rows else "accuracy.csv" if self.accuracies else ""
        made = {"Results:": results, "Report:": "report.html", "Guard:": run.chosen and "guard"}
        console.print()
        for label, name in made.items():
            if name:
                console.print(f"{label:<9}{path / name}")
