"""`robust_accuracy` beside pyautoattack, and attacks in a training loop beside torchattacks.

    PYTHONPATH=/tmp/peers python benchmarks/robust.py accuracy|training

The peers, model and images are those of attacks.py. For `accuracy` to say much, give `--checkpoint` the
weights of an adversarially trained ResNet-20.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import cifar10
import torchattacks
from pyautoattack.autoattack import AutoAttack
from torch import Tensor, nn

import advjury
from advjury import attacks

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
    cifar10.add_arguments(parser)
    parser.add_argument("--checkpoint", default=cifar10.CLASSIFIER["checkpoint"])
    parser.add_argument("--images", type=int, default=128)
    options = parser.parse_args()
    given = cifar10.model_and_images(options, options.images, checkpoint=options.checkpoint)
    (accuracy if options.what == "accuracy" else training)(*given)


if __name__ == "__main__":
    main()
