"""These functions give a gradient to steps that have none. Only an attacker sees a difference."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.errors import require
from advjury.support.randomness import Draws
from advjury.support.torch_modes import with_gradient_of

_PROBES = 16
_RADII = (
    0.01,
    0.1,
    1,
)  # of the input's spread. The wide ones cross a rounding's or a tree's steps.
_MOST_VALUES = 4096  # of an input whose every direction is tried
_VALUES_AT_ONCE = 2**19
_ENOUGH, _USELESS = 0.5, 0.01  # shares of the squared gradient that the likely directions explain


def is_attacked(x: Tensor) -> bool:
    """Return whether a gradient in `x` will be asked for."""
    return x.requires_grad and torch.is_grad_enabled()


def straight_through(step: Callable[..., Tensor], x: Tensor, *settings: float) -> Tensor:
    """Return `step(x, *settings)`, with the identity's gradient (Athalye et al., 2018)."""
    exact = step(x.detach(), *settings)
    return with_gradient_of(x, exact) if is_attacked(x) else exact


def estimate_gradient(
    function: Callable[[Tensor], Tensor], x: Tensor, hint: Tensor, pixels: bool
) -> Tensor:
    """Return the gradient of `function`, from inputs [M, ...] to values [M], at one input [1, ...].

    It takes differences along a few likely directions, and along random ones to see how much those
    miss. If that is most, it goes on through a whole basis. An input that is too large for that is
    refused, since an attack with a wrong gradient would pass for a strong defence.

    Args:
        hint: A part of the gradient that is known, shaped like `x`, or zeros.
        pixels: `x` is an image, and the function only sees values in [0, 1].
    """
    size, signs = x.numel(), Draws.for_images(x, "probes").signs(x.numel()).to(x.dtype)
    likely = _orthonormal(torch.cat([hint, _smoothings(x)]) if pixels else hint)
    probes = signs * _hartley_rows(0, _PROBES, x)

    def slopes(directions: Tensor, radius: float) -> Tensor:
        moves = radius * directions.view(-1, *x.shape[1:])
        ends = torch.cat([x + moves, x - moves])
        parts = (ends.clamp(0, 1) if pixels else ends).split(max(1, _VALUES_AT_ONCE // size))
        above, below = torch.cat([function(part) for part in parts]).chunk(2)
        return ((above - below) / (2 * radius)).to(x.dtype)

    spread, tried = max(1e-2, float(x.std(correction=0))) * math.sqrt(size), {}
    for share in _RADII:
        tried[share * spread] = found = slopes(torch.cat([likely, probes]), share * spread)
        if 2 * found.count_nonzero() > len(found):
            break
    radius = max(tried, key=lambda each: int(tried[each].count_nonzero()))
    along, across = tried[radius].split([len(likely), len(probes)])
    if not tried[radius].any():
        return hint

    known = along @ likely
    missed = across - probes @ known
    explained = known.square().sum() / (known.square().sum() + size * missed.square().mean())
    gradient = known + missed @ probes
    if size > _MOST_VALUES:
        require(
            explained >= _USELESS or hint.any(),
            f"A detector gives no gradient, and its input of {size:,} values is too large to "
            "estimate one, so adaptive attacks would make the detector look stronger than it is. "
            "Write the detector in torch, add a differentiable stand-in as `score + (stand_in - "
            "stand_in.detach())`, or leave the adaptive suite out.",
        )
    elif explained < _ENOUGH:
        for first in range(_PROBES, size, count := _VALUES_AT_ONCE // (2 * size)):
            probes = signs * _hartley_rows(first, count, x)
            gradient += (slopes(probes, radius) - probes @ known) @ probes
    return gradient.view_as(x)


def _smoothings(x: Tensor) -> Tensor:
    """Return changes [K, C, H, W] of one image that noise statistics follow: blurs, and brightness."""

    def blurred(image: Tensor, side: int) -> Tensor:
        return F.avg_pool2d(image, side, 1, side // 2, count_include_pad=False)

    detail = x - blurred(x, 3)
    finest = detail - blurred(detail, 3)
    return torch.cat([detail, detail.sign(), finest, x - blurred(x, 7), x, torch.ones_like(x)])


def _orthonormal(directions: Tensor) -> Tensor:
    """Return an orthonormal basis [at most K, D] of the `directions` [K, ...] that are not zero."""
    rows = directions.flatten(1)
    return torch.linalg.qr(rows[rows.any(1)].T).Q.T


def _hartley_rows(first: int, count: int, x: Tensor) -> Tensor:
    """Return rows [at most `count`, D] of an orthonormal basis whose vectors change all D values of `x`.

    A change of one value alone would vanish in a score's rounding.
    """
    places = torch.arange(size := x.numel(), device=x.device)
    angles = places.to(x.dtype) * (2 * math.pi / size)
    wave = (angles.cos() + angles.sin()) / math.sqrt(size)
    return wave[places[first : first + count, None] * places % size]
