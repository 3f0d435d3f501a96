"""A file that is passed on names its sender's files, but not the folders that they are in."""

import re
from collections.abc import Mapping
from typing import Any

# A path starts at the root, at a home folder, above the present folder or as a file's URL.
_START = r"(?:(?<=file:)//[^\s/]*/|(?:~[\w.-]*|(?:\./)*\.\.)?/(?!/))"
# A whole text may be a path with spaces. Within other text, a path ends at the next space.
_FOLDERS = re.compile(
    rf"^((?:\w+:)*){_START}(?:.*/(?=.))?|(?:(?<=[\s'\"(=\[,])|(?<=\bfile:)){_START}(?:[^\s/]+/)+"
)


def without_folders(value: Any, keep: str | None = None) -> Any:
    """Return JSON-like `value`, with each path that leaves the present folder cut to `.../NAME`.

    Keys are cut too, and numbered where they would then be the same.

    Args:
        keep: What is under this key stays as it is.
    """
    if isinstance(value, Mapping):
        shown: dict[Any, Any] = {}
        for key, inner in value.items():
            name = without_folders(key) if isinstance(key, str) else key
            name = f"{name} ({len(shown) + 1})" if name in shown else name
            shown[name] = inner if key == keep else without_folders(inner, keep)
        return shown
    if isinstance(value, list | tuple):
        return [without_folders(inner, keep) for inner in value]
    return _FOLDERS.sub(r"\1.../", value) if isinstance(value, str) else value
