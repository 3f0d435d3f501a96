"""A user's own code, for the guard that needs it."""

import torch
from torch import nn

from advjury.detectors import Detector
from advjury.detectors.heads import Logistic


class Net(nn.Sequential):
    def __init__(self):
        pool = [nn.AdaptiveAvgPool2d((3, 1)), nn.Flatten(), nn.Linear(12, 3)]
        super().__init__(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), *pool)


class Noise(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 3, padding=1)

    def forward(self, x, time):
        return super().forward(x)


class Steps(Detector):
    def __init__(self):
        super().__init__(Logistic())

    def extract(self, seen):
        return torch.stack([seen.images.diff(dim=d).abs().mean((1, 2, 3)) for d in (2, 3)], 1)


def roughness(x):
    return x.diff().abs().mean((1, 2, 3))
