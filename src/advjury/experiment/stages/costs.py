"""Measuring what detectors cost, and estimating how long an evaluation will take."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from advjury.attacks import BIM, Attack, Group
from advjury.attacks.running import predict
from advjury.detectors.jury import Jury
from advjury.evaluation.results import counted
from advjury.experiment.stages.features import FeatureJob
from advjury.networks import Classifier
from advjury.support.randomness import seeded
from advjury.support.records import ImageBatch

_BACKWARD = 1.5  # detectors' gradients cost more than a network's


def seconds_per_image(work: Callable[[], object], x: Tensor) -> float:
    """The faster of two runs; the first also warms up."""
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
    """Seconds an image for each detector's features, with the classifier pass if it needs one."""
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
        jury: It need not be trained or fitted, which changes no cost.
    """

    def __init__(self, classifier: Classifier, jury: Jury, batch: ImageBatch) -> None:
        self.classifier, self.jury, self.batch = classifier, jury, batch

    @cached_property
    def search(self) -> float:
        """Of a forward pass in an attack, where a gradient is two."""
        x = self.batch.images
        sample = BIM(steps=20 if x.is_cuda else 1)  # enough steps for a graph
        seconds = seconds_per_image(partial(sample.run, self.classifier, x, self.batch.labels), x)
        return seconds / sample.passes

    @cached_property
    def judgement(self) -> float:
        """Of a forward pass in float32."""
        x = self.batch.images
        return seconds_per_image(partial(predict, self.classifier, x), x)

    @cached_property
    def members(self) -> dict[str, float]:
        """Of each one's features, beside the pass that they share."""
        x, costs = self.batch.images, {}
        with self.jury.on(x.device), seeded(0, x.device):
            seen = self.jury.observe(self.classifier, x)
            for name, own in self.jury.members.items():
                reference = partial(own.reference, seen, self.batch.labels)
                work = reference if own.reference_split else partial(own.extract, seen)
                costs[name] = seconds_per_image(work, x)
        return costs

    def features(self, names: Iterable[str]) -> float:
        """Of these detectors together."""
        known = (name for name in names if name in self.jury.names)
        members = {member for name in known for member in self.jury.behind(name).members}
        return self.judgement + sum(self.members[name] for name in members)

    def attacks(self, group: Group) -> float:
        """Of making and judging all its arms, if none stops early."""

        def one_pass(arm: Attack) -> float:
            if against := getattr(arm, "against", None):
                return self.features([against]) * (_BACKWARD if arm.needs_gradient else 1)
            return self.judgement if arm.needs_float32 else self.search

        arms = group.arms.values()
        return self.judgement + sum(arm.passes * one_pass(arm) + self.judgement for arm in arms)

    def group(self, group: Group, names: Iterable[str], noise: bool) -> float:
        """Of its attacks, and these detectors' features of each version."""
        return self.attacks(group) + (1 + len(group.arms) * (1 + noise)) * self.features(names)


def duration(seconds: float) -> str:
    """In the unit that suits it."""
    if seconds > 3 * 3600:
        return f"{seconds / 3600:.0f} h"
    return f"{math.ceil(seconds)} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def forecast(jobs: Sequence[FeatureJob], jury: Jury, pace: Pace, devices: int) -> str:
    """The size of these groups, and their time if no attack stops early."""
    arms, images = sum(len(job.group.arms) for job in jobs), len(jobs[0].data.selection("test"))
    each = sum(pace.group(job.group, jury.members, job.data.noise) for job in jobs)
    return (
        f"{counted(arms, 'attack')} in {counted(len(jobs), 'group')} on {images:,} images: "
        f"{images * arms:,} attacked images, up to about {duration(images * each / devices)}"
    )
