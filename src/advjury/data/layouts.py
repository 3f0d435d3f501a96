"""How data sets are laid out on disk: their splits, wrappers and class folders."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from advjury.data.label_tables import label_tables, read_labels
from advjury.errors import DataWarning, InputError
from advjury.support.image_files import describe_skipped, find_images, is_hidden
from advjury.support.side_files import repeats_classes, without_side_files

_UNSEEN = ("test", "testing", "val", "valid", "validation", "eval")  # in order of preference
_SPLIT = re.compile(
    rf"(?:[a-z0-9]+[-_])?(train|training|{'|'.join(_UNSEEN)})(?:[-_ ]?(?:set|data|images|\d+))?"
)
_WRAPPER = re.compile(r"images?|imgs?|jpe?g(?:images)?|data|cls-loc|\d+_objectcategories")
_DRAWN = re.compile(r"annotations?|masks?|labels?|trimaps?|segmentation\w*")
_FEWEST_LOOSE = 0.2  # the share of the files that loose photos have beside four side folders
_PACKED = {
    "**/data_batch_1": ("cifar10", "`cifar-10-batches-py`"),
    "**/cifar-100-python": ("cifar100", "`cifar-100-python`"),
    "**/*-idx3-ubyte*": ("mnist", "`MNIST`"),
    "**/*_32x32.mat": ("svhn", "the .mat files"),
}


class Listing(NamedTuple):
    """One split's files, and each one's class; no `names` if they are unlabelled."""

    root: Path
    files: list[Path]
    names: list[str]
    folders: list[str]
    """All that could be classes, also those without images."""
    side_files: Sequence[Path] = ()
    """The masks, thumbnails and the like that are left out of `files`."""
    numbered: bool = False
    """Whether the `names` are class indices, from a table."""


def read_layout(root: Path) -> tuple[Listing | None, Listing]:
    """Return the training images, if others are set apart from them, and those others."""
    skipped: list[Path] = []
    if not (files := find_images([root], skipped)):
        raise InputError(_no_images(root, skipped))
    if skipped:
        _warn(f"In '{root}', {describe_skipped(skipped)}")
    home, inside = root, files
    while not (splits := _splits(parts := _parts(home, inside))) and len(parts) == 1:
        ((name, inside),) = parts.items()
        home = home / name
    if not splits or 2 * sum(map(len, parts.values())) < len(files):
        return None, _listing(root, files)
    found = {kind: _listing(home / name, parts[name]) for kind, name in splits.items()}
    train = found.get("train") or found.get("training")
    if not (unseen := [found[kind] for kind in _UNSEEN if kind in found]):
        assert train is not None
        return None, train
    other = max(unseen, key=lambda listing: len(set(listing.names)) > 1)  # labelled first
    if (
        train
        and len(set(other.names)) == 1
        and not other.numbered
        and other.names[0] not in train.folders
    ):
        other = other._replace(names=[], folders=[])  # such as `test/unknown`
    return train, other


def _parts(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    parts: dict[str, list[Path]] = {}
    for file in files:
        if len(file.parts) > len(root.parts) + 1:
            parts.setdefault(file.parts[len(root.parts)], []).append(file)
    return parts


def _splits(parts: dict[str, list[Path]]) -> dict[str, str]:
    """Return the folders that are splits, by kind. `train` may be a class, as `bullet_train` is."""
    matches = {
        name: _SPLIT.fullmatch(name.lower()) for name in sorted(parts, key=len, reverse=True)
    }
    kinds = {match[1]: name for name, match in matches.items() if match}
    others = sum(match is None for match in matches.values())
    both = kinds.keys() & {"train", "training"} and kinds.keys() & set(_UNSEEN)
    plain = all(name.lower() == kind for kind, name in kinds.items())
    return kinds if not others or (both and (plain or others == 1)) else {}


def _listing(root: Path, files: list[Path]) -> Listing:
    parts, photos = _parts(root, files), files
    has_siblings, is_wrapped = len(parts) > 1, any(map(_WRAPPER.fullmatch, map(str.lower, parts)))
    # A stray picture must not make the class `fake` a side folder of the class `original`.
    if is_wrapped or sum(map(len, parts.values())) <= (1 - _FEWEST_LOOSE) * len(files):
        parts = _parts(root, photos := without_side_files(root, files))
    # A few pictures beside class folders are strays; so is a small folder among many pictures.
    if 2 * sum(map(len, parts.values())) < len(photos):
        listing = Listing(root, photos, [], [])
    else:
        listing = _wrapped(root, parts, has_siblings) or _class_folders(root, parts)
    if len(listing.files) < len(files):
        kept = {*listing.files, *(file for file in photos if file.parent == listing.root)}
        listing = listing._replace(side_files=[file for file in files if file not in kept])
    return _with_listed_labels(listing, root)


def _wrapped(root: Path, parts: dict[str, list[Path]], has_siblings: bool) -> Listing | None:
    """Return the listing of a folder such as `images`, if that is all that `root` holds."""
    undrawn = [name for name in parts if not _DRAWN.fullmatch(name.lower())]
    if len(undrawn) == 1:
        name, inner = undrawn[0], _parts(root / undrawn[0], parts[undrawn[0]])
        if _WRAPPER.fullmatch(name.lower()) or name == root.name:
            if inner or has_siblings:
                return _listing(root / name, parts[name])
        elif len(parts) == 1 and len(inner) > 1:
            _warn(
                f"'{root}' holds the one folder '{name}', so the {len(inner)} folders inside it "
                f"are not taken as classes. If they are classes, set the source to '{root / name}'."
            )
    return None


def _class_folders(root: Path, parts: dict[str, list[Path]]) -> Listing:
    side = {n for n in parts if repeats_classes(n, {*_parts(root / n, parts[n])}, {*parts})}
    side = side if side != parts.keys() else set()
    nested = [
        (file, name)
        for name, inside in parts.items()
        if name not in side
        for file in without_side_files(root / name, inside, one_class=True)
    ]
    folders = [path.name for path in root.iterdir() if path.is_dir() and not is_hidden(path.name)]
    classes = [name for name in folders if name not in side]
    return Listing(root, [file for file, _ in nested], [name for _, name in nested], classes)


def _with_listed_labels(listing: Listing, folder: Path) -> Listing:
    """Return `listing` with the labels of a table in `folder`, unless it has classes already."""
    if len(set(listing.names)) > 1 or listing.numbered or not (tables := label_tables(folder)):
        return listing
    for table in tables:
        if names := read_labels(table, listing.files):
            return listing._replace(
                names=names, folders=[], numbered=all(map(str.isdecimal, names))
            )
    _warn(
        f"The labels in '{tables[0]}' are not read, so the classifier's predictions are used as "
        "labels. To use your own, list each file with a `label` in a CSV file, or sort the images "
        "into class folders."
    )
    return listing


def _no_images(root: Path, skipped: list[Path]) -> str:
    for pattern, (source, content) in _PACKED.items():
        if next(root.glob(pattern), None):
            return (
                f"'{root}' holds a packed data set and no image files. Set `source: {source}`, and "
                f"set --data-dir to the folder that contains {content}."
            )
    others = f" {describe_skipped(skipped)}" if skipped else ""
    return f"'{root}' holds no images (JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF or PPM).{others}"


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)
