"""Fine-tuning a published architecture for other classes."""

import json

import pytest
import torch

from advjury.lightning_modules import ClassifierModule
from tests.helpers import command, write_shapes


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes") / "shapes.npz")


def test_fit_gives_a_registrys_network_a_new_head(shapes, tmp_path):
    from torchvision.models import squeezenet1_1

    torch.save((start := squeezenet1_1(num_classes=7)).state_dict(), tmp_path / "start.pt")
    model = {"architecture": "torchvision:squeezenet1_1", "checkpoint": str(tmp_path / "start.pt")}
    flags = [
        f"--model.{key}={value}" for key, value in (model | {"classes": 3, "lr": 1e-5}).items()
    ]
    flags += [
        f"--data.images={json.dumps({'source': shapes, 'size': 32})}",
        "--trainer.max_epochs=1",
    ]
    assert command("fit", "--config", "classifier", "--out", tmp_path, *flags) == 0
    module = ClassifierModule.load_from_checkpoint(tmp_path / "fit/last.ckpt")
    assert module.frozen()(torch.rand(2, 3, 32, 32)).shape == (2, 3)
    assert module.hparams.mean == pytest.approx([0.485, 0.456, 0.406])
    torch.testing.assert_close(
        module.network.features[0].weight, start.features[0].weight, atol=1e-4, rtol=0
    )
