"""This module reads users' text files, in the encodings that editors and spreadsheets write."""

from pathlib import Path

from bs4.dammit import UnicodeDammit

from advjury.errors import InputError, require


def read_text(path: Path, most_bytes: int, too_large: str, form: str = "UTF-8") -> str:
    """Return the text of a file in UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte order mark.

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
    if not content:
        return ""  # the library would log that it cannot be decoded
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or not str(decoded.original_encoding).startswith(("utf-", "cp1252")):
        raise InputError(f"'{path}' is not a text file, or is damaged. Save it as {form}.")
    return text.lstrip("\ufeff").rstrip("\x1a")  # DOS's end-of-file mark
