"""Measuring what attacks and detectors cost."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from advjury.attacks import BIM, Attack, Group
from advjury.attacks.adaptive import Adaptive
from advjury.attacks.engine.running import predict
from advjury.detectors.jury import Jury
from advjury.networks import Classifier
from advjury.support.batches import ImageBatch
from advjury.support.randomness import seeded

_BACKWARD = 1.75  # detectors' gradients cost more than a network's
_BRIEF = 0.05  # seconds, below which a search's set-up weighs in its time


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
        for steps in (20,) if x.is_cuda else (1, 10):  # on a GPU, enough for a graph
            search = partial(
                (sample := BIM(steps=steps)).run, self.classifier, x, self.batch.labels
            )
            if (seconds := seconds_per_image(search, x)) * len(x) > _BRIEF:
                break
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
                costs[name] = seconds_per_image(work, x) / member.reference_versions
        return costs

    def features(self, names: Iterable[str], draws: int = 1) -> float:
        """Return the seconds of these detectors' features together, with random ones' `draws`."""
        known = (name for name in names if name in self.jury.names)
        members = {member for name in known for member in self.jury.behind(name).members}
        repeats = {name: draws if self.jury.members[name].is_random else 1 for name in members}
        return self.float32_seconds + sum(self.member_seconds[n] * repeats[n] for n in members)

    def searches(self, group: Group) -> float:
        """Return the seconds to make all the group's attacks."""

        def one_pass(arm: Attack) -> float:
            if isinstance(arm, Adaptive) and arm.against:
                return self.features([arm.against], arm.draws) * (
                    _BACKWARD if arm.needs_gradient else 1
                )
            return self.float32_seconds if arm.needs_float32 else self.search_seconds

        searching = () if group.harmless else group.arms.values()
        return sum(arm.passes * one_pass(arm) for arm in searching)

    def attacks(self, group: Group) -> float:
        """Return the seconds to make and judge all the group's attacks."""
        judged = 1 if group.harmless else 1 + len(group.arms)
        return self.searches(group) + judged * self.float32_seconds

    def group(self, group: Group, names: Iterable[str], noise: bool) -> float:
        """Return the seconds of the group's attacks, and of these detectors on each version."""
        return self.attacks(group) + (1 + len(group.arms) + noise) * self.features(names)
