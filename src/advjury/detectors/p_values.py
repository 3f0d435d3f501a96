"""This module puts scores on one scale, −log p, where the share p of natural images score as high."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_SHARES = (0.99, 0.9, 0.75, 0.5, 0.35, 0.2, 0.1, 0.05)
_TAIL_IMAGES = 5  # the fewest that the tail is estimated from


def knots(naturals: Tensor, count: int | None = None) -> Tensor:
    """Return rising scores and their −log p, as [2, K], from the scores [N] of natural images.

    Beyond the 95th percentile, p falls exponentially with the mean excess of the scores there.
    Fewer images start that tail sooner. With `count`, it starts where it would for so many.
    """
    scores = naturals.detach().double().flatten()
    shares = scores.new_tensor(
        [s for s in _SHARES if s >= 0.5 or s * (count or len(scores)) >= _TAIL_IMAGES]
    )
    places = scores.quantile(1 - shares)
    beyond = scores[scores >= places[-1]]
    places = torch.cat([places, beyond.mean()[None]])
    heights = torch.cat([-shares.log(), 1 - shares[-1:].log()])
    # Of tied scores, the first counts. A score that never varies objects as soon as it does.
    min_gap = 1e-9 * places.abs().max().clamp(min=math.ulp(1.0))
    steps = min_gap * torch.arange(len(places), device=places.device)
    return torch.stack([places + steps, heights])


def surprise(scores: Tensor, knots: Tensor) -> Tensor:
    """Return −log p [...] of `scores` [...]. It is linear between the knots and beyond them."""
    places, heights = knots
    piece = (scores.detach()[..., None] > places[1:-1]).sum(-1)
    slopes = heights.diff() / places.diff()
    return heights[piece] + slopes[piece] * (scores - places[piece])


def joint_surprise(surprises: Sequence[Tensor]) -> Tensor:
    """Return −log p [...] of the sum s of K independent −log p, where p = e⁻ˢ Σ sᵏ / k! for k < K."""
    total = torch.stack(list(surprises)).clamp(min=0).sum(0)
    terms = [total**power / math.factorial(power) for power in range(1, len(surprises))]
    return total - (1 + torch.stack(terms).sum(0)).log()
