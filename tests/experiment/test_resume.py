"""Interruptions, kills, damage and changed settings."""

import errno
import json
import os
import random
import signal

import filelock
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import advjury
from advjury.datamodules import Data
from advjury.detectors import Custom, Mahalanobis
from advjury.lightning_modules.base import Module
from advjury.lightning_modules.evaluation import EvaluationModule
from advjury.support import storage
from advjury.support.storage import read_tensors
from tests.helpers import (
    Signal,
    assert_same_run,
    command,
    forked,
    load_both,
    read_csv,
    signal_at,
    smoke,
)


def stamps(out):
    """When each stage was last worked on."""
    records = (path for path in out.rglob("stage.json") if "superseded" not in path.parts)
    return {path.parent.relative_to(out).as_posix(): path.stat().st_mtime_ns for path in records}


def redone(out, *changes):
    before = stamps(out)
    assert command(*smoke(out, *changes)) == 0
    return {name for name, stamp in stamps(out).items() if before.get(name) != stamp}


def test_every_signal_saves_and_the_same_command_continues(
    smoke_run, tmp_path, monkeypatch, capsys
):
    # The classifier has two epochs of 20 steps, and the shallow detectors three of 3.
    stops = [
        (Module, "on_train_batch_start", 7, signal.SIGTERM),  # within an epoch
        (Module, "on_train_batch_start", 13, signal.SIGINT),  # on its last batch
        (Module, "validation_step", 1, signal.SIGUSR1),  # in the last validation
        (Module, "on_train_batch_start", 5, signal.SIGTERM),  # among remembered logits
        (EvaluationModule, "test_step", 12, signal.SIGINT),  # in the second attack group
    ]
    for owner, method, call, number in stops:
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, signal_at(owner, method, call, number))
            assert command(*smoke(tmp_path)) == 128 + number
        assert "run the same command again" in capsys.readouterr().err
    assert not (tmp_path / "results.csv").exists()
    left = redone(tmp_path)
    assert "features/suites/mead/l2-2" in left and "features/suites/mead/linf-0.2" not in left
    assert_same_run(tmp_path, smoke_run)
    logs = [read_csv(run / "classifier/metrics.csv") for run in (tmp_path, smoke_run)]
    resumed, whole = (
        [(r["step"], r["train/loss"], r["val/accuracy"]) for r in log] for log in logs
    )
    assert resumed == whole


