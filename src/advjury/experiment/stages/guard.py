"""The stage that chooses a detector, sets its threshold and writes `guard/`."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from advjury.callbacks import AgreeCallback
from advjury.datamodules.feature_tables import TableDataModule
from advjury.detectors.jury import Jury
from advjury.evaluation.metrics import Classes, detection
from advjury.evaluation.protocols import family
from advjury.evaluation.results import mean_known
from advjury.experiment.context import Context
from advjury.experiment.folder import Stage
from advjury.experiment.stages.features import Version, batch_size
from advjury.experiment.stages.fit import FittedJury, refit_without
from advjury.guard import Guard, files
from advjury.guard.harmless import USUAL
from advjury.lightning_modules.evaluation import EvaluationModule
from advjury.support.storage import fingerprint, read_json
from advjury.tables import FeatureTable

_CLOSE = 0.005  # about the sampling error of an AUROC on some hundred images


def make_guard(context: Context, fitted: FittedJury) -> dict[str, Any]:
    """Write the guard, unless that is done, and return what the report says of it."""
    config, runner, splits = context.config, context.runner, context.splits
    classifier, settings = context.classifier, config.guard
    candidates = config.candidates(fitted.jury)
    tested = splits["test"][: settings.images]
    inputs = {
        "classifier": classifier.fingerprint(),
        "calibration images": fitted.naturals.result,
        "test images": tested.fingerprint(),
    }
    for name, result in fitted.hashes.items():
        inputs[f"detector {name}"] = fitted.versions.get(name, Version("")).hash + result
    aggregates = {name: rule.describe() for name, rule in candidates.aggregates.items()}
    described = {"aggregates": aggregates, "preprocessing": splits.preprocessing.describe()}
    described["harmless"] = asdict(config.harmless)
    if names := splits.label_names:
        inputs["class names"] = fingerprint(sorted(names.items()))
    validation, device = AgreeCallback(), context.device

    def validate(stage: Stage) -> None:
        """Judge the candidates on the fitting suite's groups in the calibration split."""
        module = EvaluationModule(classifier, candidates)
        trainer = runner.trainer(stage, [validation])
        trainer.validate(module, TableDataModule(_calibration_tables(fitted)), verbose=False)

    def write(stage: Stage) -> None:
        figures = {} if settings.detector else _figures(context, fitted, validation.means)
        name = settings.detector or chosen(figures, candidates)
        scores = fitted.natural_scores(candidates.behind(name))[name]
        with runner.console.status("guard"), candidates.behind(name).on(device) as jury:
            guard = Guard(classifier, jury, name, splits.preprocessing).to(device)
            guard.class_names = names
            guard.natural_scores = scores.to(device)
            guard.false_alarm_rate = settings.false_alarm_rate
            changes = {"clean": None} | USUAL.changes | config.harmless.changes
            for condition, change in changes.items():
                batches = (batch.images for batch in tested.batches(batch_size(context)))
                verdicts = (guard(change.apply(x) if change else x) for x in batches)
                rejected = sum(int(verdict.rejected.sum()) for verdict in verdicts)
                guard.measured.append(
                    {"images": condition, "rejected": rejected, "of": len(tested)}
                )
            specs = {key: entry.spec for key, entry in config.detectors.entries.items()}
            known = {
                n: {k: v for k, v in row.items() if not math.isnan(v)} for n, row in figures.items()
            }
            files.create(stage.folder, guard, context.setup.model.spec, specs, known)

    made = [files.MANIFEST, *files.TENSOR_FILES]
    choose = None if settings.detector else validate
    stage = Stage(("guard",), asdict(settings) | described, inputs, made, choose, write)
    manifest = read_json(runner.run(stage).folder / files.MANIFEST)
    return {
        key: manifest[key] for key in ("detector", "false_alarm_rate", "measured", "candidates")
    }


def chosen(figures: Mapping[str, Mapping[str, float]], candidates: Jury) -> str:
    """Return the candidate with the best mean figure, or a veto with a witness that comes close.

    No attack here knows the guard, and against one that does, a witness must not be outvoted.
    """
    # Rounded, since torchmetrics' float32 would tell equals apart.
    means = {name: round(mean_known(row.values()), 6) for name, row in figures.items()}
    close = [
        name
        for name, rule in candidates.aggregates.items()
        if rule.vetoes and means[name] >= max(means.values()) - _CLOSE
        if any(candidates.detectors[part].second_classifier() for part in rule.members or ())
    ]
    return max(close or means, key=means.__getitem__)


def _calibration_tables(fitted: FittedJury) -> list[FeatureTable]:
    """Return each fitting group's table as MEAD takes it, which is without noisy images."""
    return [part.counted().without_noise() for part in fitted.calibration if not part.natural]


def _figures(
    context: Context, fitted: FittedJury, seen: Mapping[str, float]
) -> dict[str, dict[str, float]]:
    """Return each candidate's mean AUROC on the calibration split: as fitted, and with each group's
    attack families left out of the fit. That is NaN where the fitting suite has too few families."""
    candidates = context.config.candidates(fitted.jury)
    by_families: dict[frozenset[str], list[FeatureTable]] = {}
    for table in _calibration_tables(fitted):
        by_families.setdefault(frozenset(map(family, table.arms)), []).append(table)
    left_out = list(filter(fitted.can_leave_out, by_families)) if candidates.names[1:] else []
    juries = refit_without(context, fitted, candidates.names, left_out)
    unseen: dict[str, list[float]] = {name: [] for name in candidates.names}
    for families, jury in zip(left_out, juries, strict=True):
        jury.aggregates = candidates.aggregates
        for table in by_families[families]:
            for name, scores in jury.score(table.values).items():
                unseen[name].append(detection(*Classes.of(scores, table.fooled).flat).auroc)
    return {n: {"seen": seen[f"{n}/auroc"], "unseen": mean_known(unseen[n])} for n in unseen}
