"""Splitting a data set by source image, before any attack."""

import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from advjury.datamodules.folders import FolderStore, label_folders, read_class_names
from advjury.datamodules.naming import Naming, folder_names, number_by_name, warn_if_fewer
from advjury.datamodules.sources import find_file, read_source
from advjury.datamodules.stores import Images, Predictions, Store, predict
from advjury.errors import require, unknown
from advjury.networks import Classifier
from advjury.networks.loading.classes import wordnet_id
from advjury.support.image_files import Interpolation, Preprocessing, Resize
from advjury.support.limits import check_limits

SPLITS = ("train", "fit", "calibration", "reference", "test")
_MOST_SMALL_PIXELS = 128 * 128
_PARTS_OF_FEW = {"train": 5, "reference": 3, "fit": 6, "calibration": 4, "test": 5}
_USUAL_SIDE = 224
_LARGEST_UNASKED_SIDE = 1024


class _Learned(NamedTuple):
    """What a run and its classifier have told a `Data`."""

    wishes: Mapping[str, Any] = {}
    predictions: Mapping[Store, Predictions] = {}
    naming: Naming = Naming()
    unneeded: Set[str] = frozenset()
    """The splits that get nothing, if few images are shared out."""
    least: float = 0
    """Images in `calibration`, below which they are."""


