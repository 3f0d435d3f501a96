"""Robust accuracy in runs without detectors, and under attacks on a surrogate."""

import math
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

import advjury
from advjury.attacks import FGSM, MIFGSM, AutoAttack, Square
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.evaluation.accuracy import accuracy_rows
from tests.attacks.models import hidden, labelled, linear
from tests.helpers import command, read_csv, smoke


def test_a_run_without_detectors_gives_accuracies(tmp_path, capsys):
    model, other = linear(3), hidden()
    data = {"source": labelled(model), "held_out": 400, "fit": 0, "reference": 0}
    suites = {"white": {"groups": {"g": {"attack": "mi-fgsm", "eps": 0.004}}, "protocol": "dss"}}
    suites["black"] = {"groups": {"g": {"attack": "mi-fgsm", "eps": 0.004}}, "surrogate": other}
    suites["aimed"] = {"groups": {"g": "fgsm"}, "target": "least-likely"}
    rows = advjury.run({"suites": suites}, model=model, data=data, out=tmp_path)
    x, y = Data(**data)["test"].batch(slice(None))
    for row, source in zip(rows, (None, other), strict=False):
        expected = advjury.robust_accuracy(model, (x, y), MIFGSM(eps=0.004, surrogate=source))
        assert (row["clean"], row["robust"], row["images"]) == pytest.approx(expected, abs=1e-6)
        for text in (
            capsys.readouterr().out if source else "",
            (tmp_path / "report.html").read_text(),
        ):
            assert not text or f"{100 * expected.robust:.1f}" in text
    assert rows[0]["robust"] < rows[1]["robust"] < rows[1]["clean"] < 0.9
    assert read_csv(tmp_path / "accuracy.csv")[2]["robust"] == "nan" and rows[2]["success"] > 0
    assert not (tmp_path / "guard").exists() and command("report", tmp_path) == 0
    with pytest.raises(InputError, match="nothing to do"):
        advjury.run({"suites": False}, model=model, data=data, out=tmp_path)


def test_a_named_surrogate_enters_the_keys_and_the_report(smoke_copy, capsys):
    weights = torch.load(smoke_copy / "classifier/last.ckpt")
    file = smoke_copy.parent / "other.ckpt"
    suite = f"suites.black={{base: transfer, only: [linf-16], surrogate: {{checkpoint: {file}}}}}"
    for scale in (1, 1.5):
        name = next(key for key in weights["state_dict"] if key.endswith("weight"))
        weights["state_dict"][name] *= scale
        torch.save(weights, file)
        assert command(*smoke(smoke_copy, suite)) == 0
    said = capsys.readouterr().out
    assert "features/suites/black/linf-16: redoing" in said and "transfer" in said
    assert (
        "robust accuracy" in said and "Robust accuracy" in (smoke_copy / "report.html").read_text()
    )


class Rounding(nn.Module):
    def forward(self, x):
        return (255 * x).round() / 255


@pytest.mark.parametrize(
    ("model", "attack", "cause"),
    [
        (lambda x: linear()(x.detach()), AutoAttack(), "no gradient, which 'autoattack' needs"),
        (nn.Sequential(Rounding(), linear()), FGSM(), "zero or non-finite gradients"),
        (
            nn.Sequential(Rounding(), linear()),
            AutoAttack(eps=1e-3, steps=1, targets=1, queries=2),
            "AutoAttack alone is refused",
        ),
        (linear(), [FGSM(target="random"), FGSM(target=0)], "Targeted attacks alone"),
        (nn.Sequential(Rounding(), linear()), [FGSM(), Square(queries=2, target=0)], "zero or"),
    ],
)
def test_attacks_that_prove_nothing_give_no_figure(model, attack, cause):
    with pytest.raises(InputError, match=cause):
        advjury.robust_accuracy(model, labelled(linear(), 20), attack)


def test_an_attack_without_gradients_gives_the_figure():
    model, attack = nn.Sequential(Rounding(), linear()), Square(eps=0.1, queries=30)
    data = labelled(model, 20)
    found = advjury.robust_accuracy(model, data, [FGSM(), attack])
    assert found == advjury.robust_accuracy(model, data, attack) and found.robust < 0.2


@pytest.mark.parametrize(("stalled", "expected"), [(0, 1), (1, 0.99), (2, math.nan)])
def test_a_run_counts_no_image_as_robust_on_which_every_attack_stalled(stalled, expected):
    rows = torch.arange(100)
    table = MagicMock(arms=[{}, {}], dropped=0, correct=rows >= 0, **{"__len__.return_value": 100})
    table.fooled = torch.zeros(100, 2, dtype=torch.bool)
    table.stalled = torch.stack([rows < 50, rows < stalled], 1)
    assert accuracy_rows([table])[0]["robust"] == pytest.approx(expected, nan_ok=True)
