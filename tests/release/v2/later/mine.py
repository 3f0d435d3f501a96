"""A user's own code, for the guard that needs it."""

import torch
from torch import nn

from advjury.detectors import Detector, TrainedNetwork
from advjury.detectors.heads import Logistic
from advjury.lightning_modules import Module


class Net(nn.Sequential):
    def __init__(self, classes):
        pool = [nn.AdaptiveAvgPool2d((3, 1)), nn.Flatten(), nn.Linear(12, classes)]
        super().__init__(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), *pool)


class Nearest(Detector):
    reference_split = "reference"

    def reference(self, seen, labels):
        return {"features": seen.features}

    def prepare(self, rows, labels):
        self.bank = rows["features"]

    def extract(self, seen):
        return torch.cdist(seen.features, self.bank).amin(1)


class CopyModule(Module):
    def __init__(
        self, optimizer="adam", lr=0.03, momentum=0.9, weight_decay=0.0, schedule="cosine"
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def make_network(self, shape, classes):
        return nn.Conv2d(shape[0], shape[0], 1)

    def training_step(self, batch, index):
        return self.log_loss((self.network(batch.images) - batch.images).square().mean(), batch)


class Residual(Detector):
    trained_network = TrainedNetwork("copy", CopyModule)

    def __init__(self, network: nn.Module):
        super().__init__(Logistic())
        self.network = network.requires_grad_(False)

    def extract(self, seen):
        return (self.network(seen.images) - seen.images).abs().mean((2, 3))

    def network_sizes(self):
        return [self.network.in_channels]

    @classmethod
    def blank_network(cls, sizes, classifier, state):
        return nn.Conv2d(sizes[0], sizes[0], 1)


def length(features):
    return features.norm(dim=1)
