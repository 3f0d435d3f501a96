"""Rounding attacked images to 8 bits, as saving them does, without losing their success."""

import torch
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.attacks.base import Attack
from advjury.attacks.engine.running import predict
from advjury.networks import Classifier

# On a photo, most of a minimal perturbation lies below half a level, and so needs the large ones.
_STRETCHES = (1.1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16, 32, 64, 256, 4096)
_COARSE_LEVELS = 8


def is_8_bit(x: Tensor) -> bool:
    """Return whether all values of the images `x` are multiples of 1/255."""
    levels = 255 * x.float()
    return bool(((levels - levels.round()).abs() < 1e-3).all())


def stops_at_boundary(arm: Attack) -> bool:
    """Return whether rounding can undo an attack's successes, and lengthening can restore them."""
    return arm.seeks_boundary and not arm.needs_float32 and arm.ball[0] is not None


def is_coarse(arm: Attack) -> bool:
    """Return whether an attack fills an L∞ ball so large that rounding hardly changes its images."""
    norm, eps = arm.ball
    return norm == "inf" and not arm.seeks_boundary and 255 * (eps or 0) >= _COARSE_LEVELS


def rounded(arm: Attack, classifier: Classifier, x: Tensor, goals: Tensor, found: Tensor) -> Tensor:
    """Return the attacked images `found` [N, C, H, W] in 8 bits, within the budget around `x`.

    Where rounding undoes a success, the perturbation is lengthened until it survives the rounding.
    `goals` [N] are as `losses.lead` takes them.
    """
    result = norms.to_8_bits(found, x, *arm.ball)
    if not stops_at_boundary(arm):
        return result

    def succeeds(images: Tensor, rows: Tensor) -> Tensor:
        return losses.reached(predict(classifier, images), goals[rows])

    rows = torch.arange(len(x), device=x.device)
    rows = rows[~succeeds(result, rows)]
    rows = rows[succeeds(found[rows], rows)] if len(rows) else rows
    for stretch in _STRETCHES:
        if not len(rows):
            break
        longer = arm._enforce(x[rows].lerp(found[rows], stretch), x[rows])
        longer = norms.to_8_bits(longer, x[rows], *arm.ball)
        survived = succeeds(longer, rows)
        result[rows[survived]] = longer[survived]
        rows = rows[~survived]
    return result
