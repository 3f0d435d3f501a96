"""This module converts pictures whose colour profile or gamma is far from sRGB.

Classifiers learn from stored values, since no training library reads profiles. So those of cameras
and phones, such as Display P3 and Adobe RGB, are left alone. Linear light or inks would be misread.
"""

import functools
import io
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageCms

_FAR = 20  # levels of 255, on average: more than a gamma of 1.8 moves them, and less than 1 does
_LEVELS = np.arange(256)
_PROBED = (0, 51, 102, 153, 204, 255)


def in_srgb(image: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """Return `image` as sRGB if the profile or gamma in its file's `info` is far from that."""
    profile, gamma = info.get("icc_profile"), info.get("gamma")
    if profile and isinstance(profile, bytes):
        is_grey = image.mode in ("L", "LA", "F")
        mode = "L" if is_grey else "CMYK" if image.mode == "CMYK" else "RGB"
        if (transform := _transform(profile, mode)) is None:
            return image
        if is_grey:
            ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
            return _toned(image, np.asarray(transform.apply(ramp))[0, :, 1] / 255)
        return _with_alpha(transform.apply(_colours(image, mode)), image)
    if not isinstance(gamma, float) or gamma <= 0 or "srgb" in info:
        return image
    light = (_LEVELS / 255) ** (1 / gamma)
    curve = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return _toned(image, curve) if np.abs(255 * curve - _LEVELS).mean() > _FAR else image


@functools.lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the way from a profile to sRGB, unless it is near that, damaged or of another mode."""
    try:
        source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        # The library's shortcut for grey is too coarse in the shadows.
        flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
        transform = ImageCms.buildTransform(source, target, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    colours = list(itertools.product(_PROBED, repeat=len(mode)))
    probe = Image.frombytes(mode, (len(colours), 1), np.array(colours, np.uint8).tobytes())
    moved = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if mode == "CMYK" or np.abs(moved).mean() > _FAR else None


def _toned(image: Image.Image, curve: np.ndarray) -> Image.Image:
    """Return `image` with each of its 256 levels replaced by `curve`'s value in [0, 1]."""
    if image.mode == "F":
        return Image.fromarray(np.interp(np.asarray(image), _LEVELS / 255, curve).astype("f4"))
    colours = _colours(image, "L" if image.mode in ("1", "L", "LA") else "RGB")
    table = np.rint(255 * curve).astype(int).tolist() * len(colours.mode)
    return _with_alpha(colours.point(table), image)


def _colours(image: Image.Image, mode: str) -> Image.Image:
    return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


def _with_alpha(colours: Image.Image, image: Image.Image) -> Image.Image:
    colours.info.clear()
    if "A" in image.getbands() or "transparency" in image.info:
        colours.putalpha(image.convert("RGBA").getchannel("A"))
    return colours
