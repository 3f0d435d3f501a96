"""Resampling along one axis as a matrix. Products with these export, and have exact gradients."""

import functools
import math

import torch
import torch.nn.functional as F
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


def shrunk_and_padded(side: int, size: Tensor, offset: Tensor) -> Tensor:
    """Return a matrix [N, side, side] that resizes bilinearly to `size` [N] and pads."""
    places = torch.arange(side, device=size.device, dtype=size.dtype)
    inner = places - offset[:, None]
    source = ((inner + 0.5) * side / size[:, None] - 0.5).clamp(0, side - 1)
    inside = (inner >= 0) & (inner < size[:, None])
    return (1 - (source[..., None] - places).abs()).clamp(min=0) * inside[..., None]


def gaussian_smoothing(side: int, kernel: int, like: Tensor) -> Tensor:
    """Return the symmetric matrix [side, side] of an unnormalised, zero-padded Gaussian of ±3σ."""
    places = torch.arange(side, device=like.device, dtype=like.dtype)
    sigmas = (places[:, None] - places) * (3 / (kernel // 2))
    return (-sigmas.square() / 2).exp() * (sigmas.abs() < 3.001)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def gaussian_window(side: int, radius: int, sigma: float, device: torch.device) -> Tensor:
    """Return the symmetric float64 matrix [side, side] of a normalised window, with zero padding."""
    places = torch.arange(side, dtype=torch.float64, device=device)
    offsets = (places[:, None] - places).abs()
    total = sum(math.exp(-(k**2) / (2 * sigma**2)) for k in range(-radius, radius + 1))
    return (-offsets.square() / (2 * sigma**2)).exp() * (offsets <= radius) / total


def resized(length: int, side: int, enlarging: str) -> Tensor:
    """Return antialiased resizing as a matrix [side, length], which exports and is deterministic."""
    identity = torch.eye(length, device="cpu")[None, None]
    mode = enlarging if side > length else "bilinear"
    return F.interpolate(identity, (side, length), mode=mode, antialias=True)[0, 0]
