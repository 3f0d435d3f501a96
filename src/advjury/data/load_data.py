"""Splitting a data set by source image, before any attack."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from advjury.data.class_names import label_folders, match_to_model
from advjury.data.content_order import in_content_order
from advjury.data.copies import Usage, without_exact_copies, without_read_copies
from advjury.data.folders import read_class_names
from advjury.data.load_model import LoadedModel
from advjury.data.sources import Sources, find_file, read_source
from advjury.data.split_sizes import (
    HELD_OUT,
    NO_NEEDS,
    SHARES,
    SplitNeeds,
    is_pooled,
    note_on_few,
    sizes_for_few,
)
from advjury.data.stores import Images, Predictions, Store
from advjury.data.torch_datasets import DatasetStore
from advjury.errors import require, unknown
from advjury.networks.loading.classes import wordnet_id
from advjury.support.image_files import Interpolation, Preprocessing, Resize
from advjury.support.limits import check_limits
from advjury.support.native_numbers import all_native
from advjury.support.randomness import derive_seed

SPLITS = ("train", "fit", "calibration", "reference", "test")


@dataclass(frozen=True)
class Data:
    """A data set and its disjoint splits.

    `train` is what the classifier learns from. The other splits come from images that it has not
    seen. Their sizes are counts or, below 1, shares of those unseen images.

    Where the default sizes would leave few images for the threshold, a run chooses others;
    docs/reference/models-and-data.md says how. While `fit` and `calibration` are the same images,
    the proportions are 10 for those, 5 for `test`, 3 for `reference` and, if it shrinks, 5 for
    `train`.

    Args:
        source: `sample`, `mnist`, `cifar10`, `cifar100`, `svhn`, a folder, an `.npz` or `.npy`
            file, a torch Dataset or its import path, or arrays (images, labels). The four named
            data sets come from class folders in `DATA_DIR/NAME/train` and `test` if those exist,
            and otherwise through torchvision. An `.npz` file or a dict may hold `x_train`,
            `y_train`, `x_test` and `y_test`, and the labels of `x_test.npy` are read from
            `y_test.npy`. Labels may be one-hot rows. The folders of splits may lie inside others,
            and have names such as `Training`, `seg_test` or `val2017`.
        train_source: Training images, of any of those kinds. `source` then holds only unseen ones.
        data_dir: Where data sets and files are looked for, and downloaded to.
        held_out: The share or number of the images that the classifier is not trained on, where
            the source has no separate training set.
        fit: How many images detectors are fitted on.
        calibration: How many images set the threshold, and validate training.
        reference: How many clean images some detectors get to compare with.
        test: How many images the results are measured on; by default the rest.
        shuffle: Shuffle the images before they are split. Turn it off only if their order is random
            already.
        seed: The seed of the shuffle before splitting.
        deal: Any value but 0 divides the unseen images among their splits anew, with that seed.
            `train` stays the same.
        class_names: The class folders in the classifier's order: a list, a mapping to indices, or a
            text file with one on each line. By default they are sorted, as by ImageFolder. A list
            may repeat a name that no folder has. Folders that are named by WordNet ids need no list
            if the model has ImageNet's 1,000 classes.
        size: A side, or [height, width]. By default the classifier's or the images' own.
        channels: 1 for grey, 3 for colour. By default the classifier's or the images' own.
        resize: How an image of another size is fitted. `crop` keeps the proportions and takes the
            centre, `stretch` keeps all of the image, and `squash` and `border` are timm's. By
            default the classifier's way, or `crop`. Setting the key `crop` also selects that way.
        crop: The share of the resized side that `crop` keeps. By default the classifier's, or 1.
        interpolation: The filter for resizing. By default the classifier's, or bilinear.
        num_workers: Processes that read a folder or a Dataset. By default they suit the cores.
        content_order: Read all images into memory, and sort them by a hash of their pixels before
            the shuffle. Every copy of a data set then gives the same splits, however it is stored.
    """

    source: Any = "sample"
    train_source: Any = None
    data_dir: str = "data"
    held_out: float = HELD_OUT
    fit: float = SHARES["fit"]
    calibration: float = SHARES["calibration"]
    reference: float = SHARES["reference"]
    test: float | None = None
    shuffle: bool = True
    seed: int = 0
    class_names: list[str] | dict[str, int] | str | None = None
    size: int | list[int] | None = None
    channels: int | None = None
    resize: Resize | None = None
    crop: float | None = None
    interpolation: Interpolation | None = None
    num_workers: int | None = None
    deal: int = 0
    content_order: bool = False

    def __post_init__(self) -> None:
        for name in (key.name for key in fields(self) if key.type is not Any):
            object.__setattr__(self, name, all_native(getattr(self, name)))
        check_limits({name: getattr(self, name) for name in ("seed", "size", "channels")})

    def __getitem__(self, split: str) -> Images:
        return self.splits[split]

    @cached_property
    def sources(self) -> Sources:
        """Return the opened files, which all datamodules of this data set share."""
        return open_sources(self)

    @cached_property
    def splits(self) -> "Splits":
        """Return the splits as they are without a classifier."""
        return load_data(self, self.sources)

    def describe(self) -> dict[str, Any]:
        """Return the settings as plain values. Objects appear as their kind and size."""
        return {key.name: _plain(getattr(self, key.name)) for key in fields(self)}


@dataclass(frozen=True, eq=False)
class Splits:
    """A data set's splits, sized and labelled for one classifier.

    Args:
        model_classes: The number of that classifier's classes, if there is one.
        notes: Sentences that tell the user what was chosen for them.
        copies: How many images each split has lost, because another split has them too.
    """

    images: Mapping[str, Images]
    sources: Sources
    preprocessing: Preprocessing
    model_classes: int | None
    label_names: dict[int, str]
    notes: list[str]
    copies: Mapping[str, int] = field(default_factory=dict)

    def __getitem__(self, split: str) -> Images:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        images = self.images[split]
        remedy = " ".join(
            [
                *self.copies_note,
                "Add images, or raise that split's size under `data` (for `train`, lower "
                "`data.held_out`).",
            ]
        )
        require(len(images), f"The `{split}` split is needed but has no images. {remedy}")
        return images

    @property
    def copies_note(self) -> list[str]:
        """Return a sentence that counts the copies which are left out, if there are any."""
        listed = ", ".join(f"{count:,} of `{name}`" for name, count in self.copies.items() if count)
        said = "images are copies of ones in another split, and are left out as duplicates"
        return [f"{sum(self.copies.values()):,} {said}: {listed}."] if listed else []

    def compared(self, used: Usage) -> "Splits":
        """Return the splits without the copies that only reading the `used` images shows."""
        return self.keeping(without_read_copies(self.images, used, self.sources.train))

    def keeping(self, images: Mapping[str, Images]) -> "Splits":
        """Return the splits with these `images`, and count the others as copies."""
        names = (name for name in SPLITS if not (self.pooled and name == "fit"))
        lost = {n: self.copies.get(n, 0) + len(self.images[n]) - len(images[n]) for n in names}
        return replace(self, images=images, copies=lost)

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the images' (C, H, W)."""
        return self.preprocessing.shape

    @property
    def pooled(self) -> bool:
        """Return whether `fit` and `calibration` are the same images, which have to take turns."""
        return self.images["fit"] is self.images["calibration"]

    @property
    def for_patterns(self) -> Images:
        """Return the images that universal attacks learn on, which are never the test split's."""
        return self["fit" if len(self.images["fit"]) else "calibration"]

    @cached_property
    def classes(self) -> int:
        """Return the classifier's number of classes or, without one, read all labels to count them."""
        labels = (images.labels for images in self.images.values())
        return self.model_classes or int(torch.cat([*labels]).max()) + 1


