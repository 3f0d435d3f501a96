"""Each LightningModule alone: through the command line, and under a plain Trainer."""

import copy
import shutil
import signal
import sys

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from PIL import Image

from advjury import configs
from advjury.cli.module_arguments import read_command
from advjury.data.load_model import ModelConfig
from advjury.datamodules import AttackedDataModule, Data, ImageDataModule
from advjury.errors import InputError
from advjury.lightning_modules import ClassifierModule, DSSModule, InpainterModule, ShallowModule
from advjury.lightning_modules.base import Module
from advjury.networks import build_network
from advjury.support.batches import LogitBatch
from advjury.support.storage import read_checkpoint
from tests.helpers import Signal, command, forked, read_csv, signal_at, write_shapes

ATTACKS = {
    "groups": {
        "pgd": {"attack": "pgd", "eps": "64/255", "steps": 3, "loss": ["ace", "kl", "fr", "gini"]}
    }
}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a config for each module, all fitted."""
    home = tmp_path_factory.mktemp("modules")
    images = {"source": write_shapes(home / "shapes.npz", 240), "calibration": 0.25}
    attacked = {"classifier": {"checkpoint": str(home / "classifier/fit/last.ckpt")}}
    dss = {"protocol": "dss", "groups": {"fgsm": {"attack": "fgsm", "eps": 0.25}}}
    modules = {
        "classifier": (
            "Classifier",
            {"architecture": "resnet20", "mean": [0.4], "shift": 1, "lr": 0.01},
            {},
            4,
        ),
        "inpainter": ("Inpainter", {"width": 4, "levels": 2, "lr": 0.02}, {}, 4),
        "shallow": (
            "Shallow",
            {"optimizer": "adam", "width": 32},
            attacked | {"attacks": ATTACKS, "remember_logits": True, "train_images": 48},
            4,
        ),
        "dss": (
            "DSS",
            {"inpainter": str(home / "inpainter/fit/last.ckpt"), "loops": 1},
            attacked | {"attacks": dss, "train_images": 64},
            1,
        ),
    }
    for name, (model, settings, data, epochs) in modules.items():
        config = {
            "model": {
                "class_path": f"advjury.lightning_modules.{model}Module",
                "init_args": settings,
            },
            "data": {
                "class_path": f"advjury.datamodules.{'Attacked' if data else 'Image'}DataModule",
                "init_args": {"images": images, "batch_size": 16} | data,
            },
            "trainer": {
                "max_epochs": epochs,
                "accelerator": "cpu",
                "check_val_every_n_epoch": epochs,
            },
        }
        (home / f"{name}.yaml").write_text(yaml.safe_dump(config))
        assert command("fit", "--config", home / f"{name}.yaml", "--out", home / name) == 0
    return home


def weights(folder):
    return read_checkpoint(folder / "fit/last.ckpt")["state_dict"]


@pytest.mark.parametrize(
    ("name", "metric", "low", "high", "column"),
    [
        ("classifier", "accuracy", 0.9, 1, "prediction"),
        ("inpainter", "hole_error", 0, 0.12, "hole_error"),
        ("shallow", "pgd/attack_success", 0.9, 1, "shallow-gini"),
        ("dss", "fgsm/dss/auroc", 0.8, 1, "dss"),
    ],
)
def test_validate_test_and_predict(home, name, metric, low, high, column):
    for step in ("validate", "test", "predict"):
        assert command(step, "--config", home / f"{name}.yaml", "--out", home / name) == 0
    (tested,) = read_csv(home / name / "test/metrics.csv")
    assert low <= float(tested[f"test/{metric}"]) <= high
    (validated,) = read_csv(home / name / "validate/metrics.csv")
    during = [row[f"val/{metric}"] for row in read_csv(home / name / "fit/metrics.csv")]
    assert float(validated[f"val/{metric}"]) == pytest.approx(float([*filter(None, during)][-1]))
    predictions = read_csv(home / name / "predict/predictions.csv")
    assert len({row["id"] for row in predictions}) == 33 and predictions[0][column]


def test_each_shallow_detector_learns_its_own_attack(home):
    """Each loss's attack leaves a mark of its own on the logits, and one of them always fails."""
    module = ShallowModule(16, optimizer="adam")
    model = build_network("lenet", (3, 12, 14), 3)
    data = AttackedDataModule(model, ATTACKS, images=Data(str(home / "shapes.npz")), batch_size=8)
    marks = 6 * torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [-1, -1, -1]])

    def marked(batch, dataloader_idx):
        logits = torch.randn(len(batch), 3)
        fooled = torch.tensor([True, True, True, False]).expand(len(batch), 4)
        labels, variants = logits.argmax(1), logits[:, None] + marks
        return LogitBatch(batch.ids, labels, "pgd", (), logits, variants, fooled, ~fooled)

    data.on_after_batch_transfer = marked
    Trainer(max_epochs=6, limit_val_batches=0, accelerator="cpu", **QUIET).fit(module, data)
    alarms = torch.stack([network(marks) > 0 for network in module.network.values()])
    assert torch.equal(alarms[:3, :3], torch.eye(3, dtype=torch.bool))
    assert not alarms[3].any()


