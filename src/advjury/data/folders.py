"""Folders of image files, read one batch at a time."""

import os
import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image
from torch import Tensor

from advjury.data.arrays import stacked
from advjury.data.layouts import Listing, read_layout
from advjury.data.stores import Shape, Store, spread
from advjury.errors import InputError, require
from advjury.support.image_files import Preprocessing, open_image
from advjury.support.text_files import read_text

_CHECKED_FILES = 1000
_DECODED_BYTES = 20_000_000
_MOST_NAME_BYTES = 100_000_000


class FolderStore(Store):
    """`ROOT/CLASS/**/FILE`, or unlabelled files. Making one opens only a sample of them."""

    prepared = False

    def __init__(self, listing: Listing) -> None:
        depth, self.files = len(listing.root.parts), listing.files
        self.names = list(map(normal_name, listing.names))
        self.classes = set(map(normal_name, listing.folders))
        self.count, self.known_labels = len(self.files), None
        self._stamps = [("/".join(file.parts[depth:]), *_stamp(file)) for file in self.files]
        decode = sum(size for _, size, _ in self._stamps) <= _DECODED_BYTES
        self.shapes = [
            _shape(self.files[row], decode) for row in spread(self.count, _CHECKED_FILES)
        ]

    def pixels(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        files = (self.files[row] for row in rows.tolist())
        return stacked(preprocessing.read_all(files), preprocessing)

    def contents(self, rows: Tensor) -> list[Hashable]:
        return [(self._stamps[row][1], _sample(self.files[row])) for row in rows.tolist()]

    def identity(self, rows: Tensor) -> Any:
        return [self._stamps[row] for row in rows.tolist()]


def read_folder(root: Path) -> tuple[Store | None, Store]:
    """Return the images of `train/`, if there is also a `test/` or `val/`, and the others."""
    train, other = read_layout(root)
    return train and FolderStore(train), FolderStore(other)


def read_class_names(path: Path) -> list[str]:
    """Return a name for each line that is not empty."""
    too_large = f"'{path}' is over 100 MB, too large for class names. Is it the right file?"
    lines = read_text(path, _MOST_NAME_BYTES, too_large).splitlines()
    return [line.strip() for line in lines if line.strip()]


def picture_shape(image: Image.Image) -> Shape:
    """Return (C, H, W), with 1 channel for grey and 3 for anything else."""
    grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
    return 1 if grey else 3, image.height, image.width


def normal_name(name: str) -> str:
    """Return a name in one Unicode form, whichever system saved it, and with stray bytes escaped."""
    return unicodedata.normalize("NFC", os.fsencode(str(name)).decode(errors="backslashreplace"))


def _shape(file: Path, decode: bool) -> Shape:
    with open_image(file) as image:
        if decode:
            image.load()
        channels, height, width = picture_shape(image)
        # PNG's own `getexif` would decode the whole file.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        upright = not turned or image.format == "TIFF"  # its reader has turned the size already
    return (channels, height, width) if upright else (channels, width, height)


def _sample(file: Path) -> int:
    """Hash a file's middle. With its size, that tells it from others without reading it whole."""
    with suppress(OSError), file.open("rb") as opened:
        opened.seek(max(0, file.stat().st_size // 2 - 8192))
        return hash(opened.read(16384))
    return hash(file)  # reading its image will say what is wrong


def _stamp(file: Path) -> tuple[int, int]:
    try:
        status = file.stat()
    except OSError as error:
        raise InputError(f"Cannot read '{file}': {error.strerror}. Replace or remove it.") from None
    require(status.st_size, f"Cannot read '{file}': it is empty. Replace or remove it.")
    return status.st_size, status.st_mtime_ns