def open_sources(data: Data) -> Sources:
    """Find the files of `data`, and read their shapes and class folders."""
    folder = Path(data.data_dir).expanduser()
    train, unseen = read_source(data.source, folder)
    if data.train_source is not None:
        named = isinstance(data.source, str) and isinstance(data.train_source, str)
        same = data.train_source == data.source if named else data.train_source is data.source
        require(
            not same,
            "`data.train_source` is the same as `data.source`, so the test images would be training "
            "images. Leave `train_source` out, and advjury splits `source` itself.",
        )
        official, other = read_source(data.train_source, folder)
        train = other if official is None else official
    for store in (train, unseen):
        if isinstance(store, DatasetStore):
            store.num_workers = data.num_workers
    order = data.class_names
    if isinstance(order, str):
        order = read_class_names(find_file(order, folder))
    keys = ("size", "channels", "resize", "crop", "interpolation")
    requested = {key: getattr(data, key) for key in keys if getattr(data, key) is not None}
    return label_folders(Sources(train, unseen, folder, requested), order)


def load_data(
    data: Data,
    sources: Sources,
    model: LoadedModel | None = None,
    needs: SplitNeeds = NO_NEEDS,
    used: Usage | None = None,
) -> Splits:
    """Split the images. `model` gives their default size, their classes and any missing labels.

    Args:
        used: Which images of a large Dataset are read to look for copies. By default all are.
    """
    class_names, note = model.class_names if model else (), ""
    if model and data.class_names is None:
        sources, class_names, note = match_to_model(sources, model)
    notes, label_names = [note] if note else [], dict(enumerate(class_names))
    if not label_names:
        label_names = sources.folder_names
    elif data.class_names is not None:
        label_names |= {k: name for k, name in sources.folder_names.items() if not wordnet_id(name)}
    notes += sources.notes
    if few := _sizes_for_few(data, sources, needs):
        notes.append(note_on_few(few))
    preprocessing = sources.preprocessing(model.preferred if model else {})
    if data.content_order:
        sources = replace(
            sources,
            train=sources.train and in_content_order(sources.train, preprocessing),
            unseen=in_content_order(sources.unseen, preprocessing),
        )

    def shuffled(store: Store) -> Images:
        ids = torch.arange(store.count, device="cpu")
        if data.shuffle:
            generator = torch.Generator().manual_seed(data.seed)
            ids = torch.randperm(store.count, generator=generator, device="cpu")
        return Images(store, ids, preprocessing, _missing_labels(store, model) if model else None)

    train = None if sources.train is None else shuffled(sources.train)
    images = _split(data, train, shuffled(sources.unseen), few)
    classes = model.spec.classes if model else None
    splits = Splits(images, sources, preprocessing, classes, label_names, notes)
    # A trained classifier has seen all of its `train` split, whichever version of advjury made it.
    train_is_seen = train is not None or bool(model and model.trained_by_advjury)
    splits = splits.keeping(without_exact_copies(images, train_is_seen))
    if any(isinstance(store, DatasetStore) for store in sources.stores):
        splits = splits.compared(dict.fromkeys(SPLITS) if used is None else used)
    return splits


