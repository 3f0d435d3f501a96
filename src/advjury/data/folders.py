"""Folders of image files, read one batch at a time."""

import os
import unicodedata
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advjury.data.arrays import stacked
from advjury.data.layouts import Listing, read_layout
from advjury.data.stores import Marker, Shape, Store, spread
from advjury.errors import InputError, require
from advjury.support.image_files import Preprocessing, open_image
from advjury.support.image_headers import displayed, orientation
from advjury.support.storage import file_hash, fingerprint
from advjury.support.text_files import read_text

_CHECKED_FILES = 1000
_DECODED_BYTES = 20_000_000
_MOST_NAME_BYTES = 100_000_000
_RECODED = ("1", "L", "P", "PA")  # a file may hold the same picture as RGB


class FolderStore(Store):
    """`ROOT/CLASS/**/FILE`, or unlabelled files. Making one opens only a sample of them.

    Empty files are refused, and the headers of up to 1,000 files are read at the start. Any other
    unreadable file is named when it is first needed.
    """

    prepared = False

    def __init__(self, listing: Listing) -> None:
        depth, self.files = len(listing.root.parts), listing.files
        self.names = list(map(normal_name, listing.names))
        self.classes = set(map(normal_name, listing.folders))
        self.count, self.known_labels, self.side_files = len(self.files), None, listing.side_files
        if listing.numbered:
            self.known_labels = torch.tensor(list(map(int, self.names)), device="cpu")
            self.names = []
        self._stamps = [("/".join(file.parts[depth:]), *_stamp(file)) for file in self.files]
        decode = sum(size for _, size, _ in self._stamps) <= _DECODED_BYTES
        self.shapes, self._digests = [], list[str]()
        for row in spread(self.count, _CHECKED_FILES):
            with open_image(self.files[row]) as image:
                picture = displayed(image) if decode else None
                self.shapes.append(
                    _stated_shape(image) if picture is None else picture_shape(picture)
                )
                if picture is not None and self.count <= _CHECKED_FILES:
                    self._digests.append(picture_digest(picture))

    def pixels(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        files = (self.files[row] for row in rows.tolist())
        return stacked(preprocessing.read_all(files), preprocessing)

    def markers(self) -> dict[str, list[Marker]]:
        def of_files(mark: Callable[[Path], Hashable]) -> Marker:
            return lambda rows: [_mark(self.files[row], mark) for row in rows]

        def sizes(rows: list[int]) -> list[Hashable]:
            return [self._stamps[row][1] for row in rows]

        ways = {"files": [sizes, of_files(_middle), of_files(file_hash)]}
        if self._digests:
            ways["pictures"] = [lambda rows: [self._digests[row] for row in rows]]
        return ways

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


def picture_digest(image: Image.Image | Tensor) -> str:
    """Return a hash of an image's pixels, whatever format it was saved in."""
    if not isinstance(image, Tensor):
        image = image.convert("RGBA") if "transparency" in image.info else image
        image = torch.from_numpy(
            np.array(image.convert("RGB") if image.mode in _RECODED else image)
        )
    return fingerprint(image)


def normal_name(name: str) -> str:
    """Return a name in one Unicode form, whichever system saved it, and with stray bytes escaped."""
    return unicodedata.normalize("NFC", os.fsencode(str(name)).decode(errors="backslashreplace"))


def _stated_shape(image: Image.Image) -> Shape:
    channels, height, width = picture_shape(image)
    # TIFF's reader has turned the size already.
    turned = image.format != "TIFF" and orientation(image) in (5, 6, 7, 8)
    return (channels, width, height) if turned else (channels, height, width)


def _mark(file: Path, mark: Callable[[Path], Hashable]) -> Hashable:
    with suppress(OSError):
        return mark(file)
    return file  # reading its image will say what is wrong


def _middle(file: Path) -> int:
    with file.open("rb", buffering=0) as opened:
        opened.seek(opened.seek(0, os.SEEK_END) // 2)
        return hash(opened.read(4096))


def _stamp(file: Path) -> tuple[int, int]:
    try:
        status = file.stat()
    except OSError as error:
        raise InputError(f"Cannot read '{file}': {error.strerror}. Replace or remove it.") from None
    require(status.st_size, f"Cannot read '{file}': it is empty. Replace or remove it.")
    return status.st_size, status.st_mtime_ns
