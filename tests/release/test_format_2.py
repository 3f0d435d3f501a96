"""What format version 2 stored still opens. Neither this file nor `v2/` is ever edited."""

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
from advjury.cli import main
from advjury.lightning_modules import WitnessModule

V1, V2 = (Path(__file__).parent / name for name in ("v1", "v2"))
VERDICTS = json.loads((V2 / "verdicts.json").read_text())
WEIGHTS = "witness/weights.safetensors"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))
    for name in ("bands.npz", "own.py", "probe.npy"):
        shutil.copy(V1 / name, name)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "own", raising=False)


def figures(run):
    with Path(run, "results.csv").open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["suite"] == "mead"]
    return {(row["detector"], key): float(row[key]) for row in rows for key in ("auroc", "caught")}


def test_a_finished_run_keeps_its_witness_and_results():
    advjury.run("experiment.yaml", out="finished")
    stored = load_file(V2 / "finished" / WEIGHTS)
    torch.testing.assert_close(load_file(f"finished/{WEIGHTS}"), stored, rtol=0, atol=0)
    assert not list(Path("finished/superseded").glob("witness-*"))
    assert figures("finished") == pytest.approx(figures(V2 / "finished"), abs=0.04)


def test_an_interrupted_witness_goes_on_to_the_same_end(capsys):
    advjury.run("experiment.yaml", out="interrupted")
    assert "witness: resuming from" in capsys.readouterr().out
    found, stored = load_file(f"interrupted/{WEIGHTS}"), load_file(f"finished/{WEIGHTS}")
    torch.testing.assert_close(found, stored, rtol=0, atol=2e-3)  # other CPUs round differently


def test_a_finished_run_is_reported_again():
    main(["report", "finished", "--markdown", "tables.md"])
    text = Path("tables.md").read_text(encoding="utf-8")
    assert all(f"{100 * rate:.1f}" in text for rate in figures("finished").values())
    assert "its witness as the classifier" in Path("finished/report.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize("folder", VERDICTS)
def test_guards_give_the_stored_verdicts(folder):
    members = {"witness": import_module("own").Net} if "own" in folder else {}
    guard, stored = advjury.Guard.load(folder, members=members), VERDICTS[folder]
    verdict, close = guard(torch.from_numpy(np.load("probe.npy"))), {"rel": 1e-2, "abs": 1e-2}
    assert guard.threshold == stored["threshold"]
    assert verdict.score.tolist() == pytest.approx(stored["score"], **close)
    assert {name: objections.tolist() for name, objections in verdict.objected.items()} == stored[
        "objected"
    ]
    for name, scores in stored["members"].items():
        assert verdict.members[name].tolist() == pytest.approx(scores, **close), name


def test_a_witness_checkpoint_gives_the_guards_votes():
    guard, x = advjury.Guard.load("finished"), torch.from_numpy(np.load("probe.npy"))
    module = WitnessModule.load_from_checkpoint(
        "finished/witness/last.ckpt", classifier=guard.classifier
    )
    stored = VERDICTS["finished/guard"]["members"]["witness"]
    assert module.detector()(guard.classifier, x).tolist() == pytest.approx(stored, abs=1e-2)