def test_sigkill_in_the_middle_of_writes(smoke_run, tmp_path):
    points = random.Random(0)
    for method in ("fsync", "replace") * 3:
        kill = Signal("os", method, points.randint(5, 40), signal.SIGKILL)
        (ended,) = forked(smoke(tmp_path / "run", "checkpoint_seconds=0"), tmp_path, before=kill)
        assert ended.code == -signal.SIGKILL, ended.output
    assert command(*smoke(tmp_path / "run")) == 0
    assert_same_run(tmp_path / "run", smoke_run)
    assert not list(tmp_path.rglob("*partial"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_failed_write_keeps_the_earlier_checkpoint(code, tmp_path, monkeypatch, capsys):
    def fsync(descriptor):
        if (tmp_path / "classifier/last.ckpt").exists() and os.fstat(descriptor).st_size > 1e5:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    assert command(*smoke(tmp_path)) == 1
    assert os.strerror(code) in capsys.readouterr().err
    assert storage.read_checkpoint(tmp_path / "classifier/last.ckpt")["global_step"] == 20


def test_an_output_folder_that_cannot_be_made(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert command(*smoke(tmp_path / "file" / "run")) == 1
    assert "Cannot write" in capsys.readouterr().err


def test_damaged_files_are_made_again(smoke_run, smoke_copy, capsys):
    damaged = ["classifier/weights.safetensors", "classifier/last.ckpt", "detectors/dss/stage.json"]
    for name in (*damaged, "scores/dss/fgsm/scores.safetensors"):
        (smoke_copy / name).write_bytes((smoke_copy / name).read_bytes()[:150])
    with pytest.warns(UserWarning, match="last.ckpt' is damaged"):
        assert redone(smoke_copy) == {"classifier", "detectors/dss", "scores/dss/fgsm"}
    assert "resuming" in capsys.readouterr().out
    assert_same_run(smoke_copy, smoke_run)


def test_a_finished_run_is_left_alone(smoke_copy, capsys):
    before = (smoke_copy / "results.csv").stat().st_mtime_ns
    assert redone(smoke_copy, "checkpoint_seconds=5") == set()
    assert (smoke_copy / "results.csv").stat().st_mtime_ns == before
    assert "shallow-ace" in capsys.readouterr().out


def test_a_change_redoes_what_depends_on_it_and_keeps_the_old(smoke_run, smoke_copy, capsys):
    old = (smoke_run / "results.csv").read_text()
    changed = redone(smoke_copy, "suites.dss.eps=0.25")
    assert changed == {"features/suites/dss/fgsm", "scores/dss/fgsm", "evaluation"}
    assert "arms.fgsm.eps changed from 0.3 to 0.25" in capsys.readouterr().out
    assert (smoke_copy / "results.csv").read_text() != old
    assert [path.read_text() for path in smoke_copy.glob("superseded/*/results.csv")] == [old]

    assert command(*smoke(smoke_copy)) == 0
    assert "restoring earlier work" in capsys.readouterr().out
    assert (smoke_copy / "results.csv").read_text() == old

    changed = redone(smoke_copy, "detectors.dss.c=0.01")
    assert {"detectors/dss", "guard"} <= changed and not any(
        name.startswith("features") for name in changed
    )


@pytest.mark.parametrize(
    ("change", "reason", "kept"),
    [
        ("classifier.lr=1e-3", "shallow: redoing, because the classifier changed", {"inpainter"}),
        ("data.test=40", "the test images changed", {"classifier", "shallow", "detectors/dss"}),
    ],
)
def test_changed_inputs_are_named(smoke_copy, change, reason, kept, capsys):
    changed = redone(smoke_copy, change)
    assert "scores/mead/l2-2" in changed and not changed & kept
    assert reason in capsys.readouterr().out


def test_damaged_results_are_written_again(smoke_run, smoke_copy):
    (smoke_copy / "results.csv").write_text("suite,ce")
    assert redone(smoke_copy) == set()
    assert_same_run(smoke_copy, smoke_run)


def test_a_changed_object_never_keeps_its_old_scores(smoke_copy):
    def auroc(detector):
        settings = {"detectors": [{"mine": detector}], "suites": {"mead": False}}
        return advjury.run("smoke", out=smoke_copy, **settings)[0]["auroc"]

    def neighbours(count):
        return {"detector": KNeighborsClassifier(count), "direction": "higher", "input": "logits"}

    assert auroc(neighbours(1)) != auroc(neighbours(25))
    assert auroc(Mahalanobis(c=100)) != auroc(Mahalanobis(c=1e-4))


def test_edited_helpers_and_attributes_change_the_hashes(tmp_path):
    (tmp_path / "own_parts").mkdir()
    (tmp_path / "own_parts/__init__.py").touch()
    code = "def score(x):\n    import own_parts.inner\n    return own_parts.inner.f(x)"
    (tmp_path / "outer.py").write_text(code)
    hashes = set()
    for body in ("sum", "max"):
        (tmp_path / "own_parts/inner.py").write_text(f"f = {body}")
        hashes.add(Custom(f"{tmp_path}/outer.py:score", "higher").fingerprint())
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    for offset in ([0.0], [0.3], torch.zeros(1), torch.ones(1)):
        network.offset = offset
        hashes.add(load_both(Data(), model=network)[0].classifier.fingerprint())
    assert len(hashes) == 6


def test_a_removed_suite_leaves_the_results(smoke_copy):
    redone(smoke_copy, "suites.dss=false")
    assert {row["suite"] for row in read_csv(smoke_copy / "results.csv")} == {"mead"}


def test_a_folder_in_use_is_refused(smoke_copy, tmp_path):
    with filelock.FileLock(smoke_copy / ".lock"):
        (ended,) = forked(smoke(smoke_copy), tmp_path)
    assert ended.code == 2 and "Another run is using" in ended.output


@pytest.mark.parametrize("name", ["results.csv", "run.json", "evaluation/notes.txt"])
def test_somebody_elses_files_are_left_alone(name, tmp_path, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert command(*smoke(tmp_path)) == 2
    assert (tmp_path / name).read_text() == "{}"
    assert "not an advjury run" in capsys.readouterr().err


@pytest.mark.parametrize("how", ["signal", "kill"])
def test_evaluation_resumes_inside_a_group(how, smoke_run, smoke_copy, tmp_path, monkeypatch):
    folder = smoke_copy / "features/suites/mead/l2-2"
    (folder / "features.safetensors").unlink()
    if how == "signal":  # during the second of three batches
        with monkeypatch.context() as patch:
            stop = signal_at(EvaluationModule, "test_step", 2, signal.SIGTERM)
            patch.setattr(EvaluationModule, "test_step", stop)
            assert command(*smoke(smoke_copy)) == 143
    else:
        kill = Signal(EvaluationModule, "test_step", 3, signal.SIGKILL)
        (ended,) = forked(smoke(smoke_copy, "checkpoint_seconds=0"), tmp_path, before=kill)
        assert ended.code == -signal.SIGKILL
    sizes, step = [], EvaluationModule.test_step
    monkeypatch.setattr(
        EvaluationModule, "test_step", lambda s, b, i: sizes.append(len(b)) or step(s, b, i)
    )
    assert command(*smoke(smoke_copy)) == 0
    assert sizes == [10] and not list(folder.glob("rows-*"))
    assert_same_run(smoke_copy, smoke_run)
    tables = [
        read_tensors(run_folder / "features/suites/mead/l2-2/features.safetensors")[0]
        for run_folder in (smoke_copy, smoke_run)
    ]
    torch.testing.assert_close(*tables, rtol=0, atol=0)


@pytest.mark.parametrize("key", ["key", "outputs", "settings"])
def test_a_stage_record_that_parses_but_lacks_a_key_is_redone(key, smoke_copy, smoke_run, capsys):
    path = smoke_copy / "calibration/dss/stage.json"
    record = json.loads(path.read_text())
    path.write_text(
        json.dumps({name.replace(key, "other"): value for name, value in record.items()})
    )
    assert command(*smoke(smoke_copy)) == 0
    assert "calibration/dss: redoing, because its stage.json" in capsys.readouterr().out
    assert (smoke_copy / "results.csv").read_text() == (smoke_run / "results.csv").read_text()