def test_the_inpainter_logs_restorations(home):
    assert Image.open(home / "inpainter/fit/restorations.png").size == (8 * 58, 3 * 50)


def test_checkpoints_leave_the_classifier_out_and_know_it(home, capsys):
    assert not any("layer1" in key for name in ("shallow", "dss") for key in weights(home / name))
    other = ["--data.classifier", f"{{checkpoint: {home}/classifier/fit/previous.ckpt}}"]
    assert command("test", "--config", home / "dss.yaml", "--out", home / "dss", *other) == 2
    assert "another classifier" in capsys.readouterr().err


def test_evaluating_with_other_settings_is_refused(home, capsys):
    arguments = ["--config", home / "classifier.yaml", "--out", home / "classifier"]
    assert command("validate", *arguments, "--model.mean", "[0.9]") == 2
    assert "fitted with mean=[0.4], but the settings say [0.9]" in capsys.readouterr().err


def test_checkpoints_load_by_themselves(home):
    classes = {"classifier": ClassifierModule, "inpainter": InpainterModule}
    for name, kind in (classes | {"shallow": ShallowModule, "dss": DSSModule}).items():
        module = kind.load_from_checkpoint(home / name / "fit/last.ckpt")
        torch.testing.assert_close(module.state_dict(), weights(home / name), rtol=0, atol=0)
    with pytest.raises(InputError, match="holds a DSSModule"):
        ShallowModule.load_from_checkpoint(home / "dss/fit/last.ckpt")


