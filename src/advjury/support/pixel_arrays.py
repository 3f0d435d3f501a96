"""This module knows the layouts, ranges and names under which people save images as arrays."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advjury.errors import InputError, require
from advjury.support.torch_modes import ROUNDING

IMAGE_KEYS = ("images", "x", "data", "imgs", "image", "inputs", "arr_0")
LABEL_KEYS = ("labels", "y", "targets", "label", "target", "arr_1")
ONLY_0_AND_1 = "Pixels are the integers 0 and 1, which would be almost black. Pass them as floats."


def as_array(values: Any) -> np.ndarray:
    """Return an array, from a tensor on any device or from lists."""
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError("The images differ in size. Pass a folder or a Dataset.") from None


def channels_first(pixels: np.ndarray) -> np.ndarray:
    """Return a view [N, C, H, W]."""
    require(
        pixels.ndim in (3, 4) and pixels.size and pixels.dtype.kind in "uif",
        "Images must be numbers of shape [N, H, W], [N, H, W, C] or [N, C, H, W], "
        f"not {pixels.dtype} {list(pixels.shape)}.",
    )
    if pixels.ndim == 3:
        return pixels[:, None]
    # The channels are the shorter axis.
    return pixels.transpose(0, 3, 1, 2) if pixels.shape[3] < pixels.shape[1] else pixels


def plain_pixels(pixels: np.ndarray) -> Tensor:
    """Return a copy as uint8, or as float32 in [0, 1]. Any other range is refused."""
    low, high = float(pixels.min(initial=np.iinfo(np.int8).max)), float(pixels.max(initial=0))
    found = f"Pixels range from {low:.4g} to {high:.4g}"
    if pixels.dtype.kind != "f":
        require(low >= 0 and high <= 255, f"{found}. Scale to 0-255, or to floats in [0, 1].")
        return torch.from_numpy(np.array(pixels, dtype=np.uint8, order="C"))
    require(
        np.isfinite([low, high]).all(),
        "Images contain NaN or infinity. Check the code that made them.",
    )
    require(low < 0 or high < 16, f"{found}. Floats must lie in [0, 1]: divide by 255.")
    require(
        low >= -ROUNDING and high <= 1 + ROUNDING,
        f"{found}, so they look standardised. Pass plain pixels in [0, 1], and set the "
        "normalisation as the classifier's `mean` and `std`.",
    )
    return torch.from_numpy(np.array(pixels, dtype=np.float32, order="C")).clamp_(0, 1)


def class_indices(given: Any, count: int) -> Tensor:
    """Return labels [count], from indices [count] or [count, 1], or from one-hot rows."""
    labels = as_array(given)
    if labels.shape == (count, 1):
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    require(
        labels.shape == (count,)
        and labels.dtype.kind in "buif"
        and ((labels >= 0) & (labels % 1 == 0)).all(),
        f"Labels must be {count} class indices from 0, one for each image, "
        f"not {labels.dtype} {list(labels.shape)} such as {labels.ravel()[:3].tolist()}.",
    )
    return torch.from_numpy(labels.astype(np.int64))


def label_names(images: str) -> list[str]:
    """Return the usual names for the labels of an array of `images`: y_test for x_test, and so on."""
    words = images.split("_")
    return [
        "_".join([*words[:place], key, *words[place + 1 :]])
        for place, word in enumerate(words)
        for key in (*LABEL_KEYS, "Y")
        if word.lower() in IMAGE_KEYS
    ]


def labels_beside(path: Path) -> Path | None:
    """Return the file of labels beside a .npy file of images, if there is one."""
    return next(filter(Path.is_file, map(path.with_stem, label_names(path.stem))), None)


@contextmanager
def naming(path: Path | None) -> Iterator[None]:
    """Put the file's name into whatever goes wrong with its arrays."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In '{path}': {error}") from None
    except (ValueError, OSError, EOFError, TypeError, zipfile.BadZipFile):
        raise InputError(
            f"'{path}' is not a readable file of plain arrays. "
            "Save it with `numpy.savez(path, images=..., labels=...)`."
        ) from None
