"""The stages that fit detectors' heads and calibrate them.

Heads learn from the fitting suite on the fit split, and are calibrated on the same suite on the
calibration split. Harmless changes count as natural in both.
"""

import copy
import math
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from torch import Tensor

from advjury.attacks import Group, Suite
from advjury.callbacks.writers import describe_arms
from advjury.data.load_data import Splits
from advjury.datamodules.stored import TableDataModule
from advjury.detectors.jury import Jury
from advjury.detectors.ranks import knots
from advjury.detectors.target import MOST_GUIDES, JuryTarget
from advjury.evaluation.metrics import detection, threshold_at
from advjury.evaluation.operating import natural_scores
from advjury.evaluation.protocols import Arm, examples, family
from advjury.experiment.context import Context
from advjury.experiment.folder import Stage
from advjury.experiment.side_by_side import Task, fit_heads, on_the_fitting_suite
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

    def counted(self) -> FeatureTable:
        """Return the rows that the fitting suite counts."""
        return self.table if self.keep_misclassified else self.table.rows(self.table.correct)


@dataclass(frozen=True)
class FittedJury:
    """The experiment's whole jury after fitting, and the features that it was fitted on.

    Args:
        versions: Each member's, as `prepare_members` returned them.
        hashes: A hash of each fitted detector's head and calibration.
        learnt_from, calibrated_on: Each such detector's features of the fit and calibration splits.
        calibration: All that was collected on the calibration split, with the natural images last.
    """

    jury: Jury
    versions: Mapping[str, Version]
    hashes: Mapping[str, str]
    learnt_from: Mapping[str, Sequence[Collected]]
    calibrated_on: Mapping[str, Sequence[Collected]]
    calibration: Sequence[Collected]

    @property
    def naturals_hash(self) -> str:
        """Return a hash of the natural images' features, which thresholds are set on."""
        return self.calibration[-1].job.stage.result

    def natural_scores(self, jury: Jury) -> dict[str, Tensor]:
        """Return each detector's highest score [N] among the versions of each natural image."""
        table = self.calibration[-1].table
        scores = jury.score(table.values)
        return {name: natural_scores(scores[name], table.harmless) for name in scores}

    def thresholds(self, jury: Jury, rate: float) -> dict[str, float]:
        """Return the threshold that a guard with each detector would have at this false-alarm `rate`."""
        return {n: threshold_at(scores, rate) for n, scores in self.natural_scores(jury).items()}

    def arms(self, name: str) -> list[Arm]:
        """Return the attacks that a detector's head was fitted on."""
        attacked = (part for part in self.learnt_from.get(name, ()) if not part.natural)
        return [arm for part in attacked for arm in describe_arms(part.job.group)]

    def can_leave_out(self, families: Collection[str]) -> bool:
        """Return whether every detector would still have successful attacks to learn from."""
        taught = [(n, parts) for n, parts in self.learnt_from.items() if self.arms(n)]
        return all(
            _examples(self.jury, name, parts, families)[1].any()
            for name, parts in (*self.calibrated_on.items(), *taught)
        )


def fit_detectors(context: Context, jury: Jury, versions: Mapping[str, Version]) -> FittedJury:
    """Fit and calibrate the detectors that are fitted once, or load what was fitted."""
    if not jury.detectors:
        return FittedJury(jury, versions, {}, {}, {}, [])
    fitting = _Fitting(context, context.config.fitted_once(jury), versions)
    detectors, has_attacks = fitting.jury.detectors, bool(context.config.fitting.groups)
    heads = {name: detector.head for name, detector in detectors.items() if detector.head.learns}
    taught = [name for name, head in heads.items() if head.needs_attacks and has_attacks]
    learners = [name for name, head in heads.items() if name in taught or not head.needs_attacks]

    groups = fitting.collect_groups("fit", taught) if taught else []
    natural = [name for name in learners if name not in taught or fitting.learns_naturals]
    naturals = [fitting.collect_naturals("fit", natural)] if natural else []
    # The groups' noisy copies are as large as their attacks, so the other heads get none of them.
    learnt_from = {
        n: fitting.chosen(n, groups, naturals) if n in taught else naturals for n in learners
    }
    fitting.fit_heads(learnt_from)

    groups = fitting.collect_groups("calibration", fitting.jury.names)
    naturals = [fitting.collect_naturals("calibration", fitting.jury.names)]
    calibrated_on = {name: fitting.chosen(name, groups, naturals) for name in detectors}
    for name, parts in calibrated_on.items():
        work = partial(_calibrate, context, fitting.jury, name, parts, naturals[0])
        fitting.finish(fitting.stage(("calibration", name), name, parts, work, naturals[0]), name)
    for name in learners:
        learnt_from[name] = fitting.harden(
            name, learnt_from[name], calibrated_on[name], naturals[0]
        )
    return FittedJury(jury, versions, fitting.hashes, learnt_from, calibrated_on, groups + naturals)


