"""This module has the geometry of each norm: sizes, steepest steps, random points and projections."""

from typing import Any

import torch
from torch import Tensor

from advjury.errors import InputError
from advjury.support.randomness import Draws
from advjury.support.torch_modes import per_row

Radius = float | Tensor
"""A radius is one number for all images, or one for each [N]."""


DUAL = {"inf": "1", "2": "2", "1": "inf"}
_BISECTIONS = 20


def parse_norm(value: Any) -> str:
    """Return `"inf"`, `"2"` or `"1"`, from any usual spelling such as `Linf`, `L2` or `2.0`."""
    text = str(value).strip().lower().removeprefix("l").lstrip("_-.").removesuffix(".0")
    norm = {"infinity": "inf", "∞": "inf"}.get(text, text)
    if norm not in ("inf", "2", "1"):
        raise InputError(f"Unknown norm {value!r}. Choose from: inf, 2, 1.")
    return norm


def size(delta: Tensor, norm: str) -> Tensor:
    """Return the norm [N] of each row of `delta` [N, ...]."""
    rows = delta.flatten(1)
    if norm == "2":
        return torch.linalg.vector_norm(rows, dim=1)
    return rows.abs().amax(1) if norm == "inf" else rows.abs().sum(1)  # vector_norm is slower


def unit(delta: Tensor, norm: str) -> Tensor:
    """Return each row scaled to norm 1. Zero rows stay zero, and tiny ones do not underflow."""
    tiny = torch.finfo(delta.dtype).tiny
    delta = delta / per_row(size(delta, "inf").clamp(min=tiny), delta)
    return delta / per_row(size(delta, norm).clamp(min=tiny), delta)


def ascent(gradient: Tensor, norm: str) -> Tensor:
    """Return a step of norm 1 along `gradient`: its sign for L∞, else its direction (dense for L1)."""
    return gradient.sign() if norm == "inf" else unit(gradient, norm)


def sparse_ascent(gradient: Tensor, point: Tensor, count: Tensor) -> Tensor:
    """Return a step of L1 norm 1, shared equally by each row's `count` [N] steepest values.

    Values that [0, 1] already stops at `point` are passed over (Tramèr and Boneh, 2019).
    """
    steepness = (gradient.abs() * (room(point, gradient) > 0)).flatten(1)
    rank = (count.long() - 1).clamp(0, steepness.shape[1] - 1)
    threshold = steepness.sort(descending=True).values.gather(1, rank[:, None])
    chosen = ((steepness >= threshold) & (steepness > 0)).reshape(gradient.shape)
    return unit(gradient.sign() * chosen, "1")


def room(point: Tensor, direction: Tensor) -> Tensor:
    """Return how far each value of `point` can go inside [0, 1], in the direction of that sign."""
    return torch.where(direction > 0, 1 - point, point)


def random_direction(x: Tensor, norm: str, draws: Draws) -> Tensor:
    """Return a random perturbation of norm 1, shaped like `x`."""
    shape = x.shape[1:]
    if norm == "inf":
        noise = draws.uniform(*shape) * 2 - 1
    elif norm == "2":
        noise = draws.normal(*shape)
    else:  # signed exponentials split the norm as a flat Dirichlet does
        noise = torch.log1p(-draws.uniform(*shape)) * draws.fork("signs").signs(*shape)
    return unit(noise.to(x.dtype), norm)


def random_point(x: Tensor, norm: str, eps: Radius, draws: Draws) -> Tensor:
    """Return a random start: uniform in the ball for L∞ and L2, at radius ε√U for L1 as in MEAD."""
    if norm == "inf":
        delta = draws.uniform(*x.shape[1:]).to(x.dtype) * 2 - 1
    else:
        radius = draws.fork("radius").uniform() ** (1 / x[0].numel() if norm == "2" else 0.5)
        delta = random_direction(x, norm, draws) * per_row(radius, x)
    return (x + delta * _broadcast(eps, x)).clamp(0, 1)


def confine(point: Tensor, x: Tensor, norm: str, eps: Radius) -> Tensor:
    """Bring `point` into [0, 1] and within `eps` of `x`.

    Exact for L∞. For L1 and L2 it clips and then rescales, which is feasible but not nearest.
    """
    point = point.clamp(0, 1)
    if norm == "inf":
        radius = _broadcast(eps, x)
        return point.clamp(x - radius, x + radius)
    delta = point - x
    length = size(delta, norm)
    shrunk = (x + delta * per_row(eps / length.clamp(min=1e-30), x)).clamp(0, 1)
    return torch.where(per_row(length > eps, x), shrunk, point)


