"""Measuring what detectors cost, and estimating how long a run will take."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from advjury.attacks import BIM, Attack, Group
from advjury.attacks.engine.running import predict
from advjury.detectors.jury import Jury
from advjury.distributed import ranks
from advjury.evaluation.results import counted
from advjury.experiment.config.training import Training
from advjury.experiment.context import Setup
from advjury.experiment.stages.features import FeatureJob
from advjury.experiment.stages.fit import MOST_NATURALS, group_size
from advjury.experiment.stages.train import built_module
from advjury.guard.harmless import USUAL
from advjury.networks import Classifier
from advjury.support.batches import ImageBatch
from advjury.support.randomness import seeded

_BACKWARD = 1.5  # detectors' gradients cost more than a network's


def seconds_per_image(work: Callable[[], object], x: Tensor) -> float:
    """Time the faster of two runs of `work`; the first also warms up."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        with torch.no_grad():
            work()
        if x.is_cuda:
            torch.cuda.synchronize(x.device)
        times.append(time.perf_counter() - start)
    return min(times) / len(x)


def detector_costs(juries: Sequence[Jury], classifier: Classifier, x: Tensor) -> dict[str, float]:
    """Time each detector's features of one image, with the classifier pass if it needs one."""
    costs: dict[str, float] = {}
    measured: dict[frozenset[str], float] = {}
    for jury in juries:
        for name in jury.names:
            parts = frozenset(jury.behind(name).members)
            if parts not in measured:
                measured[parts] = _feature_seconds(jury.subset(parts), classifier, x)
            costs.setdefault(name, measured[parts])
    return costs


def _feature_seconds(jury: Jury, classifier: Classifier, x: Tensor) -> float:
    with jury.on(x.device):
        return seconds_per_image(partial(jury.features, classifier, x[:, None]), x)


class Pace:
    """Seconds for one image of each kind of work, measured on `batch` when they are first asked for.

    Args:
        jury: The detectors, which need not be trained or fitted: that changes no cost.
    """

    def __init__(self, classifier: Classifier, jury: Jury, batch: ImageBatch) -> None:
        self.classifier, self.jury, self.batch = classifier, jury, batch

    @cached_property
    def search_seconds(self) -> float:
        """Return the seconds of a forward pass in an attack, where a gradient counts as two."""
        x = self.batch.images
        sample = BIM(steps=20 if x.is_cuda else 1)  # enough steps for a graph
        seconds = seconds_per_image(partial(sample.run, self.classifier, x, self.batch.labels), x)
        return seconds / sample.passes

    @cached_property
    def float32_seconds(self) -> float:
        """Return the seconds of a forward pass in float32."""
        x = self.batch.images
        return seconds_per_image(partial(predict, self.classifier, x), x)

    @cached_property
    def member_seconds(self) -> dict[str, float]:
        """Return the seconds of each member's features, beside the pass that they share."""
        x, costs = self.batch.images, {}
        with self.jury.on(x.device), seeded(0, x.device):
            seen = self.jury.observe(self.classifier, x)
            for name, member in self.jury.members.items():
                reference = partial(member.reference, seen, self.batch.labels)
                work = reference if member.reference_split else partial(member.extract, seen)
                costs[name] = seconds_per_image(work, x)
        return costs

    def features(self, names: Iterable[str]) -> float:
        """Return the seconds of these detectors' features together."""
        known = (name for name in names if name in self.jury.names)
        members = {member for name in known for member in self.jury.behind(name).members}
        return self.float32_seconds + sum(self.member_seconds[name] for name in members)

    def attacks(self, group: Group) -> float:
        """Return the seconds to make and judge all the group's attacks, if none stops early."""

        def one_pass(arm: Attack) -> float:
            if against := getattr(arm, "against", None):
                return self.features([against]) * (_BACKWARD if arm.needs_gradient else 1)
            return self.float32_seconds if arm.needs_float32 else self.search_seconds

        arms, judging = group.arms.values(), self.float32_seconds
        return judging + sum(arm.passes * one_pass(arm) + judging for arm in arms)

    def group(self, group: Group, names: Iterable[str], noise: bool) -> float:
        """Return the seconds of the group's attacks, and of these detectors on each version."""
        return self.attacks(group) + (1 + len(group.arms) * (1 + noise)) * self.features(names)


