"""Any torch Dataset, read one batch at a time."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from advjury.data.arrays import stacked
from advjury.data.folders import picture_shape
from advjury.data.stores import UNKNOWN, Store, spread
from advjury.errors import InputError, require
from advjury.support.image_files import Preprocessing
from advjury.support.pixel_arrays import as_array, channels_first, class_indices, plain_pixels
from advjury.support.storage import fingerprint

_SAMPLED = 64
_IMAGE_KEYS = ("image", "img", "pixel_values", "images", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")


class DatasetStore(Store):
    """Items are an image, (image, label, ...) or a mapping. An image is PIL's, an array or a tensor.

    It is identified by its length, by a sample of its items, and by its `targets` if it has them.
    """

    def __init__(self, dataset: Any) -> None:
        require(
            hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset),
            "Splits need a Dataset with `__len__` and `__getitem__`. Add them, or pass arrays.",
        )
        self.dataset, self.count = dataset, len(dataset)
        require(self.count, "The Dataset is empty. Check where it looks for its images.")
        self.shapes, hashes, labels = [], [], {}
        for row in spread(self.count, _SAMPLED):
            image, labels[row] = self._item(row)
            self.prepared = isinstance(image, Tensor)
            self.shapes.append(tuple(image.shape) if self.prepared else picture_shape(image))
            hashes.append(_hash(image))
        require(
            _hash(self._item(0)[0]) == hashes[0],
            "The Dataset gives another image at each reading. Remove its random transforms.",
        )
        self._identity = fingerprint(self.count, hashes, list(labels.values()))
        self._targets = None if labels[0] is None else _targets(dataset, labels)
        self.known_labels = self._targets
        if labels[0] is not None and self._targets is None:
            self.known_labels = torch.full((self.count,), UNKNOWN, device="cpu")
            self.known_labels[list(labels)] = class_indices(list(labels.values()), len(labels))

    def pixels(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        images = [preprocessing.convert(self._read(row)) for row in rows.tolist()]
        return stacked(images, preprocessing)

    def labels(self, rows: Tensor) -> Tensor:
        for row in rows[super().labels(rows) == UNKNOWN].tolist():
            self._read(row)
        return super().labels(rows)

    def given_labels(self, rows: Tensor) -> Tensor | None:
        return None if self._targets is None else self._targets[rows]

    def identity(self, rows: Tensor) -> Any:
        return self._identity

    def _read(self, row: int) -> Any:
        image, label = self._item(row)
        if self.known_labels is not None and self._targets is None:
            require(label is not None, f"Item {row} of the Dataset has no label, but others do.")
            self.known_labels[row] = int(label or 0)
        return image

    def _item(self, row: int) -> tuple[Any, int | None]:
        try:
            # A random transform then draws alike at every reading, and on every rank.
            with torch.random.fork_rng([]), torch.device("cpu"):
                torch.default_generator.manual_seed(row)
                image, label = _parts(self.dataset[row])
            self.forks &= not (isinstance(image, Tensor) and image.is_cuda)
            if isinstance(image, Image.Image):
                image = ImageOps.exif_transpose(image)
            else:
                image = plain_pixels(channels_first(as_array(image)[None]))[0]
            return image, None if label is None else int(class_indices(as_array(label)[None], 1))
        except (InputError, OSError) as error:
            raise InputError(f"In item {row} of the Dataset: {error}") from None


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image, label = (
            next((item[key] for key in keys if key in item), None)
            for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        require(image is not None, f"It needs the key `image`, but has {list(item)}.")
        return image, label
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _hash(image: Any) -> str:
    return fingerprint(image if isinstance(image, Tensor) else torch.from_numpy(np.array(image)))


def _targets(dataset: Any, sample: dict[int, int | None]) -> Tensor | None:
    """Return all labels without a read, if the Dataset lists them and they match the items sampled."""
    if isinstance(dataset, Subset):
        rows = torch.as_tensor(dataset.indices, device="cpu")
        whole = _targets(dataset.dataset, {int(rows[row]): sample[row] for row in sample})
        return None if whole is None else whole[rows]
    for name in ("targets", "labels"):
        with suppress(AttributeError, InputError):
            targets = class_indices(getattr(dataset, name), len(dataset))
            if targets[list(sample)].tolist() == list(sample.values()):
                return targets
    return None
