"""Strength and speed of advjury's attacks beside torchattacks, foolbox, ART and pyautoattack.

    pip install --no-deps --target /tmp/peers -r benchmarks/attacks-requirements.txt
    PYTHONPATH=/tmp/peers python benchmarks/attacks.py speed

The model and images are those of `cifar10-cpu`. The rows that end in `-224` need `--photos`.
docs/results.md has the method, and attacks_rows.py each row's settings.
"""

import argparse
import copy
import csv
import fnmatch
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cifar10
import numpy as np
import timm
import torch
from attacks_rows import ROWS, Row, Runner
from torch import Tensor, nn
from torchvision import datasets, transforms

from advjury.attacks import norms
from advjury.networks.classifier import Normalize
from advjury.support.cuda import has_bfloat16_instructions

NORMALIZE = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def load(options: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    """The plain model, and those of the first 256 test images that it classifies correctly."""
    model, x, y = (part.to(options.device) for part in cifar10.model_and_images(options, 256))
    with torch.no_grad():
        correct = model(x).argmax(1) == y
    return model, x[correct], y[correct]


def load_photos(folder: Path, device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
    """Return an ImageNet ResNet-18, 64 photos from all over `folder`, and its predictions for them."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model = nn.Sequential(NORMALIZE, network).to(device).eval()
    steps = [transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor()]
    photos = datasets.ImageFolder(folder, transforms.Compose(steps))
    chosen = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))[:64]
    x = torch.stack([photos[index][0] for index in chosen]).to(device)
    with torch.no_grad():
        return model, x, model(x).argmax(1)


def measure(
    run: Runner, row: Row, model: nn.Module, x: Tensor, y: Tensor, clock: Callable[[], float]
) -> dict[str, Any]:
    """One run from a fresh copy of the plain model, which also judges the result."""
    torch.manual_seed(0)
    np.random.seed(0)
    fresh, images = copy.deepcopy(model), x.clone()
    start = clock()
    found = run(fresh, images, y).detach()
    if x.is_cuda:
        torch.cuda.synchronize()
    seconds = clock() - start
    with torch.no_grad():
        predicted = model(found).argmax(1)
    fooled = predicted == (y + 1) % 10 if row.targeted else predicted != y
    distance = norms.size(found - x, row.norm)
    if row.eps is not None:
        fooled &= distance <= row.eps * 1.001
    median = distance.where(fooled, torch.inf).median()
    return {
        "success": round(100 * fooled.float().mean().item(), 1),
        "median_distance": f"{median:.4g}" if row.eps is None else "",
        "seconds": round(seconds, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=["strength", "speed"])
    cifar10.add_arguments(parser)
    parser.add_argument("--photos", type=Path, help="a folder of ImageNet photos, by class")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rows", nargs="+", default=["*"], help=f"patterns for {', '.join(ROWS)}")
    parser.add_argument("--peers", nargs="+", help="only these libraries")
    parser.add_argument("--images", type=int, help="instead of each row's own number")
    parser.add_argument("--repeats", type=int, default=1, help="the fastest run counts")
    parser.add_argument("--cpu-time", action="store_true", help="instead of the wall clock")
    parser.add_argument("--out", type=Path, help="default: attacks-TABLE.csv beside this script")
    options = parser.parse_args()
    speed = options.table == "speed"
    counts = {
        name: row.timed if speed else row.images
        for name, row in ROWS.items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.rows)
        and (options.photos or not row.photos)
    }
    counts = {name: options.images or count for name, count in counts.items() if count}
    if not counts:
        parser.error(f"no row of the {options.table} table matches {options.rows}")

    out = options.out or Path(__file__).with_name(f"attacks-{options.table}.csv")
    table = list(csv.DictReader(out.read_text().splitlines())) if out.exists() else []
    model, x, y = cifar = load(options)
    photos = options.photos and load_photos(options.photos, options.device)
    clock = time.process_time if options.cpu_time else time.perf_counter
    device = torch.cuda.get_device_name(x.device) if x.is_cuda else platform.machine()
    device += " with bfloat16" if x.is_cpu and has_bfloat16_instructions() else ""
    timing = "CPU time" if options.cpu_time else "wall clock"
    machine = f"{device}; {torch.get_num_threads()} threads; {timing}; torch {torch.__version__}"
    warm_up = ROWS["pgd-linf"]
    for run in (warm_up.ours, *warm_up.peers.values()):  # imports and kernels load on first use
        measure(run, warm_up, model, x[:4], y[:4], clock)

    for name, count in counts.items():
        row, lines = ROWS[name], []
        model, x, y = photos if row.photos else cifar
        libraries = {"advjury": row.ours, **row.peers}
        libraries = {
            n: run
            for n, run in libraries.items()
            if n in ("advjury", *(options.peers or row.peers))
        }
        # In turn, so that a machine whose speed drifts favours nobody.
        rounds = [
            [measure(run, row, model, x[:count], y[:count], clock) for run in libraries.values()]
            for _ in range(options.repeats)
        ]
        for library, *runs in zip(libraries, *rounds, strict=True):
            line = {"row": name, "eps": f"{row.eps:.4g}" if row.eps else "", "library": library}
            line |= {"images": len(x[:count]), **min(runs, key=lambda one: one["seconds"])}
            lines.append(line)
            print(*line.values(), sep="\t", flush=True)
        ours = lines[0]["seconds"]
        for line in lines:
            if speed:
                line |= {"times_ours": round(line["seconds"] / ours, 2), "machine": machine}
            else:
                del line["seconds"]
        # Rows that were not selected keep their earlier lines.
        table = [line for line in table if line["row"] != name] + lines
        table.sort(key=lambda line: list(ROWS).index(line["row"]))
        with out.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(lines[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(table)


if __name__ == "__main__":
    main()
