"""Checks on the data as a whole, made once before a run."""

import math
import warnings
from collections.abc import Collection, Hashable, Mapping

import torch
from torch import Tensor

from advjury.data.load_data import SPLITS, Splits
from advjury.data.load_model import ModelConfig
from advjury.data.stores import Images, predict
from advjury.errors import DataWarning, require
from advjury.networks import Classifier

_COMPARED_VALUES, _COMPARED_FILES, _DECODED_FILES = 10**8, 50_000, 5000  # of each split
_CHECKED_IMAGES, _CHECKED_AT_ONCE = 256, 32
_SURE = 0.7  # the share of a class that has to go to one other


def check_overlap(splits: Splits, used: Collection[str]) -> None:
    """Warn of images that are in two of the `used` splits."""
    seen: dict[str, set[Hashable]] = {}
    for split in (
        name for name in SPLITS if name in used and not (name == "fit" and splits.pooled)
    ):
        marks = _marks(splits[split])
        for other, known in seen.items():
            if count := sum(not hashes.isdisjoint(known) for hashes in marks):
                message = (
                    f"{count} of the {len(marks)} `{split}` images are the same images as in `{other}`. "
                    "That inflates detectors' figures. Remove the duplicates, or check `train_source`."
                )
                warnings.warn(message, DataWarning, stacklevel=2)
        seen[split] = set[Hashable]().union(*marks)


def _marks(images: Images) -> list[set[Hashable]]:
    """Return hashes of the first images' pixels and, as that costs far less, of their files."""
    most = max(1, _COMPARED_VALUES // math.prod(images.preprocessing.shape))
    most = most if images.store.in_memory else min(most, _DECODED_FILES)
    marks: list[set[Hashable]] = [
        {file} for file in images.store.contents(images.ids[:_COMPARED_FILES])
    ]
    marks += [set() for _ in range(len(marks), min(most, len(images)))]
    for rows in torch.arange(min(most, len(images)), device="cpu").split(64):
        pixels = images[rows].pixels
        levels = pixels if pixels.dtype == torch.uint8 else (pixels * 255).round().byte()
        for row, image in zip(rows.tolist(), levels.numpy(), strict=True):
            marks[row].add(hash(image.tobytes()))
    return marks


def check_accuracy(config: ModelConfig, classifier: Classifier, splits: Splits) -> float:
    """Return the accuracy on some calibration images, or NaN without labels. Refuse a low one."""
    images = splits["calibration"][:_CHECKED_IMAGES]
    if images.store.known_labels is None:
        return math.nan
    batches = images.batches(_CHECKED_AT_ONCE)
    predicted = torch.cat([predict(classifier, batch.images) for batch in batches])
    accuracy = (predicted == images.labels).double().mean().item()
    least, cause, remedy = config.min_accuracy, "below min_accuracy", "Train it for longer"
    if config.given:
        remedy = "Check the normalisation (`mean`, `std`) and class order (`data.class_names`)"
    if least is None:
        if config.given:
            check_order(images.labels, predicted, splits.sources.folder_names)
        # What the same predictions would score if dealt at random: unequal classes raise it.
        dealt = (predicted[:, None] == images.labels).double().mean().item()
        chance = max(1 / splits.classes, dealt if len(images.labels.unique()) > 1 else 0)
        least, cause = chance + 0.15 * (1 - chance), "near chance"
    require(
        accuracy >= least,
        f"The classifier gets {accuracy:.1%} of {len(images)} clean images right, which is "
        f"{cause}. {remedy}, or set `classifier.min_accuracy: 0` to go on.",
    )
    return accuracy


def check_order(labels: Tensor, predicted: Tensor, names: Mapping[int, str]) -> None:
    """Refuse labels [N] of which whole classes have another number than the classifier gives them.

    A weak classifier confuses two classes. It does not leave a number free for another class.
    """
    usual = {}
    for label in labels.unique().tolist():
        said = predicted[labels == label]
        if (said == (commonest := int(said.mode().values))).sum() >= max(4, _SURE * len(said)):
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
