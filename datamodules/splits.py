"""Splitting a data set by source image, before any attack."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from advjury.datamodules.sources import Images, read_source
from advjury.errors import require, unknown

SPLITS = ("train", "fit", "calibration", "reference", "test")


@dataclass(frozen=True)
class Data:
    """A data set and its disjoint splits.

    `train` is what the classifier learns from. The other splits come from images that it has not
    seen. Their sizes are counts or, below 1, shares of those unseen images.

    Args:
        source: `sample`, `mnist`, `cifar10`, `cifar100`, `svhn` or an `.npz` file.
        train_source: An `.npz` file of training images. `source` then holds only unseen ones.
        data_dir: Where data sets and files are looked for, and downloaded to.
        held_out: How much of a source with no training images of its own is kept unseen.
        fit: For fitting detectors' heads.
        calibration: For calibration and validation.
        reference: Clean images that some detectors compare with.
        test: For results only; by default all that is left.
        shuffle: Turn off only if the file's order is already random.
        seed: Of that shuffle.
    """

    source: str = "sample"
    train_source: str | None = None
    data_dir: str = "data"
    held_out: float = 0.4
    fit: float = 0.3
    calibration: float = 0.1
    reference: float = 0.1
    test: float | None = None
    shuffle: bool = True
    seed: int = 0

    def __getitem__(self, split: str) -> Images:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        images = self._splits[split]
        require(len(images), f"The `{split}` split is needed but has no images. Give it some.")
        return images

    @property
    def shape(self) -> tuple[int, ...]:
        """(C, H, W)."""
        return tuple(self._splits["test"].pixels.shape[1:])

    @cached_property
    def classes(self) -> int:
        """One more than the largest label."""
        return int(torch.cat([images.labels for images in self._splits.values()]).max()) + 1

    @cached_property
    def _splits(self) -> dict[str, Images]:
        folder = Path(self.data_dir).expanduser()
        train, unseen = read_source(self.source, folder)
        unseen = self._ordered(unseen)
        if self.train_source is not None:
            require(self.train_source != self.source, "train_source must differ from source.")
            official, other = read_source(self.train_source, folder)
            train = other if official is None else official
        if train is None:
            count = _count("held_out", self.held_out, len(unseen))
            require(
                count <= len(unseen), f"held_out is {count}, but there are {len(unseen)} images."
            )
            train, unseen = unseen[count:], unseen[:count]
        else:
            train = self._ordered(train)
        shapes = [list(images.pixels.shape[1:]) for images in (train, unseen)]
        require(
            shapes[0] == shapes[1],
            f"The training images are {shapes[0]} and the others {shapes[1]}. Make them alike.",
        )

        sizes = {name: _count(name, getattr(self, name), len(unseen)) for name in SPLITS[1:-1]}
        left = len(unseen) - sum(sizes.values())
        test = max(left, 1) if self.test is None else _count("test", self.test, len(unseen))
        asked = ", ".join(f"{name} {size}" for name, size in (sizes | {"test": test}).items())
        require(
            test <= left,
            f"The splits ({asked}) need more than the {len(unseen)} images that the classifier has "
            "not seen. Make them smaller.",
        )
        # The test split is read from the far end, so that resizing the others never changes it.
        splits = {"train": train, "test": unseen[len(unseen) - 1 - torch.arange(test)]}
        for name, size in sizes.items():
            splits[name], unseen = unseen[:size], unseen[size:]
        return splits

    def _ordered(self, images: Images) -> Images:
        if not self.shuffle:
            return images
        return images[
            torch.randperm(len(images), generator=torch.Generator().manual_seed(self.seed))
        ]


def _count(name: str, size: float, total: int) -> int:
    valid = size >= 0 and (size < 1 or size % 1 == 0)
    require(valid, f"{name} must be a number of images or a share below 1, not {size}.")
    return round(size * total) if size < 1 else int(size)
