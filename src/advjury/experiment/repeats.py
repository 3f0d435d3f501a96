"""The `repeat` section: one experiment, run once for each value of some settings, and its spread."""

import glob
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console

from advjury.distributed import ranks
from advjury.errors import InputError, require
from advjury.evaluation.adaptive import targets
from advjury.evaluation.results import Row, counted, mean_known, percent, spread_known, vary
from advjury.experiment.config.layers import assigned
from advjury.experiment.config.read import Config, read_config
from advjury.experiment.folder import SPREAD_FILE
from advjury.experiment.pipeline import run_experiment
from advjury.experiment.prepare import prepare
from advjury.experiment.rehearsal import rehearse
from advjury.experiment.runner import running
from advjury.reports.blocks import Cell, Line, Table
from advjury.reports.run import Run
from advjury.reports.terminal import MOST_COLUMNS, plain_console, print_table
from advjury.support.native_numbers import all_native
from advjury.support.sheets import csv_text
from advjury.support.storage import inside, safe_name, write_bytes, writing

_PLACEMENT = ("trainer", "trainer.accelerator", "trainer.devices", "trainer.num_nodes")


def run_repeats(
    name: str, settings: Mapping[str, Any], out: Path, logger: str, dry_run: bool = False
) -> list[Row]:
    """Check all runs, and then run or resume each in a subfolder. Rank zero gets `spread.csv`'s rows."""
    runs, path = repeated(settings), out / SPREAD_FILE
    for run, changed in runs.items():
        try:
            config = _read_run(name, changed, settings)
            prepare(config)  # not kept, since each holds a data set
            compared = config.suites and config.detectors.names
            require(
                compared,
                "`repeat` has nothing to compare without `suites` and `detectors`. Set both.",
            )
        except InputError as error:
            raise error.within(f"the repeat {run}") from None

    def in_turn(console: Console, work: Callable[..., list[Row]]) -> dict[str, list[Row]]:
        results = {}
        for number, (run, changed) in enumerate(runs.items(), 1):
            console.print(f"\nRun {number} of {len(runs)}: {run}", style="bold")
            changed, folder = changed | {"reuse": _reuse(changed, runs, out)}, safe_name(run)
            config = _read_run(f"{name} {run}", changed, settings, f"{folder}/")
            home = inside(out, folder)
            results[run] = work(prepare(config, home), home, logger)
        return results

    if dry_run:
        planned = in_turn(plain_console(), rehearse).items()
        return [{"run": run} | row for run, rows in planned for row in rows]

    def retire() -> None:  # it must not outlive the results that it came from
        with writing(path):
            path.unlink(missing_ok=True)

    with running(out, config.trainer, logger, {}, 0) as runner:
        ranks.on_root(retire)
        results = in_turn(runner.console, run_experiment)
        spread = spread_rows(results)
        ranks.on_root(lambda: write_bytes(path, csv_text(spread).encode()))
        if ranks.rank() == 0:
            finished = {run: Run.load(out / safe_name(run)) for run in results}
            print_spread(runner.console, spread, finished)
        runner.console.print(f"Means and standard deviations, with counts and budgets: {path}")
    return spread


def _read_run(
    name: str, changed: Mapping[str, Any], settings: Mapping[str, Any], scope: str = ""
) -> Config:
    """Return one run's config. Where its seed trains no classifier, it deals the images anew."""
    config, keys = read_config(name, changed, scope), dict(_dotted(settings["repeat"], "repeat"))
    if config.classifier.trains or "seed" not in keys or {"data.seed", "data.deal"} & keys.keys():
        return config
    return replace(config, data=replace(config.data, deal=config.seed))


def _reuse(settings: Mapping[str, Any], runs: Iterable[str], out: Path) -> list[str]:
    """Return where a run takes from: the other runs, a plain run in `out`, and those beside `out`."""
    given = settings.get("reuse") or []
    patterns = [given] if isinstance(given, str) else given
    outside = [str(Path("..", Path(pattern).expanduser())) for pattern in patterns]
    inner = [name for name in (".", *map(safe_name, runs)) if (out / name).is_dir()]
    return [*map(glob.escape, inner), *outside]


