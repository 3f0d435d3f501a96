"""This module measures the classifier's accuracy, on clean images and under attack."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advjury.attacks import Attack, AutoAttack, FromFile
from advjury.attacks.custom import as_attack
from advjury.attacks.engine.inputs import classes_of
from advjury.attacks.engine.running import predict
from advjury.errors import require
from advjury.networks import Classifier
from advjury.support.image_ids import unpacked
from advjury.support.torch_modes import check_images, full_precision
from advjury.tables import ScoreTable


class Accuracy(NamedTuple):
    """The accuracies `clean` and `robust` are shares of `count` images."""

    clean: float
    robust: float
    """An image is robust if it is classified correctly when clean, and after every attack."""
    count: int  # type: ignore[assignment]


def robust_accuracy(
    classifier: Callable[[Tensor], Tensor],
    data: Iterable[Any],
    attack: Attack | Sequence[Attack] = AutoAttack(),  # noqa: B008 (frozen)
    batch_size: int = 500,
) -> Accuracy:
    """Attack images on the classifier's device, and count those that it still gets right.

    A random model is attacked on every image, and judged on one fresh draw, whatever its clean one was.

    Args:
        data: A loader of `(images, labels)`, or one such pair. Images are [N, C, H, W] in [0, 1].
        attack: One, or several, of which each gets the images that the earlier ones left.
        batch_size: The most images that go to the device at once.
    """
    attacks = list(map(as_attack, attack if isinstance(attack, list | tuple) else [attack]))
    require(attacks and batch_size >= 1, "Give at least one attack, and a batch_size of 1 or more.")
    if all("target" in arm.options for arm in attacks):
        warnings.warn(
            "Targeted attacks alone overstate robust accuracy. Add another.", stacklevel=2
        )
    model = Classifier.of(classifier)
    clean = robust = count = 0
    weight = next(model.model.parameters(), None)
    pair = isinstance(data, list | tuple) and len(data) == 2 and hasattr(data[0], "shape")
    for batch in [data] if pair else data:
        images, labels = unpacked(batch)
        labels = torch.as_tensor(labels)
        check_images(images)
        require(
            len(images) == len(labels), f"There are {len(images)} images and {len(labels)} labels."
        )
        device = images.device if weight is None else weight.device
        for start in range(0, len(images), batch_size):
            x, y = images[start : start + batch_size].to(device), labels[start : start + batch_size]
            with full_precision(device):
                correct, survived = _count_correct(model, x, y, attacks, count)
            clean, robust, count = clean + correct, robust + survived, count + len(x)
    require(count, "There are no images. Check the loader.")
    return Accuracy(clean / count, robust / count, count)


def _count_correct(
    model: Classifier, x: Tensor, labels: Tensor, attacks: list[Attack], first_id: int
) -> tuple[int, int]:
    """Return how many images are classified correctly when clean, and after every attack."""
    random = model.check(x, random=all("eot" in attack.options for attack in attacks)).random
    logits = predict(model, x)
    y = classes_of(labels, logits)
    correct = logits.argmax(1) == y
    rows = (correct | random).nonzero()[:, 0]
    for attack in attacks:
        if len(rows):
            if isinstance(attack, FromFile):  # whose rows are places in the whole data
                attacked = attack.run(model, x[rows], y[rows], ids=first_id + rows).images
            else:
                attacked = attack(model, x[rows], y[rows])
            rows = rows[predict(model, attacked).argmax(1) == y[rows]]
    return int(correct.sum()), len(rows)


def accuracy_rows(tables: Iterable[ScoreTable]) -> list[dict[str, Any]]:
    """Return the rows of `accuracy.csv`. `robust` leaves out targeted attacks, which may mislead even
    when they fail. `success` is the share of correct images on which some attack succeeded."""
    rows = []
    for table in tables:
        correct_only = table.protocol == "dss" and not table.keep_misclassified
        if correct_only and table.dropped is None:  # format 1 does not say of how many
            continue
        count = len(table) + (table.dropped or 0)
        untargeted = [place for place, arm in enumerate(table.arms) if "target" not in arm]
        survived = table.correct & ~table.fooled[:, untargeted].any(1)
        robust = int(survived.sum()) if untargeted else math.nan
        rates = {"clean": int(table.correct.sum()) / count, "robust": robust / count}
        rates["success"] = float(table.fooled[table.correct].any(1).double().mean())
        rows.append(
            {"suite": table.suite, "cell": table.group, "images": count}
            | {name: round(rate, 6) for name, rate in rates.items()}
            | {"budget": table.budget}
        )
    return rows
