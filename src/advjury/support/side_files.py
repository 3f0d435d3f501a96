"""This module tells a folder's photos from the masks, thumbnails and the like that lie with them."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from advjury.errors import DataWarning, InputError, require
from advjury.support.image_files import Preprocessing, describe_skipped, find_images

_DERIVED = (
    r"masks?|segs?|segm|segmentations?\w*|trimaps?|mattes?|gt|ground[-_ ]?truths?|labels?"
    r"|annotations?|thumbs?|thumbnails?|previews?|checkpoints?|overlays?|heatmaps?|depth"
)
# `lung_masks` and `thumbs-128` are side folders. `with_mask` and `thumbs_up` are not.
_SIDE_FOLDER = re.compile(
    rf"[\W_]*(?:(?:{_DERIVED}|caches?|trash)|.*[\W_](?:masks|thumbs|thumbnails|checkpoints))"
    r"(?:[\W_]*(?:\d+(?:x\d+|px)?|small|medium|large|cache|images?|imgs?|maps?|png|jpe?g))?[\W_]*"
)
_SIDE_FILE = re.compile(rf"(.+?)[-_. ](?:{_DERIVED})(?:[-_ ]?\d+)?|(?:thumb|thumbnail)[-_](.+)")
_PHOTO_FOLDER = re.compile(
    r"images?|imgs?|photos?|pictures?|originals?|raw|rgb|full|jpe?g(images)?"
)
_COMPARED = 4
_GLANCE = Preprocessing(1, 16, 16, "stretch")
_FEW_SHADES = 8


def readable_images(given: Sequence[Path]) -> list[Path]:
    """Return the photos in these files and folders, and warn of any files that are left out."""
    skipped: list[Path] = []
    paths, side_files = find_photos(given, skipped)
    if skipped:
        warnings.warn(describe_skipped(skipped), DataWarning, stacklevel=2)
    if side_files:
        warnings.warn(describe_side_files(side_files), DataWarning, stacklevel=2)
    require(paths, f"There are no images in '{given[0]}'. Check the path.")
    return paths


def find_photos(paths: Sequence[Path], skipped: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return what `find_images` does in two lists: the photos, and the side files in the folders."""
    photos, every = [], []
    for path in paths:
        every += (files := find_images([path], skipped))
        photos += without_side_files(path.expanduser(), files)
    kept = dict.fromkeys(photos)
    return list(kept), [file for file in dict.fromkeys(every) if file not in kept]


def without_side_files(folder: Path, files: Sequence[Path], one_class: bool = False) -> list[Path]:
    """Return those of the `files` in and below `folder` that are not made from the others.

    Unless `folder` is `one_class`, a name such as `mask` may be a class. It is then a side folder
    only beside the photos themselves.
    """
    depth, loose, parts = len(folder.parts), [], dict[str, list[Path]]()
    for file in files:
        if len(file.parts) > depth + 1:
            parts.setdefault(file.parts[depth], []).append(file)
        else:
            loose.append(file)
    loose = _without_companions(loose)
    parts = {
        name: without_side_files(folder / name, inside, one_class) for name, inside in parts.items()
    }
    main = next((name for name in parts if _PHOTO_FOLDER.fullmatch(name.lower())), None)
    photos = max(loose, parts.get(main or "", []), key=len)
    named = {name for name in parts if _SIDE_FOLDER.fullmatch(name.lower())}
    has_others = bool(loose or parts.keys() - named)
    kept = set(loose)
    for name, inside in parts.items():
        if name in named:
            is_side = has_others and (one_class or 2 * len(photos) >= len(inside))
        else:
            is_side = inside is not photos and _are_made_from(inside, photos)
        kept.update(() if is_side else inside)
    return list(files) if len(kept) == len(files) else [file for file in files if file in kept]


def describe_side_files(files: Sequence[Path]) -> str:
    """Return a sentence that counts the files which `without_side_files` left out."""
    return (
        f"{len(files):,} of the files are taken for masks, thumbnails or the like, and are left out "
        f"(such as {'/'.join(files[0].parts[-3:])!a})."
    )


def repeats_classes(name: str, inner: set[str], classes: set[str]) -> bool:
    """Return whether a folder among `classes`, which holds the folders `inner`, is none of them."""
    mirrors = bool(inner) and inner <= classes - {name}
    is_named = _SIDE_FOLDER.fullmatch(name.lower()) is not None
    return is_named and (mirrors or name.lower().strip("_") == "thumbnails")


def _without_companions(files: list[Path]) -> list[Path]:
    """Leave out `7_mask.png` and `thumb_7.png` beside `7.png`."""
    stems = [file.stem.lower() for file in files]
    known, matches = set(stems), map(_SIDE_FILE.fullmatch, stems)
    return [
        f
        for f, match in zip(files, matches, strict=True)
        if not (match and (match[1] or match[2]) in known)
    ]


def _are_made_from(files: list[Path], photos: list[Path]) -> bool:
    """Return whether `files` have the names of `photos`, and are drawings or other forms of them."""
    if len(photos) < 2 or len(files) < 2:
        return False
    by_stem = {photo.stem: photo for photo in photos}
    pairs = [(file, by_stem[file.stem]) for file in files if file.stem in by_stem]
    if len(pairs) < 0.9 * len(files):
        return False
    try:
        columns = list(zip(*pairs[:: -(-len(pairs) // _COMPARED)], strict=True))
        if all(map(_is_drawn, columns[0])) and not any(map(_is_drawn, columns[1])):
            return True
        these, those = (np.stack([_GLANCE.read(f).flatten() for f in column]) for column in columns)
    except InputError:  # it is named when its batch comes
        return False
    distances = np.abs(these[:, None] - those).mean(2)
    to_others = np.where(np.eye(len(these), dtype=bool), np.inf, distances).min(1)
    return bool((distances.diagonal() < to_others / 2).all())


def _is_drawn(file: Path) -> bool:
    shades = Preprocessing(1, 32, 32, "stretch", interpolation="nearest").read(file).unique()
    return len(shades) <= _FEW_SHADES
