"""The stages that fit detectors' heads and calibrate them.

Heads learn from the fitting suite on the fit split, and are calibrated on the same suite on the
calibration split. Harmless changes count as natural in both.
"""

import copy
import math
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from torch import Tensor

from advjury.attacks import Group, Suite
from advjury.callbacks.writers import describe_arms
from advjury.data.load_data import Splits
from advjury.datamodules.feature_tables import TableDataModule
from advjury.detectors.attack_target import MOST_GUIDES, JuryTarget
from advjury.detectors.jury import Jury
from advjury.detectors.p_values import knots
from advjury.evaluation.at_threshold import natural_scores
from advjury.evaluation.metrics import detection, threshold_at
from advjury.evaluation.protocols import Arm, examples, family
from advjury.experiment.context import Context
from advjury.experiment.folder import Stage
from advjury.experiment.parallel_heads import Task, fit_heads, on_the_fitting_suite
from advjury.experiment.stages.features import STATE, FeatureJob, Version, open_features
from advjury.support.storage import fingerprint
from advjury.tables import FeatureTable

MOST_NATURALS = 5000  # beyond this, more images hardly move a quantile


@dataclass(frozen=True)
class Collected:
    """The finished features of one fitting group, or of `natural` images and their harmless changes."""

    job: FeatureJob
    keep_misclassified: bool
    natural: bool = False

    @cached_property
    def table(self) -> FeatureTable:
        """Return the table, which stays in memory because every head reads it."""
        return self.job.table().as_natural() if self.natural else self.job.table()

    @property
    def result(self) -> str:
        return self.job.stage.result

    def counted(self) -> FeatureTable:
        """Return the rows that the fitting suite counts."""
        return self.table if self.keep_misclassified else self.table.rows(self.table.correct)


@dataclass(frozen=True)
class FittedJury:
    """The experiment's whole jury, with the features that its heads are fitted on.

    Args:
        versions: Each member's version, as `prepare_members` returned it.
        calibration: All that was collected on the calibration split, with the natural images last.
        features: What each detector learns from, by its name and the split.
        hashes: A hash of each fitted detector's head and calibration.
    """

    jury: Jury
    versions: Mapping[str, Version]
    calibration: Sequence[Collected]
    features: Mapping[tuple[str, str], Sequence[Collected]]
    hashes: Mapping[str, str]

    @property
    def naturals(self) -> Collected:
        """Return the images that thresholds are set on."""
        return self.calibration[-1]

    def natural_scores(self, jury: Jury) -> dict[str, Tensor]:
        """Return each detector's highest score [N] among the versions of each of the `naturals`."""
        scores = jury.score(self.naturals.table.values)
        return {name: natural_scores(scores[name], self.naturals.table.harmless) for name in scores}

    def thresholds(self, jury: Jury, rate: float) -> dict[str, float]:
        """Return the threshold that a guard with each detector would have at this false-alarm `rate`."""
        return {n: threshold_at(scores, rate) for n, scores in self.natural_scores(jury).items()}

    def arms(self, name: str) -> list[Arm]:
        """Return the attacks that a detector's head was fitted on."""
        attacked = (part for part in self.features.get((name, "fit"), ()) if not part.natural)
        return [arm for part in attacked for arm in describe_arms(part.job.group)]

    def tables(self, name: str, split: str) -> list[FeatureTable]:
        """Return a detector's tables. Adaptive ones repeat, to hold about a third of the positives."""
        tables = [part.counted() for part in self.features[name, split]]
        adaptive = [table for table in tables if any("against" in arm for arm in table.arms)]
        every, few = (sum(int(table.fooled.sum()) for table in some) for some in (tables, adaptive))
        return [*tables, *adaptive * max(0, round((every - few) / (2 * max(1, few))) - 1)]

    def examples(self, name: str, split: str, skip: Collection[str] = ()) -> tuple[Tensor, Tensor]:
        """Return a detector's features [N, F] and bool labels [N], without the families to `skip`."""
        return examples(self.jury, name, self.tables(name, split), lambda a: family(a) not in skip)

    def can_leave_out(self, families: Collection[str]) -> bool:
        """Return whether every detector would still have successful attacks to learn from."""
        needed = (key for key in self.features if key[1] == "calibration" or self.arms(key[0]))
        return all(self.examples(*key, families)[1].any() for key in needed)


