"""Trying an experiment's detectors and attacks on two images, before anything is trained."""

from dataclasses import replace

import torch
from torch import Tensor

from advjury.data.load_data import Splits
from advjury.detectors import Detector
from advjury.detectors.jury import Jury
from advjury.errors import InputError, Problems, first_line, require, unknown
from advjury.experiment.config.read import Config, GuardSettings
from advjury.experiment.config.suites import adaptive_arms
from advjury.networks import Classifier
from advjury.support.limits import check_limit


def dry_run(config: Config, splits: Splits, classifier: Classifier, jury: Jury) -> list[str]:
    """Meet now any error that the run would. Return notes on what detectors will do differently."""
    x, problems, notes = splits["calibration"].batch(slice(2)).images, Problems(), []
    classifier.check(x)
    with problems.noted():
        require(
            jury.names or config.suites, "There is nothing to do. Name `detectors` or `suites`."
        )
        _check_adaptive(config, jury)
    with problems.noted():
        _check_work(config, classifier, x, len(splits["test"]))
    trainings = [training for training in config.trainings.values() if not training.published]
    needed = {"fit": jury.names, "train": trainings or config.classifier.trains}
    for name in filter(needed.get, needed):
        with problems.noted():
            splits[name]  # which refuses an empty one
    for name, detector in jury.members.items():
        with problems.noted():
            _try_out(name, detector, classifier, x)
            if split := detector.reference_split:
                labels = splits[split][: config.reference_images].given_labels
                if labels is not None and (change := detector.adaptation(labels)):
                    notes.append(f"{name} {change}")
    problems.report()
    for part in (config.fitted_once(jury), *(config.jury_of(e, jury) for e in config.suites)):
        for name, aggregate in part.aggregates.items():
            least = 3 if aggregate.rule == "trimmed" else 1
            enough = len(part.members_of(name)) >= least
            require(
                enough,
                f"{name} needs {least} or more members. Add more under `detectors`, or to its "
                "`members`.",
            )
    return notes


def _check_adaptive(config: Config, jury: Jury) -> None:
    require(
        not adaptive_arms(config.fitting),
        "`fitting` holds an adaptive attack, which needs a fitted detector. Move it to that "
        "detector's `harden.attacks`.",
    )
    for name, entry in config.detectors.entries.items():
        require(
            entry.harden is None or jury.detectors[name].head.needs_attacks,
            f"detectors.{name} is not fitted on attacks, so it cannot be hardened against them. "
            "Remove `harden`.",
        )
    for evaluation in config.suites:
        judged, where = config.jury_of(evaluation, jury), f"In suites.{evaluation.suite.name}"
        for arm in adaptive_arms(evaluation.suite):
            require(
                evaluation.suite.protocol == "mead" and not evaluation.leave_families_out,
                f"{where}: the adaptive attack '{arm.family}' needs detectors that are fitted once, "
                "but this suite fits them again for each group. Set `protocol: mead`, and remove "
                "`leave_families_out`.",
            )
            if arm.against not in (None, *judged.names):
                raise InputError(f"{where}: {unknown('detector', arm.against, judged.names)}")


def guard_without_attacks(config: Config, untrained: Jury) -> GuardSettings:
    """Check an experiment that has `fitting: false`, and return its guard with a detector chosen."""
    jury, remedy = (
        config.fitted_once(untrained),
        "Set `fitting` to a suite of attacks, or leave that detector out.",
    )
    # A fusion's members lend it their features, and need no head of their jury.
    lent = {part for name in jury.detectors for part in jury.members_of(name)}
    judged = [name for name in config.detectors.listed if name not in lent]
    judged += [name for e in config.suites for name in e.detectors or ()]
    judged += [name for rule in jury.aggregates for name in jury.members_of(rule)]
    judged.append(config.guard.detector or "")
    for name in (name for name in jury.names if name in judged):
        is_rule = name in jury.aggregates
        learns = (
            jury.calibrated_members(name) if is_rule else jury.detectors[name].head.needs_attacks
        )
        require(not learns, f"{name} is fitted on attacks, and `fitting` is false. {remedy}")
    if config.guard.detector is not None:
        return config.guard
    listed = [name for name in config.detectors.listed if name in jury.names]
    inner = {part for name in listed for part in jury.behind(name).names if part != name}
    outer = [name for name in listed if name not in inner]
    require(
        len(outer) == 1,
        "`fitting` is false, so there are no attacks to choose the guard's detector by. Set "
        "`guard.detector`.",
    )
    return replace(config.guard, detector=outer[0])


def _check_work(config: Config, classifier: Classifier, x: Tensor, test_images: int) -> None:
    suites = [config.fitting, *(evaluation.suite for evaluation in config.suites)]
    count = min(config.batch_size, test_images)
    check_limit("batch_size × channels × height × width", count * x[0].numel(), 2**30)
    arms = (arm for suite in suites for group in suite.groups for arm in group.arms.values())
    if arm := next((arm for arm in arms if arm.needs_gradient), None):
        classifier.check(x).require_gradient(arm.family)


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
