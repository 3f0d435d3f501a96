"""How `v1/` was made, with commit 5c3b39a. It is kept as a record: never run it on that folder again.

python tests/release/make_v1.py FOLDER    # which holds experiment.yaml and own.py
"""

import functools
import inspect
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import yaml

import advjury
from advjury import configs
from advjury.cli import _parser, main
from advjury.interrupts import Interrupted
from advjury.lightning_modules.base import Module

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ["", ".attacks", ".callbacks", ".datamodules", ".detectors", ".guard"]
PACKAGES += [".lightning_modules", ".networks"]
SHOWN = [
    "advjury.detectors.heads:Logistic",
    "advjury.errors:NotFittedError",
    "advjury.networks.candidates:CandidateNetwork",
    "advjury.tables:ScoreTable",
]
LAYERS = {"layers": ["stage1", "stage2"]}
CHEAP = {"margin": {}, "nss": {"head": "logistic"}, "fs": {"squeezers": ["depth"]}}
GUARDS = {
    "agree-all": {
        "agree-all": {},
        "margin": {},
        "nss": {},
        "fs": {"nlm_window": 3},
        "mahalanobis": LAYERS | {"step": 0.001},
        "kdbu": {"samples": 5},
        "lid": LAYERS | {"neighbours": 5},
        "jtla": LAYERS,
        "libre": {},
        "eps": {"steps": 2, "references": 5, "kernel_steps": 2},
    },
    "agree": {"agree": {}},
    "fusion": CHEAP | {"fusion": {"members": [*CHEAP], "width": 4, "epochs": 5}},
    "logistic": CHEAP | {"logistic": {"kind": "fusion", "members": [*CHEAP], "head": "logistic"}},
    **{name: CHEAP | {name: {}} for name in ("agree-trimmed", "mean-all", "max-all")},
}
ATTACKED = {
    "classifier": {"checkpoint": "modules/classifier.ckpt"},
    "attacks": {
        "groups": {"linf": {"attack": "fgsm", "eps": 0.25, "loss": ["ace", "kl", "fr", "gini"]}}
    },
}
MODULES = {
    "classifier": ("ClassifierModule", {"optimizer": "sgd", "momentum": 0.0, "lr": 0.1}, {}),
    "inpainter": ("InpainterModule", {"width": 2, "levels": 2}, {}),
    "eps": ("EPSModule", {"width": 2, "depth": 1, "steps": 2}, {}),
    "shallow": ("ShallowModule", {"width": 4}, ATTACKED),
    "libre": ("LiBReModule", {"candidates": 2, "block": "stage1", "shared_lr": 0.0}, ATTACKED),
    "dss": ("DSSModule", {"inpainter": "modules/inpainter.ckpt", "loops": 2}, ATTACKED),
}


def images():
    """Three classes, each with a brighter band in its own place."""
    labels = np.arange(200) % 3
    pixels = 20 + 16 * np.random.default_rng(0).integers(0, 4, (200, 12, 12, 3), dtype=np.uint8)
    pixels[np.arange(12) // 4 == labels[:, None]] += 70
    np.savez_compressed("bands.npz", images=pixels, labels=labels)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, torch.from_numpy(labels)


def runs():
    advjury.run("experiment.yaml", out="finished")
    start = Module.on_train_batch_start

    def stopping(self, batch, index):
        if type(self).__name__ == "ClassifierModule" and (self.current_epoch, index) == (8, 2):
            os.kill(os.getpid(), signal.SIGTERM)
        start(self, batch, index)

    Module.on_train_batch_start = stopping
    try:
        advjury.run("experiment.yaml", out="interrupted")
    except Interrupted:
        Module.on_train_batch_start = start
    # A finished stage never reads its checkpoints, so one stage's are enough.
    for path in [*Path("finished").rglob("*.ckpt"), *Path().glob("*/.lock")]:
        if path.parts[1] != "inpainter":
            path.unlink()


def guards(x, y, scratch):
    user_code, expected = import_module("own"), {}
    small = {
        "libre": {"epochs": 1, "candidates": 2, "block": "stage1"},
        "score_network": {"epochs": 1, "width": 2, "depth": 1, "steps": 2},
        "suites": [{"mead": {"groups": {"linf": {"attack": "fgsm", "eps": 0.25}}}}],
    }

    def keep(name, detectors, **sections):
        out, listed = scratch / name, [{key: value} for key, value in detectors.items()]
        sections = small | {"guard": {"detector": name.removeprefix("own-")}} | sections
        advjury.run("experiment.yaml", out=out, detectors=listed, **sections)
        shutil.copytree(out / "guard", f"guards/{name}")

    for name, detectors in GUARDS.items():
        keep(name, detectors)
    torch.manual_seed(0)
    net = user_code.Net()
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x[:60]), y[:60]).backward()
        optimizer.step()
    forest = {"detector": "sklearn.ensemble.IsolationForest", "init_args": {"n_estimators": 5}}
    members = {
        "rough": {"detector": "own.roughness", "direction": "higher"},
        "forest": forest | {"input": "logits", "direction": "lower"},
        "steps": user_code.Steps(),
        "eps": {"network": "own.Noise", "steps": 2, "references": 5, "kernel_steps": 2},
    }
    keep("own-mean-all", members | {"mean-all": {}}, model=net.eval())

    noise = torch.rand(4, *x.shape[1:], generator=torch.Generator().manual_seed(0))
    probe = torch.cat([x[:4], x[4:8].lerp(noise, 0.3)])
    for folder in [*sorted(Path("guards").iterdir()), Path("finished/guard")]:
        code = {}
        if folder.name.startswith("own"):
            passed = {
                "rough": user_code.roughness,
                "steps": user_code.Steps,
                "eps": user_code.Noise,
            }
            code = {"model": user_code.Net, "members": passed}
            code["members"]["forest"] = import_module("sklearn.ensemble").IsolationForest
        guard = advjury.Guard.load(folder, **code)
        verdict = guard(probe)
        expected[folder.as_posix()] = {
            "threshold": guard.threshold,
            **{key: getattr(verdict, key).tolist() for key in ("label", "score", "rejected")},
            "members": {name: scores.tolist() for name, scores in verdict.members.items()},
        }
    np.save("probe.npy", probe.numpy())
    Path("verdicts.json").write_text(json.dumps(expected) + "\n")


