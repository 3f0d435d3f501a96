"""The stages that fit detectors' heads and calibrate them.

Heads learn from the fitting suite on the fit split, and are calibrated on the same suite on the
calibration split. Harmless changes count as natural in both. Where few images make the two splits one,
each fold of them is scored by heads that were fitted on the other folds.
"""

import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from advjury.attacks import Group, Suite
from advjury.data.load_data import Splits
from advjury.datamodules.feature_tables import TableDataModule
from advjury.detectors.attack_target import MOST_GUIDES, JuryTarget
from advjury.detectors.heads import platt
from advjury.detectors.jury import Jury
from advjury.detectors.p_values import knots
from advjury.evaluation.metrics import detection
from advjury.evaluation.thresholds import worst_version
from advjury.experiment.context import Context
from advjury.experiment.parallel_heads import Task, fit_heads, on_the_fitting_suite
from advjury.experiment.stage_record import Stage
from advjury.experiment.stages.features import STATE, Version, open_features
from advjury.experiment.stages.fitted import Collected, FittedJury, copy_for_refitting
from advjury.support.imports import is_bundled
from advjury.support.storage import fingerprint
from advjury.tables import FOLDS

MOST_NATURALS = 5000  # beyond this, more images hardly move a quantile
_BELOW_CHANCE = 0.45  # an AUROC nearer to 0.5 says nothing about a direction
_HELD_OUT = "held_out"  # in a stage's file, beside the detector's state


def fit_detectors(context: Context, jury: Jury, versions: Mapping[str, Version]) -> FittedJury:
    """Fit and calibrate the detectors that are fitted once, or load what was fitted."""
    config, once = context.config, context.config.fitted_once(jury)
    if not jury.detectors:
        return FittedJury(jury, versions, [], {}, {})
    heads = {name: each.head for name, each in once.detectors.items() if each.head.learns}
    taught = [name for name, head in heads.items() if head.needs_attacks and config.fitting.groups]
    learners = [name for name, head in heads.items() if name in taught or not head.needs_attacks]
    # Without harmless changes, the groups' own clean images serve as the natural ones.
    with_naturals = bool(config.harmless.describe()) or not config.fitting.groups
    natural = [name for name in learners if name not in taught or with_naturals]
    pooled = context.splits.pooled
    fit = (
        []
        if pooled
        else _collect(context, versions, "fit", once.subset(taught), once.subset(natural))
    )
    calibration = _collect(context, versions, "calibration", once, once)
    fit = calibration if pooled else fit

    def chosen(name: str, parts: list[Collected]) -> list[Collected]:
        groups = config.detectors.entries[name].fit_on or [part.job.group.name for part in parts]
        return [p for p in parts if (with_naturals if p.natural else p.job.group.name in groups)]

    # A head for natural images alone takes no group, whose noise is as large as its attacks.
    features = {(n, "fit"): chosen(n, fit) if n in taught else fit[-1:] for n in learners}
    features |= {(name, "calibration"): chosen(name, calibration) for name in once.detectors}
    fitted = _fit_heads(context, FittedJury(jury, versions, calibration, features, {}), learners)
    for name in once.detectors:
        work = partial(_calibrate, context, fitted, name)
        fitted = _finish(context, fitted, _stage(context, fitted, "calibration", name, work))
    for name in learners:
        fitted = _harden(context, fitted, once, name)
    return fitted


def refit_without(
    context: Context, fitted: FittedJury, names: Sequence[str], families: Sequence[frozenset[str]]
) -> list[FittedJury]:
    """Return, for each set of attack `families`, a copy of these detectors that never met them."""
    original = context.config.fitted_once(fitted.jury).subset(names)
    copies = [
        replace(fitted, jury=copy_for_refitting(original), left_out=each) for each in families
    ]
    if not context.config.fitting.groups:
        return copies
    taught = [(copy, name) for copy in copies for name in original.detectors if fitted.arms(name)]
    tasks = [_task(copy, name) for copy, name in taught]
    turns = [_turns(context, copy, name) for copy, name in taught]
    if tasks := tasks + [task for turn in turns for task in turn]:
        fit_heads(tasks, "heads for unseen attacks", context.runner.console)
    held_out = {copy.left_out: dict(fitted.held_out) for copy in copies}
    for (copy, name), turn in zip(taught, turns, strict=True):
        held_out[copy.left_out] |= {name: _held_out_scores(copy, name, turn)} if turn else {}
    copies = [replace(copy, held_out=held_out[copy.left_out]) for copy in copies]
    for copy in copies:
        for name in original.detectors:
            _scale(context, copy, name)
    return copies


def group_size(suite: Suite, splits: Splits, split: str) -> int | None:
    """Return how many images each group of the fitting suite takes: the same share of either split."""
    return suite.images and math.ceil(suite.images * len(splits[split]) / len(splits["fit"]))


