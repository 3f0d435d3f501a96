"""Hidden layers of models that the detectors know nothing about."""

import pytest
import torch
from torch import nn
from torchvision.models import VisionTransformer

from advjury import Classifier
from advjury.detectors import JTLA, KDBU, Mahalanobis
from advjury.errors import InputError
from advjury.networks import build_network
from advjury.networks.candidates import CandidateNetwork
from advjury.networks.layers import find_block, find_layers
from tests.detectors.support import tiny_problem

SHAPE = (3, 16, 16)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        return self.inner(x), None


class Awkward(nn.Module):
    """One reused activation, a tuple output, and a head that never runs."""

    def __init__(self):
        super().__init__()
        self.first, self.act, self.pair = nn.Linear(768, 8), nn.ReLU(inplace=True), Pair()
        self.head, self.spare = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.act(self.pair(self.act(self.first(x.flatten(1))))[0]))


def mlp():
    layers = [nn.Linear(768, 9), nn.ReLU(), nn.Linear(9, 4), nn.ReLU(), nn.Linear(4, 4)]
    return nn.Sequential(nn.Flatten(), *layers)


@pytest.mark.parametrize(
    ("model", "layers", "block"),
    [
        ("resnet20", "relu layer1 layer2 layer3.1 layer3", "layer3.2"),
        ("resnet18", "maxpool layer1 layer2 layer3 avgpool", "layer4.1"),
        ("vgg19", "stage1 stage2 stage3 stage4 pool", "stage5.9"),
        ("lenet", "stage1 stage2 dense1 dense2", "dense2.0"),
        (mlp, "2 4", "3"),
        (Awkward, "first pair.inner", "pair.inner"),
        (
            lambda: VisionTransformer(16, 8, 3, 2, 8, 16, num_classes=4),
            "conv_proj encoder.layers.encoder_layer_0 encoder.layers.encoder_layer_1 "
            "encoder.layers.encoder_layer_2.mlp.2 encoder",
            "encoder.layers.encoder_layer_2",
        ),
    ],
)
def test_layers_and_block_are_found(model, layers, block):
    network = build_network(model, SHAPE, 4) if isinstance(model, str) else model()
    classifier, x = Classifier(network), torch.rand(12, *SHAPE)
    assert find_layers(classifier, x) == tuple(layers.split())
    assert find_block(classifier, x) == block
    detector = Mahalanobis().fit_reference(classifier, x, torch.arange(12) % 4)
    assert detector.features(classifier, x[:1]).shape == (1, len(layers.split()))
    logits, _ = CandidateNetwork(classifier, block, 2)(x[:2], torch.zeros(1, 2).long())
    torch.testing.assert_close(logits, classifier(x[:2]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [JTLA, KDBU, Mahalanobis])
def test_a_plain_function_is_judged_by_its_logits(kind):
    classifier, x, y = tiny_problem()
    detector = kind().fit_reference(lambda x: classifier(x), x, y)
    assert detector.widths[-1] == 3
    assert detector.features(lambda x: classifier(x), x).isfinite().all()


@pytest.mark.parametrize(
    ("name", "message"),
    [("frist", "Did you mean 'first'"), ("pair", "one tensor"), ("spare", "does not run")],
)
def test_unusable_layers_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        Mahalanobis([name]).fit_reference(Awkward(), torch.rand(9, *SHAPE), torch.arange(9) % 2)


def test_another_classifier_is_refused():
    classifier, x, y = tiny_problem(SHAPE)
    with pytest.raises(InputError, match="fitted on layers of widths"):
        Mahalanobis().fit_reference(classifier, x, y).features(mlp(), x)
