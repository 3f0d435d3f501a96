"""The stage that chooses a detector, sets its threshold and writes `guard/`."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from advjury.datamodules.stores import Images
from advjury.detectors.jury import Jury
from advjury.errors import require
from advjury.evaluation.metrics import mead
from advjury.experiment.stages.fit import Fitting
from advjury.guard import Guard, files
from advjury.guard.harmless import CHANGES
from advjury.networks.loading.models import ModelSpec
from advjury.support import ranks
from advjury.support.storage import fingerprint, read_json

MOST_NATURALS = 5000  # beyond this, more images hardly move a quantile


@dataclass(frozen=True)
class GuardSettings:
    """The `guard` section.

    Args:
        detector: The one that decides. By default the best on the calibration split.
        false_alarm_rate: The share of natural images that may be rejected.
        images: How many test images its false alarms are counted on.
    """

    detector: str | None = None
    false_alarm_rate: float = 0.05
    images: int = 500

    def __post_init__(self) -> None:
        require(self.images >= 1, f"images must be at least 1, not {self.images}.")


def guard_stage(
    fitting: Fitting, candidates: Jury, settings: GuardSettings, spec: ModelSpec
) -> dict[str, Any]:
    """Write the guard, unless that is done, and return what the report says of it."""
    features = fitting.features
    context, data = features.context, features.experiment.data
    naturals, tested = data["calibration"][:MOST_NATURALS], data["test"][: settings.images]
    inputs = {
        "classifier": features.classifier.fingerprint(),
        "calibration images": naturals.fingerprint(),
        "test images": tested.fingerprint(),
    }
    for name, result in fitting.results.items():
        inputs[f"detector {name}"] = f"{features.versions.get(name, '')}{result}"
    aggregates = {name: asdict(rule) for name, rule in candidates.aggregates.items()}
    described = {"aggregates": aggregates, "preprocessing": asdict(data.preprocessing)}
    if names := data.folder_names:
        inputs["class names"] = fingerprint(sorted(names.items()))
    stage = context.folder.open("guard", asdict(settings) | described, inputs)

    def judged(guard: Guard, images: Images, change: Callable[[Tensor], Tensor]) -> Tensor:
        size = features.batch_size
        batches = (images.batch(slice(i, i + size)).images for i in range(0, len(images), size))
        return torch.cat([guard(change(x).clamp(0, 1)).score for x in batches])

    def write() -> None:
        name = settings.detector or _best(fitting, candidates)
        jury = candidates.subset([name, *candidates.members_of(name)])
        guard = Guard(features.classifier, jury, name, data.preprocessing, data.shape)
        guard.class_names = names
        guard.to(context.hardware.device)
        guard.natural_scores = judged(guard, naturals, CHANGES["clean"]).to(context.hardware.device)
        guard.false_alarm_rate = settings.false_alarm_rate
        for condition, change in CHANGES.items():
            rejected = int((judged(guard, tested, change) > guard.threshold).sum())
            guard.measured.append({"images": condition, "rejected": rejected, "of": len(tested)})
        entries = fitting.roster.entries
        files.write(stage.folder, guard, spec, {n: entries[n].described for n in jury.detectors})
        for detector in jury.detectors.values():  # the classifier stays, with its fast copy
            detector.cpu()

    if not stage.finished:
        with context.console.status("guard"):
            ranks.on_root(write)
        context.folder.finish(stage, files.MANIFEST, *files.TENSOR_FILES)
    manifest = read_json(stage.folder / files.MANIFEST)
    return {key: manifest[key] for key in ("detector", "false_alarm_rate", "measured")}


def _best(fitting: Fitting, candidates: Jury) -> str:
    """By mean AUROC over the fitting suite's groups on the calibration split; the first of equals."""
    aurocs: dict[str, list[float]] = {}
    for table in fitting.calibration_tables():
        for name, scores in candidates.score(table.values).items():
            clean, attacked, _ = table.versions(scores)
            auroc = mead(clean[:, 0], attacked, table.fooled).auroc
            aurocs.setdefault(name, []).extend([] if math.isnan(auroc) else [auroc])
    return max(aurocs, key=lambda name: fmean(aurocs[name]))
