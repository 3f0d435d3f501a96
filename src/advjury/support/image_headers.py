"""This module applies what an image file's header says of its pixels, where Pillow does not."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from advjury.errors import require
from advjury.support import png_chunks
from advjury.support.colour_profiles import in_srgb

_TAG = ExifTags.Base
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6  # values of TIFF's tags
_SIGNED, _IN_PLANES = 2, 2
_WIDE = 65535

# Pillow opens 16-bit grey in which zero is white only in the other byte order.
TiffImagePlugin.OPEN_INFO.setdefault(
    (b"MM", _WHITE_IS_ZERO, (1,), 1, (16,), ()), ("I;16B", "I;16B")
)


def opened(source: Any, formats: list[str]) -> Image.Image:
    """Return the image of a path or an open file, set up to decode rightly. Call it under a lock."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            image = Image.open(source, formats=formats)
        except (ValueError, Image.UnidentifiedImageError):
            return png_chunks.without_bad_metadata(source)
        if not isinstance(image, TiffImagePlugin.TiffImageFile):
            return image
        tags = image.tag_v2
        in_planes = tags.get(_TAG.PlanarConfiguration) == _IN_PLANES
        if in_planes or tags.get(_TAG.PhotometricInterpretation) == _YCBCR:
            # Pillow's own decoder takes every plane for plain bytes, and ignores subsampling.
            with image:
                usual, TiffImagePlugin.READ_LIBTIFF = TiffImagePlugin.READ_LIBTIFF, True
                try:
                    image = Image.open(source, formats=["TIFF"])
                finally:
                    TiffImagePlugin.READ_LIBTIFF = usual
        return _main_page(image)


def _main_page(image: Any) -> Image.Image:
    """Move past the previews that a TIFF file starts with."""
    with suppress(EOFError):
        while image.tag_v2.get(_TAG.NewSubfileType, 0) & 1:
            image.seek(image.tell() + 1)
    return image


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is known so far. Without a readable one, it is 1."""
    try:
        # PNG's own `getexif` would decode the whole file.
        value: Any = Image.Image.getexif(image).get(_TAG.Orientation, 1)
        return value[0] if isinstance(value, bytes | tuple) else int(value)
    except Exception:  # a broken block raises errors of many kinds, and viewers pass over it
        return 1


def displayed(image: Image.Image) -> Image.Image:
    """Return the decoded picture: upright, from black to white, and in colours near sRGB's."""
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    png = getattr(image, "fp", None) if image.format == "PNG" else None
    depth, bits = png_chunks.sample_bits(png) if png else _tiff_bits(tags)
    if tags:
        _mend_tiff_decoding(image, tags)
    low_bytes = _low_bytes(image, png) if png and bits < depth else None
    image = _loaded(image, png)
    if image.mode.startswith(("I", "F")):
        picture = _wide_grey(image, tags, depth, bits)
    elif bits < depth and image.mode in ("L", "LA", "RGB", "RGBA"):
        picture = _stretched(image, low_bytes, depth, bits)
    else:
        plainer = {"LAB": "RGB", "La": "LA"}.get(image.mode)  # Pillow makes no grey of these
        picture = image.convert(plainer) if plainer else image
    picture = in_srgb(picture, image.info)
    turn = _TURNS.get(orientation(image))  # TIFF's decoder has turned it, and dropped the tag
    return picture if turn is None else picture.transpose(turn)


def is_unusual(image: Image.Image) -> bool:
    """Return whether the header of an opened file may make `displayed` differ from Pillow's reading."""
    blank = Image.new("L" if image.mode.startswith(("I", "F")) else image.mode, (1, 1))
    if in_srgb(blank, image.info) is not blank:
        return True
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        png = getattr(image, "fp", None) if image.format == "PNG" else None
        depth, bits = png_chunks.sample_bits(png) if png else (8, 8)
        return bits < depth
    tags = image.tag_v2
    return (
        tags.get(_TAG.PhotometricInterpretation) not in (_BLACK_IS_ZERO, _RGB)
        or tags.get(_TAG.PlanarConfiguration) == _IN_PLANES
        or _tiff_bits(tags) not in ((8, 8), (16, 16))
        or image.tell() > 0
    )


def _loaded(image: Image.Image, png: IO[bytes] | None) -> Image.Image:
    try:
        image.load()
    except (ValueError, SyntaxError):
        if png is None:
            raise
        (image := png_chunks.without_bad_metadata(png)).load()
    return image


