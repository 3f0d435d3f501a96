"""Identifying other people's code."""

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


def identify(thing: Any, ignored: Iterable[Any] = ()) -> str:
    """A hash of an object's data and code, and of the code and constants that this code names.

    Installed packages count by name and version. The objects in `ignored` do not count.
    """
    digest = hashlib.sha256()
    seen = {id(item): item for item in ignored}  # holding each object keeps its id unique
    pending = [thing]
    while pending:
        item = pending.pop()
        if item is None or isinstance(item, str | bytes | int | float | complex):
            digest.update(repr(item).encode() + b",")
        elif id(item) not in seen or isinstance(item, tuple):
            seen[id(item)] = item
            parts = list(_parts(item))
            pending += [*parts, len(parts)]
    return digest.hexdigest()[:16]


def identify_network(network: nn.Module, init_args: Mapping[str, Any] | None) -> str:
    """A hash of a network's code and settings, which its weights and its mode leave unchanged."""
    return identify([init_args, *map(_outline, network.modules())])


def _outline(module: nn.Module) -> list[Any]:
    """A module's class and plain attributes: what decides its outputs beside its state dict."""

    def plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(plain, value))
        if isinstance(value, Tensor):
            return value.grad_fn is None
        return isinstance(value, int | float | str | np.ndarray)

    own = {k: v for k, v in vars(module).items() if k != "training" and k[0] != "_" and plain(v)}
    unsaved = {
        name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)
    }
    return [type(module), own, unsaved]


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, Tensor):
        yield fingerprint(item)
    elif isinstance(item, np.ndarray):
        yield item.shape
        if item.dtype.names:  # the padding between fields is arbitrary
            yield from (item[name] for name in item.dtype.names)
        else:
            yield item.tolist() if item.dtype.hasobject else hashlib.sha256(item.tobytes()).digest()
    elif isinstance(item, Mapping):
        yield from item.items()
    elif isinstance(item, list | tuple | set | frozenset):
        yield from item if isinstance(item, list | tuple) else sorted(item, key=repr)
    elif isinstance(item, types.CodeType):
        yield from (item.co_code, item.co_consts, item.co_names)
    elif isinstance(item, types.ModuleType | type | types.FunctionType):
        yield from _code_parts(item)
    elif isinstance(item, staticmethod | classmethod | property):
        yield item.fget if isinstance(item, property) else item.__func__
    else:
        yield type(item)
        try:
            recipe = item.__reduce_ex__(4)
        except Exception:  # it has no state that can be read, like a lock
            return
        yield recipe if isinstance(recipe, str) else recipe[1:3]


def _code_parts(item: Any) -> Iterator[Any]:
    is_module = isinstance(item, types.ModuleType)
    home = (item.__name__ if is_module else item.__module__) or ""
    package = home.partition(".")[0]
    file = Path(getattr(sys.modules.get(home), "__file__", None) or "")
    yield getattr(item, "__qualname__", home)
    if package in (*sys.stdlib_module_names, "advjury") or _is_installed(file):
        yield str(getattr(sys.modules.get(package), "__version__", ""))
        yield getattr(item, "__wrapped__", None) if isinstance(item, types.FunctionType) else None
    elif is_module:
        yield _sources(file)
    elif isinstance(item, type):
        yield item.__bases__
        yield {k: v for k, v in vars(item).items() if callable(v) or not k.startswith("__")}
    else:
        yield from (item.__code__, item.__defaults__, item.__kwdefaults__)
        yield [value for cell in item.__closure__ or () for value in _contents(cell)]
        yield [item.__globals__.get(name) for name in _names(item.__code__)]
        yield [_sources(file) for file in _imported_inside(item.__code__)]


@functools.cache
def _is_installed(file: Path) -> bool:
    """Also by `pip install --target`, whose record lists each file."""
    file = file if _INSTALLED & set(file.parts) else file.resolve()
    return bool(_INSTALLED & set(file.parts)) or any(
        file.is_relative_to(root) and file.relative_to(root).as_posix() in _recorded(root)
        for root in map(Path.resolve, map(Path, sys.path))
    )


@functools.cache
def _recorded(root: Path) -> set[str]:
    # An `egg-info` lists the user's own sources, and has no RECORD.
    found = (own for own in metadata.distributions(path=[str(root)]) if own.read_text("RECORD"))
    return {file.as_posix() for own in found for file in own.files or ()}


def _contents(cell: types.CellType) -> Iterator[Any]:
    with suppress(ValueError):  # its variable was never assigned
        yield cell.cell_contents


def _sources(file: Path) -> list[bytes]:
    """A module's text or, for a package, that of all its modules."""
    files = sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    return [file.read_bytes() for file in files if file.is_file()]


def _imported_inside(code: types.CodeType) -> Iterator[Path]:
    """The user's own modules that this code imports when it runs."""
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
