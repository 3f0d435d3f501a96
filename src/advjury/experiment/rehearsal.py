"""Trying an experiment's detectors and attacks on two images, before anything is trained."""

from dataclasses import replace

import torch
from torch import Tensor

from advjury.datamodules.examining import check_overlap
from advjury.detectors import Detector
from advjury.detectors.jury import Jury
from advjury.errors import InputError, Problems, first_line, require, unknown
from advjury.experiment.plan import Plan
from advjury.experiment.stages.aim import adaptive_arms
from advjury.networks import Classifier
from advjury.networks.habits import NO_GRADIENT
from advjury.support.limits import check_limit


def rehearse(plan: Plan) -> Jury:
    """The jury with untrained networks, put together as the real one will be to meet any error now."""
    data, given, classifier = plan.experiment.data, plan.classifier.given, plan.classifier.first
    networks = {name: own.untrained(classifier) for name, own in plan.trainings.items()}
    jury = plan.roster.assemble(networks)
    x, problems = data["calibration"].batch(slice(2)).images, Problems()
    classifier.cpu().check(x)
    with problems.noted():
        _check_adaptive(plan, jury)
    with problems.noted():
        _check_without_attacks(plan, jury)
    with problems.noted():
        _check_work(plan, classifier.cpu(), x)
    needed = {"test", "fit"} if plan.detects else {"test"}
    if networks or given is None:
        needed.add("train")
    for name, detector in jury.members.items():
        with problems.noted():
            _try_out(name, detector, classifier, x)
            if split := detector.reference_split:
                needed.add(split)
                labels = data[split][: plan.experiment.reference_images].given_labels
                if labels is not None and (change := detector.adaptation(labels)):
                    plan.choices.append(f"{name} {change}")
    problems.report()
    check_overlap(data, {"calibration", *needed})
    for own in (plan.fitted_once(jury), *(plan.jury_of(e, jury) for e in plan.evaluations)):
        for name, aggregate in own.aggregates.items():
            least = 3 if aggregate.rule == "trimmed" else 1
            enough = len(own.members_of(name)) >= least
            require(enough, f"{name} needs {least} or more members. Add detectors beside it.")
    return jury


def _check_adaptive(plan: Plan, jury: Jury) -> None:
    require(
        not adaptive_arms(plan.mixture),
        "`fitting` holds an adaptive attack, which needs a fitted detector. Use `harden`.",
    )
    for name, entry in plan.roster.entries.items():
        require(
            entry.harden is None or jury.detectors[name].head.needs_attacks,
            f"detectors.{name} has no head to harden. Remove `harden`.",
        )
    for evaluation in plan.evaluations:
        own, where = plan.jury_of(evaluation, jury), f"In suites.{evaluation.suite.name}"
        for arm in adaptive_arms(evaluation.suite):
            require(
                evaluation.suite.protocol == "mead" and not evaluation.leave_families_out,
                f"{where}: '{arm.family}' needs detectors that are fitted once. Use "
                "`protocol: mead`, without leave_families_out.",
            )
            if arm.against not in own.names:
                raise InputError(f"{where}: {unknown('detector', arm.against, own.names)}")


def _check_without_attacks(plan: Plan, jury: Jury) -> None:
    if not plan.detects:
        require(plan.evaluations, "There is nothing to do. Name `detectors` or `suites`.")
    if plan.mixture.groups or not plan.detects:
        return
    own, remedy = plan.fitted_once(jury), "Name a suite as `fitting`, or leave it out."
    # A fusion's members lend it their features, and need no head of their own.
    lent = {part for name in own.detectors for part in own.members_of(name)}
    judged = [name for name in plan.roster.listed if name not in lent]
    judged += [name for e in plan.evaluations for name in e.detectors or ()]
    judged += [name for rule in own.aggregates for name in own.members_of(rule)]
    judged.append(plan.guard.detector or "")
    for name in (name for name in own.names if name in judged):
        rule = own.aggregates.get(name)
        learns = (
            not rule.vetoes and rule.calibrated if rule else own.detectors[name].head.needs_attacks
        )
        require(not learns, f"{name} is fitted on attacks, and `fitting` is false. {remedy}")
    if plan.guard.detector is None:
        listed = [name for name in plan.roster.listed if name in own.names]
        inner = {part for name in listed for part in own.behind(name).names if part != name}
        outer = [name for name in listed if name not in inner]
        require(len(outer) == 1, "With no attacks to choose the guard by, set `guard.detector`.")
        plan.guard = replace(plan.guard, detector=outer[0])


def _check_work(plan: Plan, classifier: Classifier, x: Tensor) -> None:
    experiment, suites = plan.experiment, [plan.mixture, *(e.suite for e in plan.evaluations)]
    count = min(experiment.batch_size, len(experiment.data["test"]))
    check_limit("batch_size × an image's values", count * x[0].numel(), 2**30)
    arms = (arm for suite in suites for group in suite.groups for arm in group.arms.values())
    if arm := next((arm for arm in arms if arm.needs_gradient), None):
        require(
            not classifier.check(x, gradients=True).detached,
            f"The model's outputs have no gradient, which '{arm.family}' needs. Look for "
            f"`no_grad`, `detach` or quantised layers. {NO_GRADIENT}",
        )


@torch.no_grad()
def _try_out(name: str, detector: Detector, classifier: Classifier, x: Tensor) -> None:
    try:
        classifier.with_hidden(x, detector.hidden_layers(classifier, x))
        if detector.reference_split is None:
            detector.features(classifier, x)
    except InputError as error:
        raise error.within(f"detectors.{name}") from None
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"detectors.{name} fails on images {list(x.shape)}: {first_line(error)}. "
            "Check its code and its `input`."
        ) from error