def _low_bytes(image: Any, png: IO[bytes]) -> np.ndarray | None:
    """Return the bytes [H, W, 3] that Pillow drops from a PNG file's 16-bit colours."""
    if not image.tile or image.tile[0].args not in ("RGB;16B", "RGBA;16B"):
        return None
    swapped: Any = png_chunks.without_bad_metadata(png)
    swapped.tile = [tile._replace(args=tile.args.replace("16B", "16L")) for tile in swapped.tile]
    return np.asarray(swapped)[..., :3]


def _largest(value: Any) -> Any:
    """Return a tag's value, or the largest of its values for the channels."""
    return max(value) if isinstance(value, tuple | bytes) else value


def _tiff_bits(tags: Mapping[int, Any]) -> tuple[int, int]:
    """Return the bits of a sample, and how many of them the header says are in use."""
    depth, top = _largest(tags.get(_TAG.BitsPerSample, 8)), _largest(tags.get(_TAG.MaxSampleValue))
    # Many writers give the picture's brightest value here, which says nothing of where white is.
    is_a_depth = isinstance(top, int) and top >= 255 and top & (top + 1) == 0
    return depth, min(depth, top.bit_length()) if is_a_depth else depth


def _mend_tiff_decoding(image: Any, tags: Mapping[int, Any]) -> None:
    is_signed = _largest(tags.get(_TAG.SampleFormat)) == _SIGNED
    require(
        not is_signed or _largest(tags[_TAG.BitsPerSample]) == 32,  # as Pillow saves any integers
        "Its samples are signed, so no value is known to be black. Save it unsigned.",
    )
    colours = tags.get(_TAG.ColorMap)
    if image.tile and image.mode in ("P", "PA") and colours and max(colours) < 256:
        image.palette.palette = bytes(colours)  # old writers give 8 bits in place of 16
    if image.tile and image.tile[0].codec_name == "libtiff":
        layout, *rest = image.tile[0].args
        if layout in ("F;32BF", "I;32BS"):  # libtiff has put these in the machine's order already
            image.tile = [image.tile[0]._replace(args=(layout.replace("B", "N"), *rest))]


def _wide_grey(image: Image.Image, tags: Mapping[int, Any], depth: int, bits: int) -> Image.Image:
    """Return grey of more than 8 bits as floats, from 0 for black to 1 for white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else _WIDE
    if image.mode != "F" and (tags or bits < depth) and bits < 16 and values.max() < 2**bits:
        white = 2**bits - 1 if tags or _is_unscaled(values, depth, bits) else white
    is_unsure = image.mode == "I" and white == _WIDE and image.format not in ("PNG", "PPM")
    require(
        not (is_unsure and 0 < values.max() <= 255),
        "Its pixels are 32-bit integers no larger than 255, so their scale is unclear. "
        "Save it with 8 or 16 bits.",
    )
    plane = values.astype(np.float32) / white
    require(
        plane.min() >= 0 and plane.max() <= 1,
        f"Its pixels range from {plane.min():.4g} to {plane.max():.4g} of full scale. "
        "Save it with 8 or 16 bits, or as floats in [0, 1].",
    )
    inverted = tags.get(_TAG.PhotometricInterpretation) == _WHITE_IS_ZERO
    return Image.fromarray(1 - plane if inverted else plane)


def _is_unscaled(values: np.ndarray, depth: int, bits: int) -> bool:
    """Return whether a PNG's significant bits are its lowest, against the standard but as cameras do.

    A dark picture that follows the standard has its other bits empty, or filled by scaling.
    """
    if values.max() >= 2**bits:
        return False
    levels = np.unique(values).astype(np.int64)
    high = levels >> (depth - bits)
    shifted = (levels == high << (depth - bits)).all()
    return not shifted and np.abs(levels - high * (2**depth - 1) / (2**bits - 1)).max() > 1


def _stretched(
    image: Image.Image, low_bytes: np.ndarray | None, depth: int, bits: int
) -> Image.Image:
    """Return 8-bit channels over their whole range, if the file fills only its lowest `bits`."""
    values = np.atleast_3d(np.array(image))
    colours = stored = values[..., : 3 if image.mode.startswith("RGB") else 1]
    if low_bytes is not None:
        stored = 256 * colours.astype(np.uint16) + low_bytes
    elif depth > 8:  # only the high bytes are known
        require(
            colours.max() >= 2 ** (bits - 8),
            f"Its colours use only the lowest {bits} of {depth} bits. Save it over the full range.",
        )
        return image
    if not _is_unscaled(stored, depth, bits):
        return image
    colours[:] = np.rint(stored * (255 / (2**bits - 1)))
    return Image.frombytes(image.mode, image.size, values.tobytes())
