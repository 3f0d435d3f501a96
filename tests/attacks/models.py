"""Small models and batches for the attack tests."""

import torch
from torch import nn

from advjury.support.batches import ImageBatch

SHAPE = (3, 6, 6)


def small_cnn(channels=3, classes=5):
    """Takes any image size. Its batch norm and dropout misbehave unless it is in evaluation mode."""
    torch.manual_seed(1)
    model = nn.Sequential(
        nn.Conv2d(channels, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(24, classes, bias=False),
    )
    with torch.no_grad():
        model[1].running_var.uniform_(0.05, 0.1)
        model[1].running_mean.copy_(model[0](torch.rand(16, channels, 6, 6)).mean((0, 2, 3)))
    return model


def linear(classes=4, dtype=torch.float32):
    """Its boundaries pass near the middle of the box, so the box does not bind the nearest point."""
    torch.manual_seed(2)
    layer = nn.Linear(108, classes, dtype=dtype)
    with torch.no_grad():
        layer.weight.normal_()
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
    return nn.Sequential(nn.Flatten(), layer)


def central_images(count=8, spread=0.04):
    return 0.5 + spread * torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(3))


@torch.no_grad()
def predictions(model, x):
    training = model.training
    predicted = model.eval()(x).argmax(1)
    model.train(training)
    return predicted


def batch_for(model, count=4, ids=None):
    x = torch.randint(256, (count, *SHAPE), generator=torch.Generator().manual_seed(4)) / 255
    ids = torch.arange(count) if ids is None else torch.tensor(ids)
    return ImageBatch(ids, predictions(model, x), x)


def hidden():
    return nn.Sequential(*linear(9), nn.Tanh(), nn.Linear(9, 3))


def labelled(model, count=400):
    x = central_images(count)
    return x, torch.where(torch.arange(count) % 5 == 0, 0, predictions(model, x))
