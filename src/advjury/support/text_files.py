"""The text of a file that a user wrote, in whichever encoding an editor or a spreadsheet chose."""

import json
import math
from pathlib import Path

import charset_normalizer

from advjury.errors import InputError, require

_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF", b"PAR1", b"\x93NUMPY")
_MISREAD_MARK = "\ufeff".encode().decode("cp1252")  # how a damaged UTF-8 file with a BOM starts


def read_text(path: Path, most_bytes: int, too_large: str, form: str = "UTF-8") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, or else Windows-1252.

    Args:
        too_large: The refusal of a file of over `most_bytes`.
        form: What to save the file as, if it is not text.
    """
    try:
        require(path.stat().st_size <= most_bytes, too_large)
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror}. Check the path.") from None
    require(len(content) <= most_bytes, too_large)
    # The first candidate that decodes wins. Left to judge how natural each reading looks, the
    # library takes short files and tables of numbers for Chinese, or `±` for `Â±`.
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=[json.detect_encoding(content).removesuffix("-sig"), "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    text = str(match)
    if match is None or content.startswith(_NOT_TEXT) or "\0" in text or text[:3] == _MISREAD_MARK:
        raise InputError(f"'{path}' is not a text file, or is damaged. Save it as {form}.")
    return text.lstrip("\ufeff").rstrip("\x1a")  # DOS's end-of-file mark
