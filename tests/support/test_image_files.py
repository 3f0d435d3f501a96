"""Reading an image from a file, from bytes or from memory."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, TiffImagePlugin

from advjury.errors import InputError
from advjury.support.image_files import Preprocessing, open_image
from tests.image_folders import picture
from tests.image_formats import chunk, icc_profile, png, tiff


def test_an_upload_is_read_like_its_file(tmp_path):
    picture(path := tmp_path / "a.png", 0)
    read = Preprocessing(1, 6, 6).read
    for upload in (path.read_bytes(), io.BytesIO(path.read_bytes()), Image.open(path)):
        assert torch.equal(read(upload), read(path))
    with pytest.raises(InputError, match=r"^Cannot read the image: .{,80}$"):
        read(b"secret" * 10_000)
    Image.fromarray(np.full((6, 6), 200, np.int32)).save(tmp_path / "wide.tif")
    with pytest.raises(InputError, match="8 or 16 bits"):
        read(tmp_path / "wide.tif")


PICTURE = np.random.default_rng(0).random((6, 8, 3))
GREY = PICTURE[..., 0]


def assert_read_as(content, expected, within=1 / 255):
    expected = torch.from_numpy(np.atleast_3d(expected).copy()).permute(2, 0, 1).float()
    read = Preprocessing(*expected.shape).read
    torch.testing.assert_close(read(content), expected, atol=within, rtol=0)
    with open_image(content) as image:  # as the service does
        assert torch.equal(read(image), read(content))


def levels(picture, white, dtype):
    return (picture * white).round().astype(dtype)


def twelve_bits(picture):
    bits = "".join(f"{value:012b}" for value in levels(picture, 4095, int).ravel())
    return int(bits, 2).to_bytes(len(bits) // 8)


BITS, PACKING, PHOTOMETRIC, SAMPLES, TOP, PLANAR, COLOURS, FORMAT = (
    258,
    259,
    262,
    277,
    281,
    284,
    320,
    339,
)
TIFFS = {
    "white is zero": ("<", [levels(1 - GREY, 65535, "<u2")], {BITS: 16, PHOTOMETRIC: 0}),
    "the same, big-endian": (">", [levels(1 - GREY, 65535, ">u2")], {BITS: 16, PHOTOMETRIC: 0}),
    "the same in floats": ("<", [(1 - GREY).astype("<f4")], {BITS: 32, PHOTOMETRIC: 0, FORMAT: 3}),
    "the same as a plane": ("<", [levels(1 - GREY, 255, "u1")], {PHOTOMETRIC: 0, PLANAR: 2}),
    "12 bits": ("<", [twelve_bits(GREY)], {BITS: 12}),
    "10 bits in 16": ("<", [levels(GREY, 1023, "<u2")], {BITS: 16, TOP: 1023}),
    "a stale maximum": ("<", [levels(GREY, 65535, "<u2")], {BITS: 16, TOP: 255}),
    "packed floats": (">", [zlib.compress(GREY.astype(">f4"))], {BITS: 32, FORMAT: 3, PACKING: 8}),
    "an 8-bit palette": (
        "<",
        [levels(1 - GREY, 255, "u1")],
        {PHOTOMETRIC: 3, COLOURS: [*range(255, -1, -1)] * 3},
    ),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_grey_tiffs_are_read_as_they_are_displayed(kind):
    assert_read_as(tiff(*TIFFS[kind]), GREY)


def test_other_tiffs():
    planes = [levels(PICTURE[..., channel], 65535, "<u2") for channel in range(3)]
    colour = {BITS: [16] * 3, SAMPLES: 3, PHOTOMETRIC: 2}
    assert_read_as(tiff("<", planes, colour | {PLANAR: 2}), PICTURE)
    dark = levels(GREY, 3000, "<u2")  # its stated maximum is only its brightest value
    assert_read_as(tiff("<", [dark], {BITS: 16, TOP: int(dark.max())}), dark / 65535, 1e-6)
    read = Preprocessing(3, 6, 8).read
    with pytest.raises(InputError, match="lowest 12 of 16 bits"):
        read(tiff("<", [levels(PICTURE, 4095, "<u2")], colour | {TOP: [4095] * 3}))
    for bits in (8, 16):
        with pytest.raises(InputError, match="signed"):
            read(tiff("<", [levels(GREY, 100, f"<i{bits // 8}")], {BITS: bits, FORMAT: 2}))
    preview, page = Image.new("L", (4, 3)), Image.fromarray(levels(GREY, 255, "u1"))
    with TiffImagePlugin.AppendingTiffWriter(content := io.BytesIO()) as pages:
        for image, kind in ((preview, 1), (page, 0)):
            image.save(pages, "TIFF", tiffinfo={254: kind})
            pages.newFrame()
        assert_read_as(content.getvalue(), GREY)


@pytest.mark.parametrize("white", [100, 1023, 65535])
def test_a_pgm_is_scaled_by_its_maxval_however_dark(white):
    values = levels(GREY, min(white, 200), ">u2" if white > 255 else "u1")
    assert_read_as(b"P5 8 6 %d " % white + values.tobytes(), values / white)


@pytest.mark.parametrize("picture", [GREY, PICTURE], ids=["grey", "colour"])
@pytest.mark.parametrize(("dtype", "bits"), [(">u2", 12), (">u2", 8), ("u1", 5)])
def test_a_pngs_significant_bits(picture, dtype, bits):
    stated, white = chunk(b"sBIT", bytes([bits] * (picture.size // GREY.size))), 2**bits - 1
    low = levels(picture, white, dtype)
    assert_read_as(png(low, stated), low / white)
    for brightness in (1, 0.05):  # the standard's way, in which a picture may be dark
        shares = levels(brightness * picture, white, int) / white
        assert_read_as(png(levels(shares, np.iinfo(dtype).max, dtype), stated), shares)


def test_colours_are_converted_only_far_from_srgb():
    stored = levels(PICTURE, 255, "u1")

    def as_srgb(light):
        return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)

    for gamma, expected in ((1, as_srgb(stored / 255)), (1.8, stored / 255), (2.2, stored / 255)):
        stated = chunk(b"gAMA", struct.pack(">I", round(100_000 / gamma)))
        assert_read_as(png(stored, stated), expected)
        assert_read_as(png(levels(stored[..., 0], 257.0, ">u2"), stated), expected[..., 0])
        for values, shown in ((stored, expected), (stored[..., 0], expected[..., 0])):
            profile = icc_profile(gamma, grey=values.ndim == 2)
            Image.fromarray(values).save(content := io.BytesIO(), "PNG", icc_profile=profile)
            assert_read_as(content.getvalue(), shown, 3 / 255)
    for profile in (icc_profile(2.2, wide=True), b"no profile"):
        Image.fromarray(stored).save(content := io.BytesIO(), "PNG", icc_profile=profile)
        assert_read_as(content.getvalue(), stored / 255, 0)


LARGE = zlib.compress(bytes(2_000_000))
NOTES = {
    "a large profile": chunk(b"iCCP", b"name\0\0" + LARGE),
    "a large text": chunk(b"zTXt", b"Comment\0\0" + LARGE),
    "a bad checksum": chunk(b"tEXt", b"Comment\0edited")[:-1] + b"?",
    "a short chunk": chunk(b"pHYs", b"\0"),
}


@pytest.mark.parametrize("note", NOTES)
@pytest.mark.parametrize("place", ["before", "after"])
def test_a_pngs_metadata_never_hides_its_picture(note, place):
    (exif := Image.Exif())[274] = 3
    turned = levels(PICTURE, 255, "u1")[::-1, ::-1]
    notes = {place: NOTES[note] + chunk(b"eXIf", exif.tobytes()[6:])}
    assert_read_as(content := png(turned, **notes), PICTURE)
    with pytest.raises(InputError, match="damaged"):
        Preprocessing(3, 6, 8).read(content[: content.index(b"IDAT") + 40])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_exif_blocks():
    turned = struct.pack("<HHIHH", 274, 3, 1, 6, 0)
    text_as_a_number = struct.pack("<HHI4s", 282, 2, 3, b"72")
    sound = b"II*\0\x08\0\0\0\x02\0" + turned + text_as_a_number + bytes(4)
    stored = levels(PICTURE, 255, "u1")
    assert_read_as(png(np.rot90(stored), chunk(b"eXIf", sound)), PICTURE)
    assert_read_as(png(stored, chunk(b"eXIf", b"not a TIFF header")), PICTURE)