def _duration(work: float) -> str:
    """Return how long all ranks take for so many seconds of `work`, in the unit that suits it."""
    seconds = work / ranks.world_size()
    if seconds > 3 * 3600:
        return f"{seconds / 3600:.0f} h"
    return f"{math.ceil(seconds)} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def forecast(jobs: Sequence[FeatureJob], jury: Jury, pace: Pace) -> str:
    """Return the size of these groups, and their time if no attack stops early."""
    arms, images = sum(len(job.group.arms) for job in jobs), len(jobs[0].data.selection("test"))
    each = sum(pace.group(job.group, jury.members, job.data.attacker.noise) for job in jobs)
    return (
        f"{counted(arms, 'attack')} in {counted(len(jobs), 'group')} on {images:,} images: "
        f"{images * arms:,} attacked images, up to about {_duration(images * each)}"
    )


def estimate_run(setup: Setup, pace: Pace) -> str:
    """Return a line with the time of all that follows the classifier, and of its parts."""
    config, splits, jury = setup.config, setup.splits, setup.untrained
    fitted, fitting = config.fitted_once(jury).names, config.fitting

    def count(split: str, most: int | None) -> int:
        return len(splits[split][:most])

    trainings = (training for training in config.trainings.values() if training.trains)
    parts = {"training": sum(_training_seconds(setup, training, pace) for training in trainings)}
    parts["fitting"] = sum(
        count(member.reference_split, config.reference_images) * pace.features([name])
        for name, member in jury.members.items()
        if member.reference_split
    )
    naturals = Group("naturals", config.harmless.all_changes(splits.preprocessing, {"test"}))
    for split in ("fit", "calibration")[splits.pooled :] if fitted else ():
        each = sum(pace.group(group, fitted, noise=True) for group in fitting.groups)
        parts["fitting"] += count(split, group_size(fitting, splits, split)) * each
        if split == "calibration" or naturals.arms or not fitting.groups:
            parts["fitting"] += count(split, MOST_NATURALS) * pace.group(naturals, fitted, False)
    if fitted:  # one process counts the guard's false alarms
        images = (1 + len({*USUAL.changes, *naturals.arms})) * count("test", config.guard.images)
        shipped = [config.guard.detector] if config.guard.detector else fitted
        parts["guard"] = ranks.world_size() * images * pace.features(shipped)
    for evaluation in config.suites:
        suite, names = evaluation.suite, config.jury_of(evaluation, jury).names
        each = sum(pace.group(group, names, suite.protocol == "dss") for group in suite.groups)
        parts[f"suite {suite.name}"] = count(evaluation.split, suite.images) * each
    listed = ", ".join(f"{name} {_duration(work)}" for name, work in parts.items() if work)
    return f"Estimate for the whole run: about {_duration(sum(parts.values()))} ({listed})."


def _training_seconds(setup: Setup, training: Training, pace: Pace) -> float:
    images, x = len(setup.splits["train"][: training.length.images]), pace.batch.images
    if training.curriculum:  # attacks are made once, and cost far more than learning from them
        return images * pace.attacks(training.curriculum.all)
    named = setup.named_models.get(training.name)
    classifier = named.classifier if named else pace.classifier
    module = built_module(training, setup.splits, setup.config.seed, classifier)
    with seeded(0, x.device), suppress(Exception):  # a user's module may need its Trainer
        each = seconds_per_image(partial(module.to(x.device).measure, pace.batch), x)
        return training.length.epochs * images * module.passes_per_step * each
    return 0
