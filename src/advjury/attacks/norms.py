"""The geometry of each norm: sizes, steepest steps, random points and projections."""

from typing import Any

import torch
from torch import Tensor

from advjury.errors import InputError
from advjury.randomness import Draws
from advjury.runtime import per_row

Radius = float | Tensor
"""One radius for all images, or one each [N]."""


def parse_norm(value: Any) -> str:
    """`"inf"`, `"2"` or `"1"`, from any usual spelling such as `Linf`, `L2` or `2.0`."""
    text = str(value).strip().lower().removeprefix("l").lstrip("_-.").removesuffix(".0")
    norm = {"infinity": "inf", "∞": "inf"}.get(text, text)
    if norm not in ("inf", "2", "1"):
        raise InputError(f"Unknown norm {value!r}. Choose from: inf, 2, 1.")
    return norm


def size(delta: Tensor, norm: str) -> Tensor:
    """The norm [N] of each row of `delta` [N, ...]."""
    return torch.linalg.vector_norm(delta.flatten(1), float(norm), dim=1)


def unit(delta: Tensor, norm: str) -> Tensor:
    """Each row scaled to norm 1. Zero rows stay zero, and tiny ones do not underflow."""
    tiny = torch.finfo(delta.dtype).tiny
    delta = delta / per_row(size(delta, "inf").clamp(min=tiny), delta)
    return delta / per_row(size(delta, norm).clamp(min=tiny), delta)


def ascent(gradient: Tensor, norm: str) -> Tensor:
    """A step of norm 1 along `gradient`: its sign for L∞, else its direction (dense for L1)."""
    return gradient.sign() if norm == "inf" else unit(gradient, norm)


def random_direction(x: Tensor, norm: str, draws: Draws) -> Tensor:
    """A random perturbation of norm 1, shaped like `x`."""
    shape = x.shape[1:]
    if norm == "inf":
        noise = draws.uniform(*shape) * 2 - 1
    elif norm == "2":
        noise = draws.normal(*shape)
    else:  # signed exponentials split the norm as a flat Dirichlet does
        noise = torch.log1p(-draws.uniform(*shape)) * draws.fork("signs").signs(*shape)
    return unit(noise.to(x.dtype), norm)


def random_point(x: Tensor, norm: str, eps: Radius, draws: Draws) -> Tensor:
    """A random start: uniform in the ball for L∞ and L2, at radius ε√U for L1 as in MEAD."""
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


def _broadcast(eps: Radius, x: Tensor) -> Radius:
    return per_row(eps, x) if isinstance(eps, Tensor) else eps
