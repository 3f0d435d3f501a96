"""The stages that train a network."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from advjury import lightning_modules
from advjury.attacks import Group, Suite, load_suite
from advjury.attacks.losses import LOSSES
from advjury.datamodules import AttackedDataModule, ImageDataModule, SavedClassifier
from advjury.errors import InputError, require, unknown
from advjury.experiment.config import Experiment
from advjury.experiment.hardening import aimed_at_shallow, with_adaptive_arms
from advjury.experiment.runner import Context
from advjury.lightning_modules.base import Module
from advjury.networks import Classifier
from advjury.support import ranks
from advjury.support.settings import arguments, build, parse_number
from advjury.support.storage import read_tensors, write_tensors

_WEIGHTS = "weights.safetensors"
MODULES: dict[str, type[Module]] = {
    "classifier": lightning_modules.ClassifierModule,
    "shallow": lightning_modules.ShallowModule,
    "inpainter": lightning_modules.InpainterModule,
    "libre": lightning_modules.LiBReModule,
    "score_network": lightning_modules.EPSModule,
}
# The authors' attack for training: 5 steps of ε/8, from the clean image.
_SHALLOW_ATTACK = {"attack": "bim", "eps": 0.125, "steps": 5, "loss": ["ace", "kl", "fr", "gini"]}


@dataclass(frozen=True)
class Length:
    """The keys that every training section has beside its module's arguments."""

    epochs: int = 10
    batch_size: int = 128
    images: int | None = None
    validations: int = 10

    def __post_init__(self) -> None:
        sizes = (
            self.epochs,
            self.batch_size,
            self.validations,
            1 if self.images is None else self.images,
        )
        require(min(sizes) >= 1, "epochs, batch_size, images and validations must be at least 1.")


class Training:
    """One section, checked when it is read and trained by `run`."""

    def __init__(self, name: str, experiment: Experiment) -> None:
        self.name, self.experiment = name, experiment
        section = dict(getattr(experiment, name) or {})
        own_keys = list(inspect.signature(MODULES[name]).parameters)
        saved_keys = (
            list(inspect.signature(SavedClassifier).parameters) if name == "classifier" else []
        )
        lengths = [field.name for field in dataclasses.fields(Length)]
        known = [
            *lengths,
            *own_keys,
            *saved_keys,
            *(["attack", "harden"] if name == "shallow" else []),
        ]
        for key in section:
            if key not in known:
                raise InputError(f"In {name}: {unknown('key', key, known)}")

        def part(keys: list[str]) -> dict[str, Any]:
            return {key: value for key, value in section.items() if key in keys}

        self.saved = build(SavedClassifier, part(saved_keys), name)
        self.attacks = _shallow_attacks(section.get("attack")) if name == "shallow" else None
        self.harden = section.get("harden")
        if self.harden is not None:
            self.all_attacks()
        self.length = build(Length, part(lengths), name)
        if not self.saved.given:
            self.arguments = arguments(MODULES[name], part(own_keys), name)
            self.module = build(MODULES[name], self.arguments, name)
            if name == "classifier":
                architecture = self.arguments["architecture"]
                self.saved = dataclasses.replace(self.saved, architecture=architecture)

    def settings(self) -> dict[str, Any]:
        """All in this section that decides the weights."""
        if self.saved.given:
            return self.saved.describe()
        settings = self.arguments | dataclasses.asdict(self.length)
        del settings["validations"]
        if settings.get("attack", ...) is None:  # an option that is off is no part of the key
            del settings["attack"]
        return settings | (self.attacks.groups[0].describe() if self.attacks else {})

    def all_attacks(self) -> Group:
        """Those that the shallow detectors learn from, with the adaptive ones of `harden`."""
        assert self.attacks is not None
        group = self.attacks.groups[0]
        return group if self.harden is None else with_adaptive_arms(group, self.harden)

    def untrained(self, classifier: Classifier | None) -> nn.Module:
        """The network as it starts, so that settings can be tried before any training."""
        module = build(MODULES[self.name], self.arguments, self.name)
        return self._built(module, classifier).network

    def run(self, context: Context, classifier: Classifier | None = None) -> str:
        """Train `self.module` or load what was trained, and return the stage's result."""
        result = self._train(context, classifier, self.name, self.attacks, {})
        if self.harden is None:
            return result
        assert isinstance(self.module, lightning_modules.ShallowModule)
        group = aimed_at_shallow(self.all_attacks(), self.module.detectors(), result)
        place = ("hardening", self.name)
        return self._train(context, classifier, place, Suite(self.name, (group,)), group.describe())

    def _train(
        self,
        context: Context,
        classifier: Classifier | None,
        place: str | tuple[str, ...],
        attacks: Suite | None,
        more: dict[str, Any],
    ) -> str:
        data = self._data(classifier, attacks)
        settings = self.settings() | {"seed": data.seed, "precision": context.hardware.precision}
        inputs = data.inputs("train")
        if classifier is not None and self.name == "libre":
            inputs["classifier"] = classifier.fingerprint()
        stage = context.folder.open(place, settings | more, inputs)
        self._built(self.module, classifier)
        if not stage.finished:
            epochs = self.length.epochs
            # The last epoch is always among those that are validated.
            least = epochs / self.length.validations
            every = next(n for n in range(1, epochs + 1) if n >= least and epochs % n == 0)
            context.fit(stage, self.module, data, max_epochs=epochs, check_val_every_n_epoch=every)
            ranks.on_root(
                lambda: write_tensors(stage.folder / _WEIGHTS, self.module.state_dict(), {})
            )
            context.folder.finish(stage, _WEIGHTS)
        # Also after training: batch norm's statistics differ between ranks, and rank zero's count.
        self.module.load_state_dict(read_tensors(stage.folder / _WEIGHTS)[0])
        return stage.result

    def _built(self, module: Module, classifier: Classifier | None) -> Module:
        data = self.experiment.data
        if classifier is not None and isinstance(module, lightning_modules.LiBReModule):
            module.starting_from(classifier)
        return module.build(data.shape, data.classes, self.experiment.seed)

    def _data(self, classifier: Classifier | None, attacks: Suite | None) -> ImageDataModule:
        experiment = self.experiment
        shared: dict[str, Any] = {
            "images": experiment.data,
            "batch_size": self.length.batch_size,
            "eval_batch_size": experiment.batch_size,
            "train_images": self.length.images,
            "seed": experiment.seed,
        }
        if attacks is not None:
            shared |= {"remember_logits": True, "val_images": 2 * experiment.batch_size}
            return AttackedDataModule(classifier, attacks, **shared)
        return ImageDataModule(**shared)


def _shallow_attacks(given: Any) -> Suite:
    require(isinstance(given, dict | None), "shallow.attack must hold an attack's settings.")
    attack = _SHALLOW_ATTACK | (given or {})
    if attack["attack"] == "fgsm":
        del attack["steps"]
    elif "step_size" not in attack:
        attack["step_size"] = parse_number(attack["eps"], "shallow.attack.eps") / 8
    suite = load_suite({"groups": {"training": attack}}, "shallow.attack")
    losses = {getattr(arm, "loss", None) for arm in suite.groups[0].arms.values()}
    require(losses >= LOSSES.keys(), "shallow.attack needs all four losses. Leave `loss` out.")
    return suite