def fit_detectors(context: Context, jury: Jury, versions: Mapping[str, Version]) -> FittedJury:
    """Fit and calibrate the detectors that are fitted once, or load what was fitted."""
    config, once = context.config, context.config.fitted_once(jury)
    if not jury.detectors:
        return FittedJury(jury, versions, [], {}, {})
    heads = {name: each.head for name, each in once.detectors.items() if each.head.learns}
    taught = [name for name, head in heads.items() if head.needs_attacks and config.fitting.groups]
    learners = [name for name, head in heads.items() if name in taught or not head.needs_attacks]
    # Without harmless changes, the groups' own clean images serve as the natural ones.
    with_naturals = bool(config.harmless.changes) or not config.fitting.groups
    natural = [name for name in learners if name not in taught or with_naturals]
    fit = _collect(context, versions, "fit", once.subset(taught), once.subset(natural))
    calibration = _collect(context, versions, "calibration", once, once)

    def chosen(name: str, parts: list[Collected]) -> list[Collected]:
        groups = config.detectors.entries[name].fit_on or [part.job.group.name for part in parts]
        return [p for p in parts if (with_naturals if p.natural else p.job.group.name in groups)]

    # A head for natural images alone takes no group, whose noise is as large as its attacks.
    features = {(n, "fit"): chosen(n, fit) if n in taught else fit[-1:] for n in learners}
    features |= {(name, "calibration"): chosen(name, calibration) for name in once.detectors}
    fitted = _fit_heads(context, FittedJury(jury, versions, calibration, features, {}), learners)
    for name in once.detectors:
        work = partial(_calibrate, context, fitted, once, name)
        fitted = _finish(context, fitted, _stage(context, fitted, "calibration", name, work))
    for name in learners:
        fitted = _harden(context, fitted, once, name)
    return fitted


def refit_without(
    context: Context, fitted: FittedJury, names: Sequence[str], families: Sequence[Collection[str]]
) -> list[Jury]:
    """Return, for each set of attack `families`, a copy of these detectors that never met them."""
    original = context.config.fitted_once(fitted.jury).subset(names)
    juries = [copy.deepcopy(original) for _ in families]
    pairs = zip(juries, families, strict=True) if context.config.fitting.groups else ()
    work = [(jury, name, skip) for jury, skip in pairs for name in jury.detectors]
    if tasks := [_task(fitted, *each) for each in work if fitted.arms(each[1])]:
        fit_heads(tasks, "heads for unseen attacks", context.runner.console)
    for jury, name, skip in work:
        _calibrate(context, fitted, jury, name, skip)
    return juries


def group_size(suite: Suite, splits: Splits, split: str) -> int | None:
    """Return how many images each group of the fitting suite takes: the same share of either split."""
    return suite.images and math.ceil(suite.images * len(splits[split]) / len(splits["fit"]))


def _collect(
    context: Context, versions: Mapping[str, Version], split: str, attacked: Jury, natural: Jury
) -> list[Collected]:
    """Make one jury's features of the fitting suite, and then the other's of natural images."""
    suite, open_job = context.config.fitting, partial(open_features, context, versions)
    images, collected = group_size(suite, context.splits, split), []
    # Each group takes the next images of the split, so that the mixture covers all of it.
    for index, group in enumerate(suite.groups if attacked.detectors else ()):
        job = open_job((split,), attacked, group, split, images, index * (images or 0), True)
        context.runner.run(job.stage)
        collected.append(Collected(job, suite.keep_misclassified))
    if natural.detectors:
        group = Group(split, context.config.harmless.changes)
        job = open_job(("naturals",), natural, group, split, MOST_NATURALS)
        context.runner.run(job.stage)
        collected.append(Collected(job, suite.keep_misclassified, natural=True))
    return collected


def _fit_heads(context: Context, fitted: FittedJury, names: Sequence[str]) -> FittedJury:
    """Fit each head in its LightningModule if it has one, and the rest side by side."""
    detectors, runner, splits = fitted.jury.detectors, context.runner, context.splits

    @cache
    def fit_the_rest() -> None:
        if left := [n for n in names if not (stages[n].finished or detectors[n].head_module)]:
            fit_heads([_task(fitted, fitted.jury, name) for name in left], "heads", runner.console)

    def fit_in_module(name: str, kind: Any, stage: Stage) -> None:
        tables = [replace(t, values={name: t.values[name]}) for t in fitted.tables(name, "fit")]
        module = kind.around(detectors[name], splits.shape, splits.classes)
        trainer = runner.trainer(stage, max_epochs=1, limit_val_batches=0)
        with on_the_fitting_suite(stage.name):
            trainer.fit(module, TableDataModule(tables))

    stages = {n: runner.open(_stage(context, fitted, "detectors", n, fit_the_rest)) for n in names}
    for name, stage in stages.items():
        if path := detectors[name].head_module:
            stage.together = partial(fit_in_module, name, pkgutil.resolve_name(path))
        fitted = _finish(context, fitted, stage)
    return fitted


