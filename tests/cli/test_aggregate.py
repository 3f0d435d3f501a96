"""`advjury aggregate`: its numbers against other implementations, and its options."""

import argparse
import csv
import io
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve

from advjury import agree
from advjury.callbacks.writers import PredictionWriter
from advjury.cli import aggregate
from advjury.errors import InputError
from advjury.evaluation.metrics import mead
from tests.helpers import read_csv


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments):
        if text is not None:
            (tmp_path / "s.csv").write_text(text, encoding="utf-8")
        parser = argparse.ArgumentParser()
        aggregate.add_arguments(parser)
        aggregate.run(parser.parse_args(["s.csv", *arguments]))
        out, err = capsys.readouterr()
        rows = list(csv.DictReader(io.StringIO(out)))
        scores = np.array([float(row["agree"]) for row in rows])
        return SimpleNamespace(out=out, err=err, rows=rows, agree=scores)

    return run


def as_text(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [rows[0], *map(dict.values, rows)])


def raw_rows(seed, count=40):
    """`a` grows under attack and `b` shrinks, on scales far from [0, 1]."""
    random = np.random.default_rng(seed)
    return [
        {
            "id": f"{seed}-{image}",
            "attack": attack,
            "fooled": attack == "pgd",
            "a": random.normal(50 + 10 * (attack == "pgd"), 8),
            "b": random.normal(-2 * (attack == "pgd")),
        }
        for image in range(count)
        for attack in ("clean", "pgd", "failed")
    ]


def test_the_aggregate_is_the_solution_of_equation_10(run):
    members = np.random.default_rng(0).random((15, 4))
    found = run(as_text([dict(zip("abcd", row, strict=True)) for row in members])).agree
    np.testing.assert_allclose(found, agree(members, solver="slsqp"), atol=1e-6)


@pytest.mark.parametrize("flip", [(), ("--flip", "A")])
def test_saturated_members(run, flip):
    rows = [(0, 0), (1, 1), (0, 1), (0, 0.5), (0.2, 0.7)]
    text = "a,b\n" + "".join(f"{1 - a if flip else a},{b}\n" for a, b in rows)
    np.testing.assert_allclose(run(text, *flip).agree, [0, 1, 0.5, 0.2, 0.44499261], atol=1e-8)


@pytest.mark.parametrize("seed", range(4))
def test_figures_match_scikit_learn_with_ties_and_shuffled_rows(run, seed):
    random = np.random.default_rng(seed)
    versions = [("", ""), ("pgd", "linf"), ("bim", "LINF"), ("cw", "l2"), ("pgd", "l2")]
    rows = [
        {"id": image, "attack": attack, "cell": cell, "fooled": random.random() < 0.6}
        | {name: random.integers(1, 7) / 10 + bool(attack) / 5 for name in "abc"}
        for image in range(41)
        for attack, cell in versions
    ]
    random.shuffle(rows)
    result = run(as_text(rows), "--metrics", "m.csv", *(["--flip", "c"] if seed % 2 else []))
    for row, score in zip(rows, result.agree, strict=True):
        row["agree"], row["c"] = score, -row["c"] if seed % 2 else row["c"]
    figures = read_csv("m.csv")
    assert len(figures) == 8
    for figure in figures:
        name, lowest = figure["detector"], {}
        for row in rows:
            if row["cell"].lower() == figure["cell"].lower() and row["fooled"]:
                lowest[row["id"]] = min(lowest.get(row["id"], math.inf), row[name])
        scores = [row[name] for row in rows if not row["attack"]] + list(lowest.values())
        labels = [0] * 41 + [1] * len(lowest)
        false, true, _ = roc_curve(labels, scores, drop_intermediate=False)
        assert float(figure["auroc"]) == pytest.approx(roc_auc_score(labels, scores))
        assert float(figure["fpr95"]) == pytest.approx(false[true >= 0.95].min())
        assert (figure["positives"], figure["negatives"]) == (str(len(lowest)), "41")
        assert f"{float(figure['auroc']):.4f}" in result.err


