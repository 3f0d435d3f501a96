"""Runs without detectors, transfer suites, detectors on embeddings, and tables for papers."""

import csv
import io
import shutil
import subprocess

import pytest
import torch
from sklearn.covariance import EmpiricalCovariance
from torch import nn

import advjury
from advjury.attacks import MIFGSM
from advjury.datamodules import Data
from advjury.detectors import Custom
from advjury.errors import InputError
from tests.attacks.models import central_images, linear, predictions
from tests.helpers import command, read_csv

NAIVE = """
import torch
from advjury.detectors import Detector

class Nearest(Detector):
    reference_split = "reference"

    def __init__(self, k=1):
        super().__init__()
        self.k, self.bank = k, None

    def reference(self, seen, labels):
        return {"z": seen.features}

    def prepare(self, rows, labels):
        self.bank = rows["z"]

    def extract(self, seen):
        return torch.cdist(seen.features, self.bank).kthvalue(self.k).values
"""


def hidden():
    return nn.Sequential(*linear(9), nn.Tanh(), nn.Linear(9, 3))


def labelled(model, count=400):
    x = central_images(count)
    return x, torch.where(torch.arange(count) % 5 == 0, 0, predictions(model, x))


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
    from tests.helpers import smoke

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


def test_scikit_learn_gets_the_embeddings():
    model, x = hidden(), central_images(50)
    z = model[:3](x).detach().double().numpy()
    fitted = EmpiricalCovariance().fit(z)
    found = Custom(
        lambda embeddings: fitted.mahalanobis(embeddings.numpy()), "higher", input="features"
    )(model, x)
    assert found.tolist() == pytest.approx(fitted.mahalanobis(z), rel=1e-4)


def test_a_detector_as_first_written_reaches_a_guard(tmp_path):
    (tmp_path / "mine.py").write_text(NAIVE)
    model, path = hidden(), f"{tmp_path}/mine.py:Nearest"
    data = {
        "source": labelled(model),
        "held_out": 400,
        "fit": 60,
        "calibration": 60,
        "reference": 60,
    }
    suite = {"groups": {"g": {"attack": "fgsm", "eps": 0.1}}}
    forest = {"detector": "sklearn.svm.OneClassSVM", "direction": "lower", "input": "features"}
    settings = {
        "detectors": {"knn": {"detector": path, "k": 3, "direction": "higher"}, "svm": forest}
    }
    settings |= {"fitting": suite, "suites": {"one": suite}, "guard": {"detector": "knn"}}
    first, again = (
        advjury.run(settings, model=model, data=data, out=tmp_path / "run") for _ in "12"
    )
    assert first == again and min(row["auroc"] for row in first) > 0.7
    x, bank = central_images(5), Data(**data)["reference"].floats
    expected = torch.cdist(model[:3](x), model[:3](bank)).kthvalue(3).values
    guard = advjury.Guard.load(tmp_path / "run", model, {"knn": path})
    torch.testing.assert_close(guard(x).score.float(), expected, atol=1e-3, rtol=0)


def table(run, capsys, *options):
    assert command("report", run, "--table", *options) == 0
    return capsys.readouterr().out


def test_a_papers_table_has_the_results_and_marks_the_best(smoke_run, capsys):
    results = read_csv(smoke_run / "results.csv")
    suite, cell = results[0]["suite"], results[0]["cell"]
    by_detector = {r["detector"]: r for r in results if (r["suite"], r["cell"]) == (suite, cell)}
    row = next(
        csv.DictReader(
            io.StringIO(table(smoke_run, capsys, suite, "--format", "csv", "--intervals"))
        )
    )
    for name, result in by_detector.items():
        for column, key in (
            (name, "auroc"),
            (f"{name} low", "auroc_low"),
            (f"{name} high", "auroc_high"),
        ):
            assert row[column] == f"{100 * float(result[key]):.1f}"
    for metric, best in (("auroc", max), ("fpr95", min)):
        figure = f"{100 * best(float(result[metric]) for result in by_detector.values()):.1f}"
        text = table(smoke_run, capsys, suite, "--metric", metric)
        first = text.split("\\midrule\n")[1].splitlines()[0]
        assert first.count("\\textbf") == first.count(f"\\textbf{{{figure}") > 0
        assert f"\\label{{tab:{suite}}}" in text
        assert f"**{figure}" in table(
            smoke_run, capsys, suite, "--metric", metric, "--format", "md"
        )
    assert command("report", smoke_run, "--table", f"{suite}x") == 2
    assert f"Did you mean '{suite}'" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX with booktabs")
def test_every_table_compiles_with_booktabs_alone(smoke_copy, tmp_path):
    from tests.helpers import smoke

    assert command(*smoke(smoke_copy, "detectors.a_b&50%#${x}^~\\=margin")) == 0
    names = [
        *dict.fromkeys(row["suite"] for row in read_csv(smoke_copy / "results.csv")),
        "accuracy",
    ]
    for name in names:
        options = ["--intervals"] * (name != "accuracy")
        assert (
            command(
                "report", smoke_copy, "--table", name, "--out", tmp_path / f"{name}.tex", *options
            )
            == 0
        )
    body = "".join(rf"\input{{{name}.tex}}\ref{{tab:{name}}}" for name in names)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    for _ in range(2):
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, input="", check=True)
    assert "undefined" not in (tmp_path / "paper.log").read_text(errors="replace")
