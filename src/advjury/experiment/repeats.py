"""The `repeat` section: one experiment, run once for each value of some settings."""

import glob
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from advjury.errors import InputError, require
from advjury.evaluation.results import Row
from advjury.experiment.config import assigned
from advjury.experiment.folder import SPREAD_FILE
from advjury.experiment.pipeline import Pipeline
from advjury.experiment.runner import running
from advjury.experiment.spread import print_spread, spread_rows
from advjury.reports.run import Run
from advjury.support import ranks
from advjury.support.storage import csv_text, safe_name, write_bytes, writing

_PLACEMENT = ("trainer", "trainer.accelerator", "trainer.devices", "trainer.num_nodes")


def plan(name: str, settings: Mapping[str, Any]) -> "Pipeline | Repeats":
    """The checked experiment, ready to `run`."""
    return (Repeats if settings.get("repeat") else Pipeline)(name, settings)


class Repeats:
    """Runs in the subfolders of one folder. Making this checks them all."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name, self.runs = name, repeated(settings)
        for run, own in self.runs.items():
            try:
                pipeline = Pipeline(name, own)  # not kept, since each holds its own data set
                require(
                    pipeline.evaluations and pipeline.roster.names,
                    "There is nothing to compare without `suites` and `detectors`.",
                )
            except InputError as error:
                raise error.within(f"the repeat {run}") from None
        self.trainer, self.hardware = pipeline.trainer, pipeline.hardware

    def run(self, out: Path, logger: str = "csv") -> list[Row]:
        """Run or resume each in turn. Rank zero gets the rows of `spread.csv`."""
        path = out / SPREAD_FILE

        def retire() -> None:  # it must not outlive the results that it came from
            with writing(path):
                path.unlink(missing_ok=True)

        with running(out, self.trainer, logger, {}, 0) as runner:
            ranks.on_root(retire)
            results = {}
            for number, (run, settings) in enumerate(self.runs.items(), 1):
                runner.console.print(f"\nRun {number} of {len(self.runs)}: {run}", style="bold")
                pipeline = Pipeline(f"{self.name} {run}", self._reusing(settings, out))
                pipeline.trainer.scope = f"{safe_name(run)}/"
                results[run] = pipeline.run(out / safe_name(run), logger)
            spread = spread_rows(results)
            ranks.on_root(lambda: write_bytes(path, csv_text(spread).encode()))
            if ranks.rank() == 0:
                finished = {run: Run.load(out / safe_name(run)) for run in results}
                print_spread(runner.console, spread, finished)
            runner.console.print(f"Spread, with counts and budgets: {path}")
        return spread

    def _reusing(self, settings: dict[str, Any], out: Path) -> dict[str, Any]:
        """A run takes from the other runs, from a plain run in `out`, and from those beside `out`."""
        given = settings.get("reuse") or []
        patterns = [given] if isinstance(given, str) else given
        outside = [str(Path("..", Path(pattern).expanduser())) for pattern in patterns]
        others = [safe_name(run) for run in self.runs if (out / safe_name(run)).is_dir()]
        return settings | {"reuse": [".", *map(glob.escape, others), *outside]}


def repeated(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each run's settings. Several keys change in step, and the first names the runs."""
    lists = dict(_dotted(settings["repeat"], "repeat"))
    first, names = next(iter(lists.items()))
    for key, values in lists.items():
        require(
            len(values) == len(names),
            f"repeat.{key} has {len(values)} values and repeat.{first} has {len(names)}. "
            "The keys change in step, so give each the same number.",
        )
        require(
            key.split(".")[0] != "repeat" and key not in _PLACEMENT,
            f"repeat.{key} cannot vary, since one set of processes does all runs. Leave it out.",
        )
    require(
        not any(isinstance(value, Mapping | list) for value in names)
        and len(set(map(str, names))) == len(names),
        f"The values of repeat.{first} name the runs. Make them different numbers or words, "
        "or put another key first.",
    )
    runs = {}
    for index, name in enumerate(names):
        own = {key: value for key, value in settings.items() if key != "repeat"}
        for key, values in lists.items():
            own = assigned(own, key, values[index])
        runs[f"{first.rpartition('.')[2]}-{name}"] = own
    return runs


def _dotted(section: Any, where: str) -> Iterator[tuple[str, list[Any]]]:
    """The lists by dotted key. `--set repeat.data.seed=[0,1]` arrives as nested mappings."""
    if isinstance(section, Mapping) and section:
        for key, inner in section.items():
            yield from _dotted(inner, f"{where}.{key}")
        return
    key = where.partition(".")[2]
    require(
        key and isinstance(section, list | tuple | range) and len(section) > 1,
        f"{where} is {section!r}. Give a setting two or more values, as in "
        "`repeat: {seed: [0, 1, 2]}`.",
    )
    yield key, list(section)
