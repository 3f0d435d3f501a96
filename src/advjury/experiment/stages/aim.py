"""Aiming a suite's adaptive attacks at an experiment's fitted detectors."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache

import torch
from torch import Tensor

from advjury.attacks import Attack, Group, Suite
from advjury.attacks.adaptive import Adaptive
from advjury.detectors.jury import Jury
from advjury.detectors.target import MOST_GUIDES, JuryTarget
from advjury.experiment.config import Evaluation
from advjury.experiment.folder import Stage
from advjury.experiment.stages.fit import Fitting
from advjury.experiment.stages.guard import MOST_NATURALS
from advjury.guard.guard import threshold_at
from advjury.support.storage import fingerprint


def adaptive_arms(suite: Suite) -> list[Adaptive]:
    """Those of all its groups."""
    arms = (arm for group in suite.groups for arm in group.arms.values())
    return [arm for arm in arms if isinstance(arm, Adaptive)]


def against_each(suite: Suite, detectors: Sequence[str]) -> Suite:
    """`suite`, where an adaptive arm that names no detector becomes one arm for each of these."""

    def expanded(group: Group) -> Group:
        arms: dict[str, Attack] = {}
        for name, arm in group.arms.items():
            if isinstance(arm, Adaptive) and arm.against is None:
                arms |= {f"{name} on {own}": replace(arm, against=own) for own in detectors}
            else:
                arms[name] = arm
        return replace(group, arms=arms)

    return replace(suite, groups=tuple(map(expanded, suite.groups)))


def against_the_guard(
    evaluation: Evaluation, own: Jury, whole: Jury, guard: Jury, name: str
) -> tuple[Evaluation, Jury]:
    """An adaptive suite and its `own` jury, so that they also attack and judge the guard's detector.

    A group that would spare it repeats against it each attack that it makes on another.
    """
    if not adaptive_arms(evaluation.suite):
        return evaluation, own

    def extended(group: Group) -> Group:
        aimed = {key: arm for key, arm in group.arms.items() if isinstance(arm, Adaptive)}
        if any(arm.against == name for arm in aimed.values()):
            return group
        added: dict[str, Attack] = {}
        for key, arm in aimed.items():
            if (again := replace(arm, against=name)) not in added.values():
                added[f"{key.removesuffix(f' on {arm.against}')} on {name}"] = again
        return replace(group, arms={**group.arms, **added})

    suite = replace(evaluation.suite, groups=tuple(map(extended, evaluation.suite.groups)))
    shipped = guard.behind(name)
    if set(shipped.names) <= set(own.names) and own.members_of(name) == shipped.members_of(name):
        return replace(evaluation, suite=suite), own
    jury = whole.subset([*own.names, *shipped.names])
    for source in (own, shipped):  # an aggregate of all must not gain the others' members
        for key, rule in source.aggregates.items():
            jury.aggregates[key] = replace(rule, members=tuple(source.members_of(key)))
    return replace(evaluation, suite=suite), jury


def aim(
    evaluation: Evaluation, jury: Jury, fitting: Fitting, rate: float
) -> tuple[Evaluation, dict[str, float]]:
    """A suite ready to run, and each detector's threshold as a guard at this `rate` would have it."""
    suite = evaluation.suite
    if not adaptive_arms(suite):
        return evaluation, {}
    naturals = _natural_scores(suite.name, jury, fitting)
    guides = fitting.features.experiment.data["calibration"][:MOST_GUIDES]
    images = guides.batch(slice(None)).images

    @cache
    def target(name: str) -> JuryTarget:
        version = fingerprint(_versions(jury, name, fitting), guides.fingerprint())
        return JuryTarget(jury, name, images, float(naturals[name].min()), version)

    def aimed(arm: Attack) -> Attack:
        return arm.aimed_at(target(arm.against)) if isinstance(arm, Adaptive) else arm

    groups = (replace(g, arms={n: aimed(arm) for n, arm in g.arms.items()}) for g in suite.groups)
    thresholds = {name: threshold_at(scores, rate) for name, scores in naturals.items()}
    return replace(evaluation, suite=replace(suite, groups=tuple(groups))), thresholds


def _versions(jury: Jury, name: str, fitting: Fitting) -> list[object]:
    own = [part for part in (name, *jury.members_of(name)) if part in jury.detectors]
    rule = asdict(jury.aggregates[name]) if name in jury.aggregates else None
    return [rule, *([fitting.features.versions.get(part), fitting.results[part]] for part in own)]


def _natural_scores(suite: str, jury: Jury, fitting: Fitting) -> dict[str, Tensor]:
    """Every detector's scores of the clean images that the guard is calibrated on."""
    features = fitting.features
    runner, size = features.runner, features.batch_size
    images = features.experiment.data["calibration"][:MOST_NATURALS]
    inputs = {"classifier": features.classifier.fingerprint(), "images": images.fingerprint()}
    for name in jury.names:
        inputs[f"detector {name}"] = fingerprint(_versions(jury, name, fitting))

    @torch.no_grad()
    def score(stage: Stage) -> dict[str, Tensor]:
        with runner.console.status(stage.name), jury.on(runner.hardware.device):
            batches = (own.images.to(runner.hardware.device) for own in images.batches(size))
            parts = [jury.features(features.classifier, x[:, None]) for x in batches]
        return jury.score({n: torch.cat([part[n] for part in parts])[:, 0].cpu() for n in parts[0]})

    stage = Stage(("thresholds", suite), {}, inputs, ["natural_scores.safetensors"], work=score)
    return runner.run(stage).tensors()
