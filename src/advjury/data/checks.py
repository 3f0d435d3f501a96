"""Checks on the data as a whole, made once before a run."""

import math
import statistics
from collections.abc import Mapping

import torch
from torch import Tensor

from advjury.data.load_data import Splits
from advjury.data.load_model import ModelConfig
from advjury.data.stores import Images, predict
from advjury.errors import LabelError
from advjury.networks import Classifier

_CHECKED_IMAGES, _CHECKED_AT_ONCE = 256, 32
_SURE = 0.7  # the share of a class that has to go to one other
_OF_A_CLASS, _OF_LAST_CLASSES = 16, 64
_CONVINCING = 10  # more images with one wrong offset than without
_REMEDY = (
    "List all the classifier's classes in `data.class_names`, or renumber the labels. To skip "
    "this check, set `classifier.min_accuracy: 0`."
)


def check_accuracy(config: ModelConfig, classifier: Classifier, splits: Splits) -> float:
    """Return the accuracy on some calibration images, or NaN without labels. Refuse a low one."""
    images = splits["calibration"][:_CHECKED_IMAGES]
    if images.store.known_labels is None:
        return math.nan
    predicted = _predicted(classifier, images)
    accuracy = (predicted == images.labels).double().mean().item()
    least, cause, remedy = (
        config.min_accuracy,
        "below min_accuracy",
        "Train it for longer (`classifier.epochs`)",
    )
    if config.given:
        remedy = "Check the normalisation (`mean`, `std`) and class order (`data.class_names`)"
    if config.given and least != 0:
        check_order(images.labels, predicted, splits.sources.folder_names)
        check_last_classes(classifier, splits)
    if least is None:
        # What the same predictions would score if dealt at random: unequal classes raise it.
        dealt = (predicted[:, None] == images.labels).double().mean().item()
        chance = max(1 / splits.classes, dealt if len(images.labels.unique()) > 1 else 0)
        least, cause = chance + 0.15 * (1 - chance), "near chance"
    if accuracy < least:
        raise LabelError(
            f"The classifier gets {accuracy:.1%} of {len(images)} clean images right, which is "
            f"{cause}",
            f"{remedy}, or set `classifier.min_accuracy: 0` to go on.",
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
        f"for {label}{f' ({names[label]})' if label in names else ''} it predicts {other}"
        for label, other in usual.items()
        if other != label and usual.get(other, other if other in labels else None) != other
    ]
    if len(moved) >= 2:
        raise _shifted("; ".join(moved[:3]))
    _check_offsets(labels, predicted)


def _check_offsets(labels: Tensor, predicted: Tensor) -> None:
    """Refuse a stretch of classes that are all off by one number, however few images each has."""
    offsets, classes = predicted - labels, labels.unique().tolist()
    for offset in (n for n in offsets.unique().tolist() if n):
        # A right prediction speaks against a shift more than any other does.
        votes = torch.where(offsets == offset, 1, torch.where(offsets == 0, -3, -1))
        if (votes > 0).sum() < _CONVINCING:
            continue
        total, stretch = 0, list[int]()
        for label in classes:
            vote = int(votes[labels == label].sum())
            total, stretch = max(0, total + vote), [*stretch, label] if vote > 0 else stretch
            stretch = stretch if total else []
            if total >= _CONVINCING and len(stretch) >= 5:
                raise _shifted(f"from label {stretch[0]} on, its predictions are off by {offset:+}")


def check_last_classes(classifier: Classifier, splits: Splits) -> None:
    """Refuse labels that are numbered without gaps though classes are missing in between.

    That always shifts the last class, to a number that no label has. So its images are looked at.
    """
    selections = dict.fromkeys(images for name, images in splits.images.items() if name != "test")
    parts = [
        images for images in selections if len(images) and images.store.known_labels is not None
    ]
    known = [store.known_labels for store in splits.sources.stores]
    if not parts:
        return
    present = torch.cat([labels for labels in known if labels is not None]).unique()
    last = int(present.max())
    if splits.sources.named or last + 1 == splits.classes or (present >= 0).sum() <= last:
        return
    offsets: list[int] = []
    for label in range(last, max(-1, last - _OF_LAST_CLASSES), -1):
        rows = (p[p.store.known_labels[p.ids] == label] for p in parts)  # type: ignore[index]
        wanted = _OF_A_CLASS
        for images in rows:
            if len(images := images[:wanted]):
                offsets += (_predicted(classifier, images) - label).tolist()
                wanted -= len(images)
        right, usual = offsets.count(0), statistics.mode(offsets or [0])
        count = offsets.count(usual)
        if usual > 0 and count >= max(4, len(offsets) / 2, 8 * right):
            name = splits.sources.folder_names.get(last)
            raise _shifted(
                f"the data has {last + 1} classes and the classifier {splits.classes}, and for the "
                f"last label, {last}{f' ({name})' if name else ''}, it predicts {last + usual}"
            )
        if right >= 2 or len(offsets) >= _OF_LAST_CLASSES:
            return


def _shifted(evidence: str) -> LabelError:
    return LabelError(f"The labels are not in the classifier's order: {evidence}", _REMEDY)


def _predicted(classifier: Classifier, images: Images) -> Tensor:
    batches = images.batches(_CHECKED_AT_ONCE)
    return torch.cat([predict(classifier, batch.images) for batch in batches])
