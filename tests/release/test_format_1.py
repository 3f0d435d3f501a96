"""What format version 1 stored still opens. Neither this file nor `v1/` is ever edited."""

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
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import advjury
from advjury import lightning_modules
from advjury.cli import main
from advjury.tables import ScoreTable

V1 = Path(__file__).parent / "v1"
VERDICTS = json.loads((V1 / "verdicts.json").read_text())
MODULES = {
    "classifier": "ClassifierModule",
    "inpainter": "InpainterModule",
    "eps": "EPSModule",
    "shallow": "ShallowModule",
    "libre": "LiBReModule",
    "dss": "DSSModule",
}
TRAINED = ("classifier", "shallow", "inpainter")
each_module = pytest.mark.parametrize("name", MODULES)


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "own", raising=False)


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def aurocs(run):
    return {
        (row["suite"], row["cell"], row["detector"]): float(row["auroc"])
        for row in rows(Path(run, "results.csv"))
    }


def assert_stored_results(run, tolerance):
    found, stored = aurocs(run), aurocs(V1 / "finished")
    assert len(stored) == 16
    assert {key: found[key] for key in stored} == pytest.approx(stored, abs=tolerance)


def test_a_finished_run_keeps_its_weights_and_results():
    advjury.run("experiment.yaml", out="finished")
    for stage in TRAINED:
        weights = Path("finished", stage, "weights.safetensors")
        torch.testing.assert_close(load_file(weights), load_file(V1 / weights), rtol=0, atol=0)
        assert not list(Path("finished/superseded").glob(f"{stage}-*"))
        assert rows(weights.with_name("metrics.csv")) == rows(V1 / weights.parent / "metrics.csv")
    assert_stored_results("finished", 0.01)


def test_an_interrupted_run_goes_on_to_the_same_end(capsys):
    advjury.run("experiment.yaml", out="interrupted")
    assert "resuming from" in capsys.readouterr().out
    found = load_file("interrupted/classifier/weights.safetensors")
    stored = load_file("finished/classifier/weights.safetensors")
    torch.testing.assert_close(found, stored, rtol=0, atol=2e-3)  # other CPUs round differently
    assert_stored_results("interrupted", 0.1)


def test_score_tables_give_the_stored_figures():
    table, stored = ScoreTable.load(Path("finished/scores/mead/linf/scores.safetensors")), {}
    for name, scores in table.values.items():
        worst = scores[:, 1:].masked_fill(~table.fooled, torch.inf).amin(1)[table.fooled.any(1)]
        labels = [0] * len(scores) + [1] * len(worst)
        stored["mead", "linf", name] = roc_auc_score(labels, torch.cat([scores[:, 0], worst]))
    assert len(stored) == 8
    assert {key: aurocs("finished")[key] for key in stored} == pytest.approx(stored, abs=1e-6)


def test_a_finished_run_is_reported_again():
    main(["report", "finished", "--markdown", "tables.md"])
    text = Path("tables.md").read_text(encoding="utf-8")
    assert all(f"{100 * auroc:.1f}" in text for auroc in aurocs("finished").values())


@pytest.mark.parametrize("folder", VERDICTS)
def test_guards_give_the_stored_verdicts(folder):
    code = {}
    if "own" in folder:
        user_code = import_module("own")
        members = {"rough": user_code.roughness, "steps": user_code.Steps, "eps": user_code.Noise}
        code = {"model": user_code.Net, "members": members | {"forest": IsolationForest}}
    guard, stored = advjury.Guard.load(folder, **code), VERDICTS[folder]
    verdict = guard(torch.from_numpy(np.load("probe.npy")))
    close = {"rel": 5e-3, "abs": 5e-3}
    assert guard.threshold == stored["threshold"]
    assert verdict.label.tolist() == stored["label"]
    assert verdict.rejected.tolist() == stored["rejected"]
    assert verdict.score.tolist() == pytest.approx(stored["score"], **close)
    for name, scores in stored["members"].items():
        assert verdict.members[name].tolist() == pytest.approx(scores, **close), name


def test_the_guards_hold_every_kind():
    manifests = [json.loads(Path(folder, "guard.json").read_text()) for folder in VERDICTS]
    kinds = {entry["kind"] for manifest in manifests for entry in manifest["detectors"].values()}
    rules = {entry["rule"] for manifest in manifests for entry in manifest["aggregates"].values()}
    assert kinds == {
        *("dss", "nss", "fs", "kdbu", "lid", "mahalanobis", "jtla", "libre", "eps", "margin"),
        *("custom", "own", "fusion", "shallow-ace", "shallow-kl", "shallow-fr", "shallow-gini"),
    }
    assert rules == {"agree", "trimmed", "mean", "max"}


@each_module
def test_checkpoints_load_whole(name):
    path, needs = f"modules/{name}.ckpt", {}
    if name == "libre":
        trained = lightning_modules.ClassifierModule.load_from_checkpoint("modules/classifier.ckpt")
        needs = {"classifier": advjury.Classifier(trained.network)}
    module = getattr(lightning_modules, MODULES[name]).load_from_checkpoint(path, **needs)
    stored = torch.load(path, weights_only=True)["state_dict"]
    kept = list(module.state_dict().values())
    for key, tensor in stored.items():  # under whatever names they have now
        assert tensor.ndim == 0 or any(torch.equal(tensor, kept_tensor) for kept_tensor in kept), (
            key
        )


@each_module
def test_checkpoints_give_the_stored_predictions(name):
    files = ["--config", f"modules/{name}.yaml", "--ckpt_path", f"modules/{name}.ckpt"]
    main(["predict", *files, "--out", "out"])
    found, stored = rows("out/predict/predictions.csv"), rows(f"modules/{name}.csv")
    for now, then in zip(found, stored, strict=True):
        for key, text in then.items():
            assert now[key] == text or float(now[key]) == pytest.approx(float(text), abs=5e-3)


@each_module
def test_checkpoints_resume(name):
    before = torch.load(f"modules/{name}.ckpt", weights_only=True)
    epochs = before["epoch"] + 1
    files = ["--config", f"modules/{name}.yaml", "--ckpt_path", f"modules/{name}.ckpt"]
    main(["fit", *files, "--out", "out", "--trainer.max_epochs", str(epochs + 1)])
    after = torch.load("out/fit/last.ckpt", weights_only=True)
    assert after["global_step"] == before["global_step"] // epochs * (epochs + 1)
    steps = [int(row["step"]) for row in rows("out/fit/metrics.csv")]
    assert min(steps) >= before["global_step"] - 1
