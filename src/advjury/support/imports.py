"""This module imports the code that a user names."""

import functools
import importlib
import importlib.util
import inspect
import re
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from advjury.errors import InputError, require


def is_bundled(code: Callable[..., Any]) -> bool:
    """Return whether a class or function is advjury's, and not a user's."""
    return code.__module__.startswith("advjury.")


def import_object(path: str) -> Any:
    """Return what `package.module.name`, `package.module:name` or `folder/file.py:name` names."""
    home, _, name = path.rpartition(":" if ":" in path else ".")
    file = Path(home).expanduser().resolve() if home.endswith(".py") else None
    require(
        file or re.fullmatch(r"\w[\w.]*[.:][\w.]+(?<!\.py)", path),
        f"'{path}' is not an import path. Write module.Name or file.py:Name.",
    )
    require(file is None or file.is_file(), f"There is no file '{home}'. Check the path.")
    # These stay, for imports that the code makes later. At the end, they shadow nothing.
    folders = [Path.cwd(), file.parent] if file else [Path.cwd()]
    sys.path += [str(folder) for folder in dict.fromkeys(folders) if str(folder) not in sys.path]
    importlib.invalidate_caches()
    try:
        module = _run_file(file) if file else importlib.import_module(home)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"Cannot import '{path}': {error}. Check the name and code.") from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(
            f"Cannot import '{path}': '{home}' has no '{name}'. Check the name."
        ) from None


def make_imported(path: str, kind: type, init_args: Mapping[str, Any] | None = None) -> Any:
    """Return the instance of `kind` that an import path names, or that it returns when called."""
    return instance_from(import_object(path), path, kind, init_args or {})


def instance_from(imported: Any, path: str, kind: type, arguments: Mapping[str, Any]) -> Any:
    """Return what `make_imported` does, for the object that `path` has been found to name."""
    if callable(imported) and not isinstance(imported, kind):
        try:
            inspect.signature(imported).bind(**arguments)
        except TypeError as error:
            remedy = "Give `init_args`" if kind is nn.Module else "Give its arguments defaults"
            raise InputError(
                f"Cannot call '{path}': {error}. {remedy}, or name a function without arguments."
            ) from None
        imported = imported(**arguments)
    require(
        isinstance(imported, kind),
        f"'{path}' gives a {type(imported).__name__}. Name a {kind.__name__}, or a function that "
        "returns one.",
    )
    return imported


def _run_file(file: Path) -> types.ModuleType:
    spec = importlib.util.spec_from_file_location(f"advjury_own_{file.stem}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compiled here, because cached bytecode misses an edit made within the same second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module
