"""The denoiser is a small stand-in for the diffusion model that EPS takes its scores from."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.errors import require
from advjury.support.limits import check_limit
from advjury.support.torch_modes import per_row

TIME_LABELS = 999
"""Score-SDE's networks take the time t in [0, 1] as the label 999·t."""


def noise_exponent(t: Tensor) -> Tensor:
    """Return ∫β dt = −log(1 − σ²) up to the times `t`, for β from 0.1 to 20 (Song et al., 2021)."""
    return 19.9 * t**2 / 2 + 0.1 * t


def noise_scale(t: Tensor) -> Tensor:
    """Return σ(t) of the variance-preserving diffusion."""
    return (-torch.expm1(-noise_exponent(t))).sqrt()


def diffuse(x: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    """Return x_t = √(1 − σ²)·(2x − 1) + σ·noise, for images [N, C, H, W] in [0, 1] and times [N]."""
    sigma = per_row(noise_scale(t), x)
    return (1 - sigma**2).sqrt() * (2 * x - 1) + sigma * noise


class Denoiser(nn.Module):
    """The denoiser predicts the noise in x_t with a few 3×3 convolutions, for small t only.

    Args:
        channels: How many channels the images have.
        width: How many channels the hidden layers have.
        depth: How many hidden layers there are.
    """

    def __init__(self, channels: int, width: int = 32, depth: int = 2) -> None:
        super().__init__()
        require(min(width, depth) >= 1, "The denoiser's width and depth must be at least 1.")
        check_limit("The denoiser's width × depth", width * depth, 8192)
        self.channels = channels
        self.stem = nn.Conv2d(2 * channels + 1, width, 3, padding=1)
        self.body = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(depth - 1))
        self.out = nn.Conv2d(width, channels, 3, padding=1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Return the noise [N, C, H, W] in x_t [N, C, H, W], at the time labels [N]."""
        require(
            x.shape[1] == self.channels,
            f"The denoiser was trained on {self.channels} channels, but the images have "
            f"{x.shape[1]}. Train a denoiser on these images.",
        )
        sigma = per_row(noise_scale(labels / TIME_LABELS), x)
        # The noise is up to 100 times weaker than the image; in this input it has unit size.
        detail = (x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)) / sigma
        level = (sigma.log() + 3).expand_as(x[:, :1])
        y = torch.cat([x, detail / 2, level], 1).contiguous(memory_format=torch.channels_last)
        y = F.silu(self.stem(y))
        for layer in self.body:
            y = y + F.silu(layer(y))
        return self.out(y).contiguous()
