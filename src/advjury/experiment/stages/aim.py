"""Aiming a suite's adaptive attacks at an experiment's fitted detectors."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache

import torch
from torch import Tensor

from advjury.attacks import Attack, Group, Suite
from advjury.attacks.adaptive import Adaptive
from advjury.detectors.jury import Jury, shared_features
from advjury.detectors.target import MOST_GUIDES, JuryTarget
from advjury.experiment.stages.fit import Fitting
from advjury.experiment.stages.guard import MOST_NATURALS
from advjury.guard.guard import conformal_rank
from advjury.support import ranks
from advjury.support.storage import fingerprint, read_tensors, write_tensors

_SCORES = "natural_scores.safetensors"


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


def aim(suite: Suite, jury: Jury, fitting: Fitting, rate: float) -> tuple[Suite, dict[str, float]]:
    """The suite ready to run, and each detector's threshold as a guard at this `rate` would have it."""
    if not adaptive_arms(suite):
        return suite, {}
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
    thresholds = {
        name: float(scores.sort().values[conformal_rank(len(scores), rate) - 1])
        for name, scores in naturals.items()
    }
    return replace(suite, groups=tuple(groups)), thresholds


def _versions(jury: Jury, name: str, fitting: Fitting) -> list[object]:
    own = [part for part in (name, *jury.members_of(name)) if part in jury.detectors]
    rule = asdict(jury.aggregates[name]) if name in jury.aggregates else None
    return [rule, *([fitting.features.versions.get(part), fitting.results[part]] for part in own)]


def _natural_scores(suite: str, jury: Jury, fitting: Fitting) -> dict[str, Tensor]:
    """Every detector's scores of the clean images that the guard is calibrated on."""
    features = fitting.features
    context, size = features.context, features.batch_size
    images = features.experiment.data["calibration"][:MOST_NATURALS]
    inputs = {"classifier": features.classifier.fingerprint(), "images": images.fingerprint()}
    for name in (*jury.detectors, *jury.aggregates):
        inputs[f"detector {name}"] = fingerprint(_versions(jury, name, fitting))
    stage = context.folder.open(("thresholds", suite), {}, inputs)

    @torch.no_grad()
    def write() -> None:
        device = context.hardware.device
        members = {name: member.to(device) for name, member in jury.members.items()}
        classifier, parts = features.classifier.to(device), []
        for start in range(0, len(images), size):
            x = images.batch(slice(start, start + size)).images.to(device)
            parts.append(shared_features(members, classifier, x[:, None]))
        for member in members.values():
            member.cpu()
        joined = {name: torch.cat([part[name] for part in parts])[:, 0].cpu() for name in members}
        write_tensors(stage.folder / _SCORES, jury.score(joined), {})

    if not stage.finished:
        with context.console.status(stage.name):
            ranks.on_root(write)
        context.folder.finish(stage, _SCORES)
    return read_tensors(stage.folder / _SCORES)[0]
