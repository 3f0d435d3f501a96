"""The stages that train a network."""

import inspect
import math
import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from torch import nn

from advjury.attacks import Group, Suite
from advjury.datamodules import AttackedDataModule, ImageDataModule
from advjury.datamodules.images import as_transform
from advjury.datamodules.sources import find_file
from advjury.errors import Problems, require, unknown
from advjury.experiment.config import Experiment
from advjury.experiment.folder import Stage
from advjury.experiment.runner import Runner
from advjury.experiment.stages.costs import Pace, seconds_per_image
from advjury.lightning_modules import Module
from advjury.lightning_modules.base import UNSAVED
from advjury.networks import Classifier
from advjury.support.identity import identify
from advjury.support.imports import is_bundled
from advjury.support.randomness import seeded
from advjury.support.records import ImageBatch
from advjury.support.settings import arguments, build, plain
from advjury.support.storage import fingerprint, read_checkpoint


@dataclass(frozen=True)
class Length:
    """The keys that every training section has beside its module's arguments."""

    epochs: int = 10
    batch_size: int = 128
    images: int | None = None
    validations: int = 10
    transform: Any = None
    checkpoint: str | None = None

    def __post_init__(self) -> None:
        sizes = (
            self.epochs,
            self.batch_size,
            self.validations,
            1 if self.images is None else self.images,
        )
        require(min(sizes) >= 1, "epochs, batch_size, images and validations must be at least 1.")
        as_transform(self.transform)


