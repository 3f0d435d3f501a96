"""The images and the ResNet-20 of the experiment `cifar10-cpu`, which several benchmarks share."""

import argparse
from typing import Any

from torch import Tensor, nn

from advjury.data.load_model import ModelConfig, load_with_network
from advjury.datamodules import Data
from advjury.experiment.config.layers import read_experiment
from advjury.networks.normalize import Normalize

_EXPERIMENT = read_experiment("cifar10-cpu")
CLASSIFIER: dict[str, Any] = _EXPERIMENT["classifier"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", default="data", help="missing files are downloaded into it")
    parser.add_argument("--source", default="cifar10", help="another copy of CIFAR-10")


def splits(options: argparse.Namespace) -> Data:
    """Return the experiment's splits."""
    return Data(**_EXPERIMENT["data"] | {"source": options.source}, data_dir=options.data_dir)


def model_and_images(
    options: argparse.Namespace, count: int, **classifier: Any
) -> tuple[nn.Module, Tensor, Tensor]:
    """Return a plain model that any library can attack, and `count` test images with labels."""
    data, config = splits(options), ModelConfig(**CLASSIFIER | classifier)
    _, network = load_with_network(config, data.sources)
    x, y = data["test"].batch(slice(count))
    return nn.Sequential(Normalize(config.mean, config.std), network).eval(), x, y
