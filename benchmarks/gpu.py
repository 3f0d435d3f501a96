"""Speed on a GPU: PGD beside torchattacks, training, and the projected time of `mead`.

    pip install --no-deps torchattacks==3.5.1
    python benchmarks/gpu.py

Weights and images are random, so it needs no files. docs/reference/gpu.md describes the GPU path.

For PGD it prints the input gradients a second in whole calls of 20 steps, with torchattacks at its
defaults. For training it prints the images a second in a ResNet-18's third epoch. The time of
`mead` on 10,000 images is projected from one batch of each kind of group.
"""

import argparse
import copy
import logging
import time
import warnings
from collections.abc import Callable
from functools import partial

import timm
import torch
import torchattacks
import torchvision
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from advjury import Classifier
from advjury.attacks import PGD, Group, load_suite
from advjury.datamodules import ImageDataModule
from advjury.experiment.config.detectors import Roster
from advjury.lightning_modules import ClassifierModule
from advjury.networks import Inpainter, build_network
from advjury.support.batches import ImageBatch
from advjury.support.cuda import arithmetic

STEPS, MEAD_IMAGES = 20, 10_000
SMALL = (3, 32, 32)
COLUMNS = {  # the network, the images' side, and the batches
    "ResNet-18": (partial(build_network, "resnet18", SMALL, 10), 32, (2000, 100)),
    "ResNet-20": (partial(build_network, "resnet20", SMALL, 10), 32, (2000, 100)),
    "ResNet-50": (torchvision.models.resnet50, 224, (128,)),
    "ViT-B/16": (partial(timm.create_model, "vit_base_patch16_224"), 224, (128,)),
}
ROWS = {
    "float32": {"precision": "float32"},
    "tf32": {"precision": "tf32"},
    "float16, the default": {"precision": "float16"},
    "float16, compiled": {"precision": "float16", "compile": True},
}


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def rate(attack: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> float:
    """Gradients a second in whole calls: the best after a warm-up, of one to five."""
    attack(x, y)
    times = [seconds(partial(attack, x, y), x.device)]
    while sum(times) < 1 and len(times) < 5:
        times.append(seconds(partial(attack, x, y), x.device))
    return STEPS * len(x) / min(times)


@torch.no_grad()
def labelled(model: nn.Module, count: int, side: int, device: torch.device) -> ImageBatch:
    x = torch.rand(count, 3, side, side, device=device)
    return ImageBatch(torch.arange(count, device=device), model(x).argmax(1), x)


def pgd_table(names: list[str], device: torch.device, most: int) -> None:
    print(f"\nInput gradients a second, L∞ PGD with {STEPS} steps; times torchattacks")
    print(f"| Network, batch | torchattacks | {' | '.join(ROWS)} |\n{'|---' * (2 + len(ROWS))}|")
    for name in names:
        make, side, sizes = COLUMNS[name]
        model = make().to(device).eval()
        for size in sizes:
            batch = labelled(model, min(size, most), side, device)
            peer = torchattacks.PGD(copy.deepcopy(model), steps=STEPS)
            cells = [f"{(theirs := rate(peer, batch.images, batch.labels)):,.0f}"]
            for options in ROWS.values():
                if options.get("compile") and name == "ResNet-20":  # to stay within five minutes
                    cells.append("–")
                    continue
                attack = partial(PGD(steps=STEPS), Classifier(model, **options))
                ours = rate(attack, batch.images, batch.labels)
                cells.append(f"{ours:,.0f}; {ours / theirs:.1f}×")
            print(f"| {name}, {len(batch)} | {' | '.join(cells)} |", flush=True)


def training(device: torch.device, size: int) -> tuple[ClassifierModule, ImageBatch]:
    """Print the rate of the last of three epochs, and return the module and some unseen images."""
    ends: list[float] = []

    class Clock(Callback):
        def on_train_epoch_end(self, *given: object) -> None:
            seconds(lambda: None, device)  # which waits for the GPU
            ends.append(time.perf_counter())

    # Each class has a pattern of its own, so that the boundaries are those of a trained network.
    labels = torch.arange(size * 50) % 10
    patterns = nn.functional.interpolate(torch.rand(10, 3, 8, 8), 32)[labels]
    pixels = (255 * torch.rand(len(labels), *SMALL).lerp(patterns, 0.1)).byte()
    data = ImageDataModule({"source": (pixels, labels), "held_out": 0.2}, batch_size=size)
    module = ClassifierModule("resnet18", shift=4, flip=True, optimizer="sgd", lr=0.05)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    quiet |= {"enable_checkpointing": False, "limit_val_batches": 0, "callbacks": Clock()}
    trainer = Trainer(
        accelerator=device.type, devices=1, max_epochs=3, precision="bf16-mixed", **quiet
    )
    with arithmetic(device, tf32=None):  # as in a run
        trainer.fit(module, data)
    speed = len(data.selection("train")) / (ends[2] - ends[1])
    print(f"\nTraining ResNet-18, bf16, batch {size}: {speed:,.0f} images a second")
    return module, data.selection("test").batch(slice(size)).to(device)


def mead(module: ClassifierModule, batch: ImageBatch, suite: str) -> None:
    """Time one batch of each kind of group twice. What the first took longer is paid once."""
    device, groups = batch.images.device, load_suite(suite).groups
    classifier = module.frozen().to(device)
    classifier.planned_passes = MEAD_IMAGES * sum(a.passes for g in groups for a in g.arms.values())
    jury = Roster(["fusion"]).assemble({"inpainter": Inpainter(3)}).to(device)
    for member in jury.members.values():
        if member.reference_split:
            member.fit_reference(classifier, batch.images, batch.labels % 2)

    @torch.no_grad()
    def both(group: Group) -> tuple[float, float]:
        found = []
        attacks = seconds(lambda: found.append(group.attack(classifier, batch)), device)
        versions = batch.images[:, None], found[0].variants
        return attacks, seconds(partial(jury.features, classifier, *versions), device)

    timed, once, attacks, detectors = {}, 0.0, 0.0, 0.0
    for group in groups:
        kind = tuple((arm.family, arm.ball[0], arm.effort) for arm in group.arms.values())
        if kind not in timed:
            first, timed[kind] = both(group), both(group)
            once += max(0, sum(first) - sum(timed[kind]))
            print(f"  {group.name}: {timed[kind][0]:.2f} s, and {timed[kind][1]:.2f} s for fusion")
        attacks += timed[kind][0] * MEAD_IMAGES / len(batch)
        detectors += timed[kind][1] * MEAD_IMAGES / len(batch)
    print(
        f"{suite} with fusion, ResNet-18, {MEAD_IMAGES:,} images: "
        f"{(attacks + detectors + once) / 60:.1f} min projected (attacks {attacks / 60:.1f}, "
        f"detectors {detectors / 60:.1f}, compiling and recording {once / 60:.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--networks", nargs="*", choices=list(COLUMNS), default=list(COLUMNS))
    parser.add_argument("--batch", type=int, default=2000, help="the largest; lower it on a CPU")
    parser.add_argument("--suite", default="mead")
    options = parser.parse_args()
    device, start = options.device, time.perf_counter()
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA GPU was found. To try it out, pass --device cpu --batch 4")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    torch.manual_seed(0)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}")
    pgd_table(options.networks, device, options.batch)
    mead(*training(device, min(500, options.batch)), options.suite)
    print(f"\nThis took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