def refit_without(
    context: Context, fitted: FittedJury, names: Sequence[str], families: Sequence[Collection[str]]
) -> list[Jury]:
    """Return, for each set of attack `families`, a copy of these detectors that never met them."""
    original = context.config.fitted_once(fitted.jury).subset(names)
    juries = [copy.deepcopy(original) for _ in families]
    pairs = zip(juries, families, strict=True) if context.config.fitting.groups else ()
    work = [(jury, name, left_out) for jury, left_out in pairs for name in jury.detectors]
    tasks = [
        _task(jury, name, fitted.learnt_from[name], left_out)
        for jury, name, left_out in work
        if jury.detectors[name].head.needs_attacks
    ]
    if tasks:
        fit_heads(tasks, "heads for unseen attacks", context.runner.console)
    for jury, name, left_out in work:
        _calibrate(
            context, jury, name, fitted.calibrated_on[name], fitted.calibration[-1], left_out
        )
    return juries


@dataclass(frozen=True)
class _Fitting:
    """The steps of `fit_detectors`. Each stage that they finish enters its result in `hashes`."""

    context: Context
    jury: Jury
    versions: Mapping[str, Version]
    hashes: dict[str, str] = field(default_factory=dict)

    @property
    def learns_naturals(self) -> bool:
        """Return whether heads need natural images beside the groups' own clean ones."""
        return bool(self.context.config.harmless.changes) or not self.context.config.fitting.groups

    def collect_groups(self, split: str, names: Sequence[str]) -> list[Collected]:
        """Give each fitting group the next images of the split, so that together they cover it."""
        suite = self.context.config.fitting
        images = group_size(suite, self.context.splits, split)
        return [
            self._collect((split,), names, group, split, images, index * (images or 0), True)
            for index, group in enumerate(suite.groups)
        ]

    def collect_naturals(self, split: str, names: Sequence[str]) -> Collected:
        group = Group(split, self.context.config.harmless.changes)
        return replace(
            self._collect(("naturals",), names, group, split, MOST_NATURALS), natural=True
        )

    def _collect(self, place: tuple[str, ...], names: Sequence[str], *job: Any) -> Collected:
        opened = open_features(self.context, self.versions, place, self.jury.subset(names), *job)
        self.context.runner.run(opened.stage)
        return Collected(opened, self.context.config.fitting.keep_misclassified)

    def chosen(
        self, name: str, groups: list[Collected], naturals: list[Collected]
    ) -> list[Collected]:
        """Return the features that a detector's `fit_on` selects."""
        fit_on = self.context.config.detectors.entries[name].fit_on
        groups = [part for part in groups if fit_on is None or part.job.group.name in fit_on]
        return groups + naturals * self.learns_naturals

    def fit_heads(self, learnt_from: Mapping[str, list[Collected]]) -> None:
        """Fit each head in its LightningModule if it has one, and the rest side by side."""
        detectors, runner = self.jury.detectors, self.context.runner

        @cache
        def fit_the_rest() -> None:
            left = [n for n in stages if not (stages[n].finished or detectors[n].head_module)]
            if tasks := [_task(self.jury, name, learnt_from[name]) for name in left]:
                fit_heads(tasks, "heads", runner.console)

        def fit_in_module(name: str, stage: Stage) -> None:
            kind, splits = (
                pkgutil.resolve_name(str(detectors[name].head_module)),
                self.context.splits,
            )
            module = kind.around(detectors[name], splits.shape, splits.classes)
            tables = [
                replace(t, values={name: t.values[name]}) for t in _balanced(learnt_from[name])
            ]
            trainer = runner.trainer(stage, max_epochs=1, limit_val_batches=0)
            with on_the_fitting_suite(stage.name):
                trainer.fit(module, TableDataModule(tables))

        stages = {
            name: runner.open(self.stage(("detectors", name), name, parts, fit_the_rest))
            for name, parts in learnt_from.items()
        }
        for name, stage in stages.items():
            stage.together = partial(fit_in_module, name) if detectors[name].head_module else None
            self.finish(stage, name)

    def harden(
        self, name: str, parts: list[Collected], calibration: list[Collected], naturals: Collected
    ) -> list[Collected]:
        """Attack the detector, fit it again with those images too, and repeat. Return all `parts`."""
        hardening, jury = (
            self.context.config.detectors.entries[name].harden,
            self.jury.subset([name]),
        )
        if hardening is None:
            return parts
        guides = self.context.splits["fit"].batch(slice(MOST_GUIDES)).images
        versions, place = (
            [self.versions[member].hash for member in jury.members],
            ("hardening", name),
        )

        def refit() -> None:
            jury.detectors[name].fit(*_examples(jury, name, parts))
            _calibrate(self.context, self.jury, name, calibration, naturals)

        for turn in range(hardening.rounds):
            target = JuryTarget(
                jury, name, guides, version=fingerprint(versions, self.hashes[name])
            )
            group, count = hardening.group(f"round-{turn + 1}", name, target), hardening.images
            parts = [*parts, self._collect(place, [name], group, "fit", count, turn * count)]
            self.finish(self.stage((*place, group.name), name, parts, refit, naturals), name)
        return parts

    def stage(
        self,
        place: tuple[str, ...],
        name: str,
        parts: Sequence[Collected],
        work: Callable[[], None],
        naturals: Collected | None = None,
    ) -> Stage:
        """Return a stage that keeps what `work` learns from `parts`. One that calibrates has `naturals`."""
        config, ranked = self.context.config, naturals if _vetoes(self.jury, name) else None

        def fitted(stage: Stage) -> dict[str, Tensor]:
            with on_the_fitting_suite(stage.name):
                work()
            state = self.jury.detectors[name].state_dict()
            kept = ("head", "calibration", *["natural_ranks"] * bool(ranked))
            return {k: v for k, v in state.items() if k.split(".")[0] in kept}

        settings = config.detectors.entries[name].described
        settings |= {"keep_misclassified": config.fitting.keep_misclassified}
        split, version = (
            "calibration" if place[0] == "calibration" else "fit",
            self.versions.get(name),
        )
        inputs = {
            f"{split} features": fingerprint([part.job.stage.result for part in parts]),
            "head": self.hashes.get(name),
            f"detector {name}": version and version.hash,  # outside code may be the head
        }
        if ranked:
            inputs["natural images"] = ranked.job.stage.result
        return Stage(place, settings, inputs, [STATE], work=fitted)

    def finish(self, stage: Stage, name: str) -> None:
        detector = self.jury.detectors[name]
        detector.load_state_dict(detector.state_dict() | self.context.runner.run(stage).tensors())
        self.hashes[name] = stage.result


