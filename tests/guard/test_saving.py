"""Saving a guard over another, and being killed at it."""

import shutil
from pathlib import Path

import pytest
import torch
from torchvision.utils import save_image

from advjury import Guard
from advjury.errors import InputError
from advjury.guard.files import FILES
from advjury.networks.loading.models import ModelSpec
from tests.helpers import command
from tests.kills import after_each_kill, contents

SAVED = Path(__file__).parents[1] / "release/v1/guards/logistic"


def test_a_kill_at_any_step_leaves_the_old_guard_or_the_new(tmp_path):
    old, new = Guard.load(SAVED), Guard.load(SAVED)
    new.calibrate(torch.rand(30, *new.shape))
    thresholds = []
    for folder in after_each_kill(tmp_path, old.save, new.save):
        thresholds.append(Guard.load(folder).threshold)
        new.save(folder)
        assert contents(folder).keys() == set(FILES)
    assert list(dict.fromkeys(thresholds)) == [old.threshold, new.threshold]


def test_a_killed_first_save_does_not_block_the_next(tmp_path):
    guard = Guard.load(SAVED)
    for folder in after_each_kill(tmp_path, Path.mkdir, guard.save):
        guard.save(folder)
        assert contents(folder).keys() == set(FILES)


@pytest.mark.parametrize("name", FILES[:2])
def test_a_users_file_under_a_guards_name_is_kept(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="overwritten"):
        Guard.load(SAVED).save(tmp_path)


def test_a_systems_own_entries_do_not_block_a_save(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / ".DS_Store").write_text("view")
    for _ in range(2):
        Guard.load(SAVED).save(tmp_path)
    assert contents(tmp_path).keys() == {*FILES, ".DS_Store"}


def test_calibrate_replaces_only_its_own_earlier_guard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("old", "other"):
        shutil.copytree(SAVED, name, ignore=shutil.ignore_patterns("stage.json"))
    Path("images").mkdir()
    for place, image in enumerate(torch.rand(30, *Guard.load(SAVED).shape)):
        save_image(image, f"images/{place}.png")
    before = contents(tmp_path)

    def calibrate(*words):
        return command("calibrate", "old", "images", "--out", *words)

    assert [calibrate("other"), calibrate("images"), calibrate("old", "--force")] == [2, 2, 2]
    assert contents(tmp_path) == before
    assert [calibrate("new"), calibrate("new"), calibrate("other", "--force")] == [0, 0, 0]
    assert Guard.load("other").threshold == Guard.load("new").threshold


def test_a_runs_guard_is_in_its_folder(tmp_path):
    (tmp_path / "guard").symlink_to(SAVED)
    with pytest.raises(InputError, match="leads out of"):
        Guard.load(tmp_path)
    Guard.load(tmp_path / "guard")


def test_a_guard_names_no_hugging_face_model_that_would_fetch_a_backbone():
    config = {"model_type": "detr", "backbone": "theirs/backbone"}
    with pytest.raises(InputError, match="no image classifier 'detr'"):
        ModelSpec("hf:theirs", (3, 8, 8), 2, config=config).network()
