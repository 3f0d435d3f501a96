"""NSS reads natural scene statistics (Kherchouche et al., 2020), and never calls the classifier."""

import functools
import math
from typing import Literal

import torch
from torch import Tensor

from advjury.detectors.base import Detector
from advjury.detectors.heads import Logistic
from advjury.detectors.observation import Observation
from advjury.detectors.svm import SVM
from advjury.errors import require
from advjury.support.resampling import gaussian_window

_LUMA = (0.2125, 0.7154, 0.0721)
_RADIUS, _SIGMA = 3, 7 / 6
_SHAPES = (0.2, 10.0)
_TINY = 1e-20


class NSS(Detector):
    """NSS (natural scene statistics) checks whether local contrast is distributed as in photos.

    It fits asymmetric generalised Gaussians to the locally normalised grey image, then an SVM.
    M = (I − μ) / (s + 1/255), with the mean μ and deviation s of a 7×7 Gaussian window. The features
    [N, 18] are M's shape α and mean variance, then α, mean η, left and right variance of the
    products of M's horizontal, vertical and two diagonal neighbours. α is kept within [0.2, 10],
    because its equation has no root for some images.

    Args:
        head: The paper's `svm` with a sigmoid kernel, or `logistic` regression.
        c: The inverse regularisation strength of the SVM or logistic regression.
        gamma: The SVM kernel's γ.
    """

    tolerates_tf32 = True
    head_settings = ("head", "c", "gamma")

    def __init__(
        self, head: Literal["svm", "logistic"] = "svm", c: float = 10.0, gamma: float = 0.01
    ) -> None:
        require(head in ("svm", "logistic"), f"head must be svm or logistic, not {head!r}.")
        super().__init__(SVM(c, gamma) if head == "svm" else Logistic(c))

    def extract(self, seen: Observation) -> Tensor:
        size = list(seen.images.shape[2:])
        require(
            min(size) >= 2,
            f"NSS needs images of 2×2 or more, not {size}. Leave `nss` out of `detectors`.",
        )
        m = _normalised(_grey(seen.images))
        products = (
            m[:, :, 1:] * m[:, :, :-1],
            m[:, 1:] * m[:, :-1],
            m[:, 1:, 1:] * m[:, :-1, :-1],
            m[:, 1:, :-1] * m[:, :-1, 1:],
        )
        fits = _fit([values.flatten(1) for values in (m, *products)])
        first = torch.stack([fits[:, 0, 0], fits[:, 0, 2:].mean(1)], 1)
        return torch.cat([first, fits[:, 1:].flatten(1)], 1).float()


def _grey(x: Tensor) -> Tensor:
    """Return grey images [N, H, W] in float64. Unless there are three channels, take their mean."""
    if x.shape[1] != len(_LUMA):
        return x.double().mean(1)
    red, green, blue = x.unbind(1)
    return (red.double() * _LUMA[0]).add(green, alpha=_LUMA[1]).add(blue, alpha=_LUMA[2])


def _normalised(grey: Tensor) -> Tensor:
    """Return m [N, H, W]. Band matrices do the blurring, since float64 convolutions are slow."""
    rows, columns = (gaussian_window(side, _RADIUS, _SIGMA, grey.device) for side in grey.shape[1:])
    mean, power = (rows @ (values @ columns) for values in (grey, grey.square()))
    deviation = (power - mean.square()).clamp(min=_TINY).sqrt()
    # In a flat region the difference is rounding noise, whose sign must not choose a side.
    return (grey - mean).hardshrink(1e-12) / (deviation + 1 / 255)


def _fit(samples: list[Tensor]) -> Tensor:
    """Return α, η, σl² and σr² [N, maps, 4] by matching moments of each map's values [N, count]."""
    sums = []
    for values in samples:
        below, above = values.clamp(max=0), values.clamp(min=0)
        negatives = -below.detach().sign().sum(1)
        powers = below.square().sum(1), above.square().sum(1)
        magnitude = above.sum(1) - below.sum(1)
        sums.append(torch.stack([*powers, magnitude, negatives, values.shape[1] - negatives]))
    left_power, right_power, magnitude, lefts, rights = torch.stack(sums, 2)
    left = left_power / lefts.clamp(min=1) + _TINY
    right = right_power / rights.clamp(min=1) + _TINY
    skew = (left / right).sqrt()
    ratio = magnitude.square() / ((left_power + right_power) * (lefts + rights) + _TINY)
    ratio = ratio * (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2

    shapes, ratios = _shape_table(ratio.device)
    ratio = ratio.clamp(ratios[0], ratios[-1])
    low = (torch.searchsorted(ratios, ratio.detach().contiguous()) - 1).clamp(min=0)
    share = (ratio - ratios[low]) / (ratios[low + 1] - ratios[low])
    shape = shapes[low].lerp(shapes[low + 1], share)
    return torch.stack([shape, (right.sqrt() - left.sqrt()) * ratio.sqrt(), left, right], 2)


@functools.cache
@torch.inference_mode(False)
def _shape_table(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return α and the rising ρ(α) = Γ(2/α)² / (Γ(1/α)·Γ(3/α)), dense enough to invert to 1e-6."""
    low, high = map(math.log10, _SHAPES)
    shapes = torch.logspace(low, high, 8192, dtype=torch.float64, device=device)
    return shapes, (2 * (2 / shapes).lgamma() - (1 / shapes).lgamma() - (3 / shapes).lgamma()).exp()
