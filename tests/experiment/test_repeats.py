"""The `repeat` key: several runs of one experiment, and their spread."""

import math
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rich.console import Console

import advjury
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.experiment.repeats import print_spread, repeated, spread_rows
from advjury.experiment.runner import Runner
from advjury.experiment.stages import evaluate
from tests.attacks.models import labelled, linear
from tests.helpers import command, forked, read_csv, signal_at, smoke

KEY = "suites.dss.eps"
SMALL = ["detectors=[margin]", "suites.mead=false", f"repeat.{KEY}=[0.3,0.1]"]


def test_keys_change_in_step():
    repeat = {"seed": [3, 4], "data": {"seed": [5, 6]}, "groups.linf-0.2.eps": ["1/255", 0.1]}
    runs = repeated({"repeat": repeat, "data": {"fit": 9}, "groups": {"linf-0.2": {"steps": 2}}})
    assert list(runs) == ["seed-3", "seed-4"]
    groups = {"linf-0.2": {"steps": 2, "eps": "1/255"}}
    assert runs["seed-3"] == {"seed": 3, "data": {"fit": 9, "seed": 5}, "groups": groups}


@pytest.mark.parametrize(
    ("repeat", "message"),
    [
        (3, "repeat is 3. Give a setting two or more values"),
        ([0, 1], "two or more values"),
        ({"seed": 3}, "repeat.seed is 3"),
        ({"seed": [0]}, "two or more values"),
        ({"seed": [0, 1], "data.seed": [0, 1, 2]}, "data.seed has 3 values"),
        ({"seed": [0, 0]}, "name the runs"),
        ({"detectors": [["nss"], ["fs"]]}, "put another key first"),
        ({"trainer.devices": [1, 2]}, "cannot vary"),
    ],
)
def test_bad_sections_are_explained(repeat, message):
    with pytest.raises(InputError, match=message):
        repeated({"repeat": repeat})


def test_every_run_is_checked_before_the_first_starts(tmp_path, capsys):
    assert command(*smoke(tmp_path / "run", "repeat.classifier.epochs=[1,0]")) == 2
    assert "In the repeat epochs-0: In classifier" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_foreign_spread_file_is_left_alone(tmp_path):
    (tmp_path / "spread.csv").write_text("mine")
    assert command(*smoke(tmp_path, *SMALL)) == 2
    assert (tmp_path / "spread.csv").read_text() == "mine"


def test_runs_without_positives_are_left_out_of_the_spread(capsys):
    def row(cell, auroc):
        rates = {"auroc": auroc, "fpr95": 1 - auroc, "positives": 1, "negatives": 2}
        return {
            "suite": "s",
            "cell": cell,
            "detector": "[d]",
            "budget": "",
            "fitted_on": "",
        } | rates

    aurocs = {"a": (0.6, 0.7), "b": (0.8, math.nan), "c": (math.nan, math.nan)}
    runs = {
        run: [row("two", x), row("one", y), row("none", math.nan)] for run, (x, y) in aurocs.items()
    }
    two, one, none = spread = spread_rows(runs)
    assert (two["runs"], two["auroc_mean"], two["fpr95_mean"]) == (2, 0.7, 0.3)
    assert (one["runs"], one["auroc_mean"], none["runs"]) == (1, 0.7, 0)
    assert math.isnan(one["auroc_std"]) and math.isnan(none["auroc_mean"])
    print_spread(Console(width=100), spread, dict.fromkeys(runs, SimpleNamespace(adaptive=[])))
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "[d]" in line]
    assert [" ".join(line[1:]) for line in lines] == [
        "70.0 ± 14.1 70.0 –",
        "72.5 ± 10.6 65.0 80.0 –",
    ]


def test_runs_that_repeat_one_result_have_no_spread():
    row = {"suite": "s", "cell": "g", "detector": "d", "budget": "", "fitted_on": ""}
    row |= {"fpr95": 0.5, "positives": 9, "negatives": 9}
    same, perfect = (spread_rows({k: [row | {"auroc": a}] for k in "ab"})[0] for a in (0.7, 1.0))
    assert math.isnan(same["auroc_std"]) and perfect["auroc_std"] == 0


def test_seeds_deal_a_given_classifiers_unseen_images_anew(tmp_path):
    data, groups = {"source": labelled(linear(), 200), "held_out": 100}, {"groups": {"g": "fgsm"}}
    settings = {"detectors": ["margin"], "fitting": False, "suites": {"s": groups}}
    settings |= {"guard": {"images": 5, "false_alarm_rate": 0.2}, "trainer": {"accelerator": "cpu"}}
    settings["repeat"] = {"seed": np.arange(2)}
    (row,) = advjury.run(settings, model=linear(), data=data, out=tmp_path)
    assert row["auroc_std"] > 0.001
    first, second = Data(**data), Data(**data, deal=1)
    assert torch.equal(first["train"].ids, second["train"].ids)
    assert set(first["test"].ids.tolist()) != set(second["test"].ids.tolist())


def test_repeats_resume_and_agree_on_any_number_of_devices(smoke_copy, monkeypatch, capsys):
    monkeypatch.setattr(Runner, "fit", lambda _, stage, *__, **___: pytest.fail(stage.name))
    out = smoke_copy.with_name("repeats")
    arguments = smoke(out, *SMALL, "reuse=run")
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "open_suite", signal_at(evaluate, "open_suite", 2, signal.SIGTERM))
        assert command(*arguments) == 143
    assert [path.parent.name for path in out.glob("*/results.csv")] == ["eps-0.3"]
    first = (out / "eps-0.3/results.csv").stat().st_mtime_ns
    assert command(*arguments) == 0
    assert (out / "eps-0.3/results.csv").stat().st_mtime_ns == first

    (spread,) = read_csv(out / "spread.csv")
    rows = {run: read_csv(out / run / "results.csv")[0] for run in ("eps-0.3", "eps-0.1")}
    assert [row["budget"] for row in rows.values()] == ["Linf 0.3; fgsm", "Linf 0.1; fgsm"]
    for metric in ("fpr95", "auroc"):
        values = [float(row[metric]) for row in rows.values()]
        mean, std = np.mean(values), np.std(values, ddof=1)
        found = float(spread[f"{metric}_mean"]), float(spread[f"{metric}_std"])
        assert found == pytest.approx((mean, std), abs=1e-6)
    assert std > 0 and f"{100 * mean:.1f} ± {100 * std:.1f}" in capsys.readouterr().out
    assert all(spread[f"auroc {run}"] == row["auroc"] for run, row in rows.items())

    expected = (out / "spread.csv").read_text()
    shutil.rmtree(out)
    root, other = forked(arguments, smoke_copy.parent, 2)
    assert (root.code, other.code) == (0, 0), root.output
    assert (out / "spread.csv").read_text() == expected
    assert "±" in root.output and "±" not in other.output

    # A changed setting, stopped early, must not leave the old spread standing.
    monkeypatch.setattr(
        evaluate, "open_suite", signal_at(evaluate, "open_suite", 1, signal.SIGTERM)
    )
    assert command(*arguments, "suites.dss.images=20") == 143
    assert not (out / "spread.csv").exists()
