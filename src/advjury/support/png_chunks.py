"""This module reads the parts of a PNG file that Pillow passes over, or stumbles on."""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from PIL import Image

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PICTURE = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
# The other chunks that bear on the pixels, and the fewest bytes that each needs.
_MEANINGFUL = {b"tRNS": 1, b"eXIf": 8, b"gAMA": 4, b"sRGB": 1, b"sBIT": 1}
_MOST_PROFILE_BYTES = 16_000_000


def sample_bits(file: IO[bytes]) -> tuple[int, int]:
    """Return the bits of a PNG file's samples, and how many of them it calls significant."""
    place, depth, colours, significant = file.tell(), 8, 1, b""
    for kind, length in _chunks(file):
        if kind == b"IHDR":
            depth, colour_type = file.read(10)[8:]
            colours = 3 if colour_type & 2 else 1
        elif kind == b"sBIT":
            significant = file.read(min(length, colours))  # alpha's come last
        elif kind == b"IDAT":
            break
    file.seek(place)
    return depth, min(depth, max(significant, default=0) or depth)


def without_bad_metadata(source: str | os.PathLike[str] | IO[bytes]) -> Image.Image:
    """Open a PNG file without its texts and damaged notes, over which Pillow refuses the picture."""
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            return without_bad_metadata(file)
    source.seek(0)
    if source.read(len(_SIGNATURE)) != _SIGNATURE:
        raise Image.UnidentifiedImageError
    kept, profile, size = [_SIGNATURE], None, source.seek(0, os.SEEK_END)
    for kind, length in _chunks(source):
        content, checksum = source.read(min(length, size)), source.read(4)
        is_sound = checksum == struct.pack(">I", zlib.crc32(kind + content))
        if kind in _PICTURE or (is_sound and length >= _MEANINGFUL.get(kind, length + 1)):
            kept += [struct.pack(">I", length), kind, content, checksum]
        elif kind == b"iCCP" and is_sound:
            with suppress(zlib.error):
                packed = content.partition(b"\0")[2][1:]
                profile = zlib.decompressobj().decompress(packed, _MOST_PROFILE_BYTES)
    image = Image.open(io.BytesIO(b"".join(kept)), formats=["PNG"])
    image.info["icc_profile"] = profile
    return image


def _chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's kind and length, with the file at its content."""
    start = file.seek(len(_SIGNATURE))
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        yield kind, length
        if kind == b"IEND":
            return
        start = file.seek(start + length + 12)
