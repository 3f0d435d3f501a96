"""The stage that chooses a detector, sets its threshold and writes `guard/`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from advjury.callbacks import AgreeCallback
from advjury.datamodules.stored import TableDataModule
from advjury.datamodules.stores import Images
from advjury.detectors.jury import Jury
from advjury.errors import require
from advjury.experiment.folder import Stage
from advjury.experiment.stages.fit import Fitting
from advjury.guard import Guard, files
from advjury.guard.harmless import CHANGES
from advjury.lightning_modules.evaluation import EvaluationModule
from advjury.networks.loading.models import ModelSpec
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


def make_guard(
    fitting: Fitting, candidates: Jury, settings: GuardSettings, spec: ModelSpec
) -> dict[str, Any]:
    """Write the guard, unless that is done, and return what the report says of it."""
    features = fitting.features
    runner, data = features.runner, features.experiment.data
    naturals, tested = data["calibration"][:MOST_NATURALS], data["test"][: settings.images]
    inputs = {
        "classifier": features.classifier.fingerprint(),
        "calibration images": naturals.fingerprint(),
        "test images": tested.fingerprint(),
    }
    for name, result in fitting.results.items():
        inputs[f"detector {name}"] = f"{features.versions.get(name, '')}{result}"
    aggregates = {name: asdict(rule) for name, rule in candidates.aggregates.items()}
    described = {"aggregates": aggregates, "preprocessing": data.preprocessing.describe()}
    if names := data.folder_names:
        inputs["class names"] = fingerprint(sorted(names.items()))
    validation, device = AgreeCallback(), runner.hardware.device

    def validate(stage: Stage) -> None:
        """On the fitting suite's groups in the calibration split, under MEAD, which has no noise."""
        tables = [table.without_noise() for table in fitting.calibration_tables()]
        module = EvaluationModule(features.classifier, candidates)
        trainer = runner.trainer(stage, [validation])
        trainer.validate(module, TableDataModule(data, tables), verbose=False)

    def write(stage: Stage) -> None:
        # The first of equals, which torchmetrics' float32 might otherwise tell apart.
        name = settings.detector or max(
            candidates.names, key=lambda n: round(validation.means[f"{n}/auroc"], 6)
        )
        with runner.console.status("guard"), candidates.behind(name).on(device) as jury:
            guard = Guard(features.classifier, jury, name, data.preprocessing, data.shape).to(
                device
            )
            guard.class_names = names
            guard.natural_scores = judged(guard, naturals, CHANGES["clean"]).to(device)
            guard.false_alarm_rate = settings.false_alarm_rate
            for condition, change in CHANGES.items():
                rejected = int((judged(guard, tested, change) > guard.threshold).sum())
                guard.measured.append(
                    {"images": condition, "rejected": rejected, "of": len(tested)}
                )
            specs = {own: entry.spec for own, entry in fitting.roster.entries.items()}
            files.write(stage.folder, guard, spec, specs)

    def judged(guard: Guard, images: Images, change: Callable[[Tensor], Tensor]) -> Tensor:
        batches = images.batches(features.batch_size)
        return torch.cat([guard(change(batch.images).clamp(0, 1)).score for batch in batches])

    made = [files.MANIFEST, *files.TENSOR_FILES]
    choose = None if settings.detector else validate
    stage = Stage(("guard",), asdict(settings) | described, inputs, made, choose, write)
    manifest = read_json(runner.run(stage).folder / files.MANIFEST)
    return {key: manifest[key] for key in ("detector", "false_alarm_rate", "measured")}
