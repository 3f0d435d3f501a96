"""The training sections that an experiment needs, and those that may name a trained classifier."""

import math
import pkgutil
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from torch import nn

from advjury.datamodules import SavedClassifier
from advjury.detectors import TrainedNetwork
from advjury.detectors.registry import CLASSES
from advjury.errors import InputError, require
from advjury.experiment.config import Experiment
from advjury.experiment.roster import Roster
from advjury.experiment.runner import Runner
from advjury.experiment.stages.costs import Pace
from advjury.experiment.stages.train import Training
from advjury.lightning_modules import ClassifierModule
from advjury.networks import Classifier
from advjury.networks.agreement import FallbackWarning
from advjury.networks.habits import copied
from advjury.networks.loading.models import ModelSpec
from advjury.networks.replica import Replica
from advjury.support.records import ImageBatch
from advjury.support.settings import build
from advjury.support.storage import read_checkpoint


@dataclass(frozen=True)
class _Choice:
    train: bool = False
    """Train what the section names, starting from its weights."""


class ClassifierSection(Training):
    """The `classifier` section, which may name a trained one instead."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__("classifier", ClassifierModule, experiment)
        self.saved = build(SavedClassifier, self._part(SavedClassifier), self.name)
        self.trains = build(_Choice, self._part(_Choice), self.name).train or not self.saved.given
        vars(self)["checkpoint"] = None  # this section's is the `saved` one's
        if self.trains and isinstance(self.saved.model, nn.Module):  # the caller's stays as it is
            self._section = {**self._section, "model": copied(self.saved.model) or self.saved.model}
        if self.trains:
            self.module  # noqa: B018  # checks its settings, and reads no data yet

    @cached_property
    def given(self) -> tuple[Classifier, float] | None:
        """The trained classifier that the section names, with its accuracy."""
        return None if self.trains else self._checked(self.saved.load(self.experiment.data))

    @property
    def spec(self) -> ModelSpec:
        """How to make the classifier again."""
        return self._module.spec if self.trains else self.saved.spec(self.experiment.data)

    @property
    def first(self) -> Classifier:
        """The given classifier, or the one that training starts from."""
        return self.given[0] if self.given else self._module.frozen()

    @property
    def _module(self) -> ClassifierModule:
        return cast(ClassifierModule, self._built(self.module, None))

    def trained(self, runner: Runner) -> tuple[Classifier, float]:
        """The one that the section trains, likewise."""
        self.run(runner)
        return self._checked(self._module.frozen(self.saved.compile))

    def _checked(self, classifier: Classifier) -> tuple[Classifier, float]:
        return classifier, self.saved.check_accuracy(classifier, self.experiment.data)

    def settings(self) -> dict[str, Any]:
        return super().settings() if self.trains else self.saved.describe()

    def _readers(self) -> list[Any]:
        return [*super()._readers(), SavedClassifier, _Choice]


class NamingSection(Training):
    """A section whose network is a second classifier. It may name one, as `classifier` does."""

    def __init__(
        self, name: str, kind: str | type, experiment: Experiment, section: Any = None
    ) -> None:
        super().__init__(name, kind, experiment, section)
        self.saved = build(SavedClassifier, self._part(SavedClassifier), self.name)
        self.tunes = build(_Choice, self._part(_Choice), self.name).train
        file = self.checkpoint if str(self.checkpoint).endswith(".ckpt") else None
        content = file and not self.saved.allow_pickle and read_checkpoint(file)
        about = content.get("advjury", {}) if isinstance(content, dict) else {}
        ours = about.get("module") == self.kind.__name__
        self.names = self.saved.given and not ours
        require(
            self.names or not self._part(SavedClassifier).keys() - {"checkpoint"},
            f"In {name}: give `checkpoint`, `model` or a published `architecture`. Without them a "
            "copy of the classifier is tuned, which takes none of its settings.",
        )
        if self.names:
            vars(self)["checkpoint"] = None

    def settings(self) -> dict[str, Any]:
        named = self.saved.describe() if self.names else {}
        return named | (super().settings() if self.tunes or not self.names else {})

    def untrained(self, classifier: Classifier | None) -> nn.Module:
        if not self.names:
            return super().untrained(classifier)
        named, spec = self._named()
        return Replica(named, self.experiment.data.shape, spec)

    def seconds(self, classifier: Classifier, batch: ImageBatch, pace: Pace) -> float:
        if self.names and not self.tunes:
            return 0
        return super().seconds(self._named()[0] if self.names else classifier, batch, pace)

    def run(self, runner: Runner, classifier: Classifier | None = None) -> str:
        if not self.names:
            return super().run(runner, classifier)
        named, spec = self._named()
        result = named.fingerprint()
        if self.tunes:
            result = super().run(runner, named)
            self.module.network.spec = spec  # type: ignore[assignment]
        else:
            self.module.network = Replica(named, self.experiment.data.shape, spec)
        return result

    def _named(self) -> tuple[Classifier, ModelSpec]:
        if "_loaded" not in vars(self):
            try:
                vars(self)["_loaded"] = self.saved.load_beside(self.experiment.data)
            except InputError as error:
                raise error.within(self.name) from None
        return vars(self)["_loaded"]

    def _readers(self) -> list[Any]:
        return [*super()._readers(), SavedClassifier, _Choice]


def _section(needs: TrainedNetwork, experiment: Experiment, own: Any = None) -> Training:
    kind = pkgutil.resolve_name(needs.module) if isinstance(needs.module, str) else needs.module
    section = NamingSection if getattr(kind, "may_be_named", False) else Training
    return section(needs.section, kind, experiment, own)


def trainings(experiment: Experiment, roster: Roster) -> dict[str, Training]:
    """The sections that train the roster's networks. Those that it does not need are only checked."""
    needed: dict[str, Training] = {}
    for name, entry in roster.entries.items():
        if needs := entry.spec.trained_network:
            own = _section(needs, experiment, entry.training)
            first, where = needed.setdefault(needs.section, own), f"detectors.{name}"
            require(
                first.settings() == own.settings() and first.kind.__name__ == own.kind.__name__,
                f"{where} trains '{needs.section}' differently from another detector. Give one "
                "of them another section.",
            )
            entry.spec.cls.check_training(entry.spec.arguments, own.arguments, where)
    for needs in filter(None, (kind.trained_network for kind in CLASSES.values())):
        if needs.section not in needed and getattr(experiment, needs.section, None):
            _section(needs, experiment).module  # noqa: B018
    return needed


def trained_classifier(runner: Runner, section: ClassifierSection, passes: float) -> Classifier:
    """The classifier, on this rank's device for a run in which attacks take so many `passes`."""
    classifier, accuracy = section.given or section.trained(runner)
    if not math.isnan(accuracy):  # unlabelled images have none
        runner.console.print(f"Clean accuracy on calibration images: {accuracy:.1%}")
    classifier.to(runner.hardware.device)
    classifier.precision, classifier.planned_passes = section.saved.precision, passes
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as said:
        precision = classifier.precisions(section.experiment.data.shape)[0]
    for warning in said:
        runner.console.print(f"Warning: {warning.message}")
    if precision != "float32":
        attacks = "PGD and its kin" if precision == "bfloat16" else "Attacks"
        runner.console.print(f"{attacks} search in {precision}; float32 judges them.")
    return classifier
