"""This module turns settings into objects. A constructor's signature is its schema."""

import dataclasses
import enum
import inspect
import json
import math
import types
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic

from advjury.errors import InputError, Problems, unknown
from advjury.support.imports import is_bundled
from advjury.support.limits import check_limits
from advjury.support.native_numbers import all_native, native

T = TypeVar("T")

_WITH_ENTRIES = ("detectors", "suites", "groups")
_SWITCHES = dict.fromkeys(("yes", "on", "true"), True)
_SWITCHES |= dict.fromkeys(("no", "off", "false", "none"), False)


class _Entry(enum.Enum):
    REMOVED = False
    """A `false` has taken a base's entry away. One that met no entry stays false."""


def parse_number(value: Any, name: str) -> float:
    """Return a finite float from a number, or from text such as `0.03`, `1e-3` or `8/255`."""
    value = native(value)
    try:
        if isinstance(value, str):
            top, slash, bottom = value.partition("/")
            number = float(top) / float(bottom) if slash else float(top)
        else:
            number = float(value)
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise InputError(f"{name} must be a number such as 0.03 or 8/255, not {value!r}.")
    return number


def merge(base: Mapping[str, Any], changes: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """Return `base` with `changes` on top. Mappings merge key by key; anything else is replaced.

    `section` is the key that both are under.
    """
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping):
            merged[key] = merge(base[key], value, key)
        else:
            merged[key] = replacement(base, key, value, section)
    return merged


def replacement(base: Mapping[str, Any], key: str, value: Any, section: str) -> Any:
    """Return what stands at `key` once `value` has replaced what the `section` `base` has there."""
    removes = native(value) is False and base.get(key, False) is not False
    return _Entry.REMOVED if removes and section in _WITH_ENTRIES else value


def is_off(entry: Any) -> bool:
    """Return whether a detector's, suite's or group's entry is turned off."""
    return native(entry) is False or entry is _Entry.REMOVED


def check_turned_off(entries: Any, kind: str, bundled: Collection[str] = ()) -> None:
    """Refuse a `false` that took nothing away, unless its name is one of the `bundled` ones."""
    if not isinstance(entries, Mapping):
        return
    known = [*(str(name) for name, entry in entries.items() if not is_off(entry)), *bundled]
    for name, entry in entries.items():
        if native(entry) is False and name not in bundled:
            raise InputError(f"Cannot turn off '{name}'. {unknown(kind, name, known)}")


def plain(value: Any) -> Any:
    """Return `value` as JSON would give it back, with any other object as the name of its kind."""

    def name(thing: Any) -> Any:
        if (number := native(thing)) is not thing:
            return number
        if isinstance(thing, Path):
            return str(thing)
        return getattr(thing, "__qualname__", type(thing).__qualname__)

    return json.loads(json.dumps(value, default=name))


def arguments(
    factory: Callable[..., Any], given: Any, where: str, supplied: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Check `given` against a signature; return every argument, converted, with its defaults.

    Args:
        where: The dotted key of `given` in the user's file, for messages.
        supplied: Parameters that the caller fills in, and so are not the user's to set.
    """
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must hold `key: value` settings, not {given!r}.")
    prefix = f"{where}." if where else ""
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(factory).parameters.items()
        if name not in supplied and not name.startswith("_")
    }
    problems = Problems()
    problems.found += [
        unknown("key", key, parameters).within(where) for key in given if key not in parameters
    ]
    mistyped = bool(problems.found)
    has_init = inspect.isclass(factory) and not dataclasses.is_dataclass(factory)
    hints = typing.get_type_hints(factory.__init__ if has_init else factory)
    values = {}
    for name, parameter in parameters.items():
        if name in given:
            with problems.noted():
                values[name] = _convert(hints.get(name, Any), given[name], prefix + name)
        elif parameter.default is parameter.empty:
            if not mistyped:  # which may be that key
                problems.found.append(InputError(f"{prefix}{name} is missing. Add it."))
        elif repr(parameter.default) != "<factory>":  # a dataclass makes those itself
            values[name] = parameter.default
    if is_bundled(factory):  # a user's names may mean anything
        with problems.noted():
            check_limits(values, prefix)
    problems.report()
    return values


def build(factory: Callable[..., T], given: Any, where: str, **supplied: Any) -> T:
    """Call `factory` with the checked settings `given`; errors name their place."""
    values = arguments(factory, given, where, tuple(supplied))
    try:
        return factory(**values, **supplied)
    except InputError as error:
        raise error.within(where) from None


def _convert(hint: Any, value: Any, where: str) -> Any:
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if union else (hint,)
    if value is None and type(None) in options:
        return None
    if Any not in options and not isinstance(value, Mapping):  # those may hold a user's tensors
        value = all_native(value)
    if {bool, str} <= set(options) and isinstance(value, str):  # in YAML 1.2, `no` is text
        value = _SWITCHES.get(value.lower(), value)
    for option in options:
        if isinstance(option, type) and dataclasses.is_dataclass(option):
            return value if isinstance(value, option) else build(option, value, where)
        if typing.get_origin(option) is Literal and len(options) == 1:
            choices = [str(choice) for choice in typing.get_args(option)]
            if str(value).lower() not in choices:
                raise InputError(f"In {where}: {unknown('value', value, choices)}")
            return typing.get_args(option)[choices.index(str(value).lower())]
    if float in options and str not in options and not isinstance(value, list | tuple):
        return parse_number(value, where)
    if isinstance(value, bool) and int in options and bool not in options:
        raise InputError(f"{where} must be a whole number, not {value!r}.")
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return pydantic.TypeAdapter(hint, config=config).validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Input ").replace("tuple", "list")
        raise InputError(f"{where} {problem}, not {value!r}.") from None
