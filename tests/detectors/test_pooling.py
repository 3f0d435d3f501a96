"""Hidden layers are averaged over places, wherever they keep their channels."""

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.detectors import Mahalanobis
from advjury.networks.layers import find_layers, layouts, pooled


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def vector(model, x, name):
    classifier = Classifier(model)
    output = classifier.with_hidden(x, [name])[1][name]
    return pooled(output, *layouts(classifier, x, [name])), output


@pytest.mark.parametrize("size", [(6, 6), (4, 8), (12, 6)])
@pytest.mark.parametrize("width", [4, 6, 9])
@pytest.mark.parametrize("kind", ["first", "last", "tokens", "sequence", "joined"])
def test_the_channels_axis(kind, width, size):
    layers, axes = {
        "first": ([nn.Conv2d(2, width, 1)], (2, 3)),
        "last": ([Apply(lambda x: x.movedim(1, 3)), nn.Linear(2, width)], (1, 2)),
        "tokens": ([Apply(lambda x: x.flatten(2).mT), nn.Linear(2, width)], (1,)),
        "sequence": ([nn.Flatten(2), nn.Conv1d(2, width, 1)], (2,)),
        "joined": ([nn.Conv2d(2, width, 1), Apply(lambda x: x.repeat(1, 2, 1, 1))], (2, 3)),
    }[kind]
    x, body = torch.rand(5, 2, *size), nn.Sequential(*layers, nn.Tanh())
    model = nn.Sequential(body, nn.Flatten(), nn.Linear(body(x)[0].numel(), 3))
    found, output = vector(model, x, "0")
    torch.testing.assert_close(found, output.mean(axes))


def test_swin_and_convnext():
    timm, x = pytest.importorskip("timm"), torch.rand(2, 3, 32, 32)
    sizes = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
    swin = timm.models.SwinTransformer(32, num_classes=3, **sizes)
    for name in ("layers.0", "layers.1"):  # the first has 8 channels of 8×8
        found, output = vector(swin, x, name)
        torch.testing.assert_close(found, output.mean((1, 2)))
    convnext = timm.models.ConvNeXt(num_classes=3, depths=(1,) * 4, dims=(12, 16, 20, 24))
    for name in ("stages.0", "stages.3"):
        found, output = vector(convnext, x, name)
        torch.testing.assert_close(found, output.mean((2, 3)))


@pytest.mark.parametrize("pool", ["token", "avg"])
def test_a_class_token_is_kept_apart(pool):
    timm, x = pytest.importorskip("timm"), torch.rand(40, 3, 16, 16)
    sizes = {"embed_dim": 8, "depth": 2, "num_heads": 1, "class_token": pool == "token"}
    vit = timm.models.VisionTransformer(16, 4, num_classes=3, global_pool=pool, **sizes)
    found, output = vector(vit, x, "blocks.0")
    apart = torch.cat([output[:, 0], output[:, 1:].mean(1)], 1)
    torch.testing.assert_close(found, apart if pool == "token" else output.mean(1))
    assert len(find_layers(Classifier(vit), x)) == 5


def test_a_state_of_format_1_keeps_its_pooling(monkeypatch):
    body = nn.Sequential(Apply(lambda x: x.movedim(1, 3)), nn.Linear(2, 6), nn.Tanh())
    model = Classifier(nn.Sequential(body, nn.Flatten(), nn.Linear(216, 3)))
    x, y = torch.rand(40, 2, 6, 6), torch.arange(40) % 3
    with monkeypatch.context() as patch:
        patch.setattr(
            "advjury.detectors.hidden_layers.pooled", lambda output, _: output.mean((2, 3))
        )
        old = Mahalanobis(["0"]).fit_reference(model, x, y)
        expected, state = old.features(model, x), old.state_dict()
    del state["by_layout"]
    (loaded := Mahalanobis(["0"])).load_state_dict(state)
    torch.testing.assert_close(loaded.features(model, x), expected)
    assert not torch.allclose(loaded.fit_reference(model, x, y).features(model, x), expected)
