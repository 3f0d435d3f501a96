"""Finding image files, and reading them as tensors of one shape."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from advjury.errors import InputError, require, unknown

MAX_PIXELS = 120_000_000
Resize = Literal["crop", "stretch"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]

_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "PNG": ".png",
    "BMP": ".bmp",
    "GIF": ".gif",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "PPM": ".ppm .pgm .pbm .pnm",
}
_SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_OPENING = threading.Lock()  # warning filters are shared by all threads


@dataclass(frozen=True)
class Preprocessing:
    """How any image becomes [channels, height, width]. One of that size is never resampled.

    Args:
        resize: `crop` keeps the proportions and takes the centre; `stretch` keeps all of it.
        crop: The share of the resized image's side that `crop` keeps, such as 224/256.
    """

    channels: int
    height: int
    width: int
    resize: Resize = "crop"
    crop: float = 1.0
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        valid = min(self.shape) >= 1 and self.height * self.width <= MAX_PIXELS
        require(valid, f"Images cannot have shape {list(self.shape)}. Check size and channels.")
        require(0 < self.crop <= 1, f"crop must be above 0 and at most 1, not {self.crop}.")
        if self.resize not in ("crop", "stretch"):
            raise unknown("resize", self.resize, ["crop", "stretch"])
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise unknown("interpolation", self.interpolation, ["bilinear", "bicubic", "nearest"])

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        return self.channels, self.height, self.width

    def read(self, path: str | Path) -> Tensor:
        """The file's image, upright, as [C, H, W] in [0, 1]."""
        with open_image(path) as image:
            return self.convert(ImageOps.exif_transpose(image))

    def convert(self, image: Image.Image | Tensor) -> Tensor:
        """A PIL image, or [C, H, W] as uint8 or in [0, 1], as [channels, height, width] in [0, 1]."""
        if isinstance(image, Tensor):
            return self._convert_floats(image / 255 if image.dtype == torch.uint8 else image)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits
            plane = np.asarray(image).astype(np.float32) / (1 if image.mode == "F" else 65535)
            require(
                plane.min() >= 0 and plane.max() <= 1,
                f"Its pixels range from {plane.min():.4g} to {plane.max():.4g} of full scale. "
                "Save it with 8 or 16 bits, or as floats in [0, 1].",
            )
            return self._convert_floats(torch.from_numpy(plane)[None])
        require(
            self.channels in _MODES,
            f"Image files cannot hold {self.channels} channels. Pass arrays or tensors.",
        )
        if "transparency" in image.info:
            image = image.convert("RGBA")
        pixels = np.atleast_3d(np.array(self._resized(image.convert(_MODES[self.channels]))))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255

    def _convert_floats(self, image: Tensor) -> Tensor:
        if len(image) != self.channels:
            require(
                len(image) in (1, 3, 4) and self.channels in (1, 3),
                f"An image with {len(image)} channels cannot be given {self.channels}. "
                "Make the images alike.",
            )
            if len(image) > 1 and self.channels == 1:  # ITU-R 601, as for files
                image = (0.299 * image[0] + 0.587 * image[1] + 0.114 * image[2])[None]
            image = image[:3]
        if image.shape[1:] != self.shape[1:]:
            planes = [self._resized(Image.fromarray(p)) for p in image.float().cpu().numpy()]
            image = torch.from_numpy(np.stack([np.asarray(plane) for plane in planes]))
        return image.expand(self.shape).clamp(0, 1)

    def _resized(self, image: Image.Image) -> Image.Image:
        size = self.width, self.height
        if image.size == size:
            return image
        method = Image.Resampling[self.interpolation.upper()]
        if self.resize == "stretch":
            return image.resize(size, method)
        # Where a resize followed by a centre crop would look, without making the part cut off.
        scale = max(int(n / self.crop + 1e-6) / o for n, o in zip(size, image.size, strict=True))
        spans = []
        for new, old in zip(size, image.size, strict=True):
            whole = max(int(old * scale + 1e-6), new)
            start = round((whole - new) / 2)
            spans.append((start * old / whole, (start + new) * old / whole))
        (left, right), (top, bottom) = spans
        return image.resize(size, method, (left, top, right, bottom))


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """A file whose header is read. Any failure to decode it in the block names the file."""
    too_large = f"It has more than {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with _OPENING, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path, formats=list(_FORMATS))
        with image:
            require(image.width * image.height <= MAX_PIXELS, too_large)
            yield image
    except (InputError, Image.DecompressionBombError) as error:
        cause = error if isinstance(error, InputError) else too_large
        raise InputError(f"Cannot use '{path}'. {cause}") from None
    except Exception as error:  # decoders raise errors of many kinds
        reason = getattr(error, "strerror", None) or "it is damaged, or is no image"
        raise InputError(f"Cannot read '{path}': {reason}. Replace or remove it.") from None


def find_images(paths: Iterable[str | Path] | str | Path) -> list[Path]:
    """The named files, and the images in and below the named folders, each folder's sorted.

    In a folder, hidden entries and files with other extensions are skipped.
    """
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(given).expanduser()
        require(path.exists(), f"There is no file or folder '{given}'. Check the path.")
        found += _walk(path, ()) if path.is_dir() else [path]
    return list(dict.fromkeys(found))


def _walk(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in parents:  # a link that leads back up
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot list '{folder}': {error.strerror}. Check its rights.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, (*parents, real))
        elif path.suffix.lower() in _SUFFIXES:
            yield path
