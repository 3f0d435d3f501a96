"""Between users' settings and jsonargparse, which reads LightningCLI's notation for objects."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import jsonargparse

from advjury.errors import InputError, unknown
from advjury.support.imports import import_object


def importable(value: Any) -> Any:
    """Return `value` with each `class_path` imported, since jsonargparse would miss the user's files."""
    if isinstance(value, list | tuple):
        return [importable(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    imported = {key: importable(item) for key, item in value.items()}
    if re.search("[.:]", path := str(imported.get("class_path", ""))):
        kind = import_object(path)
        if ":" in path:
            imported["class_path"] = f"{kind.__module__}.{kind.__qualname__}"
    return imported


def short_error(error: BaseException, parser: jsonargparse.ArgumentParser) -> InputError:
    """Return jsonargparse's many lines as one, with a suggestion for a mistyped key."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, InputError):
            return cause
        cause = cause.__cause__
    text = str(error)
    keys = re.findall(r'Parser key "([^"]+)"', text)
    stray = re.search(r"(?:[Oo]ption|[Kk]ey) '([^']+)'|unrecognized arguments: -*([^\s=]+)", text)
    if stray:
        name = (stray[1] or stray[2]).rpartition(".")[2]
        named = re.search(r"class_path '([\w.]+)'", text)
        if named:
            owners = import_object(named[1]).__mro__
            known = [
                key for owner in owners for key in inspect.signature(owner.__init__).parameters
            ]
        else:
            known = [action.dest.rpartition(".")[2] for action in parser._actions]
        known = [key for key in dict.fromkeys(known) if key not in ("self", "args", "kwargs")]
        return InputError(f"{f'In {keys[0]}: ' if keys else ''}{unknown('key', name, known)}")
    noise = (
        "Parser key",
        "Does not validate",
        "Subtypes:",
        "Errors:",
        "Given value",
        "Problem with",
    )
    lines = (line.strip(" -") for line in text.splitlines())
    causes = [
        line for line in lines if line and not line.startswith(noise) and "NoneType" not in line
    ]
    plain = re.sub(r"<class '([\w.]+)'>|typing\.Literal", r"\1", causes[-1] if causes else text)
    place = f"In {'.'.join(keys)}: " if keys else ""
    return InputError(f"{place}{plain.rstrip('.')}. See `{parser.prog} --help`.")
