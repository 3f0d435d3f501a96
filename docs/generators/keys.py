"""The keys that a class or a function reads from YAML, with their types and defaults in YAML's words."""

import dataclasses
import inspect
import json
import math
import types
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from generators.docstrings import parameter_texts
from generators.markup import names, table

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "text"}


class Key(NamedTuple):
    """A row of a table of settings. All but the name is Markdown."""

    name: str
    type: str
    default: str
    meaning: str


def keys_of(reader: Any, supplied: Collection[str] = ()) -> list[Key]:
    """Return the parameters of `reader`, without those that a run has `supplied` itself."""
    has_init = inspect.isclass(reader) and not dataclasses.is_dataclass(reader)
    hints = typing.get_type_hints(reader.__init__ if has_init else reader)
    texts = parameter_texts(reader)
    return [
        Key(name, type_text(hints.get(name)), default_text(parameter.default), texts.get(name, ""))
        for name, parameter in inspect.signature(reader).parameters.items()
        if name not in (*supplied, "self") and not name.startswith("_")
    ]


def key_table(keys: Iterable[Key]) -> str:
    """Return a table with a row for each key."""
    rows = ([f"`{key.name}`", key.type, key.default, key.meaning] for key in keys)
    return table(["Key", "Type", "Default", "Meaning"], rows)


def type_text(hint: Any) -> str:
    """Return what may be written for this type, or nothing if the type does not say."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(filter(None, map(type_text, parts))))
    if origin is Literal:
        return names(parts)
    if origin in (list, tuple, Sequence):
        item = type_text(parts[0])
        return f"list ({item})" if item else "list"
    if origin in (dict, Mapping) or dataclasses.is_dataclass(hint):
        return "mapping"
    return _TYPE_NAMES.get(hint, "")


def default_text(value: Any) -> str:
    """Return a default as it would be written in YAML, or nothing if the key is unset by default."""
    if value is inspect.Parameter.empty:
        return "required"
    if value is None or value == "" or repr(value) == "<factory>":
        return ""
    if isinstance(value, float) and len(repr(value)) > 8:
        levels = round(value * 255)
        return f"`{levels}/255`" if math.isclose(value, levels / 255) else f"`{value:.4g}`"
    return "`" + json.dumps(value).replace('"', "") + "`"
