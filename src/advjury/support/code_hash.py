"""This module identifies users' code by a hash of it."""

import dis
import functools
import hashlib
import importlib.util
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from advjury.support.storage import fingerprint

_INSTALLED = {"site-packages", "dist-packages"}
_PLAIN = (types.NoneType, str, bytes, int, float, complex)


def identify(thing: Any, ignored: Iterable[Any] = ()) -> str:
    """Return a hash of an object's data and code, and of the code and constants that this code names.

    Installed packages count by name and version. The objects in `ignored` do not count.
    """
    digest = hashlib.sha256()
    for value in reachable(thing, ignored):
        if isinstance(value, _PLAIN):
            digest.update(repr(value).encode() + b",")
    return digest.hexdigest()[:16]


def reachable(thing: Any, ignored: Iterable[Any] = ()) -> Iterator[Any]:
    """Yield an object and all that it consists of or names, down to plain values."""
    seen = {id(value): value for value in ignored}  # holding each object keeps its id unique
    pending = [thing]
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN):
            yield value
        elif id(value) not in seen or isinstance(value, tuple):
            seen[id(value)] = value
            yield value
            parts = list(_parts(value))
            pending += [*parts, len(parts)]


def identify_network(network: nn.Module, init_args: Mapping[str, Any] | None) -> str:
    """Return a hash of a network's code and settings, which weights and mode leave unchanged."""
    return identify([init_args, *map(_outline, network.modules())])


def _outline(module: nn.Module) -> list[Any]:
    """Return a module's class and plain attributes, which decide its outputs beside its weights."""

    def plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(plain, value))
        if isinstance(value, Tensor):
            return value.grad_fn is None
        return isinstance(value, int | float | str | np.ndarray)

    public = (name for name in vars(module) if name != "training" and not name.startswith("_"))
    attributes = {name: vars(module)[name] for name in public if plain(vars(module)[name])}
    unsaved = sorted(module._non_persistent_buffers_set)
    return [type(module), attributes, {name: module._buffers.get(name) for name in unsaved}]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield fingerprint(value)
    elif isinstance(value, np.ndarray):
        yield value.shape
        if value.dtype.names:  # the padding between fields is arbitrary
            yield from (value[name] for name in value.dtype.names)
        else:
            yield (
                value.tolist()
                if value.dtype.hasobject
                else hashlib.sha256(value.tobytes()).digest()
            )
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value if isinstance(value, list | tuple) else sorted(value, key=repr)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, types.ModuleType | type | types.FunctionType):
        yield from _code_parts(value)
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    else:
        yield type(value)
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # it has no state that can be read, like a lock
            return
        yield recipe if isinstance(recipe, str) else recipe[1:3]


def _code_parts(code: Any) -> Iterator[Any]:
    is_module = isinstance(code, types.ModuleType)
    home = (code.__name__ if is_module else code.__module__) or ""
    package = home.partition(".")[0]
    file = Path(getattr(sys.modules.get(home), "__file__", None) or "")
    yield getattr(code, "__qualname__", home)
    if package in (*sys.stdlib_module_names, "advjury") or _is_installed(file):
        yield str(getattr(sys.modules.get(package), "__version__", ""))
        yield getattr(code, "__wrapped__", None) if isinstance(code, types.FunctionType) else None
    elif is_module:
        yield _sources(file)
    elif isinstance(code, type):
        yield code.__bases__
        yield {
            name: member
            for name, member in vars(code).items()
            if callable(member) or not name.startswith("__")
        }
    else:
        yield from (code.__code__, code.__defaults__, code.__kwdefaults__)
        yield [value for cell in code.__closure__ or () for value in _contents(cell)]
        yield [code.__globals__.get(name) for name in _names(code.__code__)]
        yield [_sources(file) for file in _imported_inside(code.__code__)]


@functools.cache
def _is_installed(file: Path) -> bool:
    """Return whether pip installed a file, also with `--target`, whose record lists each file."""
    file = file if _INSTALLED & set(file.parts) else file.resolve()
    return bool(_INSTALLED & set(file.parts)) or any(
        file.is_relative_to(root) and file.relative_to(root).as_posix() in _recorded(root)
        for root in map(Path.resolve, map(Path, sys.path))
    )


@functools.cache
def _recorded(root: Path) -> set[str]:
    # An `egg-info` lists the user's own sources, and has no RECORD.
    packages = metadata.distributions(path=[str(root)])
    installed = (package for package in packages if package.read_text("RECORD"))
    return {file.as_posix() for package in installed for file in package.files or ()}


def _contents(cell: types.CellType) -> Iterator[Any]:
    with suppress(ValueError):  # its variable was never assigned
        yield cell.cell_contents


def _sources(file: Path) -> list[bytes]:
    """Return a module's text or, for a package, that of all its modules."""
    files = sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    return [file.read_bytes() for file in files if file.is_file()]


def _imported_inside(code: types.CodeType) -> Iterator[Path]:
    """Yield the files of the user's own modules that this code imports when it runs."""
    for step in dis.get_instructions(code):
        package = step.argval.partition(".")[0] if step.opname == "IMPORT_NAME" else ""
        if package and package not in (*sys.stdlib_module_names, "advjury", "__main__"):
            spec = importlib.util.find_spec(package)
            if spec and spec.origin and not _is_installed(Path(spec.origin)):
                yield Path(spec.origin)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
