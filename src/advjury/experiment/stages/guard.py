"""The stage that chooses a detector, sets its threshold and writes `guard/`."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from advjury.callbacks import AgreeCallback
from advjury.datamodules.stored import TableDataModule
from advjury.detectors.jury import Jury
from advjury.errors import require
from advjury.evaluation.metrics import Classes, detection
from advjury.evaluation.protocols import family
from advjury.evaluation.results import mean_known
from advjury.experiment.folder import Stage
from advjury.experiment.stages.fit import Fitting
from advjury.guard import Guard, files
from advjury.guard.harmless import USUAL
from advjury.lightning_modules.evaluation import EvaluationModule
from advjury.networks.loading.models import ModelSpec
from advjury.support.storage import fingerprint, read_json
from advjury.tables import FeatureTable

_CLOSE = 0.005  # about the sampling error of an AUROC on some hundred images


@dataclass(frozen=True)
class GuardSettings:
    """The `guard` section.

    Args:
        detector: The one that decides. By default the best on the calibration split, against
            attacks that it has met and ones that it has not.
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
    tested = data["test"][: settings.images]
    inputs = {
        "classifier": features.classifier.fingerprint(),
        "calibration images": fitting.naturals.stage.result,
        "test images": tested.fingerprint(),
    }
    for name, result in fitting.results.items():
        inputs[f"detector {name}"] = f"{features.versions.get(name, '')}{result}"
    aggregates = {name: rule.describe() for name, rule in candidates.aggregates.items()}
    described = {"aggregates": aggregates, "preprocessing": data.preprocessing.describe()}
    described["harmless"] = asdict(fitting.harmless)
    if names := data.label_names:
        inputs["class names"] = fingerprint(sorted(names.items()))
    validation, device = AgreeCallback(), runner.hardware.device

    def validate(stage: Stage) -> None:
        """On the fitting suite's groups in the calibration split, under MEAD, which has no noise."""
        tables = [table.without_noise() for table in fitting.calibration_tables()]
        module = EvaluationModule(features.classifier, candidates)
        trainer = runner.trainer(stage, [validation])
        trainer.validate(module, TableDataModule(data, tables), verbose=False)

    def write(stage: Stage) -> None:
        figures = {} if settings.detector else _figures(fitting, candidates, validation.means)
        name = settings.detector or chosen(figures, candidates)
        scores = fitting.natural_scores(candidates.behind(name))[name]
        with runner.console.status("guard"), candidates.behind(name).on(device) as jury:
            guard = Guard(features.classifier, jury, name, data.preprocessing).to(device)
            guard.class_names = names
            guard.natural_scores = scores.to(device)
            guard.false_alarm_rate = settings.false_alarm_rate
            changes = {"clean": None} | USUAL.changes | fitting.harmless.changes
            for condition, change in changes.items():
                batches = (batch.images for batch in tested.batches(features.batch_size))
                verdicts = (guard(change.apply(x) if change else x) for x in batches)
                rejected = sum(int(verdict.rejected.sum()) for verdict in verdicts)
                guard.measured.append(
                    {"images": condition, "rejected": rejected, "of": len(tested)}
                )
            specs = {own: entry.spec for own, entry in fitting.roster.entries.items()}
            known = {
                n: {k: v for k, v in own.items() if not math.isnan(v)} for n, own in figures.items()
            }
            files.create(stage.folder, guard, spec, specs, known)

    made = [files.MANIFEST, *files.TENSOR_FILES]
    choose = None if settings.detector else validate
    stage = Stage(("guard",), asdict(settings) | described, inputs, made, choose, write)
    manifest = read_json(runner.run(stage).folder / files.MANIFEST)
    return {
        key: manifest[key] for key in ("detector", "false_alarm_rate", "measured", "candidates")
    }


def chosen(figures: Mapping[str, Mapping[str, float]], candidates: Jury) -> str:
    """The best by the mean of its `figures`, or else the best veto with a witness that comes close.

    No attack here knows the guard, and against one that does, a witness must not be outvoted.
    """
    # Rounded, since torchmetrics' float32 would tell equals apart.
    means = {name: round(mean_known(own.values()), 6) for name, own in figures.items()}
    close = [
        name
        for name, rule in candidates.aggregates.items()
        if rule.vetoes and means[name] >= max(means.values()) - _CLOSE
        if any(candidates.detectors[own].second_classifier() for own in rule.members or ())
    ]
    return max(close or means, key=means.__getitem__)


def _figures(
    fitting: Fitting, candidates: Jury, seen: Mapping[str, float]
) -> dict[str, dict[str, float]]:
    """Each candidate's mean AUROC on the calibration split: as fitted, and with each group's attack
    families left out of the fit. That is NaN where the fitting suite has too few families."""
    by_families: dict[frozenset[str], list[FeatureTable]] = {}
    for table in fitting.calibration_tables():
        by_families.setdefault(frozenset(map(family, table.arms)), []).append(table.without_noise())
    left_out = (
        [own for own in by_families if fitting.can_leave_out(own)] if candidates.names[1:] else []
    )
    unseen: dict[str, list[float]] = {name: [] for name in candidates.names}
    for families, jury in zip(left_out, fitting.without(candidates.names, left_out), strict=True):
        jury.aggregates = candidates.aggregates
        for table in by_families[families]:
            for name, scores in jury.score(table.values).items():
                unseen[name].append(detection(*Classes.of(scores, table.fooled).flat).auroc)
    return {n: {"seen": seen[f"{n}/auroc"], "unseen": mean_known(own)} for n, own in unseen.items()}
