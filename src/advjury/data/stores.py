"""Where images are kept, and selections of them that are read only when asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advjury.errors import InputError
from advjury.networks import Classifier
from advjury.support.batches import ImageBatch
from advjury.support.image_files import Preprocessing
from advjury.support.storage import fingerprint

Shape = tuple[int, ...]
Marker = Callable[[list[int]], list[Hashable]]
"""Gives each of a store's rows a value that its copies share."""
UNKNOWN = -1
_CHUNK = 32  # images at a time, where many are read for their labels alone


def spread(total: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced rows of `total`."""
    count = min(total, count)
    return [step * total // count for step in range(count)]


class Store(ABC):
    """A source's images, by row."""

    count: int
    known_labels: Tensor | None
    """[count], `UNKNOWN` where a label is not read yet. None for unlabelled images."""
    shapes: list[Shape]
    """(C, H, W) of a sample of the images as they are kept."""
    in_memory = False
    forks = True
    """False where a forked worker could not read them."""
    prepared = True
    """False for pictures as they were taken, whose size is not yet the classifier's."""

    @abstractmethod
    def pixels(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        """Return these images [N, C, H, W] as uint8, or as floats in [0, 1]."""

    @abstractmethod
    def identity(self, rows: Tensor) -> Any:
        """Return tensors or plain values that change when these images do."""

    @abstractmethod
    def markers(self) -> dict[str, list[Marker]]:
        """Return the ways in which all the images can be compared at little cost.

        The ways are `files`, `arrays` and `pictures`. Each marker of a way is dearer and finer than
        the one before it, and the last is exact.
        """

    def redrawn(self, seed: int) -> "Store":
        """Return the store with new random draws for a training batch, if its images have any."""
        return self

    def labels(self, rows: Tensor) -> Tensor:
        """Return the labels [N] of a store that has some."""
        assert self.known_labels is not None
        return self.known_labels[rows]

    def given_labels(self, rows: Tensor) -> Tensor | None:
        """Return the labels that `identity` does not already stand for."""
        return self.labels(rows)


class Predictions:
    """A classifier's predictions as the labels of one store, each made when it is first needed."""

    def __init__(self, classifier: Classifier, count: int) -> None:
        self.classifier, self.version = classifier, classifier.fingerprint()
        self._labels = torch.full((count,), UNKNOWN, device="cpu")

    def of(self, images: "Images", floats: Tensor | None) -> Tensor:
        """Return the labels [N]. `floats` [N, C, H, W] are the images' pixels, if they are at hand."""
        missing = (self._labels[images.ids] == UNKNOWN).nonzero()[:, 0]
        for rows in missing.split(_CHUNK) if len(missing) else ():
            x = images[rows].floats if floats is None else floats[rows]
            self._labels[images.ids[rows]] = predict(self.classifier, x)
        return self._labels[images.ids]


@torch.no_grad()
def predict(classifier: Classifier, x: Tensor) -> Tensor:
    """Return the classes [N] of images [N, C, H, W], on the CPU wherever the classifier is."""
    return classifier(x.to(classifier.normalize.mean.device), eager=True).argmax(1).cpu()


@dataclass(frozen=True, eq=False)
class Images:
    """The rows `ids` [N] of a store."""

    store: Store
    ids: Tensor
    preprocessing: Preprocessing
    predictions: Predictions | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Tensor | slice) -> "Images":
        return replace(self, ids=self.ids[rows])

    @property
    def pixels(self) -> Tensor:
        """Read all the images [N, C, H, W], as uint8 or as floats in [0, 1]."""
        return self.store.pixels(self.ids, self.preprocessing)

    @property
    def labels(self) -> Tensor:
        """Return the labels [N]."""
        return self.labels_of(None)

    @property
    def given_labels(self) -> Tensor | None:
        """Return `labels`, if they are known without reading an image."""
        return None if self.store.known_labels is None else self.store.given_labels(self.ids)

    @property
    def floats(self) -> Tensor:
        """Return `pixels` in [0, 1]."""
        return _floats(self.pixels)

    def batch(self, rows: Tensor | slice) -> ImageBatch:
        """Return these rows as float images."""
        chosen = self[rows]
        floats = chosen.floats
        return ImageBatch(chosen.ids, chosen.labels_of(floats), floats)

    def batches(self, size: int) -> Iterator[ImageBatch]:
        """Yield all the images, `size` at a time."""
        return (self.batch(slice(start, start + size)) for start in range(0, len(self), size))

    def held_on(self, device: torch.device) -> "Held | None":
        """Return a copy on a GPU, if the images are in memory and fit in a quarter of its room."""
        if device.type != "cuda" or not self.store.in_memory:
            return None
        if len(self) * self[:1].pixels.nbytes > torch.cuda.mem_get_info(device)[0] // 4:
            return None
        return Held(*(tensor.to(device) for tensor in (self.ids, self.labels, self.pixels)))

    def fingerprint(self) -> str:
        """Hash the content or, for files, their names, sizes and times."""
        identity, unlabelled = self.store.identity(self.ids), self.store.known_labels is None
        labels = self._predictions().version if unlabelled else self.store.given_labels(self.ids)
        as_kept = self.store.prepared and set(self.store.shapes) == {self.preprocessing.shape}
        changes = [] if as_kept else [list(self.preprocessing.describe().values())]
        return fingerprint(identity, labels, self.ids, *changes)

    def labels_of(self, floats: Tensor | None) -> Tensor:
        """Return `labels`, given the `floats` from which they may have to be predicted."""
        if self.store.known_labels is None:
            return self._predictions().of(self, floats)
        return self.store.labels(self.ids)

    def _predictions(self) -> Predictions:
        if self.predictions is None:
            raise InputError(
                "The images have no labels, and no trained classifier is given to predict them. "
                "Add labels, or set the classifier's `checkpoint` or `model`."
            )
        return self.predictions


class Held(NamedTuple):
    """`Images` that were read whole."""

    ids: Tensor
    labels: Tensor
    pixels: Tensor

    def batch(self, rows: Tensor) -> ImageBatch:
        """Return these rows as float images."""
        return ImageBatch(self.ids[rows], self.labels[rows], _floats(self.pixels[rows]))


def pixel_marks(pixels: Tensor) -> list[Hashable]:
    """Return a hash of each image of `pixels` [N, ...], alike for uint8 and for the same in floats."""
    if pixels.dtype == torch.uint8:
        return [hash(image.tobytes()) for image in pixels.numpy()]
    levels = (pixels * 65535).round_().int()
    coarse, is_coarse = (levels >> 8).byte(), (levels % 257 == 0).flatten(1).all(1).tolist()
    forms = zip(coarse.numpy(), levels.numpy(), is_coarse, strict=True)
    return [hash((few if exact else many).tobytes()) for few, many, exact in forms]


def _floats(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels
