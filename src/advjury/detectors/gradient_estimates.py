"""These functions give a gradient to steps that have none. Only an attacker sees a difference."""

from collections.abc import Callable

import torch
from torch import Tensor

from advjury.support.randomness import Draws
from advjury.support.torch_modes import per_row, with_gradient_of

_PROBES = 16
_RADIUS = 0.1  # of the input's spread: wide enough to cross the steps of a tree


def is_attacked(x: Tensor) -> bool:
    """Return whether a gradient in `x` will be asked for."""
    return x.requires_grad and torch.is_grad_enabled()


def straight_through(step: Callable[..., Tensor], x: Tensor, *settings: float) -> Tensor:
    """Return `step(x, *settings)`, with the identity's gradient (Athalye et al., 2018)."""
    exact = step(x.detach(), *settings)
    return with_gradient_of(x, exact) if is_attacked(x) else exact


def estimated(function: Callable[[Tensor], Tensor], x: Tensor, pixels: bool = False) -> Tensor:
    """Return `function(x)` [N], with a gradient in `x` from differences along random directions.

    With `pixels`, the function only sees values in [0, 1].
    """
    point = x.detach()
    value = function(point)
    if not is_attacked(x):
        return value
    radius = _RADIUS * point.flatten(1).std(1, correction=0).clamp(min=1e-2)
    draws, slope = Draws.for_images(point, "probes"), torch.zeros_like(point)
    for probe in range(_PROBES):
        direction = draws.fork(probe).signs(*x.shape[1:]).to(x.dtype)
        ends = (point + side * per_row(radius, x) * direction for side in (1, -1))
        above, below = (function(end.clamp(0, 1) if pixels else end) for end in ends)
        slope = slope + per_row((above - below) / (2 * radius * _PROBES), x) * direction
    return with_gradient_of((x * slope).flatten(1).sum(1), value)
