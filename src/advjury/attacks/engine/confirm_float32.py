"""This module confirms in float32 what a search found in a lower precision."""

import warnings
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from advjury.attacks import losses
from advjury.attacks.engine.problem import OVERFLOW, Problem
from advjury.networks.agreement import FallbackWarning

STRETCHES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1)


class Confirmable(Protocol):
    """Confirming a result needs this much of an `Attack`."""

    seeks_boundary: ClassVar[bool]

    @property
    def ball(self) -> tuple[str | None, float | None]: ...

    def search_stacked(self, arms: Any, problem: Problem) -> Tensor: ...

    def _enforce(self, candidates: Tensor, x: Tensor) -> Tensor: ...


def confirmed(arm: Confirmable, problem: Problem, found: Tensor) -> Tensor:
    """Return `found` [N, C, H, W], with each success that float32 denies mended or searched anew.

    An image on which a 16-bit search overflowed or lost its gradient is also searched anew.
    """
    device, in_16_bits = found.device, problem.searcher.precision.endswith("float16")
    if not in_16_bits and not arm.seeks_boundary:
        return found
    exact = problem.in_float32()
    stalls = problem.stalls[problem.places] * in_16_bits
    repeated = broken = stalls > 0
    if arm.seeks_boundary or broken.any():
        with problem.searcher.arithmetic(device):
            logits = problem.predict(found)
        claimed = (losses.lead(logits, problem.goals) > 0) & (found != problem.x).flatten(1).any(1)
        # A zero gradient on the way to a success did no harm. DLR has one where the label is third.
        broken = (broken & ~claimed) | (stalls >= OVERFLOW) | ~logits.amax(1).isfinite()
        with exact.searcher.arithmetic(device):
            found, denied = _stretched(arm, exact, found, claimed & arm.seeks_boundary)
        repeated = broken | denied
    rows = repeated.nonzero()[:, 0]
    if not len(rows):
        return found
    part = exact[rows]
    part.stalls[part.places] = 0
    with exact.searcher.arithmetic(device):
        part.logits = part.predict(part.x)
        found[rows] = arm._enforce(part.visible(arm.search_stacked([arm], part)), part.x)
    if (broken[rows] & (part.stalls[part.places] == 0)).any():
        precision = problem.searcher.precision
        message = (
            f"Values in {precision} overflowed or vanished on some images, so those were attacked "
            "again in float32."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return found


def _stretched(
    arm: Confirmable, exact: Problem, found: Tensor, claimed: Tensor
) -> tuple[Tensor, Tensor]:
    """Lengthen each `claimed` [N] perturbation until it fools. Also return which [N] do not."""
    found, denied = found.clone(), torch.zeros_like(claimed)
    rows = claimed.nonzero()[:, 0]
    # A transform cannot be lengthened.
    for stretch in (0, *STRETCHES) if arm.ball[0] else (0,):
        if not len(rows):
            break
        part, tried = exact[rows], found[rows]
        if stretch:
            tried = arm._enforce(part.x.lerp(tried, 1 + stretch), part.x)
        logits = part.predict(tried)
        clear = part.fooled(logits, getattr(arm, "confidence", 0))
        denied[rows] = denied[rows] & ~clear if stretch else ~losses.reached(logits, part.goals)
        found[rows[clear]] = tried[clear]
        rows = rows[~clear]
    return found, denied