def _collect(
    context: Context, versions: Mapping[str, Version], split: str, attacked: Jury, natural: Jury
) -> list[Collected]:
    """Make one jury's features of the fitting suite, and then the other's of natural images."""
    suite, open_job = context.config.fitting, partial(open_features, context, versions)
    images, collected = group_size(suite, context.splits, split), []
    # Each group takes the next images of the split, so that the mixture covers all of it.
    for index, group in enumerate(suite.groups if attacked.detectors else ()):
        job = open_job((split,), attacked, group, split, images, index * (images or 0), True)
        context.runner.run(job.stage)
        collected.append(Collected(job, suite.keep_misclassified))
    if natural.detectors:
        uses = {"fit", "calibration"} if context.splits.pooled else {split}
        changes = context.config.harmless.all_changes(context.splits.preprocessing, uses)
        group = Group(split, changes, bool(changes) and context.setup.is_8_bit, harmless=True)
        job = open_job(("naturals",), natural, group, split, MOST_NATURALS)
        context.runner.run(job.stage)
        collected.append(Collected(job, keep_misclassified=True, natural=True))
    return collected


def _fit_heads(context: Context, fitted: FittedJury, names: Sequence[str]) -> FittedJury:
    """Fit each head in its LightningModule if it has one, and the rest side by side."""
    detectors, runner, splits = fitted.jury.detectors, context.runner, context.splits

    @cache
    def fit_the_rest() -> None:
        if left := [n for n in names if not (stages[n].finished or detectors[n].head_module)]:
            fit_heads([_task(fitted, name) for name in left], "heads", runner.console)

    def fit_in_module(name: str, kind: Any, stage: Stage) -> None:
        tables = [replace(t, values={name: t.values[name]}) for t in fitted.tables(name, "fit")]
        module = kind.around(detectors[name], splits.shape, splits.classes)
        trainer = runner.trainer(stage, max_epochs=1, limit_val_batches=0)
        with on_the_fitting_suite(stage.name):
            trainer.fit(module, TableDataModule(tables))

    stages = {n: runner.open(_stage(context, fitted, "detectors", n, fit_the_rest)) for n in names}
    for name, stage in stages.items():
        if path := detectors[name].head_module:
            stage.together = partial(fit_in_module, name, pkgutil.resolve_name(path))
        fitted = _finish(context, fitted, stage)
    return fitted


def _harden(context: Context, fitted: FittedJury, once: Jury, name: str) -> FittedJury:
    """Attack the detector as it stands, fit it again with those images too, and repeat."""
    hardening, jury = context.config.detectors.entries[name].harden, once.subset([name])
    if hardening is None:
        return fitted
    guides = context.splits["fit"].batch(slice(MOST_GUIDES)).images
    versions = [fitted.versions[member].hash for member in jury.members]
    open_job = partial(open_features, context, fitted.versions, ("hardening", name), jury)

    def refit() -> Mapping[str, Tensor]:
        jury.detectors[name].fit(*fitted.examples(name, "fit"))
        return _calibrate(context, fitted, name)

    for turn in range(hardening.rounds):
        target = JuryTarget(jury, name, guides, version=fingerprint(versions, fitted.hashes[name]))
        group = hardening.group(f"round-{turn + 1}", name, target)
        job = open_job(group, "fit", hardening.images, turn * hardening.images)
        context.runner.run(job.stage)
        more = Collected(job, context.config.fitting.keep_misclassified)
        features = {**fitted.features, (name, "fit"): [*fitted.features[name, "fit"], more]}
        fitted = replace(fitted, features=features)
        stage = _stage(context, fitted, "hardening", name, refit, group.name)
        fitted = _finish(context, fitted, stage)
    return fitted


def _stage(
    context: Context,
    fitted: FittedJury,
    kind: str,
    name: str,
    work: Callable[[], Mapping[str, Tensor] | None],
    *more: str,
) -> Stage:
    """Return the stage `kind/name/more`, which keeps what `work` teaches the detector `name`."""
    config, split = context.config, "calibration" if kind == "calibration" else "fit"
    ranked = kind != "detectors" and _vetoes(config.fitted_once(fitted.jury), name)

    def state(stage: Stage) -> dict[str, Tensor]:
        with on_the_fitting_suite(stage.name):
            held_out = work() or {}
        tensors = fitted.jury.detectors[name].state_dict()
        kept = ("head", "calibration", *["natural_ranks"] * ranked)
        return {k: v for k, v in tensors.items() if k.split(".")[0] in kept} | {**held_out}

    settings = config.detectors.entries[name].described
    settings |= {"keep_misclassified": config.fitting.keep_misclassified}
    version, parts = fitted.versions.get(name), fitted.features[name, split]
    inputs = {
        f"{split} features": fingerprint([part.result for part in parts]),
        "head": fitted.hashes.get(name),
        f"detector {name}": version and version.hash,  # outside code may be the head
    }
    if context.splits.pooled and kind != "detectors":  # it scores every group
        inputs["held-out features"] = fingerprint([part.result for part in fitted.calibration])
    if ranked:
        inputs["natural images"] = fitted.naturals.result
    return Stage((kind, name, *more), settings, inputs, [STATE], work=state)


