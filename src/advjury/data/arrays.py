"""Images in arrays: in memory, in .npz files, or mapped from .npy files."""

import math
from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advjury.data.stores import Marker, Store, pixel_marks, spread
from advjury.errors import InputError, require
from advjury.support.image_files import Preprocessing
from advjury.support.pixel_arrays import (
    IMAGE_KEYS,
    LABEL_KEYS,
    ONLY_0_AND_1,
    as_array,
    channels_first,
    class_indices,
    labels_beside,
    naming,
    plain_pixels,
)

_SAMPLED = 64
_MARKED_VALUES = 2**22  # at a time


class ArrayStore(Store):
    """Images [N, H, W], [N, H, W, C] or [N, C, H, W], and their labels if any.

    Args:
        file: The one that `pixels` is mapped from. They then stay on disk.
    """

    def __init__(self, pixels: Any, labels: Any = None, file: Path | None = None) -> None:
        pixels = channels_first(as_array(pixels))
        self.count, self.shapes, self._file = len(pixels), [pixels.shape[1:]], file
        self.known_labels = None if labels is None else class_indices(labels, self.count)
        self._pixels = pixels if file else plain_pixels(pixels)
        self.in_memory = file is None
        sampled = pixels[spread(self.count, _SAMPLED)]
        require(
            pixels.dtype.kind == "f" or sampled.max() != 1 or pixels.max() != 1,
            ONLY_0_AND_1,
        )
        if file:
            self._stamp = [file.name, file.stat().st_size, file.stat().st_mtime_ns]
            plain_pixels(sampled)

    def pixels(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        if isinstance(self._pixels, Tensor):
            pixels = self._pixels[rows]
        else:
            with naming(self._file):
                pixels = plain_pixels(self._pixels[rows.numpy()])
        if pixels.shape[1:] == preprocessing.shape:
            return pixels
        return stacked([preprocessing.convert(image) for image in pixels], preprocessing)

    def identity(self, rows: Tensor) -> Any:
        return self._pixels[rows] if isinstance(self._pixels, Tensor) else self._stamp

    def markers(self) -> dict[str, list[Marker]]:
        middle = self.shapes[0][1] // 2
        lines = slice(middle, middle + 1), slice(None)
        return {"arrays": [partial(self._marks, part) for part in lines]}

    def _marks(self, lines: slice, rows: list[int]) -> list[Hashable]:
        part, marks = self._pixels[:, :, lines], list[Hashable]()
        step = max(1, _MARKED_VALUES // math.prod(part.shape[1:]))
        for start in range(0, len(rows), step):
            pixels = part[rows[start : start + step]]
            with naming(self._file):
                marks += pixel_marks(pixels if isinstance(pixels, Tensor) else plain_pixels(pixels))
        return marks


def stacked(images: list[Tensor], preprocessing: Preprocessing) -> Tensor:
    """Stack the images as [N, C, H, W], also for N = 0."""
    return torch.stack(images) if images else torch.empty(0, *preprocessing.shape, device="cpu")


def read_named(arrays: Mapping[str, Any]) -> tuple[Store | None, Store]:
    """Return the training images, if any are set apart, and the others, from arrays with usual names."""
    keys = {str(key).lower(): key for key in arrays}
    held = ", ".join(map(str, keys.values())) or "nothing"

    def find(usual: tuple[str, ...], part: str) -> Any:
        names = [n for k in usual for n in (f"{k}_{part}", f"{part}_{k}")] if part else usual
        return next((arrays[keys[name]] for name in names if name in keys), None)

    def store(*parts: str) -> Store | None:
        for part in parts:
            if (pixels := find(IMAGE_KEYS, part)) is not None:
                return ArrayStore(pixels, find(LABEL_KEYS, part))
        return None

    train, other = None, store("")
    if other is None:
        train, other = store("train"), store("test", "val", "valid")
    if other is None:
        train, other = None, train
    if other is None:
        raise InputError(f"The data needs arrays named `images` and `labels`, but holds {held}.")
    if other.known_labels is None and train is None:
        # Predictions would silently take the place of labels under an unusual name.
        for key in keys.values():
            array = as_array(arrays[key])
            labels = array.shape == (other.count,) and array.dtype.kind in "ui"
            require(not labels, f"If `{key}` holds labels, name it `labels`; if not, remove it.")
    return train, other


def read_npz(path: Path) -> tuple[Store | None, Store]:
    """Return what `read_named` finds in an .npz file."""
    with naming(path), np.load(path, allow_pickle=False) as file:
        return read_named(file)


def read_npy(path: Path, labels: Path | None = None) -> Store:
    """Map the images. Labels are looked for beside them: y_test.npy for x_test.npy, and so on."""
    labels = labels or labels_beside(path)
    with naming(labels):
        classes = None if labels is None else np.load(labels, allow_pickle=False)
    with naming(path):
        return ArrayStore(np.load(path, mmap_mode="r", allow_pickle=False), classes, path)
