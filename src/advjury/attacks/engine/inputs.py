"""This module checks what an attack is given beside the images: labels, targets and a mask."""

from typing import Any

import torch
from torch import Tensor

from advjury.errors import InputError, require, unknown
from advjury.networks.logit_range import ruled_out
from advjury.support.randomness import Draws

RULES = ("random", "least-likely")


def check_target(target: Any) -> None:
    """Refuse anything but a class or one of `RULES`."""
    if isinstance(target, str) and target not in RULES:
        raise unknown("target", target, RULES)
    valid = isinstance(target, str) or (type(target) is int and target >= 0)
    require(
        valid,
        "target must be a class index, random or least-likely. For a target per image, pass a "
        "tensor in the call: `attack(model, x, y, target=...)`.",
    )


def classes_of(given: Any, logits: Tensor, what: str = "Labels") -> Tensor:
    """Return class indices as int64 [N], on the device of `logits` [N, classes]."""
    count, classes = logits.shape
    y = torch.as_tensor(given, device=logits.device)
    if y.shape != (count,) or y.is_floating_point():
        raise InputError(
            f"{what} must be {count} class indices, one for each image, "
            f"not {y.dtype} of shape {list(y.shape)}."
        )
    low, high = torch.stack(torch.aminmax(y)).tolist()
    if low < 0 or high >= classes:
        raise InputError(
            f"{what} range from {low} to {high}, but the model has {classes} classes. "
            f"Number them from 0 to {classes - 1}."
        )
    return y.to(torch.long, copy=True)


def targets_of(target: Any, x: Tensor, y: Tensor, logits: Tensor, seed: int) -> Tensor:
    """Return targets [N] from one class, one for each image, or a rule that avoids the label."""
    if not isinstance(target, str):
        given = torch.as_tensor(target, device=y.device)
        return classes_of(given.expand(len(y)) if given.ndim == 0 else given, logits, "Targets")
    check_target(target)
    allowed = ruled_out(logits).logical_not().scatter(1, y[:, None], False)
    if target == "least-likely":
        return logits.where(allowed, torch.inf).argmin(1)
    count = allowed.sum(1)
    rank = (Draws.for_images(x, "target", seed).uniform() * count).long().minimum(count - 1)
    return (allowed.cumsum(1) <= rank[:, None]).sum(1)


def mask_of(given: Any, x: Tensor) -> Tensor:
    """Return the mask as booleans, shaped like `x` [N, C, H, W]."""
    mask = torch.as_tensor(given, device=x.device)
    require(
        mask.dtype == torch.bool or ((mask == 0) | (mask == 1)).all(),
        "The mask must hold only true and false, or 1 and 0. Convert it, as in `mask > 0.5`.",
    )
    fits = mask.ndim <= 4 and all(
        n in (1, m) for n, m in zip(mask.shape[::-1], x.shape[::-1], strict=False)
    )
    # With as many images as channels, [N, H, W] would silently be taken for [C, H, W].
    unambiguous = mask.ndim != 3 or len(mask) == 1 or len(mask) != len(x)
    require(
        fits and unambiguous,
        f"A mask {list(mask.shape)} does not fit images {list(x.shape)}. Give it the shape [H, W], "
        "[N, 1, H, W] or [1, C, H, W].",
    )
    return mask.bool().expand(x.shape)
