"""Aiming a suite's adaptive attacks at an experiment's fitted detectors."""

import math
from dataclasses import replace
from functools import cache

from advjury.attacks import Attack, Group
from advjury.attacks.adaptive import Adaptive
from advjury.detectors.attack_target import MOST_GUIDES, JuryTarget
from advjury.detectors.jury import Jury
from advjury.evaluation.metrics import threshold_at
from advjury.experiment.config.suites import Evaluation, adaptive_arms
from advjury.experiment.context import Context
from advjury.experiment.stages.fitted import FittedJury
from advjury.support.storage import fingerprint


def aim(
    context: Context, fitted: FittedJury, evaluation: Evaluation, guard: str
) -> tuple[Evaluation, Jury]:
    """Return a suite that is ready to run, and the jury that it judges.

    A suite with adaptive attacks also attacks and judges `guard`, the detector of the guard.
    """
    jury = context.config.jury_of(evaluation, fitted.jury)
    if not adaptive_arms(evaluation.suite):
        return evaluation, jury
    shipped = context.config.candidates(fitted.jury).behind(guard)
    if not {*shipped.names} <= {*jury.names} or jury.members_of(guard) != shipped.members_of(guard):
        parts, jury = (jury, shipped), fitted.jury.subset([*jury.names, *shipped.names])
        for part in parts:  # an aggregate of all must not gain the other part's members
            for name, rule in part.aggregates.items():
                jury.aggregates[name] = replace(rule, members=tuple(part.members_of(name)))
    naturals = None if context.runner.rehearses else fitted.natural_scores(jury)
    guides = context.splits["calibration"][:MOST_GUIDES]
    images = guides.batch(slice(None)).images

    @cache
    def target(name: str, reads_threshold: bool) -> JuryTarget:
        rate = context.config.guard.false_alarm_rate
        parts = _versions(jury, name, fitted), guides.fingerprint(), *[rate] * reads_threshold
        floor = threshold = -math.inf
        if naturals is not None:
            floor, threshold = float(naturals[name].min()), threshold_at(naturals[name], rate)
        return JuryTarget(jury, name, images, floor, fingerprint(*parts), threshold)

    def aimed(arm: Attack) -> Attack:
        if not isinstance(arm, Adaptive):
            return arm
        return arm.aimed_at(target(arm.against, "further_steps" in arm.options))

    groups = tuple(
        replace(group, arms={name: aimed(arm) for name, arm in also_against(group, guard).items()})
        for group in evaluation.suite.groups
    )
    return replace(evaluation, suite=replace(evaluation.suite, groups=groups)), jury


def also_against(group: Group, guard: str) -> dict[str, Attack]:
    """Return the group's arms. If they spare `guard`, each adaptive one is repeated against it.

    One that names no detector is aimed at `guard` in any case.
    """
    arms: dict[str, Attack] = {}
    for name, arm in group.arms.items():
        if isinstance(arm, Adaptive) and arm.against is None:
            arms[f"{name} on {guard}"] = replace(arm, against=guard)
        else:
            arms[name] = arm
    adaptive = {name: arm for name, arm in arms.items() if isinstance(arm, Adaptive)}
    added: dict[str, Attack] = {}
    if all(arm.against != guard for arm in adaptive.values()):
        for name, arm in adaptive.items():
            if (again := replace(arm, against=guard)) not in added.values():
                added[f"{name.removesuffix(f' on {arm.against}')} on {guard}"] = again
    return arms | added


def _versions(jury: Jury, name: str, fitted: FittedJury) -> list[object]:
    parts = [part for part in (name, *jury.members_of(name)) if part in jury.detectors]
    parts += [part for part in jury.behind(name).detectors if part not in parts]
    rule = jury.aggregates[name].describe() if name in jury.aggregates else None
    members = {member: version.hash for member, version in fitted.versions.items()}
    return [rule, *([members.get(part), fitted.hashes[part]] for part in parts)]
