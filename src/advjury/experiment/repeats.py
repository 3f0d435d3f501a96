"""The `repeat` section: one experiment, run once for each value of some settings."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from advjury.errors import InputError, require
from advjury.evaluation.results import Row
from advjury.experiment.config.layers import assigned
from advjury.experiment.folder import SPREAD_FILE
from advjury.experiment.config.read import read_config
from advjury.experiment.pipeline import run_experiment
from advjury.experiment.prepare import prepare
from advjury.reports.run import Run
from advjury.experiment.runner import running
from advjury.experiment.spread import print_spread, spread_rows
from advjury.reports.run import Run
from advjury.support import ranks
from advjury.support.storage import csv_text, safe_name, write_bytes, writing

_PLACEMENT = ("trainer", "trainer.accelerator", "trainer.devices", "trainer.num_nodes")


def run_repeats(name: str, settings: Mapping[str, Any], out: Path, logger: str) -> list[Row]:
    """Check all runs, and then run or resume each in a subfolder. Rank zero gets `spread.csv`'s rows."""
    runs, path = repeated(settings), out / SPREAD_FILE
    for run, changed in runs.items():
        try:
            prepare(config := read_config(name, changed))  # not kept, since each holds a data set
            compared = config.suites and config.detectors.names
            require(compared, "There is nothing to compare without `suites` and `detectors`.")
        except InputError as error:
            raise error.within(f"the repeat {run}") from None

    def retire() -> None:  # it must not outlive the results that it came from
        with writing(path):
            path.unlink(missing_ok=True)

    with running(out, config.trainer, logger, {}, 0) as runner:
        ranks.on_root(retire)
        results = {}
        for number, (run, changed) in enumerate(runs.items(), 1):
            runner.console.print(f"\nRun {number} of {len(runs)}: {run}", style="bold")
            changed, folder = changed | {"reuse": _reuse(changed, runs, out)}, safe_name(run)
            config = read_config(f"{name} {run}", changed, scope=f"{folder}/")
            results[run] = run_experiment(prepare(config), out / folder, logger)
        spread = spread_rows(results)
        ranks.on_root(lambda: write_bytes(path, csv_text(spread).encode()))
        if ranks.rank() == 0:
            finished = {run: Run.load(out / safe_name(run)) for run in results}
            print_spread(runner.console, spread, finished)
        runner.console.print(f"Spread, with counts and budgets: {path}")
    return spread


def _reuse(settings: Mapping[str, Any], runs: Iterable[str], out: Path) -> list[str]:
    """Return where a run takes from: the other runs, a plain run in `out`, and those beside `out`."""
    given = settings.get("reuse") or []
    patterns = [given] if isinstance(given, str) else given
    outside = [str(Path("..", Path(pattern).expanduser())) for pattern in patterns]
    others = [safe_name(run) for run in runs if (out / safe_name(run)).is_dir()]
    return [".", *map(glob.escape, others), *outside]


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
        run = {key: value for key, value in settings.items() if key != "repeat"}
        for key, values in lists.items():
            run = assigned(run, key, values[index])
        runs[f"{first.rpartition('.')[2]}-{name}"] = run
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
