"""A change to a user's code redoes its stages wherever it is kept, and rounding does not."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import advjury
from advjury.support.output_hash import SUFFIX, as_before, sketch
from tests.odd_models import EXPERIMENT, Net, examples


def setting(name):
    """From the environment, where no hash of code or attributes can see it."""
    return float(os.environ.get(f"ADVJURY_TEST_{name}", 0))


class Bent(Net):
    def forward(self, x):
        return super().forward(x ** (1 + setting("MODEL")))


def roughness(x):
    return (x ** (1 + setting("DETECTOR"))).diff().abs().mean((1, 2, 3))


def signed(model, x, y):
    loss = nn.functional.cross_entropy(model(x.requires_grad_()), y)
    return x + (0.2 + setting("ATTACK") / 10) * torch.autograd.grad(loss, x)[0].sign()


@pytest.mark.parametrize("changed", ["MODEL", "DETECTOR", "ATTACK"])
def test_a_change_gives_a_fresh_runs_results(changed, tmp_path, monkeypatch, capsys):
    def run(out):
        return advjury.run(
            EXPERIMENT,
            model=Bent(),
            data={"source": examples(300)[0], "held_out": 200, "reference": 0},
            out=tmp_path / out,
            cache_attacks=True,
            detectors={"rough": {"detector": roughness, "direction": "higher"}},
            suites=[{"s": {"groups": {"g": {"attack": signed}}}}],
        )

    before = run("run")
    for rounding in (1e-6, 1e-4):
        monkeypatch.setenv(f"ADVJURY_TEST_{changed}", str(rounding))
        assert run("run") == before
    assert "redoing" not in capsys.readouterr().out
    monkeypatch.setenv(f"ADVJURY_TEST_{changed}", "0.5")
    assert run("run") == run("fresh") != before
    assert "behaviour changed" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(30))
def test_sketches_tell_changes_from_rounding(seed):
    torch.manual_seed(seed)
    values, noise = torch.randn(2, 4, 2 + seed**2).double() * 10.0 ** (seed % 7 - 3)

    def inputs(share):
        return {SUFFIX: sketch(lambda: [values + share * noise], values.device)}

    assert as_before(inputs(1e-4), inputs(0)) == inputs(0) != as_before(inputs(0.02), inputs(0))


def test_code_from_pip_target_counts_as_installed(tmp_path):
    (tmp_path / "lazy-1.0.dist-info").mkdir()
    (tmp_path / "lazy-1.0.dist-info/METADATA").write_text("Name: lazy\nVersion: 1.0\n")
    (tmp_path / "lazy-1.0.dist-info/RECORD").write_text("lazy.py,,\n")
    script = "import json, lazy, mine; from advjury.support.code_hash import identify; "
    script += "print(json.dumps([identify(lazy.f), identify(mine.f)]))"
    found = []
    for number in (1, 22):
        for name in ("lazy", "mine"):
            (tmp_path / f"{name}.py").write_text(f"def f():\n    return {number}\n")
        found.append(
            json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
        )
    assert [old == new for old, new in zip(*found, strict=True)] == [True, False]
