"""Measuring what detectors cost, and estimating how long an evaluation will take."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from advjury.attacks import BIM
from advjury.attacks.base import predict
from advjury.detectors.jury import Jury
from advjury.evaluation.results import counted
from advjury.experiment.stages.features import FeatureJob
from advjury.networks import Classifier
from advjury.support.records import ImageBatch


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


def forecast(jobs: Sequence[FeatureJob], jury: Jury, batch: ImageBatch, devices: int) -> str:
    """The size of these groups, and their time if no attack stops early."""
    classifier, x = jobs[0].data.classifier, batch.images
    features = _feature_seconds(jury, classifier, x)
    sample = BIM(steps=20 if x.is_cuda else 1)  # enough steps for a graph
    one_pass = seconds_per_image(partial(sample.run, classifier, x, batch.labels), x)
    one_pass /= sample.passes + 1  # with the clean logits
    judgement = seconds_per_image(partial(predict, classifier, x), x) if x.is_cuda else one_pass

    arms = [arm for job in jobs for arm in job.group.arms.values()]
    images = len(jobs[0].data.selection("test"))
    versions = len(arms) + len(jobs) * (1 + jobs[0].data.noise)
    aims = [getattr(arm, "against", None) or "" for arm in arms]
    costs = detector_costs([jury], classifier, x) if any(aims) else {}
    attacks = sum(
        arm.passes * (costs.get(aim, 0) + (judgement if arm.needs_float32 else one_pass))
        for arm, aim in zip(arms, aims, strict=True)
    )
    seconds = images * (attacks + versions * (features + judgement)) / devices
    duration = f"{math.ceil(seconds)} s" if seconds < 100 else f"{seconds / 60:.0f} min"
    if seconds > 3 * 3600:
        duration = f"{seconds / 3600:.0f} h"
    return (
        f"{counted(len(arms), 'attack')} in {counted(len(jobs), 'group')} on {images:,} images: "
        f"{images * len(arms):,} attacked images, up to about {duration}"
    )
