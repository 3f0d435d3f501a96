import json
import math
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import advjury
from advjury.datamodules import Data
from advjury.detectors import Detector
from advjury.detectors.heads import Logistic
from advjury.detectors.registry import CLASSES
from advjury.errors import InputError
from advjury.evaluation.metrics import conformal_rank
from advjury.experiment.config.layers import read_experiment
from advjury.tables import ScoreTable
from tests.helpers import command, smoke, write_shapes

DATA = Data(**read_experiment("smoke")["data"])


@pytest.fixture(scope="module")
def everything(smoke_run, tmp_path_factory):
    """A run with every bundled detector that needs no download, and a guard that uses them all."""
    out = shutil.copytree(smoke_run, tmp_path_factory.mktemp("guard") / "run")
    names = [kind for kind in CLASSES if kind not in ("custom", "fusion", "opinion")]
    changes = [
        f"detectors=[{','.join(names)},agree-all]",
        "detectors.dss.loops=2",
        "detectors.eps={steps: 2, kernel_steps: 3}",
        "libre={images: 64, epochs: 1, candidates: 3}",
        "score_network={images: 64, epochs: 1, width: 4}",
        "reference_images=300",
        "guard={detector: agree-all, images: 20}",
        "suites.mead.only=[l2-2]",
    ]
    assert command(*smoke(out, *changes)) == 0
    return out


def evaluated(run):
    table = ScoreTable.load(run / "scores/mead/l2-2/scores.safetensors")
    images = DATA["test"]
    return table, images.batch(images.ids.argsort())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_copied_guard_gives_the_evaluations_scores(everything, tmp_path, device):
    table, batch = evaluated(everything)
    with torch.inference_mode():
        guard = advjury.Guard.load(
            shutil.copytree(everything / "guard", tmp_path / "g"), device=device
        )
        verdict = guard(batch.images)
    close = {"rtol": 1e-3, "atol": 1e-2}
    assert len(verdict.members) == 16
    for name, score in (verdict.members | {"agree-all": verdict.score}).items():
        torch.testing.assert_close(score, table.values[name][:, 0], **close, msg=name)
    assert torch.equal(verdict.label == batch.labels, table.correct)
    assert torch.equal(verdict.rejected, verdict.score > guard.threshold)

    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(guard, batch.images[:16].split(1)))
    torch.testing.assert_close(torch.cat([v.score for v in alone]), verdict.score[:16], **close)


def test_the_threshold_is_the_conformal_quantile(smoke_run):
    guard = advjury.Guard.load(smoke_run / "guard")
    naturals = DATA["calibration"].batch(slice(None)).images
    scores = guard(naturals).score.sort().values
    for rate, rank in ((0.05, 39), (0.2, 33), (0.025, 40)):  # ⌈41 (1 − rate)⌉
        guard.false_alarm_rate = rate
        assert guard.threshold == pytest.approx(float(scores[rank - 1]), abs=1e-3)
    with pytest.raises(ValueError, match="needs 99 or more calibration images"):
        advjury.Guard.load(smoke_run / "guard", false_alarm_rate=0.01)

    guard = advjury.Guard.load(smoke_run)
    rejected = int(guard(DATA["test"].batch(slice(20)).images).rejected.sum())
    assert guard.measured[0] == {"images": "clean", "rejected": rejected, "of": 20}
    assert len(guard.measured) == 5


@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (50, 0.05), (99, 0.1), (200, 0.013)])
def test_the_rank_keeps_its_promise(count, rate):
    scores = np.random.default_rng(0).normal(size=(20_000, count + 1))
    thresholds = np.sort(scores[:, 1:])[:, conformal_rank(count, rate) - 1]
    assert rate - 1 / (count + 1) - 0.005 < (scores[:, 0] > thresholds).mean() < rate + 0.005


