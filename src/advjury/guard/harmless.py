"""Everyday changes to an image, on which a guard's false alarms are counted."""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advjury.support.randomness import Draws


def _noise(x: Tensor) -> Tensor:
    return x + 2 / 255 * Draws.for_images(x, "harmless").normal(*x.shape[1:])


def _jpeg(x: Tensor) -> Tensor:
    """Colour images are compressed whole, and any others channel by channel."""
    pixels = (x * 255).round().to("cpu", torch.uint8)
    colour = x.shape[1] == 3
    decoded = []
    for picture in (pixels.permute(0, 2, 3, 1) if colour else pixels.flatten(0, 1)).numpy():
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "JPEG", quality=75)
        decoded.append(np.asarray(Image.open(file)))
    stacked = torch.from_numpy(np.stack(decoded)).to(x.device) / 255
    return stacked.permute(0, 3, 1, 2) if colour else stacked.reshape(x.shape)


CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "clean": lambda x: x,
    "Gaussian noise, σ = 2/255": _noise,
    "JPEG, quality 75": _jpeg,
    "20% darker": lambda x: 0.8 * x,
    "20% brighter": lambda x: 1.2 * x,
}
"""Each maps images [N, C, H, W] in [0, 1] to ones that may still need clipping."""
