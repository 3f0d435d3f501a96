"""The stage that chooses a detector, sets its threshold and writes `guard/`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advjury.detectors.jury import Jury
from advjury.experiment.context import Context
from advjury.experiment.stage_record import Stage, read_mapping
from advjury.experiment.stages.choice import chosen, shares_caught
from advjury.experiment.stages.features import Version, batch_size
from advjury.experiment.stages.fitted import FittedJury
from advjury.experiment.stages.private_images import check_no_images
from advjury.guard import Guard, files
from advjury.guard.harmless import USUAL, Harmless
from advjury.guard.kept_scores import FAILED, KeptScores
from advjury.support.storage import fingerprint, read_json

_SUMMARY = (
    "detector",
    "false_alarm_rate",
    "calibration_images",
    "measured",
    "trade_off",
    "candidates",
)


class MadeGuard(NamedTuple):
    """This is what later stages learn of the guard."""

    summary: Mapping[str, Any]
    """The report says this of it. It is empty in a run without detectors."""
    rejections: Mapping[str, Tensor]
    """Each condition has a mask [N] of the rejected test images, if this process has counted them."""


def make_guard(context: Context, fitted: FittedJury) -> MadeGuard:
    """Write the guard, unless that is done or there are no detectors."""
    rejections: dict[str, Tensor] = {}
    if not fitted.jury.detectors:
        return MadeGuard({}, rejections)
    config, runner, splits = context.config, context.runner, context.splits
    classifier, settings = context.classifier, config.guard
    candidates = config.candidates(fitted.jury)
    tested = splits["test"][: settings.images]
    inputs = {
        "classifier": classifier.fingerprint(),
        "calibration images": fitted.naturals.result,
        "test images": tested.fingerprint(),
    }
    inputs["calibration attacks"] = fingerprint([part.result for part in fitted.calibration[:-1]])
    for name, result in fitted.hashes.items():
        inputs[f"detector {name}"] = fitted.versions.get(name, Version("")).hash + result
    aggregates = {name: rule.describe() for name, rule in candidates.aggregates.items()}
    described = {"aggregates": aggregates, "preprocessing": splits.preprocessing.describe()}
    described["harmless"] = config.harmless.describe()
    if names := splits.label_names:
        inputs["class names"] = fingerprint(sorted(names.items()))

    def write(stage: Stage) -> None:
        figures = {} if settings.detector else shares_caught(context, fitted)
        name = settings.detector or chosen(figures, candidates, len(fitted.naturals.table))
        jury = candidates.behind(name)
        check_no_images(context, jury)
        guard = Guard(classifier, jury, name, splits.preprocessing)
        guard.natural_scores = fitted.natural_scores(jury)[name]
        guard.false_alarm_rate, guard.class_names = settings.false_alarm_rate, names
        guard.harmless = Harmless(**config.harmless.amounts)  # type: ignore[arg-type]
        guard.kept = _kept_scores(context, fitted, guard)
        with runner.console.status("guard"), jury.on(context.device):
            guard.to(context.device)
            for condition in conditions(context):
                rejections[condition] = torch.cat(list(rejected(context, guard, condition)))
            guard.measured = [
                {"images": condition, "rejected": int(mask.sum()), "of": len(mask)}
                for condition, mask in rejections.items()
            ]
            specs = {key: entry.spec for key, entry in config.detectors.entries.items()}
            files.create(stage.folder, guard, context.setup.model.spec, specs, figures)

    made = [files.MANIFEST, *files.TENSOR_FILES]
    keyed = {key: value for key, value in asdict(settings).items() if value is not False}
    stage = Stage(("guard",), keyed | described, inputs, made, work=write)
    if runner.run(stage).rehearsed:
        return MadeGuard({"detector": expected_detector(context, fitted.jury)}, rejections)
    manifest = read_json(stage.folder / files.MANIFEST)
    return MadeGuard({key: manifest[key] for key in _SUMMARY}, rejections)


def expected_detector(context: Context, jury: Jury) -> str:
    """Return the guard's detector before it is chosen: the last choice, or else the winner of a tie."""
    if not jury.names or context.config.guard.detector:
        return context.config.guard.detector or ""
    candidates = context.config.candidates(jury)
    last = read_mapping(context.runner.folder.path / "guard" / files.MANIFEST).get("detector")
    return (
        last
        if last in candidates.names
        else chosen({n: {} for n in candidates.names}, candidates, 1)
    )


def _kept_scores(context: Context, fitted: FittedJury, guard: Guard) -> KeptScores:
    """Return the voters' scores of the calibration split's attacks, and of the user's own changes."""

    def votes(place: int) -> Tensor:
        scores = fitted.calibration_scores(guard.jury, place)
        return torch.stack([scores[name] for name in guard.voters], -1)

    attacks = {}
    for place, table in enumerate(part.table for part in fitted.calibration[:-1]):
        if (positive := table.correct & table.fooled.any(1)).any():
            attacked = table.versions(votes(place))[1]
            attacks[table.group] = attacked.where(table.fooled[..., None], FAILED)[positive]
    bundled = 1 + len(context.config.harmless.changes)
    return KeptScores(attacks, votes(-1)[:, bundled:])


def conditions(context: Context) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Return what false alarms are counted on, as functions of images [N, C, H, W] and their ids."""
    changes = context.config.harmless.all_changes(context.splits.preprocessing, {"test"})
    changed = {name: change.apply for name, change in {**USUAL.changes, **changes}.items()}
    return {"clean": lambda images, ids: images, **changed}


def rejected(context: Context, guard: Guard, condition: str) -> Iterator[Tensor]:
    """Yield for each batch of test images the mask [n] of those that are rejected in this condition."""
    tested = context.splits["test"][: context.config.guard.images]
    change = conditions(context)[condition]
    for batch in tested.batches(batch_size(context)):
        yield guard(change(batch.images, batch.ids)).rejected
