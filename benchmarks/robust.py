"""`robust_accuracy` beside pyautoattack, and attacks in a training loop beside torchattacks.

    PYTHONPATH=/tmp/peers python benchmarks/robust.py accuracy|training DIR

DIR and the peers are those of attacks.py. `accuracy` also needs `resnet20-robust-4.pt` there.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torchattacks
from pyautoattack.autoattack import AutoAttack
from torch import Tensor, nn

import advjury
from advjury import attacks
from advjury.networks import build_network
from advjury.networks.classifier import Normalize
from advjury.networks.loading.weights import load_weights
from advjury.support.storage import read_checkpoint

EPS = 4 / 255


def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> None:
    start = time.perf_counter()
    ours = advjury.robust_accuracy(model, (x, y), attacks.AutoAttack(eps=EPS))
    middle = time.perf_counter()
    print(f"advjury: {ours}, in {middle - start:.0f} s", flush=True)
    found = AutoAttack(model, eps=EPS, seed=0, device=x.device).run_standard_evaluation(x, y)
    predicted = model(found[0] if isinstance(found, tuple) else found).argmax(1)
    print(
        f"pyautoattack: {(predicted == y).float().mean():.4f}, in {time.perf_counter() - middle:.0f} s"
    )


def training(model: nn.Module, x: Tensor, y: Tensor) -> None:
    live = advjury.Classifier(model.train(), live=True)
    pairs = (
        (attacks.FGSM(eps=EPS), torchattacks.FGSM(model, EPS)),
        (attacks.PGD(eps=EPS), torchattacks.PGD(model, EPS, EPS / 4)),
    )
    for ours, theirs in pairs:
        runs: dict[str, Callable[[], Tensor]] = {
            "torchattacks": lambda theirs=theirs: theirs(x, y),
            "bare": lambda ours=ours: ours(model, x, y),
            "live": lambda ours=ours: ours(live, x, y),
        }
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(max(5, round(40 / ours.passes))):  # in turn, so that all meet the same noise
            for name, run in runs.items():
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
        ratios = {
            name: median(durations) / median(times["torchattacks"])
            for name, durations in times.items()
        }
        print(f"{ours.family} on {len(x)}: bare {ratios['bare']:.2f}×, live {ratios['live']:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=("accuracy", "training"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=128)
    options = parser.parse_args()
    network, weights = (
        build_network("resnet20", (3, 32, 32), 10),
        options.folder / "resnet20-robust-4.pt",
    )
    load_weights(network, read_checkpoint(weights), weights)
    model = nn.Sequential(Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), network).eval()
    with np.load(options.folder / "test.npz") as data:
        x, y = (torch.from_numpy(data[key][: options.images]) for key in ("images", "labels"))
    (accuracy if options.what == "accuracy" else training)(
        model, x.permute(0, 3, 1, 2).contiguous() / 255, y.long()
    )


if __name__ == "__main__":
    main()
