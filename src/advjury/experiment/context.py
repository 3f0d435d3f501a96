"""What every stage is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from advjury.data.load_data import Splits
from advjury.data.load_model import LoadedModel
from advjury.detectors.jury import Jury
from advjury.experiment.config.read import Config
from advjury.experiment.runner import Runner
from advjury.lightning_modules import ClassifierModule
from advjury.networks import Classifier, DiffusionModel
from advjury.networks.published_encoder import PublishedEncoder


@dataclass(frozen=True)
class Setup:
    """An experiment with all that it names loaded and checked. Nothing is trained or written yet.

    Args:
        config: The settings, with the suites sized for the images and their surrogates loaded.
        model: The classifier that the experiment names, or the one that training starts from.
        classifier_module: The module that is to train it, if any.
        named_models: The second classifiers that training sections name, by section.
        published: The pretrained networks that detectors take as they are, by section.
        is_8_bit: The images' values are multiples of 1/255, so their changed versions are too.
        untrained: The whole jury around untrained networks, which is enough to time it.
        notes: Sentences that tell the user what was found and chosen.
    """

    config: Config
    splits: Splits
    model: LoadedModel
    classifier_module: ClassifierModule | None
    named_models: Mapping[str, LoadedModel]
    published: Mapping[str, PublishedEncoder | DiffusionModel]
    is_8_bit: bool
    untrained: Jury
    notes: list[str]

    def datamodule_arguments(self) -> dict[str, Any]:
        """Return the arguments that give a datamodule the run's images and seed."""
        return {"images": self.config.data, "_splits": self.splits, "seed": self.config.seed}


@dataclass(frozen=True)
class Context:
    """A run under way, with its trained classifier on this rank's device."""

    setup: Setup
    runner: Runner
    classifier: Classifier

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def splits(self) -> Splits:
        return self.setup.splits

    @property
    def device(self) -> torch.device:
        return self.runner.hardware.device