def _missing_labels(store: Store, model: LoadedModel) -> Predictions | None:
    """Let the model label a store that has no labels. Those of any other store are checked."""
    if store.known_labels is None:
        return Predictions(model.classifier, store.count)
    largest, classes = int(store.known_labels.max()), model.spec.classes
    require(
        largest < classes,
        f"The labels go up to {largest}, but the classifier has {classes} classes. "
        "Number them from 0, in the classifier's order.",
    )
    return None


def _split(
    data: Data, train: Images | None, unseen: Images, few: Mapping[str, int]
) -> dict[str, Images]:
    if train is None:
        count = _count("held_out", data.held_out, len(unseen))
        count = len(unseen) - few["train"] if "train" in few else count
        require(
            count <= len(unseen),
            f"held_out is {count}, but there are {len(unseen)} images. Lower `data.held_out`.",
        )
        train, unseen = unseen[count:], unseen[:count]
    if data.deal:
        generator = torch.Generator().manual_seed(derive_seed("deal", data.deal))
        unseen = unseen[torch.randperm(len(unseen), generator=generator, device="cpu")]

    wanted = {name: few.get(name, 0) if few else getattr(data, name) for name in SPLITS[1:-1]}
    sizes = {name: _count(name, size, len(unseen)) for name, size in wanted.items()}
    left = len(unseen) - sum(sizes.values())
    test = max(left, 1) if data.test is None else _count("test", data.test, len(unseen))
    asked = ", ".join(f"{name} {size}" for name, size in (sizes | {"test": test}).items())
    require(
        test <= left,
        f"The splits ({asked}) need more than the {len(unseen)} images that the classifier has not "
        "seen. Make them smaller under `data`, as in `data.fit: 0.2`.",
    )
    # The test split is read from the far end, so that resizing the others never changes it.
    splits = {"train": train, "test": unseen[len(unseen) - 1 - torch.arange(test)]}
    for name, size in sizes.items():
        splits[name], unseen = unseen[:size], unseen[size:]
    return splits | ({"calibration": splits["fit"]} if is_pooled(few) else {})


def _sizes_for_few(data: Data, sources: Sources, needs: SplitNeeds) -> dict[str, int]:
    """Return `sizes_for_few` of this data set. Sizes that the user has set always stand."""
    count = sources.unseen.count
    unseen = count if sources.train else min(count, _count("held_out", data.held_out, count))
    if any(getattr(data, name) != getattr(Data, name) for name in SPLITS[1:]):
        return {}
    if data.held_out != HELD_OUT:
        needs = needs._replace(min_calibration_images=0)
    return sizes_for_few(None if sources.train else count, unseen, needs)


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
