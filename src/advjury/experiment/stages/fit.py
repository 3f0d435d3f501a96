"""The stages that fit detectors' heads and calibrate them."""

import copy
import math
import pkgutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from advjury.attacks import Group, Suite
from advjury.callbacks.writers import describe_arms
from advjury.datamodules import Data
from advjury.datamodules.stored import TableDataModule
from advjury.detectors import Detector
from advjury.detectors.jury import Jury
from advjury.detectors.ranks import knots
from advjury.detectors.target import MOST_GUIDES, JuryTarget
from advjury.evaluation.metrics import detection, threshold_at
from advjury.evaluation.operating import natural_scores
from advjury.evaluation.protocols import Arm, examples, family
from advjury.experiment.folder import Stage
from advjury.experiment.hardening import balanced
from advjury.experiment.roster import Roster
from advjury.experiment.side_by_side import Task, fit_heads, on_the_fitting_suite
from advjury.experiment.stages.features import STATE, FeatureJob, Features
from advjury.guard.harmless import Harmless
from advjury.support.storage import fingerprint
from advjury.tables import FeatureTable

MOST_NATURALS = 5000  # beyond this, more images hardly move a quantile


@dataclass
class Fitting:
    """Heads learn from the fitting suite on the fit split, and are calibrated on the same suite on
    the calibration split. Harmless changes count as natural in both."""

    features: Features
    roster: Roster
    jury: Jury
    suite: Suite
    harmless: Harmless
    results: dict[str, str] = field(default_factory=dict)
    """By detector: a hash of its fitted and calibrated state."""
    _jobs: dict[str, list[FeatureJob]] = field(default_factory=dict)
    _naturals: dict[str, FeatureJob] = field(default_factory=dict)
    _rounds: dict[str, list[FeatureJob]] = field(default_factory=dict)
    _loaded: dict[str, FeatureTable] = field(default_factory=dict)

    def run(self) -> None:
        """Fit and calibrate every detector of the jury, or load what was fitted."""
        heads = {name: own.head for name, own in self.jury.detectors.items() if own.head.learns}
        taught = [name for name, head in heads.items() if head.needs_attacks and self.suite.groups]
        learners = [
            name for name, head in heads.items() if name in taught or not head.needs_attacks
        ]
        if taught:
            self._collect("fit", self.jury.subset(taught))
        if natural := [name for name in learners if name not in taught or self._learns_naturals]:
            self._collect_naturals("fit", self.jury.subset(natural))
        self._fit_heads(learners)
        self._collect("calibration", self.jury)
        self._collect_naturals("calibration", self.jury)
        for name in self.jury.detectors:
            work = partial(self._calibrate, self.jury, name)
            self._finish(self._stage(("calibration", name), name, "calibration", work), name)
        for name in learners:
            self._harden(name)

    def without(self, names: Sequence[str], families: Sequence[Collection[str]]) -> list[Jury]:
        """For each set of attack `families`, a copy of these detectors that never met them."""
        juries = [copy.deepcopy(self.jury.subset(names)) for _ in families]
        work = [
            (jury, name, partial(_outside, left_out))
            for jury, left_out in zip(juries, families, strict=True)
            for name in jury.detectors
            if self.suite.groups
        ]
        learning = ((name, jury.detectors[name], use) for jury, name, use in work)
        tasks = [self._task(*own) for own in learning if own[1].head.needs_attacks]
        self._fit("heads for unseen attacks", tasks)
        for jury, name, use in work:
            self._calibrate(jury, name, use, warn=False)
        return juries

    def can_leave_out(self, families: Collection[str]) -> bool:
        """Whether every detector would still have successful attacks to learn from."""
        return all(
            examples(self.jury, name, self._tables(name, split), partial(_outside, families))[
                1
            ].any()
            for name, detector in self.jury.detectors.items()
            for split in ("calibration", *["fit"] * detector.head.needs_attacks)
        )

    @property
    def naturals(self) -> FeatureJob:
        """The calibration images that thresholds are set on, with their harmless changes."""
        return self._naturals["calibration"]

    def thresholds(self, jury: Jury, rate: float) -> dict[str, float]:
        """Each one's, as a guard with it would have at this false-alarm `rate`."""
        return {name: threshold_at(own, rate) for name, own in self.natural_scores(jury).items()}

    def natural_scores(self, jury: Jury) -> dict[str, Tensor]:
        """Each one's highest score [N] among the versions of each of the `naturals`."""
        table = self._table(self.naturals)
        return {
            n: natural_scores(own, table.harmless) for n, own in jury.score(table.values).items()
        }

    def arms(self, name: str) -> list[Arm]:
        """The attacks that a detector's head was fitted on."""
        if not (self.suite.groups and self.jury.detectors[name].head.needs_attacks):
            return []
        jobs = (job for job in self._chosen(name, "fit") if job is not self._naturals.get("fit"))
        return [arm for job in jobs for arm in describe_arms(job.group)]

    def calibration_tables(self) -> list[FeatureTable]:
        """Each group's features on the calibration split."""
        return self._read(self._jobs["calibration"])

    def _collect(self, split: str, jury: Jury) -> None:
        """Each group takes the next `images` of the split, so that the mixture covers all of it."""
        images = group_size(self.suite, self.features.experiment.data, split)
        self._jobs[split] = []
        for index, group in enumerate(self.suite.groups):
            offset = index * (images or 0)
            job = self.features.open((split,), jury, group, split, images, offset, True)
            self.features.runner.run(job.stage)
            self._jobs[split].append(job)

    def _collect_naturals(self, split: str, jury: Jury) -> None:
        group = Group(split, self.harmless.changes)
        self._naturals[split] = self.features.open(("naturals",), jury, group, split, MOST_NATURALS)
        self.features.runner.run(self._naturals[split].stage)

    @property
    def _learns_naturals(self) -> bool:
        """Otherwise the groups' own clean images serve."""
        return bool(self.harmless.changes) or not self.suite.groups

    def _fit_heads(self, names: Sequence[str]) -> None:
        """Each in its own LightningModule if it has one. The rest are fitted side by side."""
        detectors, runner = self.jury.detectors, self.features.runner

        @cache
        def fit_the_rest() -> None:
            left = [n for n in names if not (stages[n].finished or detectors[n].head_module)]
            self._fit("heads", [self._task(name, detectors[name]) for name in left])

        stages = {
            n: runner.open(self._stage(("detectors", n), n, "fit", fit_the_rest)) for n in names
        }
        for name, stage in stages.items():
            if path := detectors[name].head_module:
                stage.together = partial(self._fit_in_module, name, pkgutil.resolve_name(path))
            self._finish(stage, name)

    def _fit_in_module(self, name: str, kind: Any, stage: Stage) -> None:
        data = self.features.experiment.data
        tables = [replace(t, values={name: t.values[name]}) for t in self._tables(name, "fit")]
        module = kind.around(self.jury.detectors[name], data.shape, data.classes)
        trainer = self.features.runner.trainer(stage, max_epochs=1, limit_val_batches=0)
        with on_the_fitting_suite(stage.name):
            trainer.fit(module, TableDataModule(data, tables))

    def _harden(self, name: str) -> None:
        """Attack the detector as it stands, fit it again with those images too, and repeat."""
        plan, features = self.roster.entries[name].harden, self.features
        if plan is None:
            return
        jury = self.jury.subset([name])
        guides = features.experiment.data["fit"].batch(slice(MOST_GUIDES)).images

        def refit() -> None:
            detector = jury.detectors[name]
            detector.fit(*examples(jury, name, self._tables(name, "fit")))
            self._calibrate(self.jury, name)

        for turn in range(plan.rounds):
            versions = [features.versions[member] for member in jury.members]
            target = JuryTarget(
                jury, name, guides, version=fingerprint(versions, self.results[name])
            )
            group = plan.group(f"round-{turn + 1}", name, target)
            place, offset = ("hardening", name), turn * plan.images
            job = features.open(place, jury, group, "fit", plan.images, offset)
            features.runner.run(job.stage)
            self._rounds.setdefault(name, []).append(job)
            self._finish(self._stage((*place, group.name), name, "fit", refit), name)

    def _stage(
        self, place: tuple[str, ...], name: str, split: str, work: Callable[[], None]
    ) -> Stage:
        ranked = self._vetoes(name) and place[0] != "detectors"

        def fitted(stage: Stage) -> dict[str, Tensor]:
            with on_the_fitting_suite(stage.name):
                work()
            state = self.jury.detectors[name].state_dict()
            kept = ("head", "calibration", *["natural_ranks"] * ranked)
            return {k: v for k, v in state.items() if k.split(".")[0] in kept}

        settings = self.roster.entries[name].described
        settings |= {"keep_misclassified": self.suite.keep_misclassified}
        inputs = {
            f"{split} features": fingerprint(
                [job.stage.result for job in self._chosen(name, split)]
            ),
            "head": self.results.get(name),
            f"detector {name}": self.features.versions.get(name),  # outside code may be the head
        }
        if ranked:
            inputs["natural images"] = self.naturals.stage.result
        return Stage(place, settings, inputs, [STATE], work=fitted)

    def _vetoes(self, name: str) -> bool:
        return any(
            rule.vetoes and name in (rule.members or ()) for rule in self.jury.aggregates.values()
        )

    def _finish(self, stage: Stage, name: str) -> None:
        detector = self.jury.detectors[name]
        detector.load_state_dict(detector.state_dict() | self.features.runner.run(stage).tensors())
        self.results[name] = stage.result

    def _chosen(self, name: str, split: str) -> list[FeatureJob]:
        if split == "fit" and not self.jury.detectors[name].head.needs_attacks:
            return [self._naturals[split]]  # the groups' noisy copies are as large as their attacks
        groups = self.roster.entries[name].fit_on
        jobs = [job for job in self._jobs[split] if groups is None or job.group.name in groups]
        jobs += [self._naturals[split]] if self._learns_naturals else []
        return jobs + (self._rounds.get(name, []) if split == "fit" else [])

    def _tables(self, name: str, split: str) -> list[FeatureTable]:
        return balanced(self._read(self._chosen(name, split)))

    def _read(self, jobs: Sequence[FeatureJob]) -> list[FeatureTable]:
        tables = map(self._table, jobs)
        return [t if self.suite.keep_misclassified else t.rows(t.correct) for t in tables]

    def _table(self, job: FeatureJob) -> FeatureTable:
        if job.stage.name not in self._loaded:  # every head and calibration reads them all
            natural = any(job is own for own in self._naturals.values())
            self._loaded[job.stage.name] = job.table().as_natural() if natural else job.table()
        return self._loaded[job.stage.name]

    def _task(self, name: str, detector: Detector, use: Callable[[Arm], bool] = bool) -> Task:
        found = examples(self.jury, name, self._tables(name, "fit"), use)
        return Task(f"detectors/{name}", detector, *found)

    def _fit(self, title: str, tasks: Sequence[Task]) -> None:
        if tasks:
            fit_heads(tasks, title, self.features.runner.console)

    def _calibrate(
        self, jury: Jury, name: str, use: Callable[[Arm], bool] = bool, warn: bool = True
    ) -> None:
        detector = jury.detectors[name]
        if self._vetoes(name):
            table = self._table(self.naturals)
            scores = detector.score(jury.inputs(name, table.values).flatten(0, 1))
            detector.natural_ranks = knots(
                natural_scores(scores.view(len(table), -1), table.harmless)
            )
        if not self.suite.groups:
            return
        features, adversarial = examples(self.jury, name, self._tables(name, "calibration"), use)
        detector.calibrate(features, adversarial)
        scores = detector.score(features)
        auroc = detection(scores[~adversarial], scores[adversarial]).auroc
        if warn and auroc < 0.5:
            self.features.runner.console.print(
                f"Warning: {name} is below chance on the calibration split (AUROC {100 * auroc:.1f}). "
                "It is not flipped. If it is your own, check its `direction`."
            )


def group_size(suite: Suite, data: Data, split: str) -> int | None:
    """How many images each group of the fitting suite takes: the same share of either split."""
    return suite.images and math.ceil(suite.images * len(data[split]) / len(data["fit"]))


def _outside(families: Collection[str], arm: Arm) -> bool:
    return family(arm) not in families
