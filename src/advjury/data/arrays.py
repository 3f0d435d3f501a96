"""Images in arrays: in memory, in .npz files, or mapped from .npy files."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advjury.data.stores import Store, spread
from advjury.errors import InputError, require
from advjury.support.image_files import Preprocessing

_IMAGE_KEYS = ("images", "x", "data", "imgs", "image", "inputs", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "label", "target", "arr_1")
_ROUNDING = 1e-4
_SAMPLED = 64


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
        if file:
            self._stamp = [file.name, file.stat().st_size, file.stat().st_mtime_ns]
            plain_pixels(pixels[spread(self.count, _SAMPLED)])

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


def stacked(images: list[Tensor], preprocessing: Preprocessing) -> Tensor:
    """Stack the images as [N, C, H, W], also for N = 0."""
    return torch.stack(images) if images else torch.empty(0, *preprocessing.shape, device="cpu")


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
    require(np.isfinite([low, high]).all(), "Images contain NaN or infinity. Check their maker.")
    require(low < 0 or high < 16, f"{found}. Floats must lie in [0, 1]: divide by 255.")
    require(
        low >= -_ROUNDING and high <= 1 + _ROUNDING,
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


def read_named(arrays: Mapping[str, Any]) -> tuple[Store | None, Store]:
    """Return the training images, if any are set apart, and the others, from arrays with usual names."""
    keys = {str(key).lower(): key for key in arrays}
    held = ", ".join(map(str, keys.values())) or "nothing"

    def find(usual: tuple[str, ...], part: str) -> Any:
        names = [n for k in usual for n in (f"{k}_{part}", f"{part}_{k}")] if part else usual
        return next((arrays[keys[name]] for name in names if name in keys), None)

    def store(*parts: str) -> Store | None:
        for part in parts:
            if (pixels := find(_IMAGE_KEYS, part)) is not None:
                return ArrayStore(pixels, find(_LABEL_KEYS, part))
        return None

    train, other = None, store("")
    if other is None:
        train, other = store("train"), store("test", "val", "valid")
    if other is None:
        train, other = None, train
    if other is None:
        raise InputError(f"It needs arrays named `images` and `labels`, but holds {held}.")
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
    words = path.stem.split("_")
    siblings = (
        path.with_stem("_".join([*words[:place], key, *words[place + 1 :]]))
        for place, word in enumerate(words)
        for key in (*_LABEL_KEYS, "Y")
        if word.lower() in _IMAGE_KEYS
    )
    labels = labels or next(filter(Path.is_file, siblings), None)
    with naming(labels):
        classes = None if labels is None else np.load(labels, allow_pickle=False)
    with naming(path):
        return ArrayStore(np.load(path, mmap_mode="r", allow_pickle=False), classes, path)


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
