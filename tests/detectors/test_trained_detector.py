"""A trained detector from outside the package takes the same route as the bundled ones."""

import ast

import pytest
import torch
from torch import nn

import advjury
from advjury import Guard
from advjury.attacks import PGD, SelectivePGD
from advjury.datamodules import Data
from advjury.detectors import Detector, TrainedNetwork
from advjury.detectors.heads import Logistic
from advjury.detectors.registry import CLASSES
from advjury.errors import InputError
from advjury.evaluation.metrics import mead
from advjury.experiment.config.layers import read_experiment
from advjury.lightning_modules import DSSModule, Module
from advjury.tables import ScoreTable
from tests.helpers import ROOT, command, smoke

DATA = Data(**read_experiment("smoke")["data"])


def smoother(channels, side):
    return nn.Conv2d(channels, channels, side, padding=side // 2)


class SmootherModule(Module):
    def __init__(
        self,
        side: int = 3,
        optimizer: str = "adam",
        lr: float = 0.03,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        schedule: str = "cosine",
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def make_network(self, shape, classes):
        return smoother(shape[0], self.hparams.side)

    def training_step(self, batch, index):
        noisy = batch.images + 0.2 * torch.randn_like(batch.images)
        return self.log_loss((self.network(noisy) - batch.images).square().mean(), batch)


class Residual(Detector):
    trained_network = TrainedNetwork("smoother", SmootherModule)
    head_settings = ("c",)

    def __init__(self, network: nn.Module, power: int = 1, c: float = 1.0):
        super().__init__(Logistic(c))
        self.network, self.power = network.requires_grad_(False), power

    def extract(self, seen):
        shift = seen.classifier(self.network(seen.images).clamp(0, 1)) - seen.logits
        return (shift.abs() ** self.power).mean(1, keepdim=True).log()

    def network_sizes(self):
        return [self.network.in_channels, self.network.kernel_size[0]]

    @classmethod
    def blank_network(cls, sizes, classifier, state):
        return smoother(*sizes)


def run(out, **changes):
    entry = {"detector": f"{__name__}.Residual", "init_args": {"power": 2}}
    entry |= {"training": {"side": 5, "epochs": 2, "images": 320, "batch_size": 16}} | changes
    attacks = ["pgd", {"attack": "selective", "steps": 20}]
    return advjury.run(
        "smoke",
        out=out,
        trainer={"accelerator": "cpu"},
        detectors=[
            "margin",
            {"mine": entry},
            {"both": {"kind": "fusion", "members": ["margin", "mine"]}},
        ],
        guard={"detector": "mine"},
        suites=[
            {"aimed": {"detectors": ["mine"], "groups": {"g": {"eps": 0.3, "attacks": attacks}}}}
        ],
    )


def test_through_a_run_an_adaptive_attack_a_saved_guard_and_back(smoke_copy, capsys):
    run(smoke_copy)
    table = ScoreTable.load(smoke_copy / "scores/aimed/g/scores.safetensors")
    clean, plain, aimed = table.values["mine"].unbind(1)
    assert mead(clean, plain[:, None], table.fooled[:, :1]).auroc > 0.8
    assert aimed[table.fooled.all(1)].mean() < plain[table.fooled.all(1)].mean() - 1

    with pytest.raises(InputError, match="--member mine="):
        Guard.load(smoke_copy)
    guard = Guard.load(smoke_copy, members={"mine": Residual})
    mine, batch = guard.jury.detectors["mine"], DATA["test"].batch(DATA["test"].ids.argsort())
    assert (mine.power, mine.network.kernel_size) == (2, (5, 5))
    torch.testing.assert_close(guard(batch.images).score, clean, atol=1e-4, rtol=1e-4)
    assert guard.threshold == pytest.approx(table.detectors["mine"]["threshold"], abs=1e-4)
    blind = PGD(eps=0.3)(guard.classifier, batch.images, batch.labels)
    knowing = SelectivePGD(eps=0.3, steps=20)(guard, batch.images, batch.labels)
    assert guard(knowing).score.mean() < guard(blind).score.mean() - 1

    capsys.readouterr()
    run(smoke_copy, init_args={"power": 2, "c": 0.1})
    said = capsys.readouterr().out
    assert "detectors/mine: redoing" in said
    assert "networks: skipping" in said and "features/fit/linf: redoing" not in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_args": {"powr": 2}}, "detectors.mine.*'power'"),
        ({"training": {"sid": 3}}, "smoother.*'side'"),
        ({"trainng": {}}, "detectors.mine.*'training'"),
    ],
)
def test_its_settings_are_checked_before_any_work(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_only_its_own_files_name_a_bundled_detector():
    names = {kind.__name__ for kind in CLASSES.values()} | {"Shallow"}
    allowed = {
        "registry.py",
        "__init__.py",
        "adaptive_checks.py",
    }  # which rejects a witness's small margins
    found = []
    for folder in ("src/advjury", "callbacks", "datamodules", "lightning_modules"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and "detectors" in node.module:
                    foreign = {a.name for a in node.names} & names
                    if {name.lower() for name in foreign} - {
                        path.stem
                    } and path.name not in allowed:
                        found.append((path.name, foreign))
    assert not found


def test_a_run_fits_dss_in_its_module(smoke_copy, monkeypatch):
    fitted, fit = [], DSSModule._fit_head
    monkeypatch.setattr(DSSModule, "_fit_head", lambda self: fitted.append(1) or fit(self))
    (smoke_copy / "detectors/dss/stage.json").unlink()
    assert command(*smoke(smoke_copy)) == 0
    assert fitted