def _finish(context: Context, fitted: FittedJury, stage: Stage) -> FittedJury:
    """Run a `_stage`, give its detector the state that it kept, and note the new hash."""
    detector = fitted.jury.detectors[name := stage.place[1]]
    state = context.runner.run(stage).tensors()
    keys = [f"{_HELD_OUT}.{place}" for place in range(len(fitted.calibration))]
    held_out = {name: [state.pop(key) for key in keys]} if keys[0] in state else {}
    detector.load_state_dict(detector.state_dict() | state)
    hashes = {**fitted.hashes, name: stage.result}
    return replace(fitted, hashes=hashes, held_out={**fitted.held_out, **held_out})


def _calibrate(context: Context, fitted: FittedJury, name: str) -> dict[str, Tensor]:
    """Scale a detector's scores, and return any held-out ones for its stage to keep."""
    scores = []
    if turns := _turns(context, fitted, name):
        for task in turns:
            task.detector.fit(task.features, task.adversarial)
        scores = _held_out_scores(fitted, name, turns)
        fitted = replace(fitted, held_out={**fitted.held_out, name: scores})
    _scale(context, fitted, name)
    _warn_if_below_chance(context, fitted, name)
    return {f"{_HELD_OUT}.{place}": tensor for place, tensor in enumerate(scores)}


def _warn_if_below_chance(context: Context, fitted: FittedJury, name: str) -> None:
    """Warn of a user's detector, or the guard's, that ranks attacks below clean images.

    That is expected of a bundled member that knows one kind of attack, as each shallow one does.
    """
    detector = fitted.jury.detectors[name]
    if not context.config.fitting.groups:
        return
    if detector.wraps_code:
        remedy = "If it is meant to find the attacks of `fitting`, reverse its `direction`."
    elif not is_bundled(type(detector)) and not detector.head.needs_attacks:
        remedy = "A higher score must mean more suspicious. If it does not, negate the score."
    elif name == context.config.guard.detector:
        remedy = "The guard will miss most attacks of `fitting`. Name another `guard.detector`."
    else:
        return
    scores, adversarial = fitted.scored_examples(name)
    clean = fitted.detector_scores(name, -1)[:, 0]  # noisy copies can score as the attacks do
    if (auroc := detection(clean, scores[adversarial]).auroc) < _BELOW_CHANCE:
        context.runner.console.print(
            f"Warning: {name} is below chance on the calibration split (AUROC {100 * auroc:.1f}), "
            f"and its scores are not flipped. {remedy}"
        )


def _scale(context: Context, fitted: FittedJury, name: str) -> None:
    """Set a detector's p-values and calibration."""
    detector = fitted.jury.detectors[name]
    if _vetoes(context.config.fitted_once(fitted.jury), name):
        detector.natural_ranks = knots(worst_version(fitted.detector_scores(name, -1)))
    if context.config.fitting.groups:
        detector.calibration = platt(*fitted.scored_examples(name))


def _turns(context: Context, fitted: FittedJury, name: str) -> list[Task]:
    """Return the fit of a copy of a detector without each fold, where its images have to take turns."""
    if not context.splits.pooled or (name, "fit") not in fitted.features:
        return []
    detector, title = fitted.jury.detectors[name], f"detectors/{name}"
    return [
        Task(title, copy_for_refitting(detector), *fitted.examples(name, "fit", without_fold=fold))
        for fold in range(FOLDS)
    ]


@torch.no_grad()
def _held_out_scores(fitted: FittedJury, name: str, turns: Sequence[Task]) -> list[Tensor]:
    """Return the scores [N, versions] of each calibration table, by the heads that missed each row."""
    scores = []
    for table in (part.table for part in fitted.calibration):
        features = fitted.jury.inputs(name, table.values)
        scores.append(features.new_empty(features.shape[:2], dtype=torch.float64))
        for fold in (table.ids % FOLDS).unique().tolist():
            held = table.ids % FOLDS == fold
            flat = turns[fold].detector.score(features[held].flatten(0, 1))
            scores[-1][held] = flat.view(-1, features.shape[1])
    return scores


def _vetoes(jury: Jury, name: str) -> bool:
    return any(rule.vetoes and name in (rule.members or ()) for rule in jury.aggregates.values())


def _task(fitted: FittedJury, name: str) -> Task:
    return Task(f"detectors/{name}", fitted.jury.detectors[name], *fitted.examples(name, "fit"))