def project_l1(point: Tensor, x: Tensor, eps: Radius) -> Tensor:
    """Return the nearest point to `point` inside both [0, 1] and the L1 ball around `x`.

    With u = point − x it is x + sign(u)·clamp(|u| − λ, 0, room), for the smallest λ ≥ 0 that fits
    the budget (Croce and Hein, 2021). The norm is piecewise linear in λ, so bisection and one
    interpolation find it to rounding error, in a fraction of the time of a sort.
    """
    delta = point - x
    wanted, limit = delta.abs().flatten(1), room(x, delta).flatten(1)

    def kept(shrink: Tensor) -> Tensor:
        return (wanted - shrink[:, None]).clamp_(min=0).clamp_(max=limit)

    width = wanted.amax(1)
    low = torch.zeros_like(width)
    for _ in range(_BISECTIONS):
        width = width / 2
        low = low + width * (kept(low + width).sum(1) > eps)
    larger, smaller = kept(low), kept(low + width)
    above, below = larger.sum(1), smaller.sum(1)
    share = ((above - eps) / (above - below).clamp(min=1e-30)).clamp(0, 1)
    moves = larger.lerp(smaller, share[:, None]).reshape(x.shape)
    return (x + delta.sign() * moves).clamp(0, 1)


def to_hyperplane(point: Tensor, normal: Tensor, change: Tensor, norm: str) -> Tensor:
    """Return the shortest move inside [0, 1] whose product with `normal` is `change` [N].

    Where the box allows no such move, it is the one that comes closest (Croce and Hein, 2020).
    """
    direction = normal * per_row(change.sign(), normal)
    scale = size(normal, "inf").clamp(min=torch.finfo(normal.dtype).tiny)
    weight = normal.abs().flatten(1) / scale[:, None]
    needed = (change.abs() / scale)[:, None]
    limit = room(point, direction).flatten(1)
    if norm == "1":  # the steepest values go all the way, one after another
        order = weight.argsort(dim=1, descending=True, stable=True)
        gains = (weight * limit).gather(1, order)
        before = torch.empty_like(gains).scatter(1, order, gains.cumsum(1) - gains)
        moves = (needed - before).clamp(min=0) / weight.clamp(min=1e-30)
    else:  # all values travel together, each at its speed, until the box stops it
        speed = weight if norm == "2" else weight.sign()
        order = (limit / speed.clamp(min=1e-30)).argsort(dim=1)
        gains, rates = (weight * limit).gather(1, order), (weight * speed).gather(1, order)
        moving = rates.flip(1).cumsum(1).flip(1).clamp(min=1e-30)
        # The gain is concave in time, so of its linear pieces the right one arrives last.
        times = (needed - (gains.cumsum(1) - gains)) / moving
        moves = speed * times.amax(1, keepdim=True).clamp(max=1e30)
    return direction.sign() * torch.minimum(moves, limit).reshape(point.shape)


def to_8_bits(images: Tensor, x: Tensor, norm: str | None, eps: float | None) -> Tensor:
    """Round `images` to multiples of 1/255, and towards `x` where the budget demands it.

    If `x` is not on that grid and no point of the grid is within budget, the nearest to `x` is used.
    """
    precision = torch.promote_types(images.dtype, torch.float32)
    wanted, origin = images.to(precision) * 255, x.to(precision) * 255
    origin = torch.where((origin - origin.round()).abs() < 1e-4, origin.round(), origin)
    levels = wanted.round()
    if norm == "inf" and eps is not None:
        radius = eps * 255 + 1e-4  # 8/255 must allow 8 levels, whatever the rounding
        low, high = (origin - radius).ceil(), (origin + radius).floor()
        levels = torch.where(low <= high, levels.clamp(low, high), origin.round())
    elif norm is not None and eps is not None:

        def fits(candidate: Tensor) -> Tensor:
            return size(candidate - origin, norm) <= eps * 255 * (1 + 1e-6)

        scale = fits(levels).to(precision)
        for halving in range(1, _BISECTIONS):
            tried = (scale + 0.5**halving).clamp(max=1)
            scale = torch.where(fits(origin.lerp(wanted, per_row(tried, x)).round()), tried, scale)
        levels = origin.lerp(wanted, per_row(scale, x)).round()
    return (levels.clamp(0, 255) / 255).to(images.dtype)


def pixel_count(amount: float, x: Tensor) -> int:
    """Return how many of the pixels of `x` [N, C, H, W] a count, or a share below 1, stands for."""
    total = x.shape[2] * x.shape[3]
    return min(total, max(1, int(amount if amount >= 1 else amount * total + 1e-6)))


def pixels_text(amount: float) -> str:
    """Return `20 pixels` for a count, and `5% of pixels` for a share below 1."""
    return (
        f"{int(amount)} pixel{'s' * (amount >= 2)}"
        if amount >= 1
        else f"{100 * amount:g}% of pixels"
    )


def select(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Return `chosen` in the `rows` [N] that are true, and `other` in the rest."""
    return torch.where(per_row(rows, chosen), chosen, other)


def _broadcast(eps: Radius, x: Tensor) -> Radius:
    return per_row(eps, x) if isinstance(eps, Tensor) else eps
