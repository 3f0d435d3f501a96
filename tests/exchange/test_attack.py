"""`advjury attack`: what it saves, what it says of that, and what it leaves alone."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import advjury
from advjury.attacks import FGSM, Group
from advjury.errors import DataWarning, InputError
from advjury.exchange import attack_folder
from tests.exchange.inputs import GUARD, LABELS, PIXELS, X, Y, read_png, write_files
from tests.helpers import command, read_csv
from tests.kills import after_each_kill, contents


@pytest.fixture(scope="module")
def guard():
    return advjury.Guard.load(GUARD)


def outputs(folder):
    return {name: data for name, data in contents(folder).items() if ".advjury" not in name}


def test_the_table_is_true_of_the_files_as_detect_reads_them(guard, tmp_path, capsys):
    names = [f"{label}/photo {row}.jpg" for row, label in enumerate(LABELS)]
    photos, out = write_files(tmp_path / "photos", X, names, size=(30, 24)), tmp_path / "out"
    before = contents(photos)
    arguments = ["--attack", "deepfool", "--attack", "pgd", "--eps", "20/255", "--batch-size", "16"]
    assert command("attack", GUARD, photos, "--out", out, *arguments) == 0
    assert contents(photos) == before and "class folders' names" in capsys.readouterr().out
    assert command("detect", GUARD, out, "--format", "json") == 0
    detected = {row["file"]: row["label"] for row in json.loads(capsys.readouterr().out)}
    rows = read_csv(out / "attacks.csv")
    assert len(rows) == len(detected) == 60
    for row in rows:
        assert row["file"] == f"{row['attack']}/{row['original'].removesuffix('.jpg')}.png"
        assert row["label"] == row["original"][0]
        assert int(row["prediction"]) == detected[str(out / row["file"])]
        assert row["success"] == str(row["prediction"] != row["label"])
        change = read_png(out / row["file"]) - guard.preprocessing.read(photos / row["original"])
        sizes = change.abs().max(), change.norm(), change.abs().sum(), change.any(0).sum()
        told = [float(row[key]) for key in ("linf", "l2", "l1", "l0")]
        assert told == pytest.approx(list(map(float, sizes)), rel=1e-4)
        assert row["success"] == "True" if row["attack"] == "deepfool" else told[0] < 20.01 / 255


def test_a_step_is_the_sign_of_a_users_models_gradient(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 4))
    x = X[:4].clone().requires_grad_()
    predicted = model(x).argmax(1)
    nn.functional.cross_entropy(model(x), predicted).backward()
    (row,) = advjury.attack(model, PIXELS[:4], tmp_path, FGSM(eps=3 / 255))
    saved = torch.stack([read_png(tmp_path / f"0000{row}.png") for row in range(4)])
    torch.testing.assert_close(saved, (X[:4] + 3 / 255 * x.grad.sign()).clamp(0, 1))
    assert (row["correct"], row["fooled"]) == (4, int((model(saved).argmax(1) != predicted).sum()))


def test_an_experiment_file_gives_the_model_its_size_and_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny_net.py").write_text(
        "from torch import nn\n\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))\n"
    )
    (tmp_path / "mine.yaml").write_text(
        "classifier: {model: 'tiny_net.py:net'}\ndata: {size: 8, channels: 1, class_names: [z, y, x]}"
    )
    write_files(tmp_path / "in", X, ["val/x/a.png", "val/z/b.png"])
    assert command("attack", "mine.yaml", "in", "--out", "out", "--set", "steps=2", "target=1") == 0
    rows = [(r["file"], r["label"], r["target"]) for r in read_csv("out/attacks.csv")]
    assert rows == [("val/x/a.png", "2", "1"), ("val/z/b.png", "0", "1")]
    assert advjury.Guard.load(GUARD).preprocessing.read("out/val/x/a.png").std(0).max() == 0


def test_names_that_would_collide_stay_apart_and_pair_again(guard, tmp_path):
    odd = os.fsdecode(b"=\xff.png")
    photos = write_files(tmp_path / "in", X, ["a.jpg", "a.png", "A.bmp", "b.v2.jpeg", odd])
    advjury.attack(guard, photos, tmp_path / "out", "fgsm", eps=2 / 255)
    expected = {"a.jpg.png", "a.png", "A.bmp.png", "b.v2.png", odd, "attacks.csv"}
    assert outputs(tmp_path / "out").keys() == expected
    (row,) = advjury.evaluate(guard, photos, tmp_path / "out")["attacked"]
    assert row["images"] == 5 and row["linf"] == pytest.approx(2 / 255, rel=1e-4)
    write_files(photos, X, ["a.jpg.png"])
    with pytest.raises(InputError, match=r"both be saved as 'a\.jpg\.png'"):
        advjury.attack(guard, photos, tmp_path / "other")


def test_originals_and_other_files_are_never_replaced(guard, tmp_path):
    photos = write_files(tmp_path / "in", X, ["a.png", "b.png"])
    (tmp_path / "link").symlink_to(photos)
    mine = write_files(tmp_path / "mine", X[5:], ["b.png"])
    before = contents(tmp_path)
    for out in (photos, photos / "adv", tmp_path / "link/adv"):
        with pytest.raises(InputError, match="outside that one"):
            advjury.attack(guard, photos, out, force=True)
    with pytest.raises(InputError, match="which the command reads"):
        advjury.attack(guard, photos / "a.png", photos, force=True)
    with pytest.raises(InputError, match=r"b\.png.*--force"):
        advjury.attack(guard, photos, mine)
    assert contents(tmp_path) == before
    advjury.attack(guard, photos, mine, "fgsm", force=True)
    assert (read_png(mine / "b.png") - X[1]).abs().max() < 8.01 / 255


def test_a_resume_redoes_only_what_is_missing_and_never_mixes_settings(
    guard, tmp_path, monkeypatch
):
    def attack(images=(X[:6], Y[:6]), attacks=("fgsm", "bim"), **settings):
        return advjury.attack(guard, images, tmp_path, attacks, **{"batch_size": 2} | settings)

    summary, whole, sizes, original = attack(), outputs(tmp_path), [], Group.attack
    monkeypatch.setattr(Group, "attack", lambda *a: sizes.append(len(a[2])) or original(*a))
    (tmp_path / "bim/00003.png").unlink()
    assert attack(batch_size=5) == summary and sizes == [2] and outputs(tmp_path) == whole
    changes = {"settings": {"eps": 0.1}, "labels": {"labels": Y[1:7]}, "images": {"images": X[1:7]}}
    for word, change in changes.items():
        with pytest.raises(InputError, match=f"differs in its {word}.*--force"):
            attack(**change)
    assert outputs(tmp_path) == whole
    (tmp_path / "fgsm/notes.txt").write_text("mine")
    attack(X[:1], "fgsm", force=True)
    assert outputs(tmp_path).keys() == {"00000.png", "attacks.csv", "fgsm/notes.txt"}


@pytest.mark.slow
def test_a_kill_at_any_step_resumes_to_the_same_files(tmp_path):
    model = advjury.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(432, 3)))

    def attack(out, name="bim", force=True):
        advjury.attack(model, X[:2], out, name, settings={"seed": 1}, batch_size=1, force=force)

    attack(tmp_path / "whole", "fgsm")
    attack(tmp_path / "old", ["bim", "pgd"])
    killed = after_each_kill(
        tmp_path,
        lambda out: shutil.copytree(tmp_path / "old", out),
        lambda out: attack(out, "fgsm"),
    )
    for count, out in enumerate(killed):  # noqa: B007
        old = any(name.startswith(("bim", "pgd")) for name in outputs(out))
        attack(out, "fgsm", force=old)
        assert outputs(out) == outputs(tmp_path / "whole")
    assert count > 10


def test_a_universal_attack_is_the_same_in_all_batches_and_after_a_stop(
    guard, tmp_path, monkeypatch
):
    png, calls = attack_folder._png, iter(range(99))

    def attack(out, size):
        advjury.attack(guard, X[:6], out, "universal", settings={"steps": 3}, batch_size=size)

    def stopping(levels):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return png(levels)

    monkeypatch.setattr(attack_folder, "_png", stopping)
    with pytest.raises(KeyboardInterrupt):
        attack(tmp_path / "stopped", 2)
    assert outputs(tmp_path / "stopped").keys() == {"00000.png", "00001.png"}
    attack(tmp_path / "stopped", 3)
    attack(tmp_path / "whole", 6)
    assert outputs(tmp_path / "stopped") == outputs(tmp_path / "whole")
    changes = torch.stack([read_png(tmp_path / f"whole/0000{n}.png") - X[n] for n in range(6)])
    assert changes.abs().max() > 4 / 255 and changes.std(0).max() < 1e-6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_suite_with_an_adaptive_attack_records_the_guards_verdicts(tmp_path, device):
    groups = {
        "knowing": {"attack": "selective", "steps": 3, "eps": 0.25},
        "few": [
            {"attack": "l0", "pixels": 3, "steps": 2},
            {"attack": "patch", "area": 9, "steps": 2},
        ],
    }
    summary = advjury.attack(
        GUARD, (X[:4], Y[:4]), tmp_path, suite={"groups": groups}, device=device
    )
    assert [row["attack"] for row in summary] == ["knowing", "few-l0", "few-patch"]
    rows, guard = read_csv(tmp_path / "attacks.csv"), advjury.Guard.load(GUARD, device=device)
    verdict = guard(torch.stack([read_png(tmp_path / row["file"]) for row in rows]))
    assert [row["rejected"] for row in rows] == list(map(str, verdict.rejected.tolist()))
    assert summary[0]["evaded"] == int(((verdict.label[:4] != Y[:4]) & ~verdict.rejected[:4]).sum())
    assert all(int(row["l0"]) <= (3 if row["attack"] == "few-l0" else 9) for row in rows[4:])
    (row, *_) = advjury.evaluate(guard, (X[:4], Y[:4]), tmp_path / "knowing")["attacked"]
    assert row["fooled"] == summary[0]["fooled"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "runs"}, "no model 'runs'"),
        ({"model": "smoke"}, "no trained classifier"),
        ({"model": nn.Flatten(), "attack": "selective"}, "needs a detector"),
        ({"attack": "pdg"}, "Did you mean 'pgd'"),
        ({"attack": "pgd", "suite": "dss"}, "not both"),
        ({"attack": "deepfool", "eps": 0.1}, "Unknown key 'eps'"),
        ({"attack": ["pgd", "fgsm"], "settings": {"steps": 2}}, "^In the attack fgsm: Unknown"),
        ({"suite": "transfer", "eps": 0.1}, "applies to none"),
        ({"eps": 8}, "Write 8/255"),
        ({"eps": 0.001}, "less than 1/255"),
        ({"images": "gone"}, "no file or folder"),
        ({"images": X * 255}, "divide by 255"),
        ({"images": (X - 0.4) / 0.1}, "standardised"),
        ({"images": torch.cat([X] * 9 + [X[:1] * torch.nan])}, "NaN"),
        ({"images": X.round().byte()}, "integers 0 and 1"),
        ({"images": X[:, :1]}, r"shape \[1, 12, 12\]"),
        ({"images": X.flatten(1)}, r"Images must be an array"),
        ({"images": (X, Y + 3)}, "go up to 5"),
        ({"images": (X, (Y + 1) % 3)}, "stored with the images.*--labels predicted"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    guard, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        advjury.attack(**{"model": guard, "images": X, "out": "out"} | arguments)
    assert not contents(tmp_path)


def test_a_table_labels_a_flat_folder(guard, tmp_path):
    photos = write_files(tmp_path / "in", X, ["a.png", "b.png"])
    (photos / "labels.csv").write_text("file,label\nb.png,0\na.png,2\n")
    advjury.attack(guard, photos, tmp_path / "out", "fgsm")
    assert [row["label"] for row in read_csv(tmp_path / "out/attacks.csv")] == ["2", "0"]
    (photos / "labels.csv").write_text("file,animal\nb.png,0\na.png,2\n")
    with pytest.warns(DataWarning, match="are not read"):
        advjury.attack(guard, photos, tmp_path / "unread", "fgsm")
    (photos / "labels.csv").write_text("file,label\nb.png,0\na.png,#N/A\n")
    with pytest.raises(InputError, match="#N/A"):
        advjury.attack(guard, photos, tmp_path / "stray", "fgsm")


def test_arrays_of_another_size_are_resized_and_named_by_their_ids(guard, tmp_path):
    large = PIXELS[:2].repeat(2, 1).repeat(2, 2)
    np.savez(tmp_path / "large.npz", x=large, ids=[70, 5])
    with pytest.warns(DataWarning, match="resized"):
        advjury.attack(guard, tmp_path / "large.npz", tmp_path / "out", "fgsm")
    assert read_png(tmp_path / "out/00070.png").shape == (3, 12, 12)
