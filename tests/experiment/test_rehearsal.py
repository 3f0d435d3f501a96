"""`--dry-run`, and the estimate of a run's time."""

import json
import shutil
from collections import defaultdict

import pytest

import advjury
from advjury.attacks import JointPGD
from advjury.experiment.runner import Runner
from advjury.experiment.stages import estimate
from advjury.experiment.stages.timing import Pace
from tests.helpers import command, prepared, smoke

CPU = "trainer.accelerator=cpu"


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def planned(out, *changes, name="smoke"):
    """Each stage's cause in a dry run, which must leave everything around `out` as it was."""
    before = contents(out.parent)
    rows = advjury.run(name, out=out, set=[CPU, *changes], dry_run=True)
    assert contents(out.parent) == before
    return {row["stage"]: row["cause"] for row in rows}


def test_a_new_run_lists_every_stage_with_the_splits_and_a_time(smoke_run, tmp_path, capsys):
    names = {json.loads(path.read_text())["name"] for path in smoke_run.rglob("stage.json")}
    assert planned(tmp_path / "new").keys() == names
    said = capsys.readouterr().out
    assert "test 50, fit 80, calibration 40, reference 40" in said
    assert "Estimate: about " in said and "(classifier " in said


def test_the_stages_that_are_listed_are_those_that_then_run(smoke_copy, monkeypatch):
    assert planned(smoke_copy) == {}
    (smoke_copy / "scores/mead/l2-2/scores.safetensors").write_text("")
    causes = planned(smoke_copy, "suites.dss.eps=0.2")
    assert causes["features/suites/dss/fgsm"] == "arms.fgsm.eps changed from 0.3 to 0.2"
    assert "damaged" in causes["scores/mead/l2-2"]
    ran, run = set(), Runner.run

    def noting(self, stage):
        ran.update([] if self.open(stage).finished else [stage.name])
        return run(self, stage)

    monkeypatch.setattr(Runner, "run", noting)
    assert command(*smoke(smoke_copy, "suites.dss.eps=0.2")) == 0
    assert ran == causes.keys()
    assert planned(smoke_copy) == {}  # from `superseded/`
    assert planned(smoke_copy.with_name("other"), "suites.dss.eps=0.2", "reuse=run") == {}


def test_a_new_detector_is_the_cause_and_cached_attacks_cost_nothing(
    smoke_copy, monkeypatch, capsys
):
    monkeypatch.setattr(Pace, "search_seconds", 1000)
    causes = planned(smoke_copy, "detectors.margin={}")
    assert causes["features/suites/mead/l2-2"] == "the detector margin is new"
    assert causes["guard"].startswith("the detector margin is new")
    assert "calibration images" not in causes["guard"]
    assert not causes.keys() & {"classifier", "shallow", "inpainter"}
    assert " h (" not in capsys.readouterr().out
    shutil.rmtree(smoke_copy / "attacks")
    planned(smoke_copy, "detectors.margin={}")
    assert " h (" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "changes", "stages"),
    [
        ("demo", [], {"binarization/adaptive", "features/witness/adaptive/linf-0.2"}),
        ("smoke", ["detectors=false", "suites.t=threats"], {"patterns/suites/t/universal"}),
        (
            "smoke",
            ["detectors.dss.harden={attacks: selective, rounds: 1}"],
            {"hardening/dss/round-1"},
        ),
        ("smoke", ["shallow.harden={alpha: 0.1}", "suites=false"], {"hardening/shallow", "guard"}),
    ],
)
def test_any_kind_of_stage_is_passed_over(tmp_path, name, changes, stages):
    assert planned(tmp_path / "run", *changes, name=name).keys() >= stages


def test_each_run_of_a_repeat_is_listed(smoke_copy):
    before = contents(smoke_copy)
    rows = advjury.run("smoke", out=smoke_copy, set=[CPU, "repeat.seed=[0,1]"], dry_run=True)
    assert {row["run"] for row in rows} == {"seed-1"} and contents(smoke_copy) == before


def test_a_new_repeat_finds_the_runs_beside_it(smoke_copy, capsys):
    changes = [CPU, "repeat.seed=[0,1]", "reuse=run"]
    rows = advjury.run("smoke", out=smoke_copy.with_name("new"), set=changes, dry_run=True)
    assert {row["run"] for row in rows} == {"seed-1"}
    assert "no run matches" not in capsys.readouterr().out


def test_what_a_run_would_refuse_is_refused(tmp_path, capsys):
    (tmp_path / "results.csv").write_text("mine")
    for arguments, cause in (
        (smoke(tmp_path), "is not an advjury run"),
        (smoke(tmp_path / "results.csv/run"), "no writable folder"),
        (smoke(tmp_path / "run", "detectors.margn={}"), "'margin'"),
    ):
        assert command(*arguments, "--dry-run") == 2
        assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["results.csv"]


def test_the_estimate_counts_the_classifier_and_the_attacks_on_the_guard():
    setup = prepared("demo", CPU)
    pace = Pace(setup.model.classifier, setup.untrained, setup.splits["test"].batch(slice(2)))
    members = defaultdict(float, dss=100)
    vars(pace).update(search_seconds=0, float32_seconds=0, member_seconds=members)

    def seconds(guard):
        return {cost.stage: cost.seconds for cost in estimate.Estimate(setup, pace, guard)}

    with_dss, without = seconds("dss"), seconds("witness")
    assert with_dss["features/naturals/fit"] == pytest.approx(800 * 5 * 100, 0.01)  # 4 changes
    passes = 20 * JointPGD(steps=20, targets=2).passes
    stage = "features/suites/adaptive/linf-0.2"
    assert with_dss[stage] > 100 * passes > 100 * without[stage]
    vars(pace).update(float32_seconds=1)
    assert seconds("dss")["classifier"] == pytest.approx(20 * 3200 * 3, 0.05)


def test_the_estimate_counts_clean_images_once_in_a_suite_of_dsss_protocol():
    setup = prepared("smoke", CPU, "suites.dss.groups.pgd=pgd")
    pace = Pace(setup.model.classifier, setup.untrained, setup.splits["test"].batch(slice(2)))
    members = defaultdict(float, dss=100)
    vars(pace).update(search_seconds=0, float32_seconds=0, member_seconds=members)
    seconds = {cost.stage: cost.seconds for cost in estimate.Estimate(setup, pace, "dss")}
    assert seconds["features/suites/dss/fgsm"] == pytest.approx(50 * 3 * 100, 0.01)
    assert seconds["features/suites/dss/pgd"] == pytest.approx(50 * 2 * 100, 0.01)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.2, "1 s"), (150, "2.5 min"), (3600, "60 min"), (40_000, "11 h")]
)
def test_a_time_is_not_rounded_by_more_than_a_few_percent(seconds, text):
    assert estimate.duration(seconds) == text
