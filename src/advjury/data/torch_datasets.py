"""Any torch Dataset, read one batch at a time."""

import copy
import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from advjury.data.arrays import stacked
from advjury.data.folders import picture_digest, picture_shape
from advjury.data.stores import UNKNOWN, Marker, Store, spread
from advjury.errors import InputError, require
from advjury.support.image_files import Preprocessing
from advjury.support.image_headers import displayed
from advjury.support.pixel_arrays import as_array, channels_first, class_indices, plain_pixels
from advjury.support.randomness import derive_seed

_SAMPLED, _REREAD = 64, 16
_FEW_ITEMS, _FEW_VALUES = 5000, 10**8  # up to which all items are read to look for copies
_ITEMS_FOR_A_WORKER, _MOST_WORKERS = 2000, 8
_IMAGE_KEYS = ("image", "img", "pixel_values", "images", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")


class DatasetStore(Store):
    """Items are an image, (image, label, ...) or a mapping. An image is PIL's, an array or a tensor.

    A selection is identified by the content of its own items, each of which is read once for that.

    Random transforms that use torch's generator draw anew in each epoch of training, and otherwise
    get a fixed seed for each item. Any other randomness is refused.
    """

    num_workers: int | None = None
    """How many processes may do that reading. By default they suit the cores."""

    def __init__(self, dataset: Any) -> None:
        require(
            hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset),
            "To be split, a Dataset needs `__len__` and `__getitem__`, and cannot be an "
            "IterableDataset. Pass such a Dataset, or arrays.",
        )
        self.dataset, self.count = dataset, len(dataset)
        require(self.count, "The Dataset is empty. Check where it looks for its images.")
        self.shapes, self._digests, labels = [], dict[int, str](), {}
        self._seed: int | None = None
        self._draws = False
        for row in spread(self.count, _SAMPLED):
            image, labels[row] = self._item(row, watch=True)
            self.prepared = isinstance(image, Tensor)
            self.shapes.append(tuple(image.shape) if self.prepared else picture_shape(image))
            self._digests[row] = picture_digest(image)
        # One item could come out the same by chance, as under a random flip.
        reread = list(self._digests)[:_REREAD]
        require(
            all(picture_digest(self._item(row)[0]) == self._digests[row] for row in reread),
            "The Dataset gives another image at each reading of an item. Remove its random "
            "transforms, and give them as `transform` where a network is trained, as in "
            "`classifier.transform`.",
        )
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
        return self.digests(rows.tolist()), None if self.known_labels is None else self.labels(rows)

    def markers(self) -> dict[str, list[Marker]]:
        values = self.count * max(map(math.prod, self.shapes))
        few = self.count <= _FEW_ITEMS and values <= _FEW_VALUES
        return {"pictures": [self._digests_if_sound]} if few else {}

    def redrawn(self, seed: int) -> Store:
        if not self._draws:
            return self
        store = copy.copy(self)
        store._seed = seed
        return store

    def digests(self, rows: list[int]) -> list[Hashable]:
        """Return a hash of each of these items' images."""
        unread = _Digesting(self, [row for row in rows if row not in self._digests])
        workers = min(_MOST_WORKERS, torch.get_num_threads())
        workers = workers if self.num_workers is None else self.num_workers
        workers = min(workers, len(unread) // _ITEMS_FOR_A_WORKER) * self.forks
        chunks: Any = ([unread[place]] for place in range(len(unread)))
        if workers > 1 and sys.platform == "linux":
            options: Any = {"multiprocessing_context": "fork", "generator": torch.Generator()}
            chunks = DataLoader(unread, 256, num_workers=workers, collate_fn=list, **options)  # type: ignore[arg-type]
        for row, read in zip(
            unread.rows, (read for chunk in chunks for read in chunk), strict=True
        ):
            if isinstance(read, InputError):
                raise read
            self._digests[row], label = read
            self._keep_label(row, label)
        return [self._digests[row] for row in rows]

    def _digests_if_sound(self, rows: list[int]) -> list[Hashable]:
        for row in rows:
            with suppress(InputError):  # it is named if the run uses it
                self.digests([row])
        return [self._digests.get(row) or object() for row in rows]

    def _read(self, row: int) -> Any:
        image, label = self._item(row)
        self._keep_label(row, label)
        return image

    def _keep_label(self, row: int, label: int | None) -> None:
        """Note an item's own label, which counts even where the Dataset's `targets` say otherwise."""
        if self.known_labels is not None:
            require(
                label is not None,
                f"Item {row} of the Dataset has no label, but others do. Label all items, or none.",
            )
            self.known_labels[row] = int(label or 0)

    def _item(self, row: int, watch: bool = False) -> tuple[Any, int | None]:
        """Return an item's image and label. With `watch`, note whether reading it drew at random."""
        seed = row if self._seed is None else derive_seed(self._seed, row)
        try:
            # A random transform then draws alike at every reading, and on every rank.
            with torch.random.fork_rng([]), torch.device("cpu"):
                generator = torch.default_generator.manual_seed(seed)
                unused = generator.get_state() if watch else None
                image, label = _parts(self.dataset[row])
                self._draws |= unused is not None and not unused.equal(generator.get_state())
            self.forks &= not (isinstance(image, Tensor) and image.is_cuda)
            if isinstance(image, Image.Image):
                image = displayed(image)
            else:
                image = plain_pixels(channels_first(as_array(image)[None]))[0]
            return image, None if label is None else int(class_indices(as_array(label)[None], 1))
        except (InputError, OSError) as error:
            raise InputError(f"In item {row} of the Dataset: {error}") from None


class _Digesting:
    """The hashes and labels of some items. An error is returned, or a worker would bury it."""

    def __init__(self, store: DatasetStore, rows: Sequence[int]) -> None:
        self.store, self.rows = store, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> tuple[str, int | None] | InputError:
        try:
            image, label = self.store._item(self.rows[place])
        except InputError as error:
            return error
        return picture_digest(image), label


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image, label = (
            next((item[key] for key in keys if key in item), None)
            for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        require(image is not None, f"An item needs the key `image`, but this one has {list(item)}.")
        return image, label
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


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
