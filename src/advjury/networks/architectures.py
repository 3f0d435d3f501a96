"""These are the papers' classifiers, for small images with any number of channels and classes."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from advjury.errors import require, unknown


def lenet(shape: Sequence[int], classes: int) -> nn.Module:
    """Return LeNet-5 (LeCun et al., 1998), with ReLU and max pooling."""
    channels, *size = shape
    require(
        min(size) >= 12,
        f"lenet needs images of 12×12 or more, not {size}. Use `architecture: resnet20`.",
    )
    height, width = ((side // 2 - 4) // 2 for side in size)
    return nn.Sequential(
        OrderedDict(
            stage1=nn.Sequential(nn.Conv2d(channels, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            stage2=nn.Sequential(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
            dense1=nn.Sequential(nn.Flatten(), nn.Linear(16 * height * width, 120), nn.ReLU()),
            dense2=nn.Sequential(nn.Linear(120, 84), nn.ReLU()),
            linear=nn.Linear(84, classes),
        )
    )


def vgg19(shape: Sequence[int], classes: int) -> nn.Module:
    """Return VGG19 (Simonyan and Zisserman, 2015) as used on CIFAR: batch norm, one linear layer."""
    stages: OrderedDict[str, nn.Module] = OrderedDict()
    inputs = shape[0]
    for stage, (width, depth) in enumerate([(64, 2), (128, 2), (256, 4), (512, 4), (512, 4)], 1):
        layers: list[nn.Module] = []
        for _ in range(depth):
            layers += [_conv3(inputs, width), nn.BatchNorm2d(width), nn.ReLU()]
            inputs = width
        stages[f"stage{stage}"] = nn.Sequential(*layers, nn.MaxPool2d(2, ceil_mode=True))
    stages["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    stages["linear"] = nn.Linear(inputs, classes)
    return nn.Sequential(stages)


def resnet9(shape: Sequence[int], classes: int) -> nn.Module:
    """Return the ResNet-9 of David Page's DAWNBench entry, at half its width.

    It learns in a few epochs what a ResNet-20 needs dozens for, which suits a CPU. Departures: each
    pooling precedes its batch norm, to save time, and the last one takes the mean.
    """

    def layer(inputs: int, outputs: int, halve: bool = False) -> nn.Module:
        pool = [nn.MaxPool2d(2, ceil_mode=True)] * halve
        return nn.Sequential(_conv3(inputs, outputs), *pool, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        OrderedDict(
            stem=layer(shape[0], 32),
            stage1=nn.Sequential(layer(32, 64, halve=True), _Block(64, 64)),
            stage2=layer(64, 128, halve=True),
            stage3=nn.Sequential(layer(128, 256, halve=True), _Block(256, 256)),
            pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            linear=nn.Linear(256, classes),
        )
    )


def wide_resnet(name: str, shape: Sequence[int], classes: int) -> nn.Module:
    """Return ResNet-18 or -50 in CIFAR style: a 3×3 stem with no stride and no max pooling."""
    from torchvision.models import get_model  # slow to import, and seldom needed

    network = get_model(name, num_classes=classes)
    network.conv1 = _conv3(shape[0], 64)
    network.maxpool = nn.Identity()
    return network


class SmallResNet(nn.Module):
    """This is He et al.'s (2016) CIFAR ResNet: 6·blocks + 2 layers, and parameter-free shortcuts."""

    def __init__(self, blocks: int, shape: Sequence[int], classes: int) -> None:
        super().__init__()

        def stage(inputs: int, width: int) -> nn.Module:
            return nn.Sequential(*(_Block(width if i else inputs, width) for i in range(blocks)))

        self.conv1 = _conv3(shape[0], 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.relu = nn.ReLU()
        self.layer1 = stage(16, 16)
        self.layer2 = stage(16, 32)
        self.layer3 = stage(32, 64)
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(x)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.padding = (width - inputs) // 2
        self.conv1 = _conv3(inputs, width, stride=2 if self.padding else 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv3(width, width)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(residual + x)


def _conv3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv


ARCHITECTURES: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "lenet": lenet,
    "vgg19": vgg19,
    "resnet9": resnet9,
    **{name: partial(wide_resnet, name) for name in ("resnet18", "resnet50")},
    **{f"resnet{6 * blocks + 2}": partial(SmallResNet, blocks) for blocks in (3, 5, 7, 9)},
}


def check_architecture(name: str) -> None:
    """Refuse a name that is not bundled."""
    if name not in ARCHITECTURES:
        raise unknown("architecture", name, ARCHITECTURES)


def build_network(architecture: str, shape: Sequence[int], classes: int) -> nn.Module:
    """Return an untrained network for images of `shape` (C, H, W)."""
    check_architecture(architecture)
    return ARCHITECTURES[architecture](shape, classes)
