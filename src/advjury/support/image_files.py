"""This module finds image files, and reads them as tensors of one shape."""

import functools
import importlib
import io
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advjury.errors import ImageTooLargeError, InputError, require, unknown
from advjury.support.image_headers import displayed, opened

MAX_PIXELS = 120_000_000
Resize = Literal["crop", "stretch", "squash", "border"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]

_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "PNG": ".png",
    "BMP": ".bmp",
    "GIF": ".gif",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "PPM": ".ppm .pgm .pbm .pnm",
    "AVIF": ".avif",
    "HEIF": ".heic .heif",
}
# Beside the images, data sets keep such files. Any other that is not read may be a lost image.
_NO_IMAGES = {".txt", ".csv", ".json", ".xml", ".md", ".yaml", ".yml", ".ini", ".db", ".mat", ""}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_OPENING = threading.Lock()  # warning filters and Pillow's switches are shared by all threads
_MOST_CROP = 2  # anything higher is a percentage or a side
# What operating systems, network drives and tools keep beside a user's files.
_SYSTEM_ENTRY = re.compile(
    r"\..*|__(macosx|pycache)__|@(eadir|__thumb|recycle|recently-snapshot|sharebin|tmp|transcode)"
    r"|[#~](recycle|snapshot)|\$recycle\.bin|recycler|system volume information|lost\+found"
    r"|_vti_cnf|network trash folder|temporary items|.*\.lrdata",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Preprocessing:
    """This turns any image into [channels, height, width]. One of that size is never resampled.

    Args:
        resize: `crop` keeps the proportions and takes the centre; `stretch` keeps all of it. As in
            timm, `squash` stretches and then crops, and `border` fits the longer side and pads.
        crop: The share of the resized image's side that `crop` keeps, such as 224/256. Above 1,
            the resized image is smaller than the result, and is padded.
        fill: The colour to pad with, in [0, 1]; black by default.
        rounds_down: Start a crop whose margins are uneven at the lower pixel, as transformers does,
            and not at the even one, as torchvision does.
    """

    channels: int
    height: int
    width: int
    resize: Resize = "crop"
    crop: float = 1.0
    interpolation: Interpolation = "bilinear"
    fill: list[float] | None = None
    rounds_down: bool | None = None

    def __post_init__(self) -> None:
        valid = min(self.shape) >= 1 and self.height * self.width <= MAX_PIXELS
        require(valid, f"Images cannot have shape {list(self.shape)}. Check size and channels.")
        valid = 0 < self.crop <= _MOST_CROP
        require(valid, f"crop must be a share of the side, such as 0.875, not {self.crop}.")
        if self.resize not in get_args(Resize):
            raise unknown("resize", self.resize, get_args(Resize))
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise unknown("interpolation", self.interpolation, ["bilinear", "bicubic", "nearest"])

    @property
    def shape(self) -> tuple[int, int, int]:
        """Return the images' shape (C, H, W)."""
        return self.channels, self.height, self.width

    def describe(self) -> dict[str, Any]:
        """Return the settings that are in use."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def read(self, path: str | Path | bytes | BinaryIO | Image.Image) -> Tensor:
        """Return the upright image [C, H, W] in [0, 1] of a file, of its content or of a PIL image.

        A file may have up to 120 million pixels. Of several pages or frames, the first that is not
        a preview is read. Alpha is dropped, as by ImageFolder. A colour profile far from sRGB is
        converted, but the HDR transfer curves in a PNG's `cICP` are not read.
        """
        if isinstance(path, Image.Image):
            return self.convert(displayed(path))
        with open_image(path) as image:
            return self.convert(displayed(image))

    def read_all(self, paths: Iterable[Path]) -> list[Tensor]:
        """Return what `read` does for each file, on several threads."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # decoders release the GIL
            return list(pool.map(self.read, paths))

    def convert(self, image: Image.Image | Tensor) -> Tensor:
        """Return a PIL image, or [C, H, W] as uint8 or in [0, 1], in this shape and in [0, 1]."""
        if isinstance(image, Tensor):
            return self._convert_floats(image / 255 if image.dtype == torch.uint8 else image)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits
            return self._convert_floats(torch.from_numpy(np.array(displayed(image)))[None])
        require(
            self.channels in _MODES,
            f"Image files cannot hold {self.channels} channels. Pass arrays or tensors.",
        )
        if "transparency" in image.info:
            image = image.convert("RGBA")
        fill = tuple(round(255 * level) for level in self._fill())
        pixels = np.atleast_3d(np.array(self._resized(image.convert(_MODES[self.channels]), fill)))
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
            pairs = zip(image.float().cpu().numpy(), self._fill(), strict=False)
            planes = [self._resized(Image.fromarray(plane), fill) for plane, fill in pairs]
            image = torch.from_numpy(np.stack([np.asarray(plane) for plane in planes]))
        return image.expand(self.shape).clamp(0, 1)

    def _fill(self) -> list[float]:
        return ((self.fill or [0.0]) * self.channels)[: self.channels]

    def _resized(self, image: Image.Image, fill: float | tuple[int, ...]) -> Image.Image:
        size = self.width, self.height
        if image.size == size:
            return image
        method = Image.Resampling[self.interpolation.upper()]
        if self.resize == "stretch":
            return image.resize(size, method)
        scales = [int(n / self.crop + 1e-6) / o for n, o in zip(size, image.size, strict=True)]
        if self.resize == "border":
            width, height = (max(1, round(old * min(scales))) for old in image.size)
            return self._centred(image.resize((width, height), method), fill)
        # Where a resize followed by a centre crop would look, without making the part cut off.
        sides, spans = [], []
        for new, old, scale in zip(size, image.size, scales, strict=True):
            whole = int(old * (scale if self.resize == "squash" else max(scales)) + 1e-6)
            whole = max(whole, new if self.crop <= 1 else 1)
            sides.append(side := min(new, whole))
            start = (whole - side) // 2 if self.rounds_down else round((whole - side) / 2)
            spans.append((start * old / whole, (start + side) * old / whole))
        (width, height), (across, down) = sides, spans
        kept = image.resize((width, height), method, (across[0], down[0], across[1], down[1]))
        return self._centred(kept, fill)

    def _centred(self, image: Image.Image, fill: float | tuple[int, ...]) -> Image.Image:
        """Return `image` in the middle of a canvas of this size, which pads or crops it."""
        if image.size == (size := (self.width, self.height)):
            return image
        gaps = self.width - image.width, self.height - image.height
        left, top = (gap // 2 if gap > 0 else -round(-gap / 2) for gap in gaps)
        canvas = Image.new(image.mode, size, fill)
        canvas.paste(image, (left, top))
        return canvas


@functools.cache
def _readable() -> dict[str, list[str]]:
    """Return the formats that this Pillow reads, with their extensions. HEIC needs `pillow-heif`."""
    with suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return {name: suffixes.split() for name, suffixes in _FORMATS.items() if name in Image.OPEN}


@contextmanager
def open_image(
    path: str | Path | bytes | BinaryIO, most_pixels: int = MAX_PIXELS
) -> Iterator[Image.Image]:
    """Open an image and read its header. Any failure to decode it in the block names the file."""
    source = io.BytesIO(path) if isinstance(path, bytes | bytearray | memoryview) else path
    name = f"'{path}'" if isinstance(path, str | os.PathLike) else "the image"
    try:
        with _OPENING:
            image = opened(source, list(_readable()))
        with image:
            if image.width * image.height > most_pixels:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ImageTooLargeError(
            f"Cannot use {name}. It has more than {most_pixels:,} pixels. Scale it down."
        ) from None
    except InputError as error:
        raise InputError(f"Cannot use {name}. {error}") from None
    except Exception as error:  # decoders raise errors of many kinds
        reason = (
            getattr(error, "strerror", None)
            or "it is damaged, not an image, or in an unsupported format"
        )
        raise InputError(f"Cannot read {name}: {reason}. Replace or remove it.") from None


def find_images(
    paths: Iterable[str | Path] | str | Path, skipped: list[Path] | None = None
) -> list[Path]:
    """Return the named files, and the images in and below the named folders, each folder's sorted.

    In a folder, hidden entries are passed over, and so are files with other extensions. Those of them
    that may be images are added to `skipped`.
    """
    suffixes = {suffix for extensions in _readable().values() for suffix in extensions}
    images: list[Path] = []
    for given in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(given).expanduser()
        require(path.exists(), f"There is no file or folder '{given}'. Check the path.")
        for file in _walk(path, ()) if path.is_dir() else [path]:
            if file.suffix.lower() in suffixes or file is path:
                images.append(file)
            elif skipped is not None and file.suffix.lower() not in _NO_IMAGES:
                skipped.append(file)
    return list(dict.fromkeys(images))


def describe_skipped(files: Sequence[Path]) -> str:
    """Return a sentence that counts and names the files which `find_images` skipped."""
    names = ", ".join(ascii(file.name) for file in files[:3]) + ", ..." * (len(files) > 3)
    heic = any(file.suffix.lower() in _FORMATS["HEIF"].split() for file in files)
    remedy = "For HEIC, run `pip install pillow-heif`." if heic else "Convert any that are images."
    return f"{len(files):,} of the files cannot be read as images, and are left out ({names}). {remedy}"


def is_hidden(name: str) -> bool:
    """Return whether a folder's entry belongs to the operating system, a drive or a tool."""
    return _SYSTEM_ENTRY.fullmatch(name) is not None


def _walk(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in parents:  # a link that leads back up
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(
            f"Cannot list '{folder}': {error.strerror}. Check its permissions."
        ) from None
    for entry in entries:
        if is_hidden(entry.name):
            continue
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, (*parents, real))
        else:
            yield path
