"""The page of a guard's mistakes, and the report of a run without suites."""

import shutil

import pytest
import torch

from advjury import Guard
from advjury.attacks import Group
from advjury.reports.mistakes import load_mistakes
from advjury.tables import ScoreTable
from tests.helpers import command, forked, prepared, smoke

WEAK = (
    "detectors={agree: false, dss: false, margin: {}}",
    "suites.dss=false",
    "suites.mead.quantize=true",
)


def stored(run):
    return load_mistakes(run / "mistakes/images.safetensors")[0]


@pytest.fixture(scope="module")
def weak_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("weak") / "run"
    assert command(*smoke(out, *WEAK)) == 0
    return out


def check_mistakes(run):
    """Each is a mistake of the saved guard, and each attack is the one that the tables scored."""
    guard, mistakes = Guard.load(run), stored(run)
    missed = [mistake for mistake in mistakes if not mistake.rejected]
    assert len(missed) == 12 and 0 < len(mistakes) - len(missed) <= 12
    test = prepared("smoke").splits["test"]
    labels = dict(zip(test.ids.tolist(), test.labels.tolist(), strict=True))
    verdict = guard(torch.stack([mistake.image for mistake in mistakes]) / 255)
    assert verdict.rejected.tolist() == [mistake.rejected for mistake in mistakes]
    for mistake, label in zip(mistakes, verdict.label.tolist(), strict=True):
        assert mistake.id in labels
        if not mistake.rejected:
            assert label != labels[mistake.id]
            group, attack = mistake.cause.split(" (")[0].split(": ")
            table = ScoreTable.load(run / "scores" / group / "scores.safetensors")
            column = 1 + [arm["name"] for arm in table.arms].index(attack)
            score = table.values["margin"][table.ids == mistake.id, column]
            assert mistake.score == pytest.approx(float(score), abs=0.02)


def test_the_page_shows_real_mistakes(weak_run):
    check_mistakes(weak_run)
    assert (weak_run / "mistakes.html").read_text().count("<img") == len(stored(weak_run))
    assert 'href="mistakes.html"' in (weak_run / "report.html").read_text()


def test_a_report_elsewhere_has_no_dead_link(weak_run, tmp_path):
    assert command("report", weak_run, "--out", tmp_path / "page.html") == 0
    assert "mistakes.html" not in (tmp_path / "page.html").read_text()


def test_a_finished_run_attacks_no_more_and_a_new_rate_renews_the_page(
    weak_run, tmp_path, monkeypatch
):
    run = shutil.copytree(weak_run, tmp_path / "run")
    page = (run / "mistakes.html").read_text()
    (run / "mistakes.html").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Group, "attack", None)
        assert command(*smoke(run, *WEAK)) == 0
    assert (run / "mistakes.html").read_text() == page
    assert command(*smoke(run, *WEAK, "guard.false_alarm_rate=0.2")) == 0
    assert (run / "mistakes.html").read_text() != page


def test_two_ranks_fill_the_cache_that_the_pictures_come_from(weak_run, tmp_path, monkeypatch):
    run = shutil.copytree(weak_run, tmp_path / "run")
    for stage in ("mistakes", "features/suites"):
        shutil.rmtree(run / stage)
    arguments = smoke(run, *WEAK, "cache_attacks=true")
    ended = forked([*arguments, "trainer.devices=2"], tmp_path, ranks=2)
    assert [rank.code for rank in ended] == [0, 0], ended[0].output
    check_mistakes(run)
    (run / "mistakes/images.safetensors").unlink()
    monkeypatch.setattr("advjury.attacks.groups.run_stacked", None)
    assert command(*arguments) == 0
    check_mistakes(run)


@pytest.mark.parametrize("changes", [(), ("fitting=false",)])
def test_a_run_without_suites_has_a_report(weak_run, tmp_path, capsys, changes):
    run = shutil.copytree(weak_run, tmp_path / "run")
    detectors = ["detectors.novelty={}"] * len(changes)
    assert command(*smoke(run, *WEAK, "suites=false", *changes, *detectors)) == 0
    said, page = capsys.readouterr().out, (run / "report.html").read_text()
    for text in (said, page):
        assert "28 × 28 px with 1 channel" in text and "rests on 40 images" in text
        assert ("needs 99 calibration images" in text) == (not changes)
    assert not (run / "results.csv").exists()
    (run / "report.html").unlink()
    assert command("report", run) == 0
    assert (run / "report.html").read_text() == page


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["false", "true"])
def test_the_mistakes_are_collected_on_a_gpu(weak_run, tmp_path, cache):
    run = shutil.copytree(weak_run, tmp_path / "run")
    shutil.rmtree(run / "mistakes")
    shutil.rmtree(run / "features/suites")
    assert command(*smoke(run, *WEAK, "trainer.accelerator=cuda", f"cache_attacks={cache}")) == 0
    assert {mistake.rejected for mistake in stored(run)} == {False, True}
