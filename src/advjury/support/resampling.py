"""Resampling along one axis as a matrix. Products with these export, and have exact gradients."""

import torch
from torch import Tensor


def gaussian_samples(side: int, stride: int, sigma: float, like: Tensor) -> Tensor:
    """Return the matrix [⌈side / stride⌉, side] that blurs, and takes every `stride`-th pixel."""
    places = torch.arange(side, device=like.device, dtype=like.dtype)
    centres = (places[::stride, None] + stride // 2).clamp(max=side - 1)
    distances = (places - centres) / sigma
    weights = (-distances.clamp(-4, 4).square() / 2).exp() * (distances.abs() < 4)
    return weights / weights.sum(1, keepdim=True)


def magnified(side: int, factor: float, like: Tensor) -> Tensor:
    """Return the matrix [side, side] that enlarges bilinearly about the centre."""
    places = torch.arange(side, device=like.device, dtype=like.dtype)
    centre = (side - 1) / 2
    sources = centre + (places[:, None] - centre) / factor
    return (1 - (sources - places).abs()).clamp(min=0)