def group_size(suite: Suite, splits: Splits, split: str) -> int | None:
    """Return how many images each group of the fitting suite takes: the same share of either split."""
    return suite.images and math.ceil(suite.images * len(splits[split]) / len(splits["fit"]))


def _calibrate(
    context: Context,
    jury: Jury,
    name: str,
    parts: Sequence[Collected],
    naturals: Collected,
    left_out: Collection[str] | None = None,
) -> None:
    detector, table = jury.detectors[name], naturals.table
    if _vetoes(jury, name):
        scores = detector.score(jury.inputs(name, table.values).flatten(0, 1))
        detector.natural_ranks = knots(natural_scores(scores.view(len(table), -1), table.harmless))
    if not context.config.fitting.groups:
        return
    features, adversarial = _examples(jury, name, parts, left_out or ())
    detector.calibrate(features, adversarial)
    scores = detector.score(features)
    auroc = detection(scores[~adversarial], scores[adversarial]).auroc
    if left_out is None and auroc < 0.5:
        context.runner.console.print(
            f"Warning: {name} is below chance on the calibration split (AUROC {100 * auroc:.1f}). "
            "It is not flipped. If it is your own, check its `direction`."
        )


def _vetoes(jury: Jury, name: str) -> bool:
    return any(rule.vetoes and name in (rule.members or ()) for rule in jury.aggregates.values())


def _task(
    jury: Jury, name: str, parts: Sequence[Collected], left_out: Collection[str] = ()
) -> Task:
    return Task(f"detectors/{name}", jury.detectors[name], *_examples(jury, name, parts, left_out))


def _examples(
    jury: Jury, name: str, parts: Sequence[Collected], left_out: Collection[str] = ()
) -> tuple[Tensor, Tensor]:
    """Return a detector's features [N, F] and bool labels [N], without some families of attacks."""
    return examples(jury, name, _balanced(parts), lambda arm: family(arm) not in left_out)


def _balanced(parts: Sequence[Collected]) -> list[FeatureTable]:
    """Return the tables, with the adaptive ones repeated until they hold a third of the positives."""
    tables = [part.counted() for part in parts]
    adaptive = [table for table in tables if any("against" in arm for arm in table.arms)]
    every, few = (sum(int(table.fooled.sum()) for table in some) for some in (tables, adaptive))
    return [*tables, *adaptive * max(0, round((every - few) / (2 * max(1, few))) - 1)]
