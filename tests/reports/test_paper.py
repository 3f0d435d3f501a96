"""Tables for papers, in LaTeX, Markdown and CSV."""

import csv
import io
import shutil
import subprocess

import pytest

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
