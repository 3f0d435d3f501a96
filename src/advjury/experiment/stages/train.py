"""The stages that train the classifier and the detectors' networks."""

import math
import warnings
from typing import Any

from torch import nn

from advjury.attacks import Group, Suite
from advjury.data.checks import check_accuracy
from advjury.data.load_data import Splits
from advjury.datamodules import AttackedDataModule, ImageDataModule, old_flaws
from advjury.errors import require
from advjury.experiment.config.training import Training
from advjury.experiment.context import Context, Setup
from advjury.experiment.runner import Runner
from advjury.experiment.stage_record import Stage
from advjury.lightning_modules import Module
from advjury.networks import Classifier
from advjury.networks.agreement import FallbackWarning
from advjury.networks.trainable_copy import Replica
from advjury.support.code_hash import identify
from advjury.support.imports import is_bundled
from advjury.support.storage import fingerprint


def train_classifier(setup: Setup, runner: Runner) -> Classifier:
    """Return the classifier on this rank's device, after training it if it is not given."""
    training, classifier, splits = setup.config.classifier, setup.model.classifier, setup.splits
    if (module := setup.classifier_module) is not None:
        stage = _train(setup, runner, training, module)
        classifier = module.frozen(training.model.compile)
        accuracy = (
            math.nan if stage.rehearsed else check_accuracy(training.model, classifier, splits)
        )
        for note in accuracy_note(accuracy):
            runner.console.print(note)
    classifier.to(runner.hardware.device)
    classifier.precision = training.model.precision
    classifier.planned_passes = sum(
        min(len(splits[e.split]), e.suite.images or math.inf) * arm.passes
        for e in setup.config.suites
        for group in e.suite.groups
        for arm in group.arms.values()
    )
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as said:
        precision = classifier.precisions(splits.shape)[0]
    for warning in said:
        runner.console.print(f"Warning: {warning.message}")
    if precision != "float32":
        attacks = "PGD and similar attacks" if precision == "bfloat16" else "Attacks"
        runner.console.print(
            f"{attacks} search in {precision}; their success is checked in float32."
        )
    return classifier


def accuracy_note(accuracy: float) -> list[str]:
    """Return a line that states the accuracy. Unlabelled images have none, and get no line."""
    return [] if math.isnan(accuracy) else [f"Clean accuracy on calibration images: {accuracy:.1%}"]


def train_networks(context: Context) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Return each training section's network, and a hash of its weights."""
    setup, runner, splits = context.setup, context.runner, context.splits
    networks = dict[str, nn.Module](setup.published)
    hashes = {name: network.fingerprint() for name, network in setup.published.items()}
    for name, training in context.config.trainings.items():
        if training.published:
            continue
        named = setup.named_models.get(name)
        classifier = named.classifier if named else context.classifier
        if named and not training.trains:
            networks[name] = Replica(classifier, splits.shape, named.spec)
            hashes[name] = classifier.fingerprint()
            continue
        module = built_module(training, splits, context.config.seed, classifier)
        if training.checkpoint:
            require(
                module.trained_against in (None, classifier.fingerprint()),
                f"'{training.checkpoint}' was trained against another classifier. Use the "
                "classifier that it was trained with, or leave this `checkpoint` out to train "
                "again.",
            )
            hashes[name] = fingerprint(module.state_dict())
        else:
            hashes[name] = _train(setup, runner, training, module, classifier).result
            if group := training.curriculum and training.curriculum.second(module, hashes[name]):
                hashes[name] = _train(setup, runner, training, module, classifier, group).result
        if named:
            module.network.spec = named.spec  # type: ignore[assignment]
        networks[name] = module.network
    return networks, hashes


def built_module(training: Training, splits: Splits, seed: int, classifier: Classifier) -> Module:
    """Return a section's module with its network, which is new or comes from its checkpoint."""
    if training.checkpoint:
        module = training.kind.for_run(training.checkpoint, classifier)
    elif not (module := training.new_module()).any_classes:
        module.starting_from(classifier)
    return module.build(splits.shape, splits.classes, seed)


def _train(
    setup: Setup,
    runner: Runner,
    training: Training,
    module: Module,
    classifier: Classifier | None = None,
    hardening: Group | None = None,
) -> Stage:
    """Train `module` or load what was trained, and return the stage.

    With `hardening`, this is a second stage, in which the module learns from those attacks.
    """
    length, batch_size = training.length, setup.config.batch_size
    arguments = setup.datamodule_arguments() | {"transform": length.transform}
    arguments |= {"batch_size": length.batch_size, "eval_batch_size": batch_size}
    arguments["train_images"] = length.images
    data: ImageDataModule
    if training.curriculum:
        suite = Suite(training.name, (hardening or training.curriculum.first,))
        arguments |= {"remember_logits": True, "val_images": 2 * batch_size}
        data = AttackedDataModule(classifier, suite, **arguments)
    else:
        data = ImageDataModule(**arguments)
    epochs, least = length.epochs, length.epochs / length.validations
    # The last epoch is always among those that are validated.
    every = next(n for n in range(1, epochs + 1) if n >= least and epochs % n == 0)
    loop: dict[str, Any] = {"max_epochs": epochs, "check_val_every_n_epoch": every}
    settings = training.describe() | {"seed": data.seed, "precision": runner.hardware.precision}
    settings |= hardening.describe() if hardening else {}
    settings |= {"trainer": runner.settings.recipe} if runner.settings.recipe else {}
    stage = Stage(
        ("hardening", training.name) if hardening else training.place,
        settings,
        data.inputs("train") | module_inputs(module),
        ["weights.safetensors"],
        together=lambda stage: runner.fit(stage, module, data, **loop),
        work=lambda stage: module.state_dict(),
        old_flaw=lambda: data.old_flaw("train") or old_flaws.in_module(module),
    )
    # Also after training: batch norm's statistics differ between ranks, and rank zero's count.
    runner.run(stage).load_into(module)
    return stage


def module_inputs(module: Any) -> dict[str, Any]:
    """Return what a stage's key takes from a module: its `inputs` and, if it is a user's, its code."""
    inputs = module.inputs() if hasattr(module, "inputs") else {}
    return inputs | ({} if is_bundled(type(module)) else {"module's code": identify(type(module))})
