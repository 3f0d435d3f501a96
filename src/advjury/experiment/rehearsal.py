"""`--dry-run`: the run's own pipeline, on a runner that reads its folder and does no work."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from advjury.errors import InputError, require
from advjury.evaluation.results import Row, counted
from advjury.experiment.config.trainer import quiet_lightning
from advjury.experiment.context import Setup
from advjury.experiment.folder import RunFolder
from advjury.experiment.input_note import input_note
from advjury.experiment.loggers import Dashboards, check_loggers
from advjury.experiment.pipeline import finish_stages, start_stages
from advjury.experiment.runner import Runner
from advjury.experiment.stage_record import (
    Stage,
    belongs_to,
    changes_since,
    faulty_output,
    finishes,
    read_record,
)
from advjury.experiment.stages.estimate import Cost, Estimate, total
from advjury.experiment.stages.guard import expected_detector
from advjury.reports.terminal import plain_console
from advjury.support.storage import fingerprint, inside

_NEW = "it has not run yet"


def rehearse(setup: Setup, out: Path, logger: str) -> list[Row]:
    """Print what a run in the folder `out` would do. Return each `stage` to run, with its `cause`.

    The estimate of the time comes from a few images that are timed now, so a busy machine distorts
    it. For attacks that stop at success, it assumes an undefended classifier. Each run of a
    `repeat` is listed as if it came first.
    """
    config, console = setup.config, plain_console()
    check_loggers(logger, config.trainer)
    folder = _Preview(out, console)
    folder.check()
    folder.reuse(config.reuse or [])
    for note in (*setup.notes, input_note(setup), _splits_note(setup)):
        console.print(note)
    runner = _Rehearsal(folder, config.trainer, Dashboards(logger, folder, {}, config.trainer), 0)
    with quiet_lightning(), runner.hardware.tuned():
        context, pace = start_stages(setup, runner)
        finish_stages(context, pace)
        _print_stages(folder)
        if folder.causes:
            cache = config.cache_folder(out)
            cached = bool(cache and any(cache.glob(f"{context.classifier.fingerprint()}/*")))
            estimate = Estimate(setup, pace, expected_detector(context, setup.untrained))
            console.print(f"Estimate: {total(_remaining(estimate, folder, cached))}.")
        context.classifier.cpu()
    console.print("This was a dry run, and nothing was written.")
    return [{"stage": name, "cause": cause} for name, cause in folder.causes.items()]


class _Preview(RunFolder):
    """A run's folder that finds finished work wherever a run would, and changes nothing."""

    def __init__(self, path: Path, console: Console) -> None:
        super().__init__(path, console)
        self.causes: dict[str, str] = {}
        """Why each unfinished stage has to run."""
        self.same_attacks: set[str] = set()
        """These stages were finished before, and only their detectors have changed."""

    def check(self) -> None:
        """Refuse a folder that a run could not take."""
        self._check_is_a_run()
        whole = self.path.absolute()
        nearest = next(path for path in (whole, *whole.parents) if path.exists())
        require(
            nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK),
            f"Cannot write '{self.path}', as '{nearest}' is no writable folder. Change --out.",
        )

    def _prepare(self, stage: Stage) -> tuple[dict[str, str] | None, float]:
        place, old = stage.folder.relative_to(self.path), read_record(stage.folder)
        shelved = Path("superseded", f"{place}-{stage.key}")
        for run, name in (
            (self.path, place),
            (self.path, shelved),
            *((d, place) for d in self.donors),
        ):
            with suppress(OSError, InputError):  # another run's may be unreadable
                record = read_record(home := inside(run, name))
                if record and finishes(record, stage) and not faulty_output(home, record):
                    stage.folder = home
                    return record["outputs"], record["seconds"]
        self.causes[stage.name] = _cause(stage, old)
        if (
            old
            and (old["key"] != stage.key or belongs_to(old, stage))
            and old["outputs"] is not None
            and _attacks(old["settings"], old["inputs"]) == _attacks(stage.settings, stage.inputs)
        ):
            self.same_attacks.add(stage.name)
        return None, 0.0


class _Rehearsal(Runner):
    """A runner that leaves unfinished stages undone, with a stand-in for their result."""

    rehearses = True

    def run(self, stage: Stage, again: bool = False) -> Stage:
        if not self.open(stage).finished:
            stage.outputs, stage.rehearsed = {"key": stage.key}, True
        return stage


def _cause(stage: Stage, old: Mapping[str, Any] | None) -> str:
    if old is None:
        return _NEW
    if not belongs_to(old, stage):
        return changes_since(old, stage)
    if old["outputs"] is None:
        return "it was not finished"
    return f"'{faulty_output(stage.folder, old)}' is missing or damaged"


def _attacks(settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> str:
    """Return a stage's key without its detectors."""
    return fingerprint(settings, {k: v for k, v in inputs.items() if not k.startswith("detector ")})


def _remaining(costs: Iterable[Cost], folder: _Preview, cached: bool) -> Iterator[Cost]:
    """Yield the costs of the stages that have to run, without the attacks that are `cached`."""
    for cost in costs:
        if any(f"{name}/".startswith(f"{cost.stage}/") for name in folder.causes):
            saved = cost.attacking * (cached and cost.stage in folder.same_attacks)
            yield cost._replace(seconds=cost.seconds - saved)


def _splits_note(setup: Setup) -> str:
    splits = setup.splits
    sizes = ", ".join(f"{name} {len(images):,}" for name, images in splits.images.items())
    pooled = (
        " The fit and calibration splits share their images, by cross-validation." * splits.pooled
    )
    return f"Splits: {sizes}.{pooled}"


def _print_stages(folder: _Preview) -> None:
    causes, console = folder.causes, folder.console
    skipped = counted(len(folder.stages) - len(causes), "finished stage")
    console.print(f"In '{folder.path}', {skipped} would be skipped, and {len(causes)} would run.")
    for name, cause in causes.items():
        console.print(f"  {name:{max(map(len, causes))}}  {cause}")
    if set(causes.values()) - {_NEW}:
        console.print(
            "A listed stage is still skipped if the stages before it give the same results as "
            "last time.",
            style="dim",
        )