def _harden(context: Context, fitted: FittedJury, once: Jury, name: str) -> FittedJury:
    """Attack the detector as it stands, fit it again with those images too, and repeat."""
    hardening, jury = context.config.detectors.entries[name].harden, once.subset([name])
    if hardening is None:
        return fitted
    guides = context.splits["fit"].batch(slice(MOST_GUIDES)).images
    versions = [fitted.versions[member].hash for member in jury.members]
    open_job = partial(open_features, context, fitted.versions, ("hardening", name), jury)

    def refit() -> None:
        jury.detectors[name].fit(*fitted.examples(name, "fit"))
        _calibrate(context, fitted, once, name)

    for turn in range(hardening.rounds):
        target = JuryTarget(jury, name, guides, version=fingerprint(versions, fitted.hashes[name]))
        group = hardening.group(f"round-{turn + 1}", name, target)
        job = open_job(group, "fit", hardening.images, turn * hardening.images)
        context.runner.run(job.stage)
        more = Collected(job, context.config.fitting.keep_misclassified)
        features = {**fitted.features, (name, "fit"): [*fitted.features[name, "fit"], more]}
        fitted = replace(fitted, features=features)
        stage = _stage(context, fitted, "hardening", name, refit, group.name)
        fitted = _finish(context, fitted, stage)
    return fitted


def _stage(
    context: Context, fitted: FittedJury, kind: str, name: str, work: Callable[[], None], *more: str
) -> Stage:
    """Return the stage `kind/name/more`, which keeps what `work` teaches the detector `name`."""
    config, split = context.config, "calibration" if kind == "calibration" else "fit"
    ranked = kind != "detectors" and _vetoes(config.fitted_once(fitted.jury), name)

    def state(stage: Stage) -> dict[str, Tensor]:
        with on_the_fitting_suite(stage.name):
            work()
        tensors = fitted.jury.detectors[name].state_dict()
        kept = ("head", "calibration", *["natural_ranks"] * ranked)
        return {k: v for k, v in tensors.items() if k.split(".")[0] in kept}

    settings = config.detectors.entries[name].described
    settings |= {"keep_misclassified": config.fitting.keep_misclassified}
    version, parts = fitted.versions.get(name), fitted.features[name, split]
    inputs = {
        f"{split} features": fingerprint([part.result for part in parts]),
        "head": fitted.hashes.get(name),
        f"detector {name}": version and version.hash,  # outside code may be the head
    }
    if ranked:
        inputs["natural images"] = fitted.naturals.result
    return Stage((kind, name, *more), settings, inputs, [STATE], work=state)


def _finish(context: Context, fitted: FittedJury, stage: Stage) -> FittedJury:
    """Run a `_stage`, give its detector the state that it kept, and note the new hash."""
    detector = fitted.jury.detectors[name := stage.place[1]]
    detector.load_state_dict(detector.state_dict() | context.runner.run(stage).tensors())
    return replace(fitted, hashes={**fitted.hashes, name: stage.result})


def _calibrate(
    context: Context, fitted: FittedJury, jury: Jury, name: str, skip: Collection[str] = ()
) -> None:
    detector, table = jury.detectors[name], fitted.naturals.table
    if _vetoes(jury, name):
        scores = detector.score(jury.inputs(name, table.values).flatten(0, 1))
        detector.natural_ranks = knots(natural_scores(scores.view(len(table), -1), table.harmless))
    if not context.config.fitting.groups:
        return
    features, adversarial = fitted.examples(name, "calibration", skip)
    detector.calibrate(features, adversarial)
    scores = detector.score(features)
    if not skip and (auroc := detection(scores[~adversarial], scores[adversarial]).auroc) < 0.5:
        context.runner.console.print(
            f"Warning: {name} is below chance on the calibration split (AUROC {100 * auroc:.1f}). "
            "It is not flipped. If it is your own, check its `direction`."
        )


def _vetoes(jury: Jury, name: str) -> bool:
    return any(rule.vetoes and name in (rule.members or ()) for rule in jury.aggregates.values())


def _task(fitted: FittedJury, jury: Jury, name: str, skip: Collection[str] = ()) -> Task:
    return Task(f"detectors/{name}", jury.detectors[name], *fitted.examples(name, "fit", skip))
