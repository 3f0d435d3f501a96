"""The `reuse` key: taking finished stages and cached attacks from other runs."""

import json
import shutil

import pytest
import torch
from rich.console import Console

from advjury.attacks import Group
from advjury.experiment.folder import RunFolder
from advjury.experiment.runner import Runner
from advjury.experiment.stage_record import Stage
from advjury.support.storage import file_hash, read_json
from advjury.tables import ScoreTable
from tests.helpers import assert_same_run, command, read_csv, smoke


def opened(path, reuse=(), size=1):
    folder = RunFolder(path, Console())
    folder.reuse(reuse)
    return folder, folder.open(Stage(("work",), {"size": size}, {}, ["out"]))


def finished(path, text, size=1):
    folder, stage = opened(path, size=size)
    (stage.folder / "out").write_text(text)
    folder.finish(stage, 0)
    return stage.folder


def taken(path, reuse):
    stage = opened(path, reuse)[1]
    return (stage.folder / "out").read_text() if stage.finished else None


def test_only_whole_work_with_the_same_key_is_taken(tmp_path):
    runs = tmp_path / "runs [1]"  # only the pattern is a glob
    finished(runs / "a", "other settings", size=2)
    opened(runs / "b")
    (finished(runs / "c", "whole") / "out").write_text("damaged")
    (finished(runs / "d", "whole") / "out").unlink()
    (finished(runs / "e", "whole") / "stage.json").write_text('{"format_version": 99}')
    (runs / "f").write_text("no folder")
    assert taken(runs / "mine", "*") is None
    finished(runs / "g", "whole")
    assert taken(runs / "mine", "*") == "whole"  # also once its own work has started
    assert taken(tmp_path / "mine", [f"{tmp_path}/runs*/g"]) == "whole"


def test_a_record_cannot_name_files_outside_its_stage(tmp_path):
    folder = finished(tmp_path / "theirs", "text")
    (folder.parent / "planted").write_text("text")
    record = read_json(folder / "stage.json")
    record |= {"format_version": 1, "outputs": {"../planted": file_hash(folder / "out")}}
    (folder / "stage.json").write_text(json.dumps(record))
    assert not opened(tmp_path / "mine", "theirs")[1].finished
    assert not (tmp_path / "mine/planted").exists()


def test_a_name_that_matches_nothing_is_mentioned(tmp_path, capsys):
    assert taken(tmp_path / "mine", "minst") is None
    assert "no run matches 'minst'" in capsys.readouterr().out


def test_an_equal_run_computes_nothing_and_then_stands_alone(smoke_run, smoke_copy, monkeypatch):
    monkeypatch.setattr(Runner, "trainer", lambda _, stage, *__, **___: pytest.fail(stage.name))
    mine = smoke_copy.with_name("mine")
    before = {path: path.stat().st_mtime_ns for path in smoke_copy.rglob("*")}
    assert command(*smoke(mine, "reuse=run")) == 0
    assert before == {path: path.stat().st_mtime_ns for path in smoke_copy.rglob("*")}
    shutil.rmtree(smoke_copy)
    written = (mine / "report.html").stat().st_mtime_ns
    assert command(*smoke(mine, "reuse=run", "study.title=A late title")) == 0
    assert_same_run(mine, smoke_run)
    assert (mine / "report.html").stat().st_mtime_ns > written


def test_a_new_detector_attacks_nothing_again_unless_the_cache_was_full(
    smoke_copy, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setattr("advjury.attacks.groups.run_stacked", None)
        assert command(*smoke(smoke_copy, "detectors.margin={}")) == 0
    assert "margin" in {row["detector"] for row in read_csv(smoke_copy / "results.csv")}
    assert "no room" not in capsys.readouterr().out
    files = set(smoke_copy.glob("attacks/*/*"))
    changes = "detectors.margin={}", "suites.dss.eps=0.1", "cache_gigabytes=1e-6"
    assert command(*smoke(smoke_copy, *changes)) == 0
    assert capsys.readouterr().out.count("no room") == 1
    assert set(smoke_copy.glob("attacks/*/*")) == files


def test_one_attack_at_a_time_takes_the_cached_attacks(smoke_copy, monkeypatch):
    shared = ["cache_attacks=true", "detectors=[margin]", "suites.dss=false"]
    assert command(*smoke(smoke_copy, *shared)) == 0
    made, original = [], Group.attack

    def counting(self, classifier, batch, noise=False, known=None):
        made.extend(self.arms.keys() - known.keys())
        return original(self, classifier, batch, noise, known)

    monkeypatch.setattr(Group, "attack", counting)
    mine = smoke_copy.with_name("mine")
    changes = ["reuse=run", "suites.mead.one_at_a_time=true", "suites.mead.only=[l2-2]"]
    assert command(*smoke(mine, *shared, *changes)) == 0
    assert made == []
    together = ScoreTable.load(smoke_copy / "scores/mead/l2-2/scores.safetensors")
    for index, arm in enumerate(together.arms):
        alone = ScoreTable.load(mine / f"scores/mead/l2-2-{arm['name']}/scores.safetensors")
        assert torch.equal(alone.fooled[:, 0], together.fooled[:, index])
        expected = together.values["margin"][:, [0, 1 + index]]
        torch.testing.assert_close(alone.values["margin"], expected, rtol=0, atol=1e-4)
