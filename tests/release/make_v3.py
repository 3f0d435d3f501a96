"""How `v3/` was made. It is kept as a record: never run it on that folder again.

python tests/release/make_v3.py FOLDER    # which holds experiment.yaml
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch

import advjury

V1 = Path(__file__).resolve().parent / "v1"


def faded(x):
    return 0.8 * x + 0.1


def make():
    shutil.copy(V1 / "bands.npz", ".")
    advjury.run("experiment.yaml", out="finished")
    create = timm.create_model
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(timm, "create_model", lambda name, pretrained, **k: create(name, **k)),
    ):
        advjury.run(
            "experiment.yaml",
            out=scratch,
            opinion={"architecture": "timm/test_vit.r160_in1k", "size": 16},
            detectors={"both": {"together": ["fusion", "opinion"]}},
            harmless={"faded": faded},
            suites=False,
        )
        shutil.copytree(Path(scratch, "guard"), "guards/opinion")
    for path in [Path("bands.npz"), *Path().glob("*/classifier/*.ckpt"), *Path().glob("*/.lock")]:
        path.unlink()
    probe, expected = torch.from_numpy(np.load(V1 / "probe.npy")), {}
    for folder in ("finished/guard", "guards/opinion"):
        guard = advjury.Guard.load(folder)
        expected[folder] = {"threshold": guard.threshold, "trade_off": guard.trade_off()}
        expected[folder]["score"] = guard(probe).score.tolist()
    Path("verdicts.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    make()
