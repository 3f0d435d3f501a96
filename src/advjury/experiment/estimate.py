"""How long a whole run will take, said before its first attack."""

import math

from advjury.attacks import Group
from advjury.experiment.plan import Plan
from advjury.experiment.stages.costs import Pace, duration
from advjury.experiment.stages.fit import MOST_NATURALS, group_size
from advjury.guard.harmless import USUAL


def estimate(plan: Plan, pace: Pace, devices: int) -> str:
    """A line with the time of all that follows the classifier, and of its parts."""
    data, jury = plan.experiment.data, pace.jury
    fitted = plan.fitted_once(jury).names

    def count(split: str, most: float | None) -> float:
        return min(len(data[split]), most or math.inf)

    trainings = plan.trainings.values()
    parts = {"training": sum(own.seconds(pace.classifier, pace.batch, pace) for own in trainings)}
    parts["fitting"] = sum(
        count(own.reference_split, plan.experiment.reference_images) * pace.features([name])
        for name, own in jury.members.items()
        if own.reference_split
    )
    naturals = Group("naturals", plan.harmless.changes)
    for split in ("fit", "calibration") if fitted else ():
        each = sum(pace.group(group, fitted, noise=True) for group in plan.mixture.groups)
        parts["fitting"] += count(split, group_size(plan.mixture, data, split)) * each
        if split == "calibration" or naturals.arms or not plan.mixture.groups:
            parts["fitting"] += count(split, MOST_NATURALS) * pace.group(naturals, fitted, False)
    if fitted:  # one process counts the guard's false alarms
        images = (1 + len(USUAL.changes | plan.harmless.changes)) * count("test", plan.guard.images)
        shipped = [plan.guard.detector] if plan.guard.detector else fitted
        parts["guard"] = devices * images * pace.features(shipped)
    for evaluation in plan.evaluations:
        suite, names = evaluation.suite, plan.jury_of(evaluation, jury).names
        each = sum(pace.group(group, names, suite.protocol == "dss") for group in suite.groups)
        parts[f"suite {suite.name}"] = count(evaluation.split, suite.images) * each
    listed = ", ".join(f"{name} {duration(own / devices)}" for name, own in parts.items() if own)
    return (
        f"Estimate for the whole run: about {duration(sum(parts.values()) / devices)} ({listed})."
    )
