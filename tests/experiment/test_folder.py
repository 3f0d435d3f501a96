"""A run's folder that a stranger made, or that a kill left."""

import json
import os

import pytest
import torch
from rich.console import Console

from advjury.callbacks.checkpointing import LAST, AtomicCheckpointIO, Checkpointing
from advjury.errors import InputError
from advjury.experiment.folder import RunFolder
from advjury.experiment.stage_record import Stage
from advjury.support.storage import file_hash, read_json, write_bytes
from tests.helpers import command
from tests.kills import after_each_kill, contents
from tests.synthetic_runs import table, write_run


def work(path, version, reuse=()):
    """One stage and the results. Return whether the stage had to be done."""
    folder = RunFolder(path, Console(quiet=True))
    with folder.locked():
        folder.reuse(reuse)
        stage = folder.open(Stage(("scores", "a"), {"version": version}, {}, ["out"]))
        if done := not stage.finished:
            write_bytes(stage.folder / "out", version.encode())
            folder.finish(stage, 0)
        publish(folder, version)
    return done


def publish(folder, version):
    files = dict.fromkeys(("results.csv", "report.html"), lambda: version)
    folder.publish([], {"study": version}, files)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def mine(tmp_path):
    """The user's own folder, beside a stranger's run. No test may change it."""
    write_bytes(tmp_path / "mine/out", b"private")
    work(tmp_path / "theirs", "old")
    yield tmp_path / "mine"
    assert contents(tmp_path / "mine") == {"out": b"private"}
    assert {path.name for path in tmp_path.iterdir()} == {"mine", "theirs"}


def test_a_stages_key_is_no_path(mine, tmp_path):
    (tmp_path / "theirs/superseded/scores/a-x").mkdir(parents=True)
    edit(tmp_path / "theirs/scores/a/stage.json", key="x/../../../../mine/planted")
    assert work(tmp_path / "theirs", "new")


def test_a_stages_outputs_are_in_its_folder(mine, tmp_path):
    for name in ("../../../mine/out", str(mine / "out")):
        edit(tmp_path / "theirs/scores/a/stage.json", outputs={name: file_hash(mine / "out")})
        assert work(tmp_path / "theirs", "old")


@pytest.mark.parametrize(
    "name",
    ["superseded", "attacks", "wandb", ".lock", "scores/b", "scores/a/tensorboard", "accuracy.csv"],
)
def test_a_link_that_leads_out_is_refused(mine, tmp_path, name):
    (link := tmp_path / "theirs" / name).unlink(missing_ok=True)
    link.symlink_to(mine / "out" if "." in name else mine)
    with pytest.raises(InputError, match="leads out of"):
        work(tmp_path / "theirs", "new")


def test_a_pipe_is_refused_before_it_is_read(mine, tmp_path):
    os.mkfifo(tmp_path / "theirs/scores/a/last.ckpt")
    with pytest.raises(InputError, match="not a regular file"):
        work(tmp_path / "theirs", "old")


def test_ordinary_links_are_left_alone(mine, tmp_path):
    run = tmp_path / "theirs"
    (run / "wandb/run-1/logs").mkdir(parents=True)
    (run / "wandb/run-1/logs/debug-core.log").symlink_to(mine / "out")
    (run / "wandb/latest-run").symlink_to("run-1")
    (run / "data").symlink_to(mine)
    (run / "itself").symlink_to(run)
    assert not work(run / "itself", "old")


@pytest.mark.parametrize("how", ["name", "absolute", "link"])
def test_a_report_reads_no_table_from_outside(tmp_path, how, capsys):
    other, run = (write_run(tmp_path / n, [table("s", "g", {"a": [1]})], "a") for n in "ab")
    (run / "link").symlink_to(other)
    homes = {"name": "../a", "absolute": other, "link": "link"}
    edit(run / "run.json", tables=[f"{homes[how]}/0.safetensors"])
    assert command("report", run) == 2 and "leads out of" in capsys.readouterr().err


@pytest.mark.parametrize("reuse", [(), pytest.param("donor", marks=pytest.mark.slow)])
def test_a_kill_at_any_step_of_a_changed_run_loses_nothing(tmp_path, reuse):
    work(tmp_path / "donor", "new")
    for run in after_each_kill(tmp_path, lambda f: work(f, "old"), lambda f: work(f, "new", reuse)):
        work(run, "new", reuse)
        files = contents(run)
        assert files["results.csv"] == files["report.html"] == files["scores/a/out"] == b"new"
        shelved = [name.split("/")[-1] for name, content in files.items() if content == b"old"]
        assert sorted(shelved) == ["out", "report.html", "results.csv"]
        assert not list(run.rglob("*advjury-*"))


def test_a_kill_while_results_are_replaced_leaves_the_old_or_the_new(tmp_path):
    def retitle(path):
        with (folder := RunFolder(path, Console(quiet=True))).locked():
            publish(folder, "new")

    for run in after_each_kill(tmp_path, lambda folder: work(folder, "old"), retitle):
        with RunFolder(run, Console()).locked():
            versions = {(run / name).read_text() for name in ("results.csv", "report.html")}
            assert versions == {read_json(run / "run.json")["study"]}


def test_a_kill_while_checkpoints_rotate_leaves_the_old_or_the_new(tmp_path):
    def save(folder, step):
        AtomicCheckpointIO().save_checkpoint({"step": step}, folder / "next.ckpt")
        Checkpointing(folder)._rotate(folder / "next.ckpt")

    for folder in after_each_kill(
        tmp_path, lambda f: (save(f, 1), save(f, 2)), lambda f: save(f, 3)
    ):
        assert torch.load(Checkpointing(folder).latest())["step"] >= 2
        save(folder, 3)
        assert torch.load(folder / LAST)["step"] == 3
