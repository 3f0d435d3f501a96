"""What a stranger's checkpoint can make a module open: nothing."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from advjury.callbacks.checkpointing import AtomicCheckpointIO
from advjury.errors import InputError
from advjury.lightning_modules import ClassifierModule, DSSModule
from advjury.lightning_modules.stored_settings import stored_settings

LOADER = DataLoader(TensorDataset(torch.full((4, 1, 16, 16), 0.5), torch.arange(4) % 2), 4)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
ATTACK = {"attack": "pgd", "eps": "8/255", "steps": 1, "loss": "ace"}


class Subclass(ClassifierModule):
    pass


@pytest.fixture(autouse=True)
def _planted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("planted.py").write_text("open('ran', 'w').close()\ndef f(model, x, y): return x")


def saved(kind=ClassifierModule, **settings):
    module = kind().build((1, 16, 16), 2)
    checkpoint = {"state_dict": module.state_dict(), "hyper_parameters": {**module.hparams}}
    module.on_save_checkpoint(checkpoint)
    checkpoint["hyper_parameters"] |= settings
    torch.save(checkpoint, "theirs.ckpt")
    return "theirs.ckpt"


@pytest.mark.parametrize("kind", [ClassifierModule, Subclass])
@pytest.mark.parametrize(
    "settings",
    [
        {"attack": {"attack": "planted.py:f"}},
        {"attack": {"attack": ["planted.f"]}},
        {"attack": {"loss": "planted:f"}},
        {"attack": {"surrogate": {"model": "planted.py:f"}}},
        {"model": "planted.py:f"},
    ],
)
def test_nothing_that_a_checkpoint_names_is_imported(kind, settings):
    kind.load_from_checkpoint(saved(kind, **settings))
    assert not Path("ran").exists()


def test_nor_does_it_name_files():
    named = {"inpainter": "other.ckpt", "loops": 3, "classifier": "mine"}
    assert stored_settings(DSSModule, {"hyper_parameters": named}) == {"loops": 3}


def test_training_on_keeps_a_bundled_attack_and_asks_for_any_other():
    assert ClassifierModule.load_from_checkpoint(saved(attack=ATTACK)).hparams["attack"] == ATTACK
    path = saved(attack={"attack": "planted.py:f"})
    with pytest.raises(InputError, match="`attack=`"):
        Trainer(max_epochs=1, **QUIET).fit(ClassifierModule.load_from_checkpoint(path), LOADER)
    module = ClassifierModule.load_from_checkpoint(path, attack={"attack": "planted.py:f"})
    Trainer(max_epochs=1, **QUIET).fit(module, LOADER)
    assert Path("ran").exists() and module.global_step == 1


def test_a_resume_deletes_no_file_that_the_checkpoint_names(tmp_path):
    def fit(epochs, start=None):
        keeper = ModelCheckpoint(tmp_path / "kept")
        trainer = Trainer(
            max_epochs=epochs, callbacks=keeper, plugins=AtomicCheckpointIO(), **QUIET
        )
        trainer.fit(ClassifierModule(), LOADER, ckpt_path=start)
        return keeper.best_model_path

    checkpoint = torch.load(fit(1))
    (state,) = checkpoint["callbacks"].values()
    state["best_model_path"] = str(tmp_path / "kept/../planted.py")
    torch.save(checkpoint, "theirs.ckpt")
    fit(2, "theirs.ckpt")
    assert Path("planted.py").exists()
