"""Mottle is the blotchy colour noise that attacks add to make their images transfer."""

import math

import torch
from torch import Tensor

from advjury.detectors.base import Detector
from advjury.detectors.observation import Observation
from advjury.errors import require
from advjury.support.resampling import gaussian_samples

_WINDOW = 4  # samples along each side
_FINE = 0.3, 1.0  # the band of single pixels
_RIDGE = 1 / 12  # the variance of rounding to 8-bit levels


class Mottle(Detector):
    """This detector measures blotches of colour where an image is calmest. It needs no fitting.

    Within a small window, the detail in a photo's channels is nearly the same picture, whereas an
    attack changes each channel in its own way. So let v = 1 / tr Σ⁻¹, with Σ the covariance of the
    channels' detail in a window, and average v over the quarter of the windows where it is least.
    The score is asinh(v₁ − 2v₀), for a band of coarse detail and one of single pixels. White noise,
    such as a sensor's, adds alike to both and so lowers the score. The features are [N, 1].

    It is meant for colour photos, and notices neither small perturbations nor an attacker who
    changes all channels alike.

    Args:
        scale: The coarse band lies between Gaussian blurs of this σ and twice that, in pixels.
    """

    def __init__(self, scale: int = 2) -> None:
        super().__init__()
        require(scale >= 1, f"scale is in pixels and must be at least 1, not {scale}.")
        self.scale = scale

    def extract(self, seen: Observation) -> Tensor:
        levels, stride = 255 * seen.images.double(), 2 * self.scale
        fine, coarse = (
            _calmest(_unexplained(_detail(levels, stride, sigmas)))
            for sigmas in (_FINE, (self.scale, 2 * self.scale))
        )
        return (coarse - 2 * fine).asinh().float()[:, None]


def _detail(x: Tensor, stride: int, sigmas: tuple[float, float]) -> Tensor:
    """Return samples [N, C, h, w] of the difference of two blurs. White noise keeps its variance."""
    sharp, soft = (
        gaussian_samples(x.shape[2], stride, sigma, x)
        @ x
        @ gaussian_samples(x.shape[3], stride, sigma, x).T
        for sigma in sigmas
    )
    reach = math.ceil(4 * sigmas[1])
    kernels = (gaussian_samples(2 * reach + 1, 1, sigma, x)[reach] for sigma in sigmas)
    first, second = (kernel[:, None] * kernel for kernel in kernels)
    return (sharp - soft) / (first - second).square().sum().sqrt()


def _unexplained(detail: Tensor) -> Tensor:
    """Return 1 / tr Σ⁻¹ [N, windows], which is near the least variance in any mix of the channels."""
    down, across = (_window_means(side, detail) for side in detail.shape[2:])
    products = down @ (detail[:, :, None] * detail[:, None]) @ across.T
    covariance, channels = products.flatten(3).permute(0, 3, 1, 2), detail.shape[1]
    identity = torch.eye(channels, device=detail.device).to(detail.dtype).expand_as(covariance)
    # ONNX has no inverse, but eliminating Σ from [[Σ, I], [I, 0]] leaves −Σ⁻¹.
    upper = torch.cat([covariance + _RIDGE * identity, identity], 3)
    rest = torch.cat([upper, torch.cat([identity, 0 * identity], 3)], 2)
    for _ in range(channels):
        rest = rest[..., 1:, 1:] - rest[..., 1:, :1] * rest[..., :1, 1:] / rest[..., :1, :1]
    return -1 / (rest * identity).sum((2, 3))


def _window_means(side: int, like: Tensor) -> Tensor:
    """Return the matrix [windows, side] that averages runs of about `_WINDOW` samples."""
    count = max(1, side // _WINDOW)
    windows = torch.arange(side, device=like.device) * count // side
    members = (windows == torch.arange(count, device=like.device)[:, None]).to(like.dtype)
    return members / members.sum(1, keepdim=True)


def _calmest(variances: Tensor) -> Tensor:
    return variances.topk(max(1, variances.shape[1] // 4), largest=False).values.mean(1)
