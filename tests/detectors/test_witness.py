"""Witnesses that are tuned, named or loaded, and guards that need no attack."""

import json

import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advjury
from advjury import Classifier, Guard
from advjury.attacks import PGD
from advjury.datamodules import Data, ImageDataModule
from advjury.errors import InputError
from advjury.lightning_modules import WitnessModule
from advjury.networks import build_network
from advjury.tables import ScoreTable
from tests.helpers import command, forked, read_csv, smoke

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"accelerator": "cpu", "enable_model_summary": False}
EPS = 0.05
GROUPS = {"linf": {"attack": "pgd", "eps": EPS}, "l2": {"attack": "pgd", "norm": 2, "eps": 0.3}}
TUNING = {"eps": EPS, "shift": 0, "optimizer": "adam", "lr": 0.1}


def images(count, seed=0):
    """The class shows strongly in the first pixel, and faintly in all the others."""
    draws, y = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    x = (
        0.5
        + 0.02 * torch.randn(count, 1, 6, 6, generator=draws)
        + 0.02 * (y[:, None, None, None] - 0.5)
    )
    x[:, 0, 0, 0] += 0.6 * (y - 0.5)
    return x, y


class Fragile(nn.Module):
    """Right on clean images, by the faint pixels alone."""

    def __init__(self, first=0.0, others=1.0):
        super().__init__()
        self.head = nn.Linear(36, 2, bias=False)
        row = torch.tensor([first] + [others] * 35)
        self.head.weight.data = torch.stack([-row, row])

    def forward(self, x):
        return self.head(4 * (x.flatten(1) - 0.5))


def robust_accuracy(model):
    x, y = images(100, 1)
    return float((model(PGD(eps=EPS)(model, x, y)).argmax(1) == y).float().mean())


def run(out, **sections):
    data = {"source": images(900), "held_out": 600, "calibration": 150, "reference": 0}
    settings = {
        "detectors": ["witness"],
        "fitting": {"groups": GROUPS},
        "trainer": {"accelerator": "cpu"},
    }
    settings |= {"suites": {"s": {"groups": GROUPS}}, "witness": TUNING}
    return advjury.run(settings | sections, model=Fragile(), data=data, out=out)


@pytest.mark.parametrize("kind", ["pairs", "images", "tensor", "datamodule"])
def test_tuning_makes_a_robust_copy_with_or_without_labels(kind, tmp_path):
    (x, y), model = images(256), Fragile()
    module, trainer = WitnessModule(classifier=model, **TUNING), Trainer(max_epochs=8, **QUIET)
    if kind == "datamodule":
        trainer.fit(module, ImageDataModule(Data(x, held_out=20), batch_size=32))
    else:
        data = {"pairs": TensorDataset(x, y), "images": TensorDataset(x), "tensor": x}[kind]
        trainer.fit(module, DataLoader(data, 32))
    assert robust_accuracy(model) == 0 and robust_accuracy(module.network) > 0.95
    assert torch.equal(model.head.weight, Fragile().head.weight)
    trainer.save_checkpoint(tmp_path / "witness.ckpt")
    loaded = WitnessModule.load_from_checkpoint(
        tmp_path / "witness.ckpt", classifier=Classifier(model)
    )
    assert torch.equal(loaded.detector()(model, x), module.detector()(model, x))


def test_a_tuned_witness_catches_what_its_row_says_and_its_checkpoint_enters_a_run(tmp_path):
    rows = run(tmp_path / "a")
    assert rows[0]["auroc"] > 0.99 and rows[0]["fitted_on"] == "no attack"
    assert list(rows[0])[-1] == "caught"
    guard = Guard.load(tmp_path / "a", model=Fragile)
    table = ScoreTable.load(tmp_path / "a/scores/s/linf/scores.safetensors")
    x, y = (tensor[table.ids] for tensor in images(900))
    verdict = guard(PGD(eps=EPS)(Fragile(), x, y))
    assert table.detectors["witness"]["threshold"] == pytest.approx(guard.threshold, abs=1e-4)
    assert rows[0]["caught"] == pytest.approx(float(verdict.rejected.float().mean()), abs=0.01)
    assert (
        run(tmp_path / "b", witness={"checkpoint": str(tmp_path / "a/witness/last.ckpt")}) == rows
    )


