"""The scripts in examples/ run, and show what they claim."""

import re
import runpy

import pytest

from tests.helpers import ROOT, read_csv


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that what the script sets is undone
        monkeypatch.setenv(name, "0")

    def run(name):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_own_module(printed):
    assert float(re.search(r"AUROC of AGREE: (\S+)", printed("own_module.py"))[1]) > 0.8


@pytest.mark.slow
def test_adversarial_training(printed):
    plain, adversarial = map(
        float, re.findall(r"training: (\S+)", printed("adversarial_training.py"))
    )
    assert adversarial > plain + 0.3


@pytest.mark.slow
def test_separate_modules(printed, tmp_path):
    assert "The guard decides by dss" in printed("separate_modules.py")
    assert not list(tmp_path.glob("runs/joined/*/weights.safetensors"))
    rows = {row["detector"]: row for row in read_csv(tmp_path / "runs/joined/results.csv")}
    assert float(rows["dss"]["auroc"]) > 0.9
    assert rows["agree"]["fitted_on"] == "unknown attacks"
