"""Tables for papers, in LaTeX, Markdown and CSV."""

import csv
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from advjury.experiment.repeats import spread_rows
from advjury.reports.blocks import walk
from advjury.reports.comparison import compare
from advjury.reports.run import Run
from advjury.support.sheets import csv_text
from advjury.tables import ScoreTable
from tests import synthetic_runs
from tests.helpers import command, read_csv, smoke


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


@pytest.fixture
def repeat(tmp_path):
    """A repeat's folder. Its last run has a second detector, and one run is left from another repeat."""
    for seed, shift in enumerate((0.1, 0.3, 0.7, 0.9)):
        more = {"b": [2]} if seed == 2 else {}
        shifts = {"weak": {"a": [shift]} | more, "strong": {"a": [1 - shift]} | more}
        tables = [synthetic_runs.table("s", group, by_name) for group, by_name in shifts.items()]
        tables[0].fooled = torch.arange(40)[:, None] >= 4 * seed
        synthetic_runs.write_run(tmp_path / f"seed-{seed}", tables, "a", seed=seed)
    rows = spread_rows({f"seed-{n}": Run.load(tmp_path / f"seed-{n}").rows for n in range(3)})
    (tmp_path / "spread.csv").write_text(csv_text(rows))
    return tmp_path


def test_a_repeat_gives_the_mean_and_spread_of_its_runs(repeat, capsys):
    aurocs = np.zeros((3, 2))
    for seed, place in np.ndindex(3, 2):
        scores = ScoreTable.load(repeat / f"seed-{seed}/{place}.safetensors")
        clean, attacked = scores.values["a"][:, 0], scores.values["a"][scores.fooled[:, 0], 1]
        labels = [0] * len(clean) + [1] * len(attacked)
        aurocs[seed, place] = 100 * roc_auc_score(labels, [*clean, *attacked])
    rows = list(csv.DictReader(io.StringIO(table(repeat, capsys, "s", "--format", "csv"))))
    text = table(repeat, capsys, "s")
    for row, figures in zip(rows, (*aurocs.T, aurocs.mean(1)), strict=True):
        mean, std = f"{figures.mean():.1f}", f"{figures.std(ddof=1):.1f}"
        assert (row["a"], row["a std"]) == (mean, std) and f"{mean} $\\pm$ {std}" in text
    assert [row["Positives"] for row in rows] == ["36", "40", ""]
    assert "\\textbf{100.0} (1 of 3 runs)" in text and "3 runs, which differ in seed." in text
    assert command("report", *(repeat / f"seed-{n}" for n in range(3)), "--table", "s") == 0
    assert capsys.readouterr().out == text
    assert "| 40 | 100.0 ± 0.0 | 10.0 ± 10.0 | 90.0 ± 10.0 |" in table(
        repeat, capsys, "accuracy", "--format", "md"
    )
    assert command("report", repeat, "--table", "s", "--intervals") == 2


@pytest.mark.parametrize("later", [True, False])
def test_of_a_repeat_and_a_plain_run_in_one_folder_the_later_is_taken(repeat, capsys, later):
    shutil.copytree(repeat / "seed-3", repeat, dirs_exist_ok=True)
    (repeat / "results.csv").touch()
    os.utime(repeat / ("run.json" if later else "spread.csv"), (0, 0))
    assert ("3 runs" in table(repeat, capsys, "s")) == later


def test_runs_that_repeat_one_result_give_no_spread(repeat, capsys):
    runs = repeat / "seed-1", repeat / "again"
    shutil.copytree(*runs)
    about = json.loads((runs[1] / "run.json").read_text())
    about["settings"]["seed"] = 7
    (runs[1] / "run.json").write_text(json.dumps(about))
    for name in ("s", "accuracy"):
        assert command("report", *runs, "--table", name, "--format", "md") == 0
        assert set(re.findall(r"([\d.]+) ± 0", capsys.readouterr().out)) <= {"0.0", "100.0"}
    blocks = (block for _, block in walk(compare([Run.load(run) for run in runs]).sections))
    means = next(block for block in blocks if getattr(block, "key", "") == "means")
    assert means.header[-1].text == "over seeds" and not means.rows[0][-1].note
