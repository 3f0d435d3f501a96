"""Images a second from a folder, beside torchvision's ImageFolder with the same workers.

python benchmarks/loading.py FOLDER     # which holds a folder for each class
"""

import argparse
import time
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from advjury.datamodules import ImageDataModule

SIDE, BATCH = 224, 32


def rate(loader: Iterable[Any]) -> float:
    start = time.perf_counter()
    return sum(len(y) for _, y in loader) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    steps = [transforms.Resize(256), transforms.CenterCrop(SIDE), transforms.ToTensor()]
    theirs = datasets.ImageFolder(options.folder, transforms.Compose(steps))
    images = {"source": options.folder, "size": SIDE, "crop": SIDE / 256, "held_out": 10}
    for workers in options.workers:
        ours = ImageDataModule(images, BATCH, num_workers=workers).train_dataloader()
        peer = DataLoader(theirs, BATCH, shuffle=True, num_workers=workers)
        rates = [
            max(repeats)
            for repeats in zip(*((rate(ours), rate(peer)) for _ in range(3)), strict=True)
        ]
        print(
            f"{workers} workers: {rates[0]:.0f} against {rates[1]:.0f}, {rates[0] / rates[1]:.2f}×"
        )


if __name__ == "__main__":
    main()
