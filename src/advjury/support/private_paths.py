"""A file that is passed on names its sender's files, but not the folders that they are in."""

import re
from collections.abc import Callable, Mapping
from typing import Any

# A path starts at the root, at a home folder, above the present folder or as a file's URL.
_START = r"(?:(?<=file:)//[^\s/]*/|(?:~[\w.-]*|(?:\./)*\.\.)?/(?!/))"
# A whole text may be a path with spaces. Within other text, a path ends at the next space.
_FOLDERS = re.compile(
    rf"^((?:\w+:)*){_START}(?:.*/(?=.))?|(?:(?<=[\s'\"(=\[,])|(?<=\bfile:)){_START}(?:[^\s/]+/)+"
)
# The login and the query of a web address, which may hold a token or a signature.
_CREDENTIALS = re.compile(
    r"""\b(https?://)(?:[^\s/]*@)?([^\s?#'"]*)(?:\?[^\s#'"]*)?""", re.IGNORECASE
)


def without_folders(value: Any, keep: str | None = None) -> Any:
    """Return JSON-like `value`, with each path that leaves the present folder cut to `.../NAME`.

    Web addresses lose their credentials. Keys are cut too, and numbered where they would then be
    the same.

    Args:
        keep: What is under this key stays as it is.
    """
    return _cut(value, lambda text: _FOLDERS.sub(r"\1.../", without_credentials(text)), keep)


def without_credentials(value: Any) -> Any:
    """Return JSON-like `value`, with neither login nor query in its web addresses."""
    return _cut(value, lambda text: _CREDENTIALS.sub(r"\1\2", text))


def _cut(value: Any, shorten: Callable[[str], str], keep: str | None = None) -> Any:
    if isinstance(value, Mapping):
        shown: dict[Any, Any] = {}
        for key, inner in value.items():
            name = shorten(key) if isinstance(key, str) else key
            name = f"{name} ({len(shown) + 1})" if name in shown else name
            shown[name] = inner if key == keep else _cut(inner, shorten, keep)
        return shown
    if isinstance(value, list | tuple):
        return [_cut(inner, shorten, keep) for inner in value]
    return shorten(value) if isinstance(value, str) else value