def modules(scratch):
    Path("modules").mkdir()
    data = yaml.safe_load(Path("experiment.yaml").read_text())["data"] | {"test": 6}
    for name, (kind, arguments, attacked) in MODULES.items():
        source = "AttackedDataModule" if attacked else "ImageDataModule"
        config = {
            "model": {"class_path": f"advjury.lightning_modules.{kind}", "init_args": arguments},
            "data": {
                "class_path": f"advjury.datamodules.{source}",
                "init_args": {"images": data, "batch_size": 10} | attacked,
            },
            "trainer": {"max_epochs": 12 if name == "classifier" else 1, "accelerator": "cpu"},
        }
        Path(f"modules/{name}.yaml").write_text(yaml.safe_dump(config))
        for command in ("fit", "predict"):
            main([command, "--config", f"modules/{name}.yaml", "--out", str(scratch / name)])
        shutil.copy(scratch / name / "fit/last.ckpt", f"modules/{name}.ckpt")
        shutil.copy(scratch / name / "predict/predictions.csv", f"modules/{name}.csv")


def parameters(function):
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        if not parameter.name.startswith("_") and parameter.name != "self":
            default = parameter.default
            plain = isinstance(default, int | float | str | None)
            text = "" if default is parameter.empty else repr(default) if plain else "..."
            listed.append(f"{parameter.name} {parameter.kind.name} {text}".strip())
    return listed


def names():
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    called = re.findall(r"(?:[.`]|def )(\w+)\(", pages)
    shown = {*called, *re.findall(r"(?:guard|problem|seen)\.(\w+)", pages), "__call__"} - {
        "__init__"
    }
    places = [
        f"advjury{package}:{name}"
        for package in PACKAGES
        for name in import_module(f"advjury{package}").__all__
    ]
    found = {}
    for place in [*places, *SHOWN]:
        module, name = place.split(":")
        value = getattr(import_module(module), name)
        found[place] = None
        if inspect.isfunction(value) or (inspect.isclass(value) and "Error" not in name):
            found[place] = None if "Warning" in name else parameters(value)
        owners = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("advjury")]
        for member in sorted({member for owner in owners for member in vars(owner)} & shown):
            attribute = getattr(value, member)
            if inspect.isfunction(attribute) or inspect.ismethod(attribute):
                found[f"{place}.{member}"] = parameters(attribute)
            elif isinstance(attribute, property | functools.cached_property):
                found[f"{place}.{member}"] = None
    commands = _parser()[1]
    flags = {name: list(parser._option_string_actions) for name, parser in commands.items()}
    for name in ("fit", "validate", "test", "predict"):
        flags[name] = ["--config", "--out", "--data-dir", "--logger", "--ckpt_path"]
        flags[name] += ["--checkpoint_seconds", "--model", "--data", "--trainer"]
    kinds = ("experiments", "modules", "overlays", "suites")
    bundled = {kind: list(configs.bundled(kind)) for kind in kinds}
    content = {"python": found, "flags": flags, "bundled": bundled}
    Path("names.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    sys.path.insert(0, "")
    torch.set_num_threads(1)
    x, y = images()
    runs()
    with tempfile.TemporaryDirectory() as scratch:
        guards(x, y, Path(scratch, "guards"))
        modules(Path(scratch, "modules"))
    names()
