"""This module measures the classifier's accuracy, on clean images and under attack."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advjury.attacks import Attack, AutoAttack
from advjury.attacks.custom import as_attack
from advjury.attacks.engine.inputs import classes_of
from advjury.attacks.engine.running import predict
from advjury.errors import require
from advjury.networks import Classifier
from advjury.support.image_ids import unpacked
from advjury.support.torch_modes import check_images, full_precision
from advjury.tables import ScoreTable

_MOST_UNTESTED = 0.01  # of the images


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
    An image on which every attack lost its gradient is not robust. Over 1% of those are refused.

    Args:
        data: A loader of `(images, labels)`, or one such pair. Images are [N, C, H, W] in [0, 1].
        attack: One, or several, of which each gets the images that the earlier ones left.
        batch_size: The most images that go to the device at once.
    """
    attacks = list(map(as_attack, attack if isinstance(attack, list | tuple) else [attack]))
    require(attacks and batch_size >= 1, "Give at least one attack, and a batch_size of 1 or more.")
    require(
        any(arm.target is None for arm in attacks),
        "Targeted attacks alone overstate robust accuracy, as they try one wrong class. Add an "
        "attack without `target`.",
    )
    model = Classifier.of(classifier)
    clean = robust = untested = count = 0
    weight = next(model.model.parameters(), None)
    pair = isinstance(data, list | tuple) and len(data) == 2 and hasattr(data[0], "shape")
    for batch in [data] if pair else data:
        images, labels = unpacked(batch)
        labels = torch.as_tensor(labels)
        check_images(images)
        require(
            len(images) == len(labels),
            f"There are {len(images)} images and {len(labels)} labels. Give one label for each "
            "image.",
        )
        device = images.device if weight is None else weight.device
        for start in range(0, len(images), batch_size):
            x, y = images[start : start + batch_size].to(device), labels[start : start + batch_size]
            with model.held(), full_precision(device):
                correct, tested = _survivors(model, x, y, attacks, count)
            clean, robust = clean + correct, robust + int(tested.sum())
            untested, count = untested + int((~tested).sum()), count + len(x)
    require(count, "There are no images. Check the loader.")
    remedy = "add an attack that needs no gradient, such as Square."
    if any(isinstance(arm, AutoAttack) for arm in attacks):
        remedy = (
            "pass `attack=[AutoAttack(...), Square(...)]` to rely on Square, which needs no "
            "gradient. AutoAttack alone is refused, because three of its four attacks need one."
        )
    require(
        untested <= _MOST_UNTESTED * count,
        f"On {untested} of {count} images the attacks got zero or non-finite gradients, which is "
        f"not robustness. Look for rounding or a saturated softmax in the model, or {remedy}",
    )
    return Accuracy(clean / count, robust / count, count)


def _survivors(
    model: Classifier, x: Tensor, labels: Tensor, attacks: list[Attack], first_id: int
) -> tuple[int, Tensor]:
    """Return how many clean images are correct, and which [survivors] met an attack that worked."""
    random = model.check(x, random=all("eot" in attack.options for attack in attacks)).random
    if all(attack.needs_gradient and attack.surrogate is None for attack in attacks):
        model.check(x, random=random).require_gradient(attacks[0].family)
    logits = predict(model, x)
    y = classes_of(labels, logits)
    correct = logits.argmax(1) == y
    rows, tested = (correct | random).nonzero()[:, 0], torch.zeros_like(correct)
    for attack in attacks:
        if len(rows):
            attacked, stalled = attack.run(model, x[rows], y[rows], ids=first_id + rows)
            tested[rows] |= ~stalled & (attack.target is None)
            rows = rows[predict(model, attacked).argmax(1) == y[rows]]
    return int(correct.sum()), tested[rows]


def accuracy_rows(tables: Iterable[ScoreTable]) -> list[dict[str, Any]]:
    """Return the rows of `accuracy.csv`. `success` is the share of correct images that were fooled.

    `robust` leaves out targeted attacks, and is NaN wherever `robust_accuracy` would refuse.
    """
    rows = []
    for table in tables:
        correct_only = table.protocol == "dss" and not table.keep_misclassified
        if correct_only and table.dropped is None:  # format 1 does not say of how many
            continue
        count = len(table) + (table.dropped or 0)
        untargeted = [place for place, arm in enumerate(table.arms) if "target" not in arm]
        survived = table.correct & ~table.fooled[:, untargeted].any(1)
        untested = int((survived & table.stalled[:, untargeted].all(1)).sum())
        measured = untargeted and untested <= _MOST_UNTESTED * count
        robust = int(survived.sum()) - untested if measured else math.nan
        rates = {"clean": int(table.correct.sum()) / count, "robust": robust / count}
        rates["success"] = float(table.fooled[table.correct].any(1).double().mean())
        rows.append(
            {"suite": table.suite, "cell": table.group, "images": count}
            | {name: round(rate, 6) for name, rate in rates.items()}
            | {"budget": table.budget}
        )
    return rows