def test_cells_keep_their_own_naturals_and_no_positives_gives_nan(run):
    run(
        "id,attack,cell,fooled,a\n1,clean,,,0.1\n2,clean,,,0.2\n1,clean,x,,0.9\n3,clean,x,,0.3\n"
        "1,pgd,x,yes,0.5\n1,pgd,y,no,0.5\n",
        "--metrics=m.csv",
    )
    x, _, y, _ = read_csv("m.csv")
    assert (float(x["auroc"]), x["negatives"]) == (pytest.approx(2 / 3), "3")
    assert (y["auroc"], y["fpr95"], y["positives"], y["negatives"]) == ("nan", "nan", "0", "2")


def test_missing_columns_are_assumed_aloud(run):
    err = run("attack,a,flag\nNatural,0.3,0\npgd,0.2,1\npgd,0.4,1\n", "--metrics=m.csv").err
    assert "'fooled'" in err and "'id'" in err and "--ignore): flag" in err
    assert [read_csv("m.csv")[0][key] for key in ("auroc", "positives")] == ["0.5", "2"]


def test_the_prediction_writers_file_is_read(run, tmp_path):
    scores, fooled = torch.rand(20, 3, 2, dtype=torch.float64), torch.rand(20, 3) < 0.6
    columns = {"fooled": fooled, "a": scores[..., 0], "b": scores[..., 1], "agree": agree(scores)}
    writer = PredictionWriter(tmp_path / "s.csv")
    writer.rows["linf"].add(torch.arange(20), columns)
    suite = SimpleNamespace(groups=[SimpleNamespace(name="linf", arms=["pgd", "fgsm"])])
    writer.on_predict_end(SimpleNamespace(datamodule=SimpleNamespace(suite=suite)), None)
    result = run(None, "--metrics=m.csv")
    np.testing.assert_allclose(result.agree, columns["agree"].flatten(), rtol=1e-12)
    assert "replaced" in result.err
    expected = mead(columns["agree"][:, 0], columns["agree"][:, 1:], fooled[:, 1:])
    assert float(read_csv("m.csv")[-1]["auroc"]) == expected.auroc


def test_labels_and_budgets_are_no_detectors(run):
    text = "attack,a,b,Label,{}\nclean,0.3,0.2,0,{}\npgd,0.2,0.6,1,0.03\npgd,0.4,0.9,7,0.1\n"
    result = run(budgets := text.format("eps", 0))
    assert "Detectors: a, b\n" in result.err and result.rows[2]["Label"] == "7"
    assert result.out == run(budgets, "--ignore", "label", "eps").out
    assert "Detectors: a, b, eps\n" in run(text.format("eps", 0.02)).err  # the detector EPS
    with pytest.raises(InputError, match="'success' may say which attacks succeeded"):
        run(text.format("success", 0))