def test_a_checkpoint_cannot_name_code_to_import(home, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = read_checkpoint(home / "classifier/fit/last.ckpt")
    named = {"class_path": "planted.Thing"}
    checkpoint["hyper_parameters"] |= {"mean": named, "_class_path": "planted.Thing"}
    checkpoint["hyper_parameters"] |= {"_instantiator": "planted.Thing"}
    torch.save(checkpoint, tmp_path / "c.ckpt")
    with pytest.raises(InputError):
        ClassifierModule.load_from_checkpoint(tmp_path / "c.ckpt")
    arguments = ["--out", tmp_path, "--ckpt_path", tmp_path / "c.ckpt"]
    assert command("test", "--config", home / "classifier.yaml", *arguments) == 2
    assert command("fit", "--config", home / "classifier.yaml", *arguments) == 0
    assert "planted" not in sys.modules


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_detectors_leaves_the_classifier_bit_identical(home, precision, accelerator):
    images = Data(str(home / "shapes.npz"))
    model = build_network("resnet20", images.splits.shape, images.splits.classes).train()
    before = copy.deepcopy(model.state_dict())
    attacks = {"groups": {"fgsm": {"attack": "fgsm", "loss": ["ace", "kl", "fr", "gini"]}}}
    data = AttackedDataModule(model, attacks, images=images, batch_size=8, train_images=16)
    for module in (ShallowModule(8), DSSModule(str(home / "inpainter/fit/last.ckpt"), loops=1)):
        trainer = Trainer(
            max_epochs=1, accelerator=accelerator, devices=1, precision=precision, **QUIET
        )
        trainer.fit(module, data)
        assert 0 <= trainer.callback_metrics["val/agree/auroc"] <= 1
    for network in (model, data.classifier.model.cpu()):
        torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(p.grad is None for p in model.parameters())


def test_a_standalone_default_trainer_tests_dss(home):
    module = DSSModule.load_from_checkpoint(home / "dss/fit/last.ckpt")
    classifier = ModelConfig(str(home / "classifier/fit/last.ckpt"))
    attacks = {"protocol": "dss", "groups": {"fgsm": {"attack": "fgsm", "eps": 0.25}}}
    data = AttackedDataModule(classifier, attacks, images=Data(str(home / "shapes.npz")))
    (logged,) = Trainer(default_root_dir=home).test(module, data)
    assert logged["test/fgsm/dss/auroc"] > 0.8


@pytest.mark.parametrize(("name", "step"), [("classifier", 13), ("shallow", 5), ("dss", 2)])
def test_an_interrupted_fit_ends_with_the_same_weights(home, tmp_path, monkeypatch, name, step):
    arguments = ["fit", "--config", home / f"{name}.yaml", "--out", tmp_path]
    interrupt = signal_at(Module, "on_train_batch_start", step, signal.SIGTERM)
    monkeypatch.setattr(Module, "on_train_batch_start", interrupt)
    assert command(*arguments) == 143
    assert read_checkpoint(tmp_path / "fit/last.ckpt")["global_step"] == step
    shutil.copy(tmp_path / "fit/last.ckpt", tmp_path / "kept.ckpt")
    assert command(*arguments) == 0
    torch.testing.assert_close(weights(tmp_path), weights(home / name), rtol=0, atol=0)
    assert command(*arguments[:-1], tmp_path / "b", "--ckpt_path", tmp_path / "kept.ckpt") == 0
    torch.testing.assert_close(weights(tmp_path / "b"), weights(home / name), rtol=0, atol=0)


def test_ckpt_path_extends_a_finished_fit_and_flags_win(home, tmp_path):
    shutil.copytree(home / "inpainter", tmp_path, dirs_exist_ok=True)
    more = [
        "--trainer.max_epochs",
        5,
        "--model.hole_weight",
        2,
        "--ckpt_path",
        tmp_path / "fit/last.ckpt",
    ]
    assert command("fit", "--config", home / "inpainter.yaml", "--out", tmp_path, *more) == 0
    checkpoint = read_checkpoint(tmp_path / "fit/last.ckpt")
    assert (checkpoint["global_step"], checkpoint["hyper_parameters"]["hole_weight"]) == (45, 2)
    earlier, rows = (read_csv(out / "fit/metrics.csv") for out in (home / "inpainter", tmp_path))
    assert rows[: len(earlier)] == earlier
    assert min(int(row["step"]) for row in rows[len(earlier) :]) >= 36


def test_dss_gathers_its_features_from_all_ranks(home, tmp_path):
    arguments = ["fit", "--config", home / "dss.yaml", "--out", tmp_path, "--trainer.devices", 2]
    interrupt = Signal(Module, "on_train_batch_start", 2, signal.SIGUSR1, rank=1)
    assert [ended.code for ended in forked(arguments, tmp_path, 2, interrupt)] == [138, 138]
    for ended in forked(arguments, tmp_path, 2):
        assert ended.code == 0, ended.output
    torch.testing.assert_close(weights(tmp_path), weights(home / "dss"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in configs.bundled("modules") if "-" in name])
def test_the_papers_recipes_train(name, home):
    changes = ["--data.images.source", str(home / "shapes.npz"), "--data.batch_size", "4"]
    if name == "cifar10-surrogate":  # it has the split sizes of cifar10-cpu
        changes += ["--data.images", "{fit: 0.3, calibration: 0.1}"]
    run = read_command("fit", ["--config", name, *changes])
    assert isinstance(run.data, ImageDataModule)
    trainer = Trainer(max_steps=1, limit_val_batches=0, enable_model_summary=False, **QUIET)
    trainer.fit(run.module, run.data)
    assert trainer.callback_metrics["train/loss"].isfinite()
