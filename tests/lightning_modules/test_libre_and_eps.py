"""LiBRe's and EPS's training, through a real Trainer."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from advjury.datamodules import AttackedDataModule, Data, ImageDataModule
from advjury.errors import InputError
from advjury.lightning_modules.eps import EPSModule
from advjury.lightning_modules.libre import LiBReModule
from tests.detectors.support import tiny_problem

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class AllWeightsUsed(Callback):
    """What DDP demands of every step."""

    def on_after_backward(self, trainer, module):
        assert all(w.grad is not None for w in module.parameters() if w.requires_grad)


def trainer(epochs):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        check_val_every_n_epoch=epochs,
        callbacks=[AllWeightsUsed()],
        **dict.fromkeys(quiet, False),
    )


@pytest.fixture
def problem(tmp_path):
    """A classifier with a head that never runs, and images of one colour each."""
    classifier, _, _ = tiny_problem()
    classifier.model.linear.spare = nn.Linear(2, 2).requires_grad_(False)
    pixels = torch.randint(30, 130, (100, 3, 1, 1), dtype=torch.uint8).expand(-1, -1, 8, 8)
    labels = classifier(pixels / 255).argmax(1)
    np.savez(tmp_path / "images.npz", images=pixels.permute(0, 2, 3, 1), labels=labels)
    return classifier, Data(source=str(tmp_path / "images.npz")), pixels / 255, labels


def noisy(x, radius):
    return (x + radius * torch.randn_like(x).sign()).clamp(0, 1)


def test_libre_learns_to_disagree_on_noise_and_leaves_the_classifier(problem, tmp_path):
    classifier, images, x, _ = problem
    weights, run = classifier.fingerprint(), trainer(40)
    module = LiBReModule(candidates=3, eps=0.5, lr=0.03, shared_lr=0.02).starting_from(classifier)
    run.fit(module, datamodule=ImageDataModule(images, batch_size=20))
    detector = module.detector()
    assert (detector(classifier, noisy(x, 0.5)) > detector(classifier, x)).float().mean() > 0.8
    assert classifier.fingerprint() == weights
    assert [group["initial_lr"] for group in run.optimizers[0].param_groups] == [0.03, 0.02]

    run.save_checkpoint(tmp_path / "libre.ckpt")
    assert all(key.startswith("network.") for key in module.state_dict())
    loaded = LiBReModule.load_from_checkpoint(tmp_path / "libre.ckpt", classifier=classifier)
    assert torch.equal(loaded.detector()(classifier, x), detector(classifier, x))
    with pytest.raises(InputError, match="classifier="):
        LiBReModule.load_from_checkpoint(tmp_path / "libre.ckpt")


def test_libre_takes_the_datamodules_classifier_and_can_freeze_the_shared_layers(problem):
    classifier, images, _, _ = problem
    attacks = {"groups": {"linf": {"attack": "fgsm", "eps": 0.1}}}
    module = LiBReModule(candidates=20, shared_lr=0)  # more candidates than images in a batch
    data = AttackedDataModule(classifier, attacks, images=images, batch_size=4, train_images=8)
    trainer(1).fit(module, datamodule=data)
    assert torch.equal(module.network.model.linear.weight, classifier.model.linear.weight)
    assert len({float(block.weight.detach().sum()) for block in module.network.candidates}) > 1


def test_eps_learns_to_denoise_and_then_finds_noise(problem, tmp_path):
    classifier, images, x, y = problem
    module, run = EPSModule(width=8, lr=0.03), trainer(15)
    run.fit(module, datamodule=ImageDataModule(images, batch_size=20))
    assert run.callback_metrics["val/loss"] < 0.3  # predicting no noise gives 1
    run.save_checkpoint(tmp_path / "eps.ckpt")
    detector = EPSModule.load_from_checkpoint(tmp_path / "eps.ckpt").detector()
    detector.fit_reference(classifier, x[:30], y[:30])
    assert detector(classifier, noisy(x[30:], 0.03)).min() > detector(classifier, x[30:]).max()
