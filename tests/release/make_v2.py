"""How `v2/` was made. It is kept as a record: never run it on that folder again.

python tests/release/make_v2.py FOLDER    # which holds experiment.yaml, and v1's bands.npz and own.py
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import advjury
from advjury.lightning_modules import WitnessModule
from advjury.support.interrupts import Interrupted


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
    own = import_module("own")
    torch.manual_seed(0)
    torch.save(own.Net().state_dict(), scratch / "witness.pt")
    named = {"model": "own.Net", "checkpoint": str(scratch / "witness.pt"), "min_accuracy": 0}
    alone = {"fitting": False, "suites": False, "detectors": {"veto": {"members": "attack-free"}}}
    alone["detectors"] |= {"fusion": False}
    advjury.run("experiment.yaml", out=scratch / "run", witness=named, **alone)
    shutil.copytree(scratch / "run/guard", "guards/own-witness")
    probe, expected = torch.from_numpy(np.load(Path(__file__).parent / "v1/probe.npy")), {}
    for folder, members in (("finished/guard", {}), ("guards/own-witness", {"witness": own.Net})):
        guard = advjury.Guard.load(folder, members=members)
        verdict = guard(probe)
        expected[folder] = {"threshold": guard.threshold, "score": verdict.score.tolist()}
        for key in ("members", "objected"):
            expected[folder][key] = {name: v.tolist() for name, v in getattr(verdict, key).items()}
    Path("verdicts.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    sys.path.insert(0, ".")
    runs()
    with tempfile.TemporaryDirectory() as scratch:
        guards(Path(scratch))
