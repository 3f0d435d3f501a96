"""What format version 3 stored still opens. `v3/` is never edited."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import advjury
from advjury.cli import main

V1, V3 = (Path(__file__).parent / name for name in ("v1", "v3"))
VERDICTS = json.loads((V3 / "verdicts.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V3, tmp_path / "v3"))
    shutil.copy(V1 / "bands.npz", ".")


def figures(run):
    with Path(run, "results.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {(row["detector"], key): float(row[key]) for row in rows for key in ("auroc", "caught")}


def test_a_finished_run_on_pooled_images_keeps_its_fit_and_results():
    advjury.run("experiment.yaml", out="finished")
    assert not list(Path("finished/superseded").glob("*/*/*/features.safetensors"))
    assert figures("finished") == pytest.approx(figures(V3 / "finished"), abs=1e-6)


def test_a_finished_run_is_reported_again():
    main(["report", "finished", "--markdown", "tables.md"])
    text = Path("tables.md").read_text(encoding="utf-8")
    assert all(f"{100 * rate:.1f}" in text for rate in figures("finished").values())


@pytest.mark.parametrize("folder", VERDICTS)
def test_guards_give_the_stored_verdicts_and_keep_their_scores(folder):
    guard, stored = advjury.Guard.load(folder), VERDICTS[folder]
    verdict = guard(torch.from_numpy(np.load(V1 / "probe.npy")))
    assert guard.threshold == stored["threshold"] and guard.trade_off() == stored["trade_off"]
    assert verdict.score.tolist() == pytest.approx(stored["score"], rel=1e-2, abs=1e-2)
    assert guard.harmless.amounts.keys() == (set() if "opinion" in folder else {"noise", "blur"})
    assert bool(guard.kept.changes.numel()) == ("opinion" in folder)
