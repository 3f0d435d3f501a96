"""This module sets the global modes of torch that attacks and detectors need, and checks images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from advjury.errors import InputError
from advjury.support.cuda import arithmetic, in_tf32

ROUNDING = 1e-4  # by which a pixel may lie outside [0, 1]


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keep mixed-precision training, and torch's default of TF32, away from attacks and scores.

    TF32 stays on only inside an `arithmetic` block that asked for it.
    """
    with torch.autocast(device.type, enabled=False), arithmetic(device, in_tf32()):
        yield


@contextmanager
def input_gradients(device: torch.device) -> Iterator[None]:
    """Allow autograd in full precision, also under `no_grad` and `inference_mode`.

    Tensors made under inference mode must be cloned inside before autograd sees them.
    """
    with torch.inference_mode(False), torch.enable_grad(), full_precision(device):
        yield


def check_images(x: Tensor) -> None:
    """Refuse anything but finite float images [N, C, H, W] in [0, 1], up to rounding error."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputError(
            f"Images must be a float tensor in [0, 1], not {found}. "
            "For 8-bit pixels, pass `torch.as_tensor(x) / 255`."
        )
    if x.ndim != 4:
        raise InputError(
            f"Images must have shape [N, C, H, W], not {list(x.shape)}. "
            "For one image, pass `x[None]`."
        )
    if x.numel() == 0:
        return
    low, high = torch.stack(torch.aminmax(x.detach())).tolist()
    if not low <= high or max(-low, high) == float("inf"):
        raise InputError("Images contain NaN or infinity. Check the code that made them.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        raise InputError(
            f"Images must lie in [0, 1], but range from {low:.4g} to {high:.4g}. Pass plain "
            "pixels, and give the normalisation to `Classifier(model, mean=..., std=...)`."
        )


def is_traced(x: Tensor) -> bool:
    """Return whether `x` has no values, because its code is being exported."""
    return isinstance(x, FakeTensor)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` [N] to [N, 1, ...], to broadcast against `like` [N, ...]."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def as_tensor(values: Any) -> Tensor:
    """Return a tensor as it is, or one made from an array or lists. Python's floats stay float64."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def with_gradient_of(surrogate: Tensor, exact: Tensor) -> Tensor:
    """Return the values of `exact`, with the gradient of `surrogate`."""
    return exact.detach() + (surrogate - surrogate.detach()).to(exact.dtype)