def test_judged_images_take_no_part_in_the_calibration(run, tmp_path):
    rows, others = raw_rows(1), [row | {"id": f"other {row['id']}"} for row in raw_rows(2)]
    results = []
    for examples in (others, others + rows[: len(rows) // 2]):
        (tmp_path / "c.csv").write_text(as_text(examples))
        results.append(run(as_text(rows), "--calibration-file=c.csv"))
    assert results[0].out == results[1].out and "20 images are in both files" in results[1].err


def test_a_calibration_file_gives_platt_scaling(run, tmp_path):
    examples, rows = raw_rows(1), raw_rows(2)
    (tmp_path / "c.csv").write_text(as_text(examples).upper())
    result = run(as_text(rows), "--calibration-file=c.csv", "--flip", "b", "--metrics=m.csv")
    examples, members = [row for row in examples if row["attack"] != "failed"], []
    for name in "ab":
        x, judged = (np.array([[row[name]] for row in part]) for part in (examples, rows))
        model = LogisticRegression(class_weight="balanced", tol=1e-10)
        model.fit((x - x.mean()) / x.std(), [row["fooled"] for row in examples])
        members.append(model.predict_proba((judged - x.mean()) / x.std())[:, 1])
    np.testing.assert_allclose(result.agree, agree(np.stack(members, 1)), atol=1e-5)
    assert "fitted on 'c.csv'" in result.err
    assert read_csv("m.csv")[-1]["calibration"] == "fitted on 'c.csv'"


def test_cross_validation_never_fits_on_the_image_it_scores(run):
    rows, flags = raw_rows(0), ("--calibrate", "--flip", "b")
    before = run(as_text(rows), *flags)
    assert "cross-validation by id" in before.err
    np.testing.assert_allclose(run(as_text(rows[::-1]), *flags).agree[::-1], before.agree)
    rows[1]["a"] += 30
    unchanged = run(as_text(rows), *flags).agree == before.agree
    assert unchanged[[0, 2]].all()
    assert unchanged.sum() == len(rows) // 5 - 1


def test_calibration_does_not_flip_by_itself(run):
    result = run(as_text(raw_rows(0)), "--calibrate", "b", "--ignore", "a", "--metrics=m.csv")
    assert float(read_csv("m.csv")[0]["auroc"]) < 0.2
    np.testing.assert_allclose(result.agree, 0.5, atol=0.05)


def test_ignored_columns_are_copied(run):
    out = run(
        "a;eps;seed\n0,5;0,03;-12345678901234567890\n", "--ignore", "EPS", "--ignore", "seed"
    ).out
    assert out == "a,eps,seed,agree\n0.5,0.03,-12345678901234567890,0.5\n"


def test_out_holds_what_would_be_printed_and_survives_a_refusal(run, tmp_path):
    printed = run("a,b\n0.1,0.4\n").out
    assert run(None, "--out=o.csv").out == ""
    with pytest.raises(InputError):
        run("a,b\n0.1,4\n", "--out=o.csv")
    assert (tmp_path / "o.csv").read_text() == printed
    assert run(printed).out == printed


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("nss\n0.1\n", "--flip nsss", "Did you mean 'nss'"),
        ("nss\n0.1\n", "--ignore nss", "no column of scores"),
        ("a,b\n0.1,0.2\n0.3,1.5\n", "--calibrate a", r"row 3, column 'b': '1.5' is outside"),
        ("a\n-0.1\n", "", r"row 2, column 'a': '-0.1' is outside"),
        ("a\n0.1\n", "--metrics m.csv", "needs attacks"),
        ("a\n0.1\n", "--out s.csv", "would overwrite"),
        ("a\n0.1\n", "--out .", "folder"),
        ("attack,a\n,1\npgd,5\n", "--calibrate", "needs 'id' and 'attack'"),
        ("id,attack,a\n1,,1\n1,pgd,5\n", "--calibrate", "no natural image"),
        ("attack,a\n,1\npgd,5\n", "--calibration-file s.csv", "holds the same scores"),
        ("a\n5\n", "--calibration-file s.csv", "add an 'attack' column"),
        ("a\n5\n", "--calibration-file absent.csv", "Cannot read 'absent.csv'"),
    ],
)
def test_refusals(run, text, arguments, message):
    with pytest.raises(InputError, match=message):
        run(text, *arguments.split())


def test_a_closed_pipe_ends_quietly_and_lightning_is_not_imported(tmp_path):
    (tmp_path / "s.csv").write_text("a,b\n" + "0.25,0.5\n" * 30_000)
    script = (
        "import argparse, sys; from advjury.cli import aggregate; "
        "assert 'numpy' not in sys.modules; "
        "parser = argparse.ArgumentParser(); aggregate.add_arguments(parser); "
        "aggregate.run(parser.parse_args()); assert 'lightning' not in sys.modules"
    )
    command = [sys.executable, "-c", script, tmp_path / "s.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"a,b,agree\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
