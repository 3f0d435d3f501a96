"""How data sets are laid out on disk: their splits, wrappers and class folders."""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

from advjury.errors import DataWarning, InputError
from advjury.support.image_files import describe_skipped, find_images, is_hidden
from advjury.support.text_files import read_text

_UNSEEN = ("test", "testing", "val", "valid", "validation", "eval")  # in order of preference
_SPLIT = re.compile(
    rf"(?:[a-z0-9]+[-_])?(train|training|{'|'.join(_UNSEEN)})(?:[-_ ]?(?:set|data|images|\d+))?"
)
_WRAPPER = re.compile(r"images?|imgs?|jpe?g(?:images)?|data|cls-loc|\d+_objectcategories")
_DRAWN = re.compile(r"annotations?|masks?|labels?|trimaps?|segmentation\w*")
_LABEL_FILE = re.compile(r".*(?:label|annot|solution|truth|gt-|metadata).*\.(?:csv|txt|mat|json)")
_PACKED = {
    "**/data_batch_1": "CIFAR-10. Set `source: cifar10`, with the folder above `cifar-10-batches-py`",
    "**/cifar-100-python": "CIFAR-100. Set `source: cifar100`, with the folder above `cifar-100-python`",
    "**/*-idx3-ubyte*": "MNIST's files. Set `source: mnist`, with the folder above `MNIST/raw`",
    "**/*_32x32.mat": "SVHN. Set `source: svhn`, with this folder",
}
_MOST_TEXT_BYTES = 100_000_000


class Listing(NamedTuple):
    """One split's files, and each one's class; no `names` if they are unlabelled."""

    root: Path
    files: list[Path]
    names: list[str]
    folders: list[str]
    """All that could be classes, also those without images."""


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
    if train and len(set(other.names)) == 1 and other.names[0] not in train.folders:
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
    parts = _parts(root, files)
    # A few pictures beside class folders are strays; so is a small folder among many pictures.
    if 2 * sum(map(len, parts.values())) < len(files):
        return _unlabelled(root, files)
    if (table := root / "val_annotations.txt").is_file():  # Tiny ImageNet's
        lines = read_text(table, _MOST_TEXT_BYTES, f"'{table}' is over 100 MB. Check the file.")
        rows = {cells[0]: cells[1] for cells in map(str.split, lines.splitlines()) if cells[1:]}
        for file in (file for file in files if file.name not in rows):
            raise InputError(f"'{table}' does not list '{file.name}'. Add its class, or remove it.")
        return Listing(root, files, [rows[file.name] for file in files], [])
    photos = [name for name in parts if not _DRAWN.fullmatch(name.lower())]
    if len(photos) == 1:
        name, inner = photos[0], _parts(root / photos[0], parts[photos[0]])
        if _WRAPPER.fullmatch(name.lower()) or name == root.name:
            if inner or len(parts) > 1:
                return _listing(root / name, parts[name])
            _unlabelled(root, files)
        elif len(parts) == 1 and len(inner) > 1:
            _warn(
                f"'{root}' holds the one folder '{name}', so the {len(inner)} folders in that are not "
                f"taken as classes. If they are, set the source to '{root / name}'."
            )
    nested = [(file, name) for name, inside in parts.items() for file in inside]
    folders = [path.name for path in root.iterdir() if path.is_dir() and not is_hidden(path.name)]
    return Listing(root, [file for file, _ in nested], [name for _, name in nested], folders)


def _unlabelled(root: Path, files: list[Path]) -> Listing:
    if tables := sorted(
        path.name for path in root.iterdir() if _LABEL_FILE.match(path.name.lower())
    ):
        _warn(
            f"The labels in '{root / tables[0]}' are not read, so the classifier's predictions stand "
            "in. To use them, sort the images into class folders, or pass a Dataset."
        )
    return Listing(root, files, [], [])


def _no_images(root: Path, skipped: list[Path]) -> str:
    for pattern, remedy in _PACKED.items():
        if next(root.glob(pattern), None):
            return f"'{root}' holds no image files, but {remedy} as --data-dir."
    others = f" {describe_skipped(skipped)}" if skipped else ""
    return f"'{root}' holds no images (JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF or PPM).{others}"


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)
