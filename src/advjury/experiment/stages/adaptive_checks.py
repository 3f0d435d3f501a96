"""The stages that put an adaptive suite's figures in proportion: the witness alone, and a test of
the attacks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from advjury.attacks import FeatureMatching, Group, JointPGD, Penalised, PenalisedCW, Suite
from advjury.attacks.adaptive import Adaptive
from advjury.datamodules import old_flaws
from advjury.datamodules.attacked import classifier_inputs
from advjury.detectors import Margin
from advjury.detectors.attack_target import JuryTarget
from advjury.detectors.jury import Jury
from advjury.evaluation.adaptive import VERY_LARGE
from advjury.evaluation.at_threshold import trade_off
from advjury.evaluation.binarization import trial
from advjury.evaluation.results import Row
from advjury.experiment.context import Context
from advjury.experiment.stage_record import Stage
from advjury.experiment.stages.features import Version, open_features
from advjury.experiment.stages.fitted import FittedJury
from advjury.experiment.stages.score import OpenSuite
from advjury.support.storage import fingerprint

_FITTING = ("detectors", "calibration", "hardening")  # the stages that thresholds come from


def witness_alone(context: Context, opened: OpenSuite, guard: str) -> list[Row]:
    """Return each budget's `trade_off` for the guard's witness as the classifier, rejecting by margin.

    It gets an attack of its own, on the same images, as long as the longest on the guard.
    """
    suite, split = opened.evaluation.suite, opened.evaluation.split
    members = opened.jury.behind(guard).members if guard in opened.jury.names else {}
    names = [name for name, member in members.items() if member.second_classifier() is not None]
    if not names:
        return []
    witness, jury = members[names[0]].second_classifier(), Jury({"margin": Margin(top=0)})
    assert witness is not None
    witness.to(context.device).precision = "float32"
    open_job = partial(open_features, replace(context, classifier=witness), {"margin": Version("")})
    curves = []
    for group, arms in _aimed(suite, guard):
        joint = [arm for arm in arms if isinstance(arm, JointPGD)]
        norm, eps = arms[0].ball
        attack = max(joint, key=lambda arm: arm.passes) if joint else JointPGD(norm=norm, eps=eps)  # type: ignore[arg-type]
        attack = replace(attack, against="margin").aimed_at(JuryTarget(jury, "margin"))
        alone = Group(group.name, {"joint": attack}, group.quantize)
        job = open_job(("witness", suite.name), jury, alone, split, suite.images)
        if context.runner.run(job.stage).rehearsed:
            continue
        table = job.table()
        keep = table.correct | suite.keep_misclassified
        rejected, evaded = trade_off(table, table.values["margin"][..., 0], keep)
        curves.append(
            {"suite": suite.name, "cell": group.name, "rejected": rejected, "evaded": evaded}
        )
    witness.cpu()
    return curves


def binarization(context: Context, fitted: FittedJury, opened: OpenSuite, guard: str) -> list[Row]:
    """Return the test's counts, plain and inverted, over the first images and each L∞ budget."""
    runner, classifier, evaluation = context.runner, context.classifier, opened.evaluation
    # The paper's attack is not meant to be strong, and feature matching needs real classes.
    left_out = (Penalised, PenalisedCW, FeatureMatching)
    budgets = {
        group.name: chosen
        for group, arms in _aimed(evaluation.suite, guard)
        if arms[0].ball[0] == "inf"
        if (chosen := [a for a in arms if a.needs_gradient and type(a) not in left_out])
    }
    if not evaluation.binarization or not budgets:
        return []
    images = context.splits[evaluation.split][: evaluation.binarization]
    rate, threshold = context.config.guard.false_alarm_rate, math.nan
    if not any(s.rehearsed for s in runner.folder.stages if s.place[0] in _FITTING):
        threshold = fitted.thresholds(opened.jury, rate)[guard]

    def work(stage: Stage) -> dict[str, Tensor]:
        counts = torch.zeros(2, 3, dtype=torch.long, device="cpu")
        with runner.console.status(stage.name):
            for arms in budgets.values():
                for batch in images.batches(1):
                    once = partial(trial, arms, classifier, batch.images.to(context.device))
                    for inverted in (False, True):
                        if (outcome := once(threshold, inverted)) is not None:
                            counts[int(inverted)] += counts.new_tensor([1, *outcome])
        return {"counts": counts}

    def old_flaw() -> str:
        tried, x = (
            (a for arms in budgets.values() for a in arms),
            images[: old_flaws.SAMPLED].floats,
        )
        return old_flaws.in_images(images) or old_flaws.in_attacks(tried, classifier, x)

    attacks = {name: [a.describe() | a.inputs for a in arms] for name, arms in budgets.items()}
    inputs = classifier_inputs(classifier, context.splits.shape) | {"images": images.fingerprint()}
    inputs["attacks"] = fingerprint(attacks)
    place = ("binarization", evaluation.suite.name)
    settings = {"threshold": "a new one" if math.isnan(threshold) else threshold}
    stage = Stage(place, settings, inputs, ["counts.safetensors"], work=work, old_flaw=old_flaw)
    if runner.run(stage).rehearsed:
        return []
    about = {"suite": evaluation.suite.name, "detector": guard}
    return [
        about
        | {"inverted": bool(row)}
        | dict(zip(("trials", "found", "sampled"), counts, strict=True))
        for row, counts in enumerate(stage.tensors()["counts"].tolist())
    ]


def _aimed(suite: Suite, guard: str) -> Iterator[tuple[Group, list[Adaptive]]]:
    """Yield the groups that attack the guard within one ball that leaves an image recognisable."""
    for group in suite.groups:
        arms = [a for a in group.arms.values() if isinstance(a, Adaptive) and a.against == guard]
        if len(balls := {arm.ball for arm in arms}) == 1:
            norm, eps = balls.pop()
            if eps and (norm != "inf" or eps < VERY_LARGE):
                yield group, arms