def repeated(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each run's settings. Several keys change in step, and the first names the runs."""
    lists = dict(_dotted(settings["repeat"], "repeat"))
    first, names = next(iter(lists.items()))
    for key, values in lists.items():
        require(
            len(values) == len(names),
            f"repeat.{key} has {len(values)} values and repeat.{first} has {len(names)}. Each run "
            "takes one value from every list, so make the lists equally long.",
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
    """Yield the lists by dotted key. `--set repeat.data.seed=[0,1]` arrives as nested mappings."""
    if isinstance(section, Mapping) and section:
        for key, inner in section.items():
            yield from _dotted(inner, f"{where}.{key}")
        return
    key, section = where.partition(".")[2], all_native(section)
    require(
        key and isinstance(section, list | tuple | range) and len(section) > 1,
        f"{where} is {section!r}. Give a setting two or more values, as in "
        "`repeat: {seed: [0, 1, 2]}`.",
    )
    yield key, list(section)


def spread_rows(runs: Mapping[str, Sequence[Row]]) -> list[Row]:
    """Return a row for each suite, group and detector, from each named run's rows of `results.csv`.

    The column `runs` counts the runs with a successful attack, and the means of AUROC and FPR95
    leave the others out. Counts are averaged over all runs. Where the runs differ in `budget` or
    `fitted_on`, a bar separates the values.
    """
    cells: dict[tuple[str, str, str], dict[str, Row]] = {}
    for run, rows in runs.items():
        for row in rows:
            cells.setdefault((row["suite"], row["cell"], row["detector"]), {})[run] = row

    spread = []
    for (suite, cell, detector), by_run in cells.items():
        row = {"suite": suite, "cell": cell, "detector": detector}
        row["runs"] = len(_known(r["auroc"] for r in by_run.values()))
        for metric in ("auroc", "fpr95"):
            mean, std = _moments((r[metric] for r in by_run.values()), vary([*by_run.values()]))
            row |= {f"{metric}_mean": round(mean, 6), f"{metric}_std": round(std, 6)}
        for count in ("positives", "negatives"):
            row[f"{count}_mean"] = round(fmean(r[count] for r in by_run.values()), 1)
        for text in ("budget", "fitted_on"):
            row[text] = " | ".join(dict.fromkeys(r[text] for r in by_run.values()))
        row |= {f"auroc {run}": by_run[run]["auroc"] if run in by_run else math.nan for run in runs}
        spread.append(row)
    return spread


def print_spread(console: Console, spread: Sequence[Row], runs: Mapping[str, Run]) -> None:
    """Print, for each suite, every group's spread and then each run's mean over the groups."""
    attacked = {(t.suite, t.group): targets(t) for run in runs.values() for t in run.adaptive}
    for suite in dict.fromkeys(row["suite"] for row in spread):
        rows = [  # an attack that is aimed at another detector says nothing of this one
            row
            for row in spread
            if row["suite"] == suite
            and row["detector"] in attacked.get((suite, row["cell"]), [row["detector"]])
        ]
        detectors = list(dict.fromkeys(row["detector"] for row in rows))
        groups: dict[str, dict[str, str]] = {}
        for row in rows:
            header = row["cell"] + (", adaptive" if (suite, row["cell"]) in attacked else "")
            cell = _plus_minus(row["auroc_mean"], row["auroc_std"])
            groups.setdefault(header, {})[row["detector"]] = cell
        title = f"AUROC in percent, mean ± standard deviation of {counted(len(runs), 'run')}"
        _print_columns(console, f"{suite}: {title}", detectors, groups)

        rows = [row for row in rows if (suite, row["cell"]) not in attacked]
        if not rows:
            continue
        means: dict[str, dict[str, str]] = {name: {} for name in ("all runs", *runs)}
        for detector in detectors:
            judged = [row for row in rows if row["detector"] == detector]
            each = {run: mean_known(row[f"auroc {run}"] for row in judged) for run in runs}
            means["all runs"][detector] = _plus_minus(*_moments(each.values()))
            for run, mean in each.items():
                means[run][detector] = percent(mean)
        count = counted(len({row["cell"] for row in rows}), "non-adaptive group")
        _print_columns(console, f"{suite}: mean over {count}", detectors, means)


def _print_columns(
    console: Console, title: str, detectors: Sequence[str], columns: Mapping[str, Mapping[str, str]]
) -> None:
    headers = list(columns)
    for start in range(0, len(headers), MOST_COLUMNS):
        shown = headers[start : start + MOST_COLUMNS]
        rows: list[Line] = [
            [name, *(Cell(columns[header].get(name, "")) for header in shown)] for name in detectors
        ]
        print_table(
            console, Table("spread", "" if start else title, "", ["detector", *shown], rows)
        )


def _known(values: Iterable[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


def _moments(values: Iterable[float], varied: bool = False) -> tuple[float, float]:
    """Return the mean and the sample standard deviation, without groups that have no positives."""
    known = _known(values)
    return mean_known(known), spread_known(known, varied)


def _plus_minus(mean: float, std: float) -> str:
    return percent(mean) if math.isnan(std) else f"{percent(mean)} ± {percent(std)}"
