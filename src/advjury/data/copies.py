"""Keeping all copies of an image in one split.

Arrays are compared by their pixels, and files by their bytes. A run also compares the pixels of the
images that it uses, with at most 100 million values of `train`, and of up to 5,000 training images
that it does not use. The classifier's own training images are never dropped.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import torch

from advjury.data.stores import Images, Marker, Store, pixel_marks
from advjury.data.torch_datasets import DatasetStore

Usage = Mapping[str, int | None]
"""How many of each split's first images are in use. None stands for all of them."""

_READ_AT_ONCE = 64
# How much of a `train` split is read only to be compared: it can hold millions of photos.
_MOST_VALUES, _MOST_UNUSED = 10**8, 5000


class _Image(NamedTuple):
    split: str
    place: int
    row: int


def usage(counts: Iterable[tuple[str, int | None]]) -> Usage:
    """Return the largest of each split's `counts`."""
    used: dict[str, int | None] = {}
    for split, count in counts:
        most = used.get(split, 0)
        used[split] = None if count is None or most is None else max(count, most)
    return used


def without_exact_copies(splits: Mapping[str, Images], train_is_seen: bool) -> dict[str, Images]:
    """Return `splits` with each image in one of them only, as far as their stores' markers can tell.

    An image stays in the split of its first row in the source, so that all lose the same share.
    If `train_is_seen` by the classifier already, that split keeps all of its own.
    """
    kept = dict(splits)
    for way in dict.fromkeys(way for images in splits.values() for way in images.store.markers()):
        markers = {name: kept[name].store.markers().get(way, []) for name in _distinct(kept)}
        dropped: dict[str, list[int]] = {name: [] for name in markers}
        for group in _groups(kept, markers):
            first = min(group, key=lambda i: (not (train_is_seen and i.split == "train"), i.row))
            for image in group:
                if _home(image, kept) != _home(first, kept):
                    dropped[image.split].append(image.place)
        kept = _without(kept, dropped)
    return kept


def _groups(
    splits: Mapping[str, Images], markers: Mapping[str, list[Marker]]
) -> list[list[_Image]]:
    """Return the sets of equal images that span several splits."""
    names = [name for name in markers if markers[name]]
    groups = [[_Image(n, *pair) for n in names for pair in enumerate(splits[n].ids.tolist())]]
    for step in range(max(map(len, markers.values()))):
        finer: dict[Hashable, list[_Image]] = {}
        for name in names:
            members = [(n, i) for n, group in enumerate(groups) for i in group if i.split == name]
            marks = markers[name][step]([image.row for _, image in members])
            for (number, image), mark in zip(members, marks, strict=True):
                finer.setdefault((number, mark), []).append(image)
        groups = [
            g for g in finer.values() if g[1:] and _home(g[0], splits) != _home(g[-1], splits)
        ]
    return groups


def without_read_copies(
    splits: Mapping[str, Images], used: Usage, seen: Store | None
) -> dict[str, Images]:
    """Return `splits` without the `used` images whose pixels an earlier split has too.

    Args:
        seen: The classifier's training images. Some are compared even if they are not in use.
    """
    stores = {images.store for images in splits.values()}
    alike = (
        len({(type(s), s.prepared, frozenset(s.shapes if s.prepared else ())) for s in stores}) == 1
    )
    if not used or (alike and all(store.markers().keys() - {"files"} for store in stores)):
        return dict(splits)
    earlier, dropped = set[Hashable](), dict[str, list[int]]()
    for name in _distinct(splits):
        images, marks = splits[name], list[Hashable]()
        wanted = _wanted(name, images, used, seen)
        while len(marks) < min(len(images), wanted + len(dropped.setdefault(name, []))):
            unread = images[len(marks) : wanted + len(dropped[name])]
            for place, mark in enumerate(_read_marks(unread, alike), len(marks)):
                marks.append(mark)
                if mark in earlier:
                    dropped[name].append(place)
                elif _takes_turns(name, splits):
                    earlier.add(mark)
        earlier.update(marks)
    return _without(splits, dropped)


def _wanted(name: str, images: Images, used: Usage, seen: Store | None) -> int:
    """Return how many of a split's first images have to be compared."""
    wanted = len(images) if (count := used.get(name, 0)) is None else count
    if name != "train":
        return wanted
    most = _MOST_VALUES // math.prod(images.preprocessing.shape)
    if not isinstance(images.store, DatasetStore):  # whose items are read anyway, to identify them
        wanted = min(wanted, most)
    return max(wanted, min(most, _MOST_UNUSED) if images.store is seen else 0)


def _read_marks(images: Images, as_kept: bool) -> list[Hashable]:
    if as_kept and isinstance(images.store, DatasetStore):
        return images.store.digests(images.ids.tolist())
    parts = (images[n : n + _READ_AT_ONCE] for n in range(0, len(images), _READ_AT_ONCE))
    return [mark for part in parts for mark in pixel_marks(part.pixels)]


def _distinct(splits: Mapping[str, Images]) -> list[str]:
    """Return the splits' names from the earliest, with one name for two that are the same images."""
    names = ("train", "fit", "calibration", "reference", "test")
    return [name for name in names if not (name == "fit" and _takes_turns("calibration", splits))]


def _takes_turns(name: str, splits: Mapping[str, Images]) -> bool:
    return name == "calibration" and splits["fit"] is splits["calibration"]


def _home(image: _Image, splits: Mapping[str, Images]) -> Hashable:
    """Return what copies must share. Images that take turns to fit and calibrate are each alone."""
    return image if _takes_turns(image.split, splits) else image.split


def _without(splits: Mapping[str, Images], dropped: Mapping[str, list[int]]) -> dict[str, Images]:
    kept = dict(splits)
    for name, places in dropped.items():
        if places:
            stays = torch.ones(len(splits[name]), dtype=torch.bool, device="cpu")
            stays[places] = False
            kept[name] = splits[name][stays]
    return kept | ({"fit": kept["calibration"]} if _takes_turns("calibration", splits) else {})
