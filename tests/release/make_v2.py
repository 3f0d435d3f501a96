"""How `v2/` was made. It is kept as a record: never run it on that folder again.

python tests/release/make_v2.py FOLDER    # which holds experiment.yaml, and v1's bands.npz and own.py
python tests/release/make_v2.py FOLDER --later    # `v2/later/`, with commit 2647b2e

For the second, FOLDER holds its experiments, mine.py, v2's finished/, and v1's bands.npz, probe.npy and
modules/.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from PIL import Image

import advjury
from advjury.callbacks.writers import TableCollector
from advjury.cli import main
from advjury.distributed.signals import Interrupted
from advjury.lightning_modules import WitnessModule


def runs():
    advjury.run("experiment.yaml", out="finished")
    start = WitnessModule.on_train_batch_start

    def stopping(self, batch, index):
        if (self.current_epoch, index) == (1, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        start(self, batch, index)

    with mock.patch.object(WitnessModule, "on_train_batch_start", stopping), suppress(Interrupted):
        advjury.run("experiment.yaml", out="interrupted")
    # A finished stage never reads its checkpoints.
    for path in [
        *Path().glob("*/classifier/*.ckpt"),
        *Path().glob("*/*/previous.ckpt"),
        *Path().glob("*/.lock"),
    ]:
        path.unlink(missing_ok=True)


def guards(scratch):
    user_code = import_module("own")
    torch.manual_seed(0)
    torch.save(user_code.Net().state_dict(), scratch / "witness.pt")
    named = {"model": "own.Net", "checkpoint": str(scratch / "witness.pt"), "min_accuracy": 0}
    alone = {"fitting": False, "suites": False, "detectors": {"veto": {"members": "attack-free"}}}
    alone["detectors"] |= {"fusion": False}
    advjury.run("experiment.yaml", out=scratch / "run", witness=named, **alone)
    shutil.copytree(scratch / "run/guard", "guards/own-witness")
    probe, expected = torch.from_numpy(np.load(Path(__file__).parent / "v1/probe.npy")), {}
    for folder, members in (
        ("finished/guard", {}),
        ("guards/own-witness", {"witness": user_code.Net}),
    ):
        guard = advjury.Guard.load(folder, members=members)
        verdict = guard(probe)
        expected[folder] = {"threshold": guard.threshold, "score": verdict.score.tolist()}
        for key in ("members", "objected"):
            expected[folder][key] = {name: v.tolist() for name, v in getattr(verdict, key).items()}
    Path("verdicts.json").write_text(json.dumps(expected) + "\n")


def fits():
    """What `fit` and `predict` leave of each module."""
    configs = {
        path.stem: yaml.safe_load(path.read_text()) for path in Path().glob("modules/*.yaml")
    }
    configs["classifier"]["model"]["init_args"]["attack"] = {"attack": "fgsm", "eps": 0.02}
    tuned = {"classifier": {"checkpoint": "modules/classifier.ckpt"}, "momentum": 0.0, "shift": 0}
    witness = {"class_path": "advjury.lightning_modules.WitnessModule", "init_args": tuned}
    configs["witness"] = configs["inpainter"] | {"model": witness}
    for name, config in configs.items():
        (folder := Path("fits", name)).mkdir(parents=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        for command in ("fit", "predict"):
            main([command, "--config", str(folder / "config.yaml"), "--out", str(folder)])


def later_runs():
    advjury.run("hardened.yaml", out="hardened")
    advjury.run("repeats.yaml", out="repeats")
    advjury.run("robust.yaml", out="robust", seed=1)  # which the next run moves to superseded/
    advjury.run("robust.yaml", out="robust", logger="wandb")
    end = TableCollector.on_test_batch_end

    def stopping(self, trainer, module, outputs, batch, index, *rest):
        end(self, trainer, module, outputs, batch, index, *rest)
        if index == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(TableCollector, "on_test_batch_end", stopping), suppress(Interrupted):
        advjury.run("robust.yaml", out="halted")


def published_guard(scratch):
    """Around a Hugging Face ViT with named classes, more than 100 of them, and its own crop."""
    transformers, bands = import_module("transformers"), np.load("bands.npz")
    names = dict(enumerate(["owl", "tabby, tabby cat", "bée", *(f"kind {n}" for n in range(99))]))
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "image_size": 12, "patch_size": 4}
    config = transformers.ViTConfig(id2label=names, initializer_range=0.5, **sizes)
    torch.manual_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    steps = {"size": 16, "crop_size": 12, "resample": 3}
    transformers.DeiTImageProcessor(image_mean=[0.4] * 3, **steps).save_pretrained("vit")
    for index, (pixels, label) in enumerate(zip(bands["images"], bands["labels"], strict=True)):
        (folder := Path("photos", ["owl", "tabby_cat", "bée"][label])).mkdir(0o755, True, True)
        Image.fromarray(pixels).resize((20, 16)).save(folder / f"{index}.png")
    settings = yaml.safe_load(Path("hardened.yaml").read_text())
    settings["data"]["source"] = "photos"
    settings |= {
        "classifier": {"architecture": "hf:vit", "min_accuracy": 0},
        "shallow": {"epochs": 1, "width": 4, "attack": {"eps": 0.2}, "harden": {"steps": 2}},
        "detectors": ["shallow-ace", "mahalanobis", "fs", "mean-all"],
        "guard": {"images": 5, "detector": "mean-all"},
        "suites": False,
    }
    advjury.run(settings, out=scratch / "published")
    shutil.copytree(scratch / "published/guard", "guards/published")
    for folder in ("vit", "photos"):
        shutil.rmtree(folder)


def later_guards(scratch):
    published_guard(scratch)
    mine, bands = import_module("mine"), np.load("bands.npz")
    x = torch.from_numpy(bands["images"]).permute(0, 3, 1, 2) / 255
    torch.manual_seed(0)
    optimizer = torch.optim.Adam((net := mine.Net(3)).parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), torch.from_numpy(bands["labels"])).backward()
        optimizer.step()
    torch.save(net.state_dict(), "net.pt")
    advjury.run("own.yaml", out="own")

    veto = advjury.Guard.load("finished", false_alarm_rate=0.1)
    veto.calibrate(0.9 * x[:80])
    veto.preprocessing = replace(
        veto.preprocessing, resize="border", crop=0.9, fill=[0.5, 0.4, 0.3]
    )
    veto.save("guards/recalibrated")

    Image.fromarray(bands["images"][0]).resize((31, 22)).save("photo.png")
    members = {"nearest": mine.Nearest, "residual": mine.Residual, "length": mine.length}
    probe, expected = torch.from_numpy(np.load("probe.npy")), {}
    for folder in ("guards/published", "guards/recalibrated", "hardened/guard", "own/guard"):
        code = {"model": mine.Net, "members": members} if folder == "own/guard" else {}
        guard = advjury.Guard.load(folder, **code)
        verdict = guard(probe)
        expected[folder] = {
            "threshold": guard.threshold,
            "class_names": list(guard.class_names.items())[:3],
            "photo": (255 * guard.preprocessing.read("photo.png")).round().int().flatten().tolist(),
            **{key: getattr(verdict, key).tolist() for key in ("label", "score", "rejected")},
            "members": {name: scores.tolist() for name, scores in verdict.members.items()},
        }
    Path("verdicts.json").write_text(json.dumps(expected) + "\n")


def later(scratch):
    fits()
    later_runs()
    later_guards(scratch)
    # Nothing reads these again, and pages are large.
    for pattern in ("previous.ckpt", ".lock", "report.html", "restorations.png"):
        for path in [*Path().rglob(pattern)]:
            path.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    sys.path.insert(0, ".")
    with tempfile.TemporaryDirectory() as scratch:
        if "--later" in sys.argv:
            later(Path(scratch))
        else:
            runs()
            guards(Path(scratch))
