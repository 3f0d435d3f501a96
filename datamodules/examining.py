"""Checks on the data as a whole, made once before a run."""

import math
import warnings
from collections.abc import Collection, Hashable, Mapping

import torch
from torch import Tensor

from advjury.datamodules.splits import SPLITS, Data
from advjury.datamodules.stores import Images
from advjury.errors import DataWarning, require

_COMPARED_VALUES, _COMPARED_FILES, _DECODED_FILES = 10**8, 50_000, 5000  # of each split
_SURE = 0.7  # the share of a class that has to go to one other


def check_overlap(data: Data, used: Collection[str]) -> None:
    """Warn of images that are in two of the `used` splits."""
    seen: dict[str, set[Hashable]] = {}
    for split in (name for name in SPLITS if name in used):
        marks = _marks(data[split])
        for other, known in seen.items():
            if count := sum(not own.isdisjoint(known) for own in marks):
                message = (
                    f"{count} of the {len(marks)} `{split}` images are the same images as in `{other}`. "
                    "That inflates detectors' figures. Remove the duplicates, or check `train_source`."
                )
                warnings.warn(message, DataWarning, stacklevel=2)
        seen[split] = set[Hashable]().union(*marks)


def _marks(images: Images) -> list[set[Hashable]]:
    """For the first images: hashes of their pixels and, as that costs far less, of their files."""
    most = max(1, _COMPARED_VALUES // math.prod(images.preprocessing.shape))
    most = most if images.store.in_memory else min(most, _DECODED_FILES)
    marks: list[set[Hashable]] = [
        {own} for own in images.store.contents(images.ids[:_COMPARED_FILES])
    ]
    marks += [set() for _ in range(len(marks), min(most, len(images)))]
    for rows in torch.arange(min(most, len(images)), device="cpu").split(64):
        pixels = images[rows].pixels
        levels = pixels if pixels.dtype == torch.uint8 else (pixels * 255).round().byte()
        for row, image in zip(rows.tolist(), levels.numpy(), strict=True):
            marks[row].add(hash(image.tobytes()))
    return marks


def check_order(labels: Tensor, predicted: Tensor, names: Mapping[int, str]) -> None:
    """Refuse labels [N] of which whole classes have another number than the classifier gives them.

    A weak classifier confuses two classes. It does not leave a number free for another class.
    """
    usual = {}
    for label in labels.unique().tolist():
        own = predicted[labels == label]
        if (own == (commonest := int(own.mode().values))).sum() >= max(4, _SURE * len(own)):
            usual[label] = commonest
    moved = [
        f"for {label}{f' ({names[label]})' if label in names else ''} it says {other}"
        for label, other in usual.items()
        if other != label and usual.get(other, other if other in labels else None) != other
    ]
    require(
        len(moved) < 2,
        f"The labels are not in the classifier's order: {'; '.join(moved[:3])}. Set "
        "`data.class_names` or renumber them, or set `classifier.min_accuracy: 0` to go on.",
    )