class Training:
    """One section, checked when it is read and trained by `run`.

    Args:
        kind: Its module's class, or the import path of that.
        section: Its settings, where the experiment has no top-level key `name`.
    """

    def __init__(
        self, name: str, kind: str | type, experiment: Experiment, section: Any = None
    ) -> None:
        self.name, self.experiment = name, experiment
        self.kind = cast(
            type[Module], pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
        )
        self.place = (name,) if hasattr(experiment, name) else ("networks", name)
        self._section = getattr(experiment, name, section) or {}
        require(isinstance(self._section, Mapping), f"{name} must hold `key: value` settings.")
        known = [key for reader in self._readers() for key in inspect.signature(reader).parameters]
        known = [key for key in known if key not in ("classifier", "attacks")]  # the run's own
        problems = Problems()
        problems.found += [
            unknown("key", k, known).within(name) for k in self._section if k not in known
        ]
        with problems.noted():
            self.length = build(Length, self._part(Length), name)
        problems.report()
        self.attacks: Any = self.kind.curriculum and self.kind.curriculum(
            **self._part(self.kind.curriculum)
        )

    @cached_property
    def checkpoint(self) -> Path | None:
        """The file that stands in for training."""
        name, folder = self.length.checkpoint, Path(self.experiment.data.data_dir).expanduser()
        return None if name is None else find_file(name, folder)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The module's."""
        if self.checkpoint:
            saved = read_checkpoint(self.checkpoint)
            saved = saved.get("hyper_parameters", {}) if isinstance(saved, dict) else {}
            defaults = arguments(self.kind, {}, self.name)
            return defaults | {key: saved[key] for key in (defaults.keys() & saved) - {*UNSAVED}}
        return arguments(self.kind, self._part(self.kind), self.name)

    @cached_property
    def module(self) -> Module:
        return build(self.kind, self.arguments, self.name)

    def settings(self) -> dict[str, Any]:
        """All in this section that decides the weights."""
        if self.checkpoint:
            return {"checkpoint": self.length.checkpoint}
        sizes = {name: getattr(self.length, name) for name in ("epochs", "batch_size", "images")}
        # An option that is off is no part of the key.
        optional = ("attack", *UNSAVED) if is_bundled(self.kind) else ()
        settings = {k: v for k, v in self.arguments.items() if v is not None or k not in optional}
        settings = plain(settings) | sizes
        return settings | (self.attacks.first.describe() if self.attacks else {})

    def untrained(self, classifier: Classifier | None) -> nn.Module:
        """The network as it starts, so that settings can be tried before any training."""
        if self.checkpoint:
            return self._built(self.kind.for_run(self.checkpoint, classifier), None).network
        return self._built(build(self.kind, self.arguments, self.name), classifier).network

    def seconds(self, classifier: Classifier, batch: ImageBatch, pace: Pace) -> float:
        """Roughly how long `run` takes on one device, from a few images."""
        if self.checkpoint:
            return 0
        images = min(len(self.experiment.data["train"]), self.length.images or math.inf)
        if self.attacks:  # they are made once, and cost far more than learning from their logits
            return images * pace.attacks(self.attacks.all)
        module = self._built(build(self.kind, self.arguments, self.name), classifier)
        with seeded(0, batch.images.device), suppress(Exception):  # a user's may need its Trainer
            work = partial(module.to(batch.images.device).measure, batch)
            each = module.passes_per_step * seconds_per_image(work, batch.images)
            return self.length.epochs * images * each
        return 0

    def run(self, runner: Runner, classifier: Classifier | None = None) -> str:
        """Train `self.module` or load what was trained, and return the stage's result."""
        if self.checkpoint:
            vars(self)["module"] = self.kind.for_run(self.checkpoint, classifier)
            require(
                classifier is None
                or self.module.trained_against in (None, classifier.fingerprint()),
                f"'{self.checkpoint}' was trained against another classifier. Give the run that "
                "classifier, or train it again.",
            )
            return fingerprint(self.module.state_dict())
        result = self._train(
            runner, classifier, self.place, self.attacks and self.attacks.first, {}
        )
        if group := self.attacks and self.attacks.second(self.module, result):
            return self._train(
                runner, classifier, ("hardening", self.name), group, group.describe()
            )
        return result

    def _readers(self) -> list[Any]:
        return [Length, self.kind, *filter(None, [self.kind.curriculum])]

    def _part(self, reader: Any) -> dict[str, Any]:
        keys = inspect.signature(reader).parameters
        return {key: value for key, value in self._section.items() if key in keys}

    def _train(
        self,
        runner: Runner,
        classifier: Classifier | None,
        place: tuple[str, ...],
        attacks: Group | None,
        more: dict[str, Any],
    ) -> str:
        module, data = self._built(self.module, classifier), self._data(classifier, attacks)
        epochs, least = self.length.epochs, self.length.epochs / self.length.validations
        # The last epoch is always among those that are validated.
        every = next(n for n in range(1, epochs + 1) if n >= least and epochs % n == 0)
        loop: dict[str, Any] = {"max_epochs": epochs, "check_val_every_n_epoch": every}
        more = more | ({"trainer": runner.recipe} if runner.recipe else {})
        stage = Stage(
            place,
            self.settings() | {"seed": data.seed, "precision": runner.hardware.precision} | more,
            data.inputs("train") | module_inputs(module),
            ["weights.safetensors"],
            together=lambda stage: runner.fit(stage, module, data, **loop),
            work=lambda stage: module.state_dict(),
        )
        # Also after training: batch norm's statistics differ between ranks, and rank zero's count.
        module.load_state_dict(runner.run(stage).tensors())
        return stage.result

    def _built(self, module: Module, classifier: Classifier | None) -> Module:
        data = self.experiment.data
        if classifier is not None and not module.any_classes:
            module.starting_from(classifier)
        module.look_at(data)
        return module.build(data.shape, data.classes, self.experiment.seed)

    def _data(self, classifier: Classifier | None, attacks: Group | None) -> ImageDataModule:
        experiment = self.experiment
        shared: dict[str, Any] = {
            "images": experiment.data,
            "batch_size": self.length.batch_size,
            "eval_batch_size": experiment.batch_size,
            "train_images": self.length.images,
            "seed": experiment.seed,
            "transform": self.length.transform,
        }
        if attacks is None:
            return ImageDataModule(**shared)
        shared |= {"remember_logits": True, "val_images": 2 * experiment.batch_size}
        return AttackedDataModule(classifier, Suite(self.name, (attacks,)), **shared)


def module_inputs(module: Any) -> dict[str, Any]:
    """What a stage's key takes from a module: its own `inputs` and, if it is a user's, its code."""
    inputs = module.inputs() if hasattr(module, "inputs") else {}
    bundled = is_bundled(type(module))
    return inputs if bundled else inputs | {"module's code": identify(type(module))}
