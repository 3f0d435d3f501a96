"""A tiny classifier and images for it."""

from collections import OrderedDict

import torch
from torch import nn

from advjury import Classifier
from advjury.networks.layers import pooled


def tiny_problem(shape=(3, 8, 8), classes=3, count=60):
    """A classifier, images, and labels that mostly agree with its predictions."""
    x = torch.rand(count, *shape) * torch.rand(count, shape[0], 1, 1)
    model = nn.Sequential(
        OrderedDict(
            first=nn.Sequential(nn.Conv2d(shape[0], 5, 3), nn.BatchNorm2d(5), nn.Tanh()),
            second=nn.Sequential(nn.Conv2d(5, 6, 3), nn.Tanh()),
            pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            linear=nn.Linear(6, classes),
        )
    ).eval()
    with torch.no_grad():
        logits = model(x)
        model.linear.bias.sub_(logits.mean(0)).div_(logits.std(0))
        model.linear.weight.div_(logits.std(0)[:, None])
        y = model(x).argmax(1)
    y[::7] = (y[::7] + 1) % classes
    return Classifier(model), x, y


def vectors(classifier, x, layer):
    """A hidden layer's spatial means, as a float64 array."""
    return pooled(classifier.with_hidden(x, [layer])[1][layer]).double().numpy()
