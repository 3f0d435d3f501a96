"""Peak memory of `advjury attack` and `advjury evaluate` on N and on 10 N images, with a tiny model.

`evaluate` gets the attacked images four times: as a folder, and as .npy, .npz and .pt files.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SIDE = 64
MODEL = """
from torch import manual_seed, nn

def tiny():
    manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10))
"""


def write_inputs(folder: str, counts: tuple[int, ...]) -> None:
    import numpy as np
    import torch

    import advjury

    os.chdir(folder)
    Path("net.py").write_text(MODEL)
    for count in counts:
        x = torch.randint(256, (count, 3, SIDE, SIDE)) / 255
        attacked = (x + torch.randn_like(x).sign() * 8 / 255).clamp(0, 1)
        np.save(f"clean{count}.npy", x)
        np.save(f"attacked{count}.npy", attacked)
        np.savez(f"attacked{count}.npz", x_adv=attacked)
        torch.save({"x_adv": attacked}, f"attacked{count}.pt")
    settings = {"detectors": ["margin"], "fitting": False, "suites": False, "guard": {"images": 10}}
    advjury.run(settings, model="net.py:tiny", data=x[:600], out="run")


def peak_megabytes(folder: str, *arguments: str) -> float:
    command = [sys.executable, "-m", "advjury", *arguments, "--model=net.py:tiny", "--device=cpu"]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"advjury {arguments[0]} failed.")
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=400)
    images = parser.parse_args().images
    counts, peaks = (images, 10 * images), {"attack": [], "evaluate": []}
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak starts from its parent's size.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_inputs, (folder, counts))
        for count in counts:
            clean, out = f"clean{count}.npy", f"out{count}"
            sets = [out, *(f"attacked{count}{suffix}" for suffix in (".npy", ".npz", ".pt"))]
            for name, arguments in (
                ("attack", [clean, "--out", out, "--attack", "fgsm"]),
                ("evaluate", ["--clean", clean, "--attacked", *sets]),
            ):
                peaks[name].append(peak_megabytes(folder, name, "run/guard", *arguments))
    for name, (few, many) in peaks.items():
        print(f"{name}: {few:.0f} MB on {images:,} images, {many:.0f} MB on ten times as many")


if __name__ == "__main__":
    main()