@dataclass(frozen=True)
class Data:
    """A data set and its disjoint splits.

    `train` is what the classifier learns from. The other splits come from images that it has not
    seen. Their sizes are counts or, below 1, shares of those unseen images.

    Args:
        source: `sample`, `mnist`, `cifar10`, `cifar100`, `svhn`, a folder, an `.npz` or `.npy`
            file, a torch Dataset or its import path, or arrays (images, labels).
        train_source: Training images, of any of those kinds. `source` then holds only unseen ones.
        data_dir: Where data sets and files are looked for, and downloaded to.
        held_out: How much of a source with no training images of its own is kept unseen.
        fit: For fitting detectors' heads.
        calibration: For calibration and validation.
        reference: Clean images that some detectors compare with.
        test: For results only; by default all that is left.
        shuffle: Turn off only if the file's order is already random.
        seed: Of that shuffle.
        class_names: The class folders in the classifier's order: a list, a mapping to indices, or
            a text file with one on each line. By default they are sorted, as by ImageFolder.
        size: A side, or [height, width]. By default the classifier's or the images' own.
        channels: 1 for grey, 3 for colour. Likewise.
        resize: As in `Preprocessing`. `crop` gives way to the classifier's, unless `crop` is set.
        crop: The share of the resized side that `crop` keeps. By default the classifier's, or 1.
        interpolation: By default the classifier's, or bilinear.
        num_workers: Processes that read a folder or a Dataset. By default they suit the cores.
    """

    source: Any = "sample"
    train_source: Any = None
    data_dir: str = "data"
    held_out: float = 0.4
    fit: float = 0.3
    calibration: float = 0.1
    reference: float = 0.1
    test: float | None = None
    shuffle: bool = True
    seed: int = 0
    class_names: list[str] | dict[str, int] | str | None = None
    size: int | list[int] | None = None
    channels: int | None = None
    resize: Resize = "crop"
    crop: float | None = None
    interpolation: Interpolation | None = None
    num_workers: int | None = None

    _learned = _Learned()

    def __post_init__(self) -> None:
        check_limits({name: getattr(self, name) for name in ("seed", "size", "channels")})

    def __getitem__(self, split: str) -> Images:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        images = self._splits[split]
        require(len(images), f"The `{split}` split is needed but has no images. Give it some.")
        return images

    @property
    def shape(self) -> tuple[int, ...]:
        """(C, H, W)."""
        return self.preprocessing.shape

    @cached_property
    def classes(self) -> int:
        """The classifier's, once one is loaded. Until then, one more than the largest label."""
        return int(torch.cat([images.labels for images in self._splits.values()]).max()) + 1

    @property
    def lacks_labels(self) -> bool:
        """Whether some images have none, and no classifier has been given to predict them."""
        unlabelled = any(store.known_labels is None for store in filter(None, self._stores))
        return unlabelled and not self._learned.predictions

    @property
    def folder_names(self) -> dict[int, str]:
        """By label, the name of its class folder, where the images come from such folders."""
        return folder_names(self._folders)

    @property
    def label_names(self) -> dict[int, str]:
        """The model's own names of its classes, unless the user has given others; or the folders'."""
        own, folders = dict(enumerate(self._learned.naming.names)), self.folder_names
        if own and self.class_names is not None:
            return own | {label: name for label, name in folders.items() if not wordnet_id(name)}
        return own or folders

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """What the images go through, and what any other image must to be like them."""
        wishes = self._learned.wishes
        stores = [store for store in self._stores if store is not None]
        shapes = [shape for store in stores for shape in store.shapes]
        size, channels = self.size, self.channels
        if not any(store.prepared for store in stores):
            size = wishes.get("size") if size is None else size
            channels = wishes.get("channels") if channels is None else channels
        elif size is None and all(len(set(store.shapes)) == 1 for store in stores):
            require(
                len({shape[bool(channels) :] for shape in shapes}) == 1,
                f"The training images are {list(shapes[0])} and the others {list(shapes[-1])}. "
                "Make them alike, or set `size` and `channels`.",
            )
        if size is None:
            size = _own_size([shape[1:] for shape in shapes], stores[-1].prepared)
        sides = [size] * 2 if isinstance(size, int) else size
        require(len(sides) == 2, f"size must be one side or [height, width], not {size}.")
        return Preprocessing(
            max(shape[0] for shape in shapes) if channels is None else channels,
            sides[0],
            sides[1],
            wishes.get("resize", "crop")
            if self.resize == "crop" and self.crop is None
            else self.resize,
            wishes.get("crop", 1.0) if self.crop is None else self.crop,
            self.interpolation or wishes.get("interpolation", "bilinear"),
            wishes.get("fill"),
        )

    def describe(self) -> dict[str, Any]:
        """The settings as plain values. Objects appear as their kind and size."""
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}

    def prepare_for(self, wishes: dict[str, Any]) -> None:
        """Take a classifier's `size`, `channels`, `crop` and `interpolation` as the defaults."""
        self._learn(wishes=wishes, predictions={})

    @property
    def is_large(self) -> bool:
        """Whether its images are of a photograph's size."""
        return self.shape[1] * self.shape[2] > _MOST_SMALL_PIXELS

    def allow_sharing_out(self, unneeded: set[str], least: float) -> None:
        """Unless a size is set, split anew without these if `calibration` has fewer than `least`."""
        self._learn(unneeded=unneeded, least=least)

    @property
    def choices(self) -> list[str]:
        """What was chosen for the user, as sentences."""
        said = [matched] if (matched := self._learned.naming.matched) else []
        if sizes := self._shared_out():
            listed = ", ".join(f"{name} {size}" for name, size in sizes.items() if size)
            said.append(
                f"There are few images, so they are split into {listed}. The figures hold "
                "only if the classifier was trained on none of them."
            )
        return said

    def label_by(self, classifier: Classifier, classes: int, names: Sequence[str] = ()) -> None:
        """Take the classes, their `names` and any missing labels from a trained classifier."""
        naming = self._learned.naming._replace(names=names) if names else self._learned.naming
        if self.class_names is None:
            naming = number_by_name(
                self._folders,
                classes,
                naming,
                lambda: predict(classifier, self["test"][:16].floats),
            )
        predictions = {}
        for store in filter(None, self._stores):
            if store.known_labels is None:
                predictions[store] = Predictions(classifier, store.count)
                continue
            largest = int(store.known_labels.max())
            require(
                largest < classes,
                f"The labels go up to {largest}, but the classifier has {classes} classes. "
                "Number them from 0, in the classifier's order.",
            )
        if self.class_names is None and not naming.matched:
            warn_if_fewer(self._folders, classes)
        self._learn(predictions=predictions, naming=naming)
        vars(self)["classes"] = classes

    def _learn(self, **facts: Any) -> None:
        for name in ("preprocessing", "classes", "_splits"):
            vars(self).pop(name, None)
        vars(self)["_learned"] = self._learned._replace(**facts)

    @property
    def _folders(self) -> list[FolderStore]:
        return [store for store in self._stores if isinstance(store, FolderStore)]

    @cached_property
    def _stores(self) -> tuple[Store | None, Store]:
        folder = Path(self.data_dir).expanduser()
        train, unseen = read_source(self.source, folder)
        if self.train_source is not None:
            named = isinstance(self.source, str) and isinstance(self.train_source, str)
            same = self.train_source == self.source if named else self.train_source is self.source
            require(not same, "train_source must differ from source.")
            official, other = read_source(self.train_source, folder)
            train = other if official is None else official
        order = self.class_names
        if isinstance(order, str):
            order = read_class_names(find_file(order, folder))
        label_folders([unseen] if train is None else [train, unseen], order)
        return train, unseen

    @cached_property
    def _splits(self) -> dict[str, Images]:
        official, other = self._stores
        unseen, few = self._ordered(other), self._shared_out()
        if official is None:
            count = _count("held_out", self.held_out, len(unseen))
            count = len(unseen) - few["train"] if few else count
            require(
                count <= len(unseen), f"held_out is {count}, but there are {len(unseen)} images."
            )
            train, unseen = unseen[count:], unseen[:count]
        else:
            train = self._ordered(official)

        sizes = {n: _count(n, few.get(n, getattr(self, n)), len(unseen)) for n in SPLITS[1:-1]}
        left = len(unseen) - sum(sizes.values())
        test = max(left, 1) if self.test is None else _count("test", self.test, len(unseen))
        asked = ", ".join(f"{name} {size}" for name, size in (sizes | {"test": test}).items())
        require(
            test <= left,
            f"The splits ({asked}) need more than the {len(unseen)} images that the classifier has "
            "not seen. Make them smaller.",
        )
        # The test split is read from the far end, so that resizing the others never changes it.
        splits = {"train": train, "test": unseen[len(unseen) - 1 - torch.arange(test)]}
        for name, size in sizes.items():
            splits[name], unseen = unseen[:size], unseen[size:]
        return splits

    def _shared_out(self) -> dict[str, int]:
        """Each split's size where the default shares would leave too few images for a threshold."""
        official, other = self._stores
        unseen = other.count * (self.held_out if official is None else 1)
        given = (f for f in fields(self) if f.name in ("held_out", *SPLITS))
        changed = any(getattr(self, field.name) != field.default for field in given)
        if changed or round(unseen * self.calibration) >= self._learned.least:
            return {}
        unneeded = self._learned.unneeded | ({"train"} if official else set())
        parts = {name: part * (name not in unneeded) for name, part in _PARTS_OF_FEW.items()}
        sizes = {name: other.count * part // sum(parts.values()) for name, part in parts.items()}
        return sizes | {"test": sizes["test"] + other.count - sum(sizes.values())}

    def _ordered(self, store: Store) -> Images:
        ids = torch.arange(store.count, device="cpu")
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed)
            ids = torch.randperm(store.count, generator=generator, device="cpu")
        return Images(store, ids, self.preprocessing, self._learned.predictions.get(store))


def _own_size(sizes: list[tuple[int, ...]], prepared: bool) -> list[int]:
    """The size of most of the images or, if there is none, a square that enlarges few of them."""
    size, count = Counter(sizes).most_common(1)[0]
    if 2 * count <= len(sizes):
        return [min(statistics.median_low(map(min, sizes)), _USUAL_SIDE)] * 2
    require(
        prepared or max(size) <= _LARGEST_UNASKED_SIDE,
        f"The images are {size[0]}×{size[1]}. Set `data.size` to what the classifier takes.",
    )
    return list(size)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and (len(value) == 2 or all(type(v) is str for v in value)):
        return [_plain(item) for item in value]
    size = getattr(value, "shape", [len(value)] if hasattr(value, "__len__") else [])
    return f"{type(value).__name__}{list(size)}"


def _count(name: str, size: float, total: int) -> int:
    valid = size >= 0 and (size < 1 or size % 1 == 0)
    require(valid, f"{name} must be a number of images or a share below 1, not {size}.")
    return round(size * total) if size < 1 else int(size)
