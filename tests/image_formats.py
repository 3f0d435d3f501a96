"""Image files of 6 × 8 pixels, written byte by byte as their standards describe."""

import itertools
import struct
import zlib

import numpy as np

# The red, green and blue primaries in XYZ under D50.
_SRGB = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
_ADOBE_RGB = [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]
_D50 = (0.9642, 1, 0.8249)


def tiff(order, strips, changes):
    """A file with one strip for each plane, whose tags are those of 8-bit grey under `changes`."""
    strips = [bytes(strip.data) if isinstance(strip, np.ndarray) else strip for strip in strips]
    sizes = list(map(len, strips))
    tags = {256: 8, 257: 6, 258: 8, 259: 1, 262: 1, 277: 1, 278: 6, 279: sizes}
    tags |= {273: list(itertools.accumulate(sizes[:-1], initial=8)), **changes}
    body, entries = b"".join(strips) + bytes(sum(sizes) % 2), b""
    for tag, values in sorted(tags.items()):
        packed = np.array(values, f"{order}u2", ndmin=1).tobytes()
        field = packed if len(packed) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        body += packed
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(packed) // 2, field)
    head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def png(values, before=b"", after=b""):
    """A file of big-endian `values` [H, W] or [H, W, 3], with chunks around its pixels."""
    header = struct.pack(
        ">2I2B3x", *values.shape[1::-1], 8 * values.itemsize, 2 * (values.ndim - 2)
    )
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)))
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + before
        + pixels
        + after
        + chunk(b"IEND", b"")
    )


def icc_profile(gamma, grey=False, wide=False):
    """A display's profile, with the primaries of sRGB or, if `wide`, of Adobe RGB."""

    def xyz(colour):
        return struct.pack(">3i", *(round(65536 * value) for value in colour))

    curve = struct.pack(">4s4xIH2x", b"curv", 1, round(256 * gamma))
    tags = {b"wtpt": b"XYZ \0\0\0\0" + xyz(_D50)} | ({b"kTRC": curve} if grey else {})
    for name, primary in zip((b"r", b"g", b"b"), _ADOBE_RGB if wide else _SRGB, strict=True):
        tags |= (
            {} if grey else {name + b"XYZ": b"XYZ \0\0\0\0" + xyz(primary), name + b"TRC": curve}
        )
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4s2I", name, start + len(body), len(content))
        body += content
    kinds = b"mntr" + (b"GRAY" if grey else b"RGB ") + b"XYZ "
    head = struct.pack(">I4xI12s12x4s28x", start + len(body), 0x02100000, kinds, b"acsp")
    return (head + xyz(_D50)).ljust(128, b"\0") + table + body
