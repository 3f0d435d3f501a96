"""Estimating how long a run's stages will take, from its settings and the measured pace."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from advjury.attacks import Group
from advjury.callbacks.writers import describe_arms
from advjury.detectors.jury import Jury
from advjury.evaluation.protocols import family
from advjury.evaluation.results import counted
from advjury.experiment.config.suites import Evaluation, adaptive_arms
from advjury.experiment.config.training import Training
from advjury.experiment.context import Setup
from advjury.experiment.stages.adaptive_targets import also_against
from advjury.experiment.stages.features import FeatureJob
from advjury.experiment.stages.fit import MOST_NATURALS, group_size
from advjury.experiment.stages.timing import Pace, seconds_per_image
from advjury.experiment.stages.train import built_module
from advjury.guard.harmless import USUAL
from advjury.support.randomness import seeded
from advjury.tables import FOLDS

# Seconds that the host needs, whatever the networks and their device.
_STEP = 3e-3  # Lightning's loop, the optimizer and the logs
_STEP_ON_LOGITS = 2e-2  # several small networks, each with its own loss
_STAGE = 0.1  # a Trainer and the files
_HEAD, _EXAMPLE = 0.05, 2e-5  # a linear head
_REPORT, _REPORTED_GROUP = 2, 0.3


class Cost(NamedTuple):
    """The seconds of the stages whose names start with `stage`, which count towards `part`."""

    part: str
    stage: str
    seconds: float
    attacking: float = 0
    """The attack cache can save this many of those seconds."""


def duration(seconds: float) -> str:
    """Return a time in the unit that suits it."""
    if seconds > 3 * 3600:
        return f"{seconds / 3600:.0f} h"
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.1f} min" if seconds < 570 else f"{seconds / 60:.0f} min"


def total(costs: Iterable[Cost]) -> str:
    """Return the time of all `costs` and of their parts, as `about 90 s (training 60 s, guard 30 s)`."""
    parts: dict[str, float] = {}
    for cost in costs:
        parts[cost.part] = parts.get(cost.part, 0) + cost.seconds
    listed = ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts.items() if seconds)
    return f"about {duration(sum(parts.values()))}" + f" ({listed})" * bool(listed)


def forecast(jobs: Sequence[FeatureJob], jury: Jury, pace: Pace, devices: int) -> str:
    """Return the size of these groups, and their time if no attack stops early or is cached."""
    arms, images = sum(len(job.group.arms) for job in jobs), len(jobs[0].data.selection("test"))
    each = sum(pace.group(job.group, jury.members, job.data.attacker.noise) for job in jobs)
    return (
        f"{counted(arms, 'attack')} in {counted(len(jobs), 'group')} on {images:,} images: "
        f"{images * arms:,} attacked images, up to about {duration(images * each / devices)}"
    )


@dataclass(frozen=True)
class Estimate:
    """Iterating gives the `Cost` of all a run's stages, in order.

    Args:
        guard: The detector that the guard is expected to use.
    """

    setup: Setup
    pace: Pace
    guard: str

    def __iter__(self) -> Iterator[Cost]:
        config = self.setup.config
        for training in (config.classifier, *config.trainings.values()):
            if training.trains:
                part = "classifier" if training is config.classifier else "training"
                yield Cost(part, "/".join(training.place), self._training(training))
        for name, member in self.setup.untrained.members.items():
            if split := member.reference_split:
                images = self._count(split, config.reference_images) * member.reference_versions
                work = images * self.pace.features([name])
                yield Cost("fitting", f"reference/{name}", _STAGE + work / self._devices)
        if (fitted := config.fitted_once(self.setup.untrained)).names:
            yield from self._fitting(fitted)
            yield Cost("guard", "guard", self._guard(fitted))
        for evaluation in config.suites:
            yield from self._suite(evaluation)
        groups = sum(len(evaluation.suite.groups) for evaluation in config.suites)
        yield Cost("report", "evaluation", _REPORT + groups * _REPORTED_GROUP)

    @property
    def _devices(self) -> int:
        hardware = self.setup.config.trainer.hardware
        return (hardware.devices or 1) * (hardware.num_nodes or 1)

    def _count(self, split: str, most: int | None) -> int:
        return len(self.setup.splits[split][:most])

    def _training(self, training: Training) -> float:
        length, pace = training.length, self.pace
        images = self._count("train", length.images)
        steps = length.epochs * math.ceil(images / length.batch_size)
        validations = min(length.epochs, length.validations)
        if training.curriculum:  # the training images are attacked once, and the others each time
            validated = validations * self._count("calibration", 2 * self.setup.config.batch_size)
            work = (images + validated) * pace.attacks(training.curriculum.all)
            return steps * _STEP_ON_LOGITS + work / self._devices
        each, passes = self._measuring(training)
        work = each * (
            length.epochs * images * passes + validations * self._count("calibration", None)
        )
        return steps * _STEP + work / self._devices

    def _measuring(self, training: Training) -> tuple[float, float]:
        """Return the seconds to validate on one image, and how many times that a step takes."""
        setup, pace, x = self.setup, self.pace, self.pace.batch.images
        if training is setup.config.classifier and (module := setup.classifier_module):
            return pace.float32_seconds, module.passes_per_step + module.attack_passes
        named = setup.named_models.get(training.name)
        classifier = named.classifier if named else pace.classifier
        built = built_module(training, setup.splits, setup.config.seed, classifier)
        with seeded(0, x.device), suppress(Exception):  # a user's module may need its Trainer
            measure = partial(built.to(x.device).measure, pace.batch)
            return seconds_per_image(measure, x), built.passes_per_step
        return 0, 0

    def _features(
        self,
        part: str,
        place: str,
        group: Group,
        names: Sequence[str],
        images: int,
        noise: bool,
        clean_is_lent: bool = False,
    ) -> Iterator[Cost]:
        if learners := group.unfitted.values():
            learning = sum(arm.fitting_passes for arm in learners) * self.pace.search_seconds
            yield Cost(part, f"patterns/{place}/{group.name}", learning)
        share = images / self._devices
        each = self.pace.group(group, names, noise) - clean_is_lent * self.pace.features(names)
        seconds = _STAGE + share * each
        plain = Group("", {n: a for n, a in group.arms.items() if not getattr(a, "against", None)})
        yield Cost(
            part, f"features/{place}/{group.name}", seconds, share * self.pace.searches(plain)
        )

    def _naturals(self, split: str) -> Group:
        changes = self.setup.config.harmless.all_changes(self.setup.splits.preprocessing, {"test"})
        return Group(split, changes, harmless=True)

    def _fitting(self, jury: Jury) -> Iterator[Cost]:
        config, splits = self.setup.config, self.setup.splits
        features = partial(self._features, "fitting")
        for split in ("fit", "calibration")[splits.pooled :]:
            images = self._count(split, group_size(config.fitting, splits, split))
            for group in config.fitting.groups:
                yield from features(split, group, jury.names, images, True)
            naturals, images = self._naturals(split), self._count(split, MOST_NATURALS)
            if split == "calibration" or naturals.arms or not config.fitting.groups:
                yield from features("naturals", naturals, jury.names, images, False)
        yield Cost("fitting", "detectors", self._refitting(jury))
        for name in jury.detectors:
            if hardening := config.detectors.entries[name].harden:
                images = self._count("fit", hardening.images)
                for turn in range(hardening.rounds):
                    group = Group(f"round-{turn + 1}", hardening.arms_against(name))
                    yield from features(f"hardening/{name}", group, [name], images, False)

    def _heads(self, jury: Jury, examples: int) -> float:
        heads = (detector.head for detector in jury.detectors.values() if detector.head.learns)
        return sum(_HEAD + _EXAMPLE * examples + head.seconds(examples) for head in heads)

    def _refitting(self, jury: Jury) -> float:
        """Return the seconds to fit the jury's heads once on the fitting suite."""
        fitting, splits = self.setup.config.fitting, self.setup.splits
        versions = sum(2 + len(group.arms) for group in fitting.groups)
        examples = versions * self._count("fit", fitting.images)
        examples += (1 + len(self._naturals("fit").arms)) * self._count("fit", MOST_NATURALS)
        return (1 + FOLDS * splits.pooled) * self._heads(jury, examples)

    def _guard(self, jury: Jury) -> float:
        """Return the seconds to choose the detector, and to count its false alarms in one process."""
        config = self.setup.config
        versions = 1 + len({*USUAL.changes, *self._naturals("test").arms})
        seconds = (
            versions * self._count("test", config.guard.images) * self.pace.features([self.guard])
        )
        choices = _families(config.fitting.groups)
        chooses = not config.guard.detector and len(jury.names) > 1 and choices > 1
        return seconds + chooses * choices * self._refitting(jury)

    def _suite(self, evaluation: Evaluation) -> Iterator[Cost]:
        suite, jury = evaluation.suite, self.setup.config.jury_of(evaluation, self.setup.untrained)
        part, names, groups = f"suite {suite.name}", jury.names, suite.groups
        images, dss = self._count(evaluation.split, suite.images), suite.protocol == "dss"
        if adaptive_arms(suite):
            names = [*names, self.guard]
            groups = tuple(replace(group, arms=also_against(group, self.guard)) for group in groups)
        for group in groups:
            lent = dss and group is not groups[0]
            yield from self._features(part, f"suites/{suite.name}", group, names, images, dss, lent)
            if dss:
                folds = FOLDS * self._heads(jury, 3 * images)
                yield Cost(part, f"scores/{suite.name}/{group.name}", folds)
        if evaluation.leave_families_out:
            yield Cost(
                part, f"scores/{suite.name}-unseen", _families(groups) * self._refitting(jury)
            )
        aimed = (arm for group in groups for arm in group.arms.values())
        aimed = (arm for arm in aimed if getattr(arm, "against", None) == self.guard)
        trials = Group(
            "", {str(place): arm for place, arm in enumerate(aimed) if arm.needs_gradient}
        )
        seconds = evaluation.binarization * self.pace.searches(trials)
        yield Cost(part, f"binarization/{suite.name}", seconds)


def _families(groups: Iterable[Group]) -> int:
    """Return how many sets of attack families the groups have. Each is left out of one more fit."""
    return len({frozenset(map(family, describe_arms(group))) for group in groups})
