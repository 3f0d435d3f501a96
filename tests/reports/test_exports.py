"""`advjury report`: its files, and users' names in them."""

import html.parser
import re

import pytest
from matplotlib.text import Text

from advjury.attacks import PGD, Spatial
from advjury.attacks.groups import Group
from advjury.callbacks.writers import describe_arms
from tests.helpers import command
from tests.synthetic_runs import arm, table, write_run

NAME = "_<i>|$\\x$ & 5%[a](b)--\n*"


@pytest.fixture
def run(tmp_path):
    shifts = {NAME: [0.5], "plain": [0]}
    tables = [table(f"../{NAME}", NAME, shifts, [arm(NAME)])]
    study = {"title": NAME, "sweeps": {NAME: {NAME: 1, "plain": 2}}}
    return write_run(tmp_path / "run", tables, NAME, study)


def test_names_stay_text_in_html_markdown_and_latex(run, tmp_path):
    files = {name: tmp_path / name for name in ("out", "markdown", "latex")}
    assert command("report", run, *(f"--{name}={path}" for name, path in files.items())) == 0
    page, markdown, latex = (path.read_text(encoding="utf-8") for path in files.values())

    parser, found = html.parser.HTMLParser(), []
    parser.handle_data = found.append
    parser.feed(page)
    assert NAME in found and "_<i>" not in page
    assert not re.search(r"<script|<link|url\(|(src|href)=\"(?!data:|#)", page)

    assert r"| \_\<i\>\|\$\\x\$ \& 5%\[a\](b)-- \* | 40 (40) |" in markdown
    tables = re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE)
    for text in tables:
        assert len({re.sub(r"\\.", "", line).count("|") for line in text.splitlines()}) == 1

    escaped = (
        r"\_\textless{}i\textgreater{}\textbar{}\$\textbackslash{}x\$ \& 5\%{[}a{]}(b)-{}- {*}"
    )
    assert f"\n{escaped} & 40 (40) & " in latex
    assert latex.count(r"\begin{tabular}") == len(tables) > 3 and latex.isascii()


def test_figures_export_to_pdf_with_names_as_text(run, tmp_path, monkeypatch):
    drawn, original = set(), Text.draw
    monkeypatch.setattr(Text, "draw", lambda *a: drawn.add(a[0].get_text()) or original(*a))
    assert command("report", run, "--pdf", tmp_path / "pdf") == 0  # as a formula, \x would fail
    files = list(tmp_path.rglob("*.pdf"))
    assert {"heat-map", "roc", "scores", "examples"} < {path.stem for path in files}
    assert all(tmp_path / "pdf" in path.parents for path in files)
    assert all(path.read_bytes().startswith(b"%PDF") for path in files)
    assert NAME in drawn and "?" not in drawn


def test_several_folders_are_compared(run, tmp_path, monkeypatch):
    other = write_run(tmp_path / "other", [table("t", "g", {"b": [2]})], "b", seed=1)
    monkeypatch.chdir(tmp_path)
    assert command("report", run, other) == 0
    assert "2 runs compared" in (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert not list(tmp_path.glob("*/report.html"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing"], "'missing' holds no finished run"),
        (["run", "--out", "run"], "'run' is a folder"),
        (["run", "--pdf", "run/0.safetensors"], "--pdf needs a folder"),
        (["run", "--markdown", "t", "--latex", "t"], "the same path"),
        (["run", "--out", "run/run.json"], "which the command reads"),
    ],
)
def test_bad_arguments(run, arguments, message, monkeypatch, capsys):
    monkeypatch.chdir(run.parent)
    assert command("report", *arguments) == 2
    assert message in capsys.readouterr().err


def test_a_papers_caption_names_the_split_and_every_option(tmp_path, capsys):
    groups = [
        Group("turned", {"spatial": Spatial(target=3)}),
        Group("linf", {"pgd": PGD(eps=0.25, restarts=2)}, quantize=True),
    ]
    tables = [table("mine", group.name, {"a": [0.5]}) for group in groups]
    for scores, group in zip(tables, groups, strict=True):
        scores.arms = describe_arms(group)
        scores.budget = f"{group.budget}; on the calibration split"
    suite = {"leave_families_out": False, "transfer_from": None, "split": "calibration"}
    run = write_run(tmp_path / "run", tables, "a", suites={"mine": suite})
    assert command("report", run, "--table", "mine", "--format", "md") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == (
        "On 40 images of the calibration split. The best of each row is in bold. "
        "Attacks: target 3. Attacks: 2 restarts, 8-bit."
    )
    assert [line.split(" | ")[1] for line in lines[4:6]] == ["", "Linf 0.25"]