def test_a_named_witness_of_your_own_or_of_a_bundled_architecture(tmp_path):
    x, named = (
        images(20, 2)[0],
        {"model": f"{__name__}.Fragile", "init_args": {"first": 9.0, "others": 0.0}},
    )
    assert run(tmp_path / "own", witness=named)[0]["caught"] == 1
    with pytest.raises(InputError, match="--member witness="):
        Guard.load(tmp_path / "own", model=Fragile)
    guard = Guard.load(tmp_path / "own", model=Fragile, members={"witness": Fragile})
    assert (guard(x).score < 0).all() and guard(x).objected.keys() == {"witness"}

    torch.save(
        (network := build_network("resnet20", (1, 6, 6), 2).eval()).state_dict(), tmp_path / "w.pt"
    )
    named = {
        "architecture": "resnet20",
        "checkpoint": str(tmp_path / "w.pt"),
        "mean": [0.5],
        "std": [0.2],
    }
    with pytest.raises(InputError, match=r"In witness: .* near chance"):
        run(tmp_path / "bundled", witness=named | {"std": [1e9]})
    run(tmp_path / "bundled", witness=named | {"min_accuracy": 0})
    expected = advjury.detectors.Witness(Classifier(network, 0.5, 0.2))(Fragile(), x)
    found = Guard.load(tmp_path / "bundled", model=Fragile)(x).score
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_guard_from_clean_unlabelled_images_alone(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("advjury.attacks.groups.run_stacked", None)
        data = {"source": images(1500)[0], "held_out": 1200, "calibration": 400}
        settings = {"witness": TUNING, "trainer": {"accelerator": "cpu"}, "data": data}
        assert advjury.run("attack-free", model=Fragile(), out=tmp_path, **settings) == []
    assert "No attack was tried" in capsys.readouterr().out
    guard, (x, y) = Guard.load(tmp_path, model=Fragile), images(400, 5)
    assert float(guard(x).rejected.float().mean()) == pytest.approx(0.05, abs=0.035)
    verdict = guard(PGD(eps=EPS)(Fragile(), x, y))
    assert verdict.objected["witness"].float().mean() > 0.95
    odd = guard((x + 0.3 * torch.randn(x.shape).sign()).clamp(0, 1))
    assert odd.objected["novelty"].float().mean() > 0.95
    assert torch.equal(odd.rejected, odd.objected["witness"] | odd.objected["novelty"])
    with pytest.raises(InputError, match="nss is fitted on attacks, and `fitting` is false"):
        advjury.run("attack-free", model=Fragile(), out=tmp_path, detectors=["nss"], **settings)


def test_harmless_changes_count_as_natural(tmp_path):
    def alarms(name, **settings):
        detectors = {"novelty": {"members": ["nss", "margin"]}}
        run(tmp_path / name, detectors=detectors, guard={"detector": "novelty"}, **settings)
        guard, x = Guard.load(tmp_path / name, model=Fragile), images(300, 7)[0]
        noisy = (x + 0.08 * torch.randn(x.shape)).clamp(0, 1)
        return [float(guard(batch).rejected.float().mean()) for batch in (x, noisy)], guard

    assert alarms("plain")[0][1] > 0.4
    rates, guard = alarms("told", harmless={"noise": 0.08, "jpeg": None})
    assert max(rates) < 0.12 and guard.measured[-1]["images"] == "Gaussian noise, σ = 20.4/255"
    with pytest.raises(InputError, match="Did you mean 'noise'"):
        run(tmp_path, harmless=["nois"])


def brightness(x):
    return x.mean((1, 2, 3))


def brighter(model, x, y):
    return x + 0.05


def darker(model, x, y):
    return x - 0.05


def test_the_guard_is_chosen_by_unseen_families_too(tmp_path):
    """A head separates both attacks once it has met them, and takes an unmet one for natural."""
    arms = {"up": (brighter, "inf", 0.05), "down": (darker, 2, 0.3)}
    groups = {
        name: dict(zip(("attack", "norm", "eps"), arm, strict=True)) for name, arm in arms.items()
    }
    detectors = {"mean": {"detector": brightness, "direction": "higher"}}
    detectors |= {kind: {"members": ["mean"]} for kind in ("fusion", "novelty")}
    run(tmp_path, detectors=detectors, fitting={"groups": groups})
    manifest = json.loads((tmp_path / "guard/guard.json").read_text())
    fusion, novelty = (manifest["candidates"][name] for name in ("fusion", "novelty"))
    assert fusion["caught"] >= novelty["caught"] == pytest.approx(novelty["caught_unseen"])
    assert fusion["caught_unseen"] < 0.5
    assert manifest["detector"] == "novelty"


def test_two_processes_tune_attack_and_report_a_veto(tmp_path, capsys):
    arms = "{eps: 0.2, attacks: [fgsm, {attack: joint, steps: 4, targets: 2}]}"
    changes = ["detectors=[veto]", "witness={eps: 0.2, epochs: 2, images: 320, batch_size: 32}"]
    changes += [
        f"suites=[known: {{images: 20, binarization: 1, groups: {{g: {arms}}}}}]",
        "harmless=noise",
    ]
    arguments = smoke(tmp_path / "run", *changes, "guard.detector=veto")
    ended = forked(arguments, tmp_path, ranks=2)
    assert [process.code for process in ended] == [0, 0], ended[0].output
    (row,) = (r for r in read_csv(tmp_path / "run/adaptive.csv") if r["attacks"] == "all")
    assert f"{100 * float(row['evaded']):.1f} (of 20)" in ended[0].output
    assert "short ones, of 4 steps" in ended[0].output
    about = json.loads((tmp_path / "run/run.json").read_text())
    (alone,) = about["witness_alone"]
    assert alone["rejected"][0] == 0 and alone["evaded"] == sorted(alone["evaded"], reverse=True)
    assert sum(check["trials"] for check in about["binarization"]) >= 1
    page = (tmp_path / "run/report.html").read_text()
    assert (
        page.index("False alarms")
        < page.index("its witness as the classifier")
        < page.index("Got through")
    )

    Image.fromarray((255 * torch.rand(28, 28)).byte().numpy()).save(tmp_path / "noise.png")
    assert command("detect", tmp_path / "run", tmp_path / "noise.png", "--format", "json") == 0
    guard, (row,) = Guard.load(tmp_path / "run"), json.loads(capsys.readouterr().out)
    verdict = guard(guard.preprocessing.read(tmp_path / "noise.png")[None])
    assert row["objected"].split(", ") == [
        name for name, objects in verdict.objected.items() if objects
    ]
