"""A file that is passed on names its sender's files, but not the folders that they are in."""

import re
from collections.abc import Mapping
from typing import Any

# A whole text may be a path with spaces. Within other text, a path ends at the next space.
_FOLDERS = re.compile(r"^(\w+:)?~?/(?!/)(?:.*/(?=.))?|(?<=[\s'\"(=])~?/(?:[^\s/]+/)+")


def without_folders(value: Any, keep: str | None = None) -> Any:
    """Return JSON-like `value`, with each absolute path cut down to `.../NAME`.

    Args:
        keep: What is under this key stays as it is.
    """
    if isinstance(value, Mapping):
        return {k: v if k == keep else without_folders(v, keep) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(inner, keep) for inner in value]
    return _FOLDERS.sub(r"\1.../", value) if isinstance(value, str) else value
