"""The settings in a checkpoint come from whoever made it, so they may name neither code nor files.

So if an `attack` uses your own code or files, pass it again to train on from a checkpoint.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from advjury.support.imports import is_bundled

UNSAVED = ("classifier", "attacks", "model", "init_args", "checkpoint", "classes")
"""Arguments that are objects, code or files, or that the checkpoint's own entry stands for."""

_MAY_NAME = {*UNSAVED, "attack", "inpainter"}
_FILE_KEYS = {"path", "surrogate", "checkpoint", "allow_pickle"}
_WORD_OR_NUMBER = re.compile(r"[\w-]*|[-+\d.e/ ]+")


def stored_settings(kind: type, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's arguments for the module `kind`, without any that we would open."""
    ours = filter(is_bundled, kind.__mro__)
    opened = _MAY_NAME & {name for parent in ours for name in inspect.signature(parent).parameters}
    never_saved = UNSAVED if is_bundled(kind) else ()
    return {
        key: value
        for key, value in checkpoint.get("hyper_parameters", {}).items()
        if key not in never_saved and (key not in opened or _names_nothing(value))
    }


def _names_nothing(value: Any) -> bool:
    if isinstance(value, Mapping):
        return not _FILE_KEYS & value.keys() and _names_nothing(list(value.values()))
    if isinstance(value, list | tuple):
        return all(map(_names_nothing, value))
    if isinstance(value, str):
        return bool(_WORD_OR_NUMBER.fullmatch(value))
    return isinstance(value, int | float | None)