def test_odd_input(everything):
    guard = advjury.Guard.load(everything / "guard")
    x = DATA["test"].batch(slice(4)).images
    before = guard(x)
    x[0, 0, 0, 0], x[1] = math.nan, -math.inf
    verdict = guard(x)
    assert verdict.rejected[:2].all() and verdict.label[:2].tolist() == [-1, -1]
    torch.testing.assert_close(verdict.score[2:], before.score[2:], rtol=1e-3, atol=1e-3)
    assert guard(x[:0]).rejected.shape == (0,)
    assert torch.equal(guard(x[2:].double()).label, before.label[2:])
    for bad, message in (
        (x[2:] * 255, r"\[0, 1\]"),
        (x[2:, :, :20], "takes images"),
        (x[2], "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            guard(bad)


@pytest.mark.parametrize(
    "file", ["guard.json", "classifier.safetensors", "calibration.safetensors"]
)
def test_a_changed_file_is_refused(smoke_copy, file):
    path = smoke_copy / "guard" / file
    content = path.read_bytes()
    path.write_bytes(content.replace(b"0.05", b"0.06") if file == "guard.json" else content[:-1])
    with pytest.raises(InputError, match=f"{file}' is missing, damaged or edited"):
        advjury.Guard.load(smoke_copy / "guard")


def test_detect_reads_files_without_lightning(everything, tmp_path, capsys):
    table, batch = evaluated(everything)
    folder = tmp_path / "images"
    folder.mkdir()
    for index in range(3):
        pixels = (batch.images[index, 0] * 255).round().byte().numpy()
        Image.fromarray(pixels).convert("RGB" if index else "L").save(folder / f"{index}.PNG")
    (folder / "notes.txt").write_text("no image")

    arguments = ["detect", everything / "guard", folder]
    launcher = [sys.executable, "-X", "importtime", "-m", "advjury"]
    done = subprocess.run([*launcher, *arguments, "--format=json"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "torch" in imported and not imported & {"lightning", "wandb"}
    found = [row["score"] for row in json.loads(done.stdout)]
    np.testing.assert_allclose(found, table.values["agree-all"][:3, 0], atol=1e-2)

    (folder / "3.png").write_bytes(b"cut short")
    assert command(*arguments, "--format", "csv", "--false-alarm-rate", "10%") == 2
    output, error = capsys.readouterr()
    assert output.splitlines()[-1].startswith(f"{folder / '3.png'},-1,inf,True")
    assert "3.png" in error and "false-alarm rate 0.1" in error
    assert command(*arguments[:2], folder / "0.PNG") == 0
    assert "0.PNG" in capsys.readouterr().out


OWN = """
import pathlib, torch
pathlib.Path(__file__).with_name("imported").touch()

class Bands(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        return {"logits": x.mean((1, 3)).unflatten(1, (3, 4)).mean(2) * self.gain}

class Other(Bands):
    def forward(self, x):
        return super().forward(1 - x)

def roughness(images):
    return images.diff(dim=3).abs().mean((1, 2, 3)) / images.mean((1, 2, 3))

def brightness(images):
    return images.mean((1, 2, 3))
"""


class Spread(Detector):
    def __init__(self):
        super().__init__(Logistic())

    def extract(self, seen):
        return torch.stack([seen.images.flatten(1).std(1), seen.logits.std(1)], 1)


def test_own_code_comes_from_the_caller_and_never_from_the_files(tmp_path, capsys):
    code = tmp_path / "own.py"
    code.write_text(OWN)
    namespace = {"__file__": str(code)}
    exec(OWN, namespace)
    model = namespace["Bands"]().train()
    nn.init.constant_(model.gain, 30)
    attacks = {"groups": {"fgsm": {"attack": "fgsm", "eps": 0.2}}}
    detectors = {
        "rough": {"detector": f"{code}:roughness", "direction": "higher"},
        "spread": Spread(),
    }
    settings = {
        "detectors": detectors | {"agree-all": None},
        "fitting": attacks,
        "suites": {"mine": attacks},
    }
    data = {"source": write_shapes(tmp_path / "shapes.npz", 600), "held_out": 240}
    rows = advjury.run(
        settings, model=model, data=data, out=tmp_path, guard={"detector": "agree-all"}
    )
    assert [row["detector"] for row in rows] == ["rough", "spread", "agree-all"]
    assert rows[1]["auroc"] > 0.9 and model.training

    (tmp_path / "imported").unlink()
    with pytest.raises(InputError, match=r"--model IMPORT_PATH.*--member rough=.*--member spread="):
        advjury.Guard.load(tmp_path / "guard")
    members = {"rough": namespace["roughness"], "spread": Spread}
    guard = advjury.Guard.load(tmp_path / "guard", namespace["Bands"], members)
    assert not (tmp_path / "imported").exists()

    table = ScoreTable.load(tmp_path / "scores/mine/fgsm/scores.safetensors")
    x = table.examples[:, 0] / 255
    ids = Data(**data)["test"].ids[:3]
    expected = table.values["agree-all"][torch.searchsorted(table.ids, ids), 0]
    torch.testing.assert_close(guard(x).score, expected, rtol=1e-4, atol=1e-4)

    with_black = guard(torch.cat([x, 0 * x[:1]]))  # on which `roughness` gives NaN
    assert with_black.rejected[3] and with_black.score[3] == math.inf
    torch.testing.assert_close(with_black.score[:3], expected, rtol=1e-4, atol=1e-4)

    with pytest.raises(InputError, match="The model that was passed"):
        advjury.Guard.load(tmp_path / "guard", namespace["Other"](), members)
    with pytest.raises(InputError, match="The detector rough that was passed"):
        advjury.Guard.load(tmp_path / "guard", model, members | {"rough": namespace["brightness"]})

    Image.fromarray(table.examples[0, 0].permute(1, 2, 0).numpy()).save(tmp_path / "a.png")
    flags = ["--model", f"{code}:Bands", "--member", f"rough={code}:roughness"]
    flags += ["--member", "spread=tests.guard.test_guard.Spread", "--format", "json"]
    capsys.readouterr()
    assert command("detect", tmp_path / "guard", tmp_path / "a.png", *flags) == 0
    assert json.loads(capsys.readouterr().out)[0]["score"] == pytest.approx(
        float(expected[0]), abs=1e-3
    )
