"""A model is rebuilt as it was saved, and a file in the wrong place gets the real remedy."""

import argparse
import sys

import pytest
import torch
from lightning import LightningModule, Trainer
from torch import nn

from advjury.datamodules import Data, ImageDataModule
from advjury.errors import InputError
from advjury.experiment.config.layers import changed, overlaid
from advjury.lightning_modules import ClassifierModule
from advjury.networks.loading.models import given_network
from advjury.networks.loading.saved_settings import saved_arguments
from tests.helpers import load_both

X = torch.rand(40, 1, 4, 4, generator=torch.Generator().manual_seed(0))
DATA = Data((X, torch.arange(40) % 3))
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)


class Net(nn.Module):
    def __init__(self, centre=0.0):
        super().__init__()
        self.centre, self.linear = centre, nn.Linear(16, 3)

    def forward(self, x):
        return self.linear(x.flatten(1) - self.centre)


class Named(LightningModule):
    def __init__(self, centre=0.0, lr=0.1, note="", folder=""):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(centre)

    def forward(self, x):
        return self.net(x)


class Bundled(LightningModule):
    forward = Named.forward

    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters(options)
        self.net = Net(options.centre)


class Hooked(Named):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["centre"] = self.net.centre

    def on_load_checkpoint(self, checkpoint):
        self.net.centre = checkpoint["centre"]


def saved(module, path):
    trainer = Trainer(accelerator="cpu", **QUIET)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(path)
    return str(path)


def loaded(checkpoint, model, **settings):
    return load_both(DATA, checkpoint, model=model, **settings)[0]


@pytest.mark.parametrize("model", [Named, f"{__name__}.Named", Net])
def test_saved_hyperparameters_are_used_unless_replaced(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = saved(Named(0.5, folder=str(tmp_path)), tmp_path / "last.ckpt")
    rebuilt = loaded(path, model)
    torch.testing.assert_close(rebuilt.classifier(X), Named.load_from_checkpoint(path)(X))
    expected = Named.load_from_checkpoint(path, centre=0.2)(X)
    torch.testing.assert_close(
        loaded(path, model, init_args={"centre": 0.2}).classifier(X), expected
    )
    for_a_guard = given_network(model, rebuilt.spec)
    assert getattr(for_a_guard, "net", for_a_guard).centre == 0.5
    assert str(tmp_path) not in str(rebuilt.spec)


def test_a_networks_own_steps_are_no_setting_of_its_training():
    checkpoint = {"hyper_parameters": {"time_steps": 8, "warmup_steps": 500}}
    found = saved_arguments(lambda time_steps=4, warmup_steps=0: None, checkpoint)
    assert found == {"time_steps": 8}


def test_settings_in_one_argument_or_behind_a_hook(tmp_path):
    (hooked := Hooked()).net.centre = 0.5
    for module in (Bundled(argparse.Namespace(centre=0.5)), hooked):
        path = saved(module, tmp_path / "last.ckpt")
        torch.testing.assert_close(loaded(path, type(module)).classifier(X), module(X))


def test_a_ready_made_module_is_refused_only_if_its_settings_change_its_outputs(tmp_path):
    path = saved(module := Named(0.5, lr=1, note="first try"), tmp_path / "last.ckpt")
    torch.testing.assert_close(loaded(path, Named(0.5)).classifier(X), module(X))
    with pytest.raises(InputError, match=r"other hyperparameters.*centre=0\.5"):
        loaded(path, Named())


def test_our_checkpoint_of_a_users_class_knows_its_arguments_and_normalisation(tmp_path):
    module = ClassifierModule(model=Net, init_args={"centre": 0.5}, mean=[0.3], std=[0.2])
    trainer = Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, **QUIET)
    trainer.fit(module, ImageDataModule(DATA))
    trainer.save_checkpoint(path := str(tmp_path / "last.ckpt"))
    torch.testing.assert_close(loaded(path, Net).classifier(X), module(X))
    torch.testing.assert_close(ClassifierModule.load_from_checkpoint(path, model=Net)(X), module(X))
    with pytest.raises(InputError, match=r"weights, but not their network.*classifier\.model="):
        loaded(path, None)


@pytest.mark.parametrize(
    ("word", "key"),
    [
        ("best.ckpt", "checkpoint"),
        ("runs/best.pth", "checkpoint"),
        ("net.pt2", "model"),
        ("nets.py:Net", "model"),
        ("timm/resnet18.a1_in1k", "architecture"),
    ],
)
def test_one_word_for_the_classifier(word, key):
    expected = {"classifier": {key: word}}
    assert changed({}, (), [f"classifier={word}"]) == overlaid({}, {"classifier": word}) == expected


@pytest.mark.parametrize("key", ["architecture", "model"])
def test_a_file_under_the_wrong_key(key):
    with pytest.raises(InputError, match="Give it as `checkpoint`"):
        load_both(DATA, **{key: "runs/best.ckpt"})
    with pytest.raises(InputError, match="not a PyTorch model"):
        load_both(DATA, **{key: "net.onnx"})
