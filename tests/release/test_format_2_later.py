"""What the release of format version 2 stored beyond `v2/`'s first files. This is never edited."""

import csv
import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import advjury
from advjury import lightning_modules
from advjury.attacks import FGSM, MIFGSM, PGD
from advjury.cli import main

V1, V2 = (Path(__file__).parent / name for name in ("v1", "v2"))
LATER = V2 / "later"
VERDICTS = json.loads((LATER / "verdicts.json").read_text())
MODULES = {
    "classifier": "ClassifierModule",
    "inpainter": "InpainterModule",
    "eps": "EPSModule",
    "shallow": "ShallowModule",
    "libre": "LiBReModule",
    "dss": "DSSModule",
    "witness": "WitnessModule",
}
each_module = pytest.mark.parametrize("name", MODULES)


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(LATER, tmp_path / "later"))
    shutil.copy(V1 / "bands.npz", ".")
    shutil.copytree(V1 / "modules", "modules")
    shutil.copytree(V2 / "finished/classifier", "finished/classifier")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)


def assert_stored_rows(path, stored=None, tolerance=1e-6):
    """The table has the stored rows and columns, and may have gained columns."""
    tables = (Path(path), LATER / (stored or path))
    found, then = (list(csv.DictReader(t.read_text("utf-8").splitlines())) for t in tables)
    assert then
    for now, row in zip(found, then, strict=True):
        for key, text in row.items():
            assert now[key] == text or float(now[key]) == pytest.approx(float(text), abs=tolerance)


@pytest.fixture
def no_attacks(monkeypatch):
    def refuse(*arguments, **settings):
        pytest.fail("A stored attack was made again.")

    for attack in (FGSM, MIFGSM, PGD):
        monkeypatch.setattr(attack, "search", refuse)


@pytest.mark.parametrize(
    ("run", "table"),
    [("hardened", "results.csv"), ("robust", "accuracy.csv"), ("repeats", "spread.csv")],
)
def test_a_finished_run_redoes_no_attack_and_no_fit(run, table, no_attacks):
    upgrade = ["repeat.data.deal=[0, 0]"] * (
        run == "repeats"
    )  # the changelog's, to keep the splits
    advjury.run(f"{run}.yaml", out=run, set=upgrade)
    assert_stored_rows(f"{run}/{table}")
    for path in (LATER / run).rglob("*.safetensors"):
        found, stored = load_file(path.relative_to(LATER)), load_file(path)
        kept = {key: found[key] for key in stored}  # a later format may add tensors
        rounding = 1e-4 if path.parent.name == "guard" else 0  # and so writes the guard again
        torch.testing.assert_close(kept, stored, rtol=0, atol=rounding, equal_nan=True)


def test_the_attack_cache_gives_the_stored_features(no_attacks):
    shutil.rmtree("hardened/features/suites")
    advjury.run("hardened.yaml", out="hardened")
    for group in ("mead/linf", "dss/fgsm"):
        path = f"hardened/features/suites/{group}/features.safetensors"
        found, stored = load_file(path), load_file(LATER / path)
        torch.testing.assert_close({key: found[key] for key in stored}, stored, rtol=0, atol=5e-3)


def test_superseded_work_comes_back(no_attacks, capsys):
    advjury.run("robust.yaml", out="robust", seed=1)
    assert "restoring earlier work" in capsys.readouterr().out


def test_an_interrupted_evaluation_attacks_only_the_rest(monkeypatch):
    (part,) = Path("halted/features").rglob("*.safetensors")
    kept, attacked, search = len(load_file(part)["ids"]), [], PGD.search

    def counting(self, problem):
        attacked.append(len(problem.x))
        return search(self, problem)

    monkeypatch.setattr(PGD, "search", counting)
    advjury.run("robust.yaml", out="halted")
    assert 0 < sum(attacked) <= 20 - kept < 20
    assert_stored_rows("halted/accuracy.csv", "robust/accuracy.csv", 0.051)


@pytest.mark.parametrize("run", ["hardened", "robust", "repeats/seed-1"])
def test_a_run_is_reported_again(run):
    main(["report", run])
    assert "linf" in Path(run, "report.html").read_text(encoding="utf-8")


def test_a_users_trained_detector_keeps_its_network():
    advjury.run("own.yaml", out="own")
    path = "own/networks/copy/weights.safetensors"
    torch.testing.assert_close(load_file(path), load_file(LATER / path), rtol=0, atol=1e-5)


@pytest.mark.parametrize("folder", VERDICTS)
def test_guards_give_the_stored_verdicts(folder):
    code = {}
    if folder == "own/guard":
        mine = import_module("mine")
        members = {"nearest": mine.Nearest, "residual": mine.Residual, "length": mine.length}
        code = {"model": mine.Net, "members": members}
    guard, stored = advjury.Guard.load(folder, **code), VERDICTS[folder]
    verdict, close = guard(torch.from_numpy(np.load(V1 / "probe.npy"))), {"rel": 1e-2, "abs": 1e-2}
    assert guard.threshold == stored["threshold"]
    assert list(map(list, guard.class_names.items()))[:3] == stored["class_names"]
    pixels = 255 * guard.preprocessing.read("photo.png")
    assert pixels.flatten().tolist() == pytest.approx(stored["photo"], abs=1e-3)
    assert verdict.label.tolist() == stored["label"]
    assert verdict.rejected.tolist() == stored["rejected"]
    assert verdict.score.tolist() == pytest.approx(stored["score"], **close)
    for name, scores in stored["members"].items():
        assert verdict.members[name].tolist() == pytest.approx(scores, **close), name


@each_module
def test_checkpoints_load_whole(name):
    path, needs = f"fits/{name}/fit/last.ckpt", {}
    if name in ("libre", "witness"):
        trained = lightning_modules.ClassifierModule.load_from_checkpoint("modules/classifier.ckpt")
        needs = {"classifier": trained.frozen()}
    module = getattr(lightning_modules, MODULES[name]).load_from_checkpoint(path, **needs)
    kept = list(module.state_dict().values())
    for key, tensor in torch.load(path, weights_only=True)["state_dict"].items():
        assert tensor.ndim == 0 or any(torch.equal(tensor, now) for now in kept), key


@each_module
def test_a_finished_fit_is_skipped_and_gives_the_stored_predictions(name, capsys):
    folder = Path("fits", name)
    (folder / "predict/predictions.csv").unlink()
    for command in ("fit", "predict"):
        main([command, "--config", str(folder / "config.yaml"), "--out", str(folder)])
    assert "fit: skipping what is finished" in capsys.readouterr().out
    assert_stored_rows(folder / "predict/predictions.csv", tolerance=5e-3)
