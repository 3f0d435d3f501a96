"""Aiming a suite's adaptive attacks at an experiment's fitted detectors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from advjury.attacks import Attack, Group, Suite
from advjury.attacks.adaptive import Adaptive
from advjury.detectors.jury import Jury
from advjury.detectors.target import MOST_GUIDES, JuryTarget
from advjury.experiment.config import Evaluation
from advjury.experiment.stages.fit import Fitting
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


def aim(evaluation: Evaluation, jury: Jury, fitting: Fitting) -> Evaluation:
    """A suite ready to run."""
    suite = evaluation.suite
    if not adaptive_arms(suite):
        return evaluation
    naturals = fitting.natural_scores(jury)
    guides = fitting.features.experiment.data["calibration"][:MOST_GUIDES]
    images = guides.batch(slice(None)).images

    @cache
    def target(name: str) -> JuryTarget:
        version = fingerprint(_versions(jury, name, fitting), guides.fingerprint())
        return JuryTarget(jury, name, images, float(naturals[name].min()), version)

    def aimed(arm: Attack) -> Attack:
        return arm.aimed_at(target(arm.against)) if isinstance(arm, Adaptive) else arm

    groups = (replace(g, arms={n: aimed(arm) for n, arm in g.arms.items()}) for g in suite.groups)
    return replace(evaluation, suite=replace(suite, groups=tuple(groups)))


def _versions(jury: Jury, name: str, fitting: Fitting) -> list[object]:
    own = [part for part in (name, *jury.members_of(name)) if part in jury.detectors]
    own += [part for part in jury.behind(name).detectors if part not in own]
    rule = jury.aggregates[name].describe() if name in jury.aggregates else None
    return [rule, *([fitting.features.versions.get(part), fitting.results[part]] for part in own)]
