"""The `model` and `data` sections: written as for LightningCLI, and made by `build` as in `run`."""

import dataclasses
import inspect
import json
import math
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jsonargparse

from advjury.errors import InputError, require, unknown
from advjury.experiment.config.layers import assigned
from advjury.support.imports import import_object, is_bundled
from advjury.support.settings import arguments, build, merge, plain
from advjury.support.yaml_files import parse_yaml, read_yaml

_FILES = (".yaml", ".yml", ".json")


class _Change(NamedTuple):
    key: str
    value: Any
    typed: str | None
    """The text of a flag, since only the parameter's type tells whether `1.10` is a number."""


class Section:
    """A subclass of `base` and its settings, gathered from files and flags in their order."""

    def __init__(self, where: str, base: type) -> None:
        self.where, self.base = where, base
        self.factory: Callable[..., Any] | None = None
        self._class_path = ""
        self._changes: list[_Change] = []
        self._unchecked: dict[str, Any] = {}

    def read_flag(self, key: str, text: str) -> None:
        """Take in `--model.KEY TEXT`, or `--model TEXT` if `key` is empty."""
        value = text
        with suppress(InputError):  # what is not YAML is text
            value = parse_yaml(text, key)
        self.read(key, value, text)

    def read(self, key: str, value: Any, typed: str | None = None) -> None:
        """Take in the `value` of a dotted `key`, or of the whole section if `key` is empty."""
        if key in ("", "init_args", "dict_kwargs"):
            if isinstance(value, str) and not key:
                is_file = value.endswith(_FILES) or Path(value).is_file()
                value = read_yaml(Path(value)) if is_file else {"class_path": value}
            place = f"{self.where}.{key}".rstrip(".")
            valid = isinstance(value, Mapping | None)
            require(valid, f"{place} must hold `key: value` settings, not {value!r}.")
            for name in sorted(value or {}, key=lambda name: name != "class_path"):
                self.read(f"{key}.{name}".lstrip("."), value[name])
        elif key == "class_path":
            self._choose(str(value))
        elif key.startswith("dict_kwargs."):
            self._unchecked[key.removeprefix("dict_kwargs.")] = value
        else:
            self._changes.append(_Change(key.removeprefix("init_args."), value, typed))

    def checked(self) -> tuple[dict[str, Any], Callable[[], Any]]:
        """Return the section in plain values, with `8/255` as a number, and a function that makes it."""
        factory, where = self.factory, self.where
        if factory is None:
            raise InputError(f"{where}.class_path is missing. Add it, or give --{where} CLASS.")
        names = _parser(factory, where)[1]
        unchecked = {key: value for key, value in self._unchecked.items() if key not in names}
        changes = [_Change(k, v, None) for k, v in self._unchecked.items() if k in names]
        changes = [*self._changes, *changes]

        # Objects, such as a backbone or an optimiser, keep LightningCLI's notation and its parser.
        special = {_parameter(change) for change in changes if _is_special(change)}
        # It also allows null whatever the type, which a user's own class may count on.
        is_users = not is_bundled(factory)
        nulls = {change.key for change in changes if change.value is None and is_users}
        ours = {
            name: parameter
            for name, parameter in _annotated(factory, nulls).items()
            if name in names and name not in special and _is_plain(parameter.annotation)
        }
        theirs = [name for name in names if name not in ours]
        given = _given([change for change in changes if _parameter(change) not in theirs], ours)
        call = _with_signature(factory, ours, theirs, unchecked)
        settings = {
            name: dataclasses.asdict(value) if _is_dataclass(type(value)) else value
            for name, value in arguments(call, given, where).items()
            if name in given
        }
        parser = _parser(factory, where, skip=set(ours))[0]
        parsed = parser.parse_args([_flag(where, c) for c in changes if _parameter(c) in theirs])
        dumped = json.loads(parser.dump(parsed, format="json")).get(where, {})
        settings |= {name: dumped.get(name) for name in theirs if name in map(_parameter, changes)}

        def make() -> Any:
            objects = vars(parser.instantiate(parsed)[where]) if theirs else {}
            made = build(call, given | {name: objects[name] for name in theirs}, where)
            require(isinstance(made, self.base), self._wrong_kind())
            return made

        section = {"class_path": self._class_path, "init_args": plain(settings)}
        return section | ({"dict_kwargs": unchecked} if unchecked else {}), make

    def _choose(self, name: str) -> None:
        if "." in name or ":" in name:
            factory = import_object(name)
        else:
            known = {kind.__name__: kind for kind in _family(self.base)}
            if name not in known:
                raise InputError(f"In {self.where}: {unknown('class', name, known)}")
            factory = known[name]
        is_class = inspect.isclass(factory)
        valid = issubclass(factory, self.base) if is_class else inspect.isfunction(factory)
        self._class_path = name
        require(valid, self._wrong_kind())
        if ":" in name:  # LightningCLI's parser knows no colon, but finds the imported module
            self._class_path = f"{factory.__module__}.{factory.__qualname__}"
        if self.factory not in (None, factory):  # it inherits only the settings that it has too
            names = _parser(factory, self.where)[1]
            self._changes = [change for change in self._changes if _parameter(change) in names]
            self._unchecked = {}
        self.factory = factory

    def _wrong_kind(self) -> str:
        return (
            f"In {self.where}: '{self._class_path}' is not a {self.base.__name__}. Name a subclass."
        )


def _family(base: type) -> Iterator[type]:
    yield base
    kind: type
    for kind in base.__subclasses__():
        yield from _family(kind)


def _parser(
    factory: Callable[..., Any], where: str, skip: set[Any] | None = None
) -> tuple[jsonargparse.ArgumentParser, list[str]]:
    """Return a parser for `factory`, and its parameters, with those that `**kwargs` is passed on to."""
    parser = jsonargparse.ArgumentParser(exit_on_error=False, allow_abbrev=False)
    options: dict[str, Any] = {"skip": skip, "fail_untyped": False, "sub_configs": True}
    if inspect.isclass(factory):
        keys = parser.add_class_arguments(factory, where, instantiate=False, **options)
    else:
        keys = parser.add_function_arguments(factory, where, **options)
    return parser, list(dict.fromkeys(key.split(".")[1] for key in keys))


def _annotated(factory: Callable[..., Any], optional: set[str]) -> dict[str, inspect.Parameter]:
    """Return the parameters of a function, or of a class and its parents, with their types resolved."""
    owners = reversed(getattr(factory, "__mro__", ()))
    functions = [vars(owner).get("__init__") for owner in owners] or [factory]
    found = {}
    for function in filter(inspect.isfunction, functions):
        hints = {}
        with suppress(NameError):  # a type that is imported for type checkers alone
            hints = typing.get_type_hints(function)
        for name, parameter in inspect.signature(function).parameters.items():
            hint = hints.get(name, parameter.empty)
            if parameter.default is None or name in optional:
                hint = typing.Optional[hint]  # noqa: UP045 (not every hint has `|`)
            found[name] = parameter.replace(annotation=hint, kind=parameter.KEYWORD_ONLY)
    return found


def _with_signature(
    factory: Callable[..., Any],
    ours: Mapping[str, inspect.Parameter],
    theirs: Sequence[str],
    unchecked: Mapping[str, Any],
) -> Callable[..., Any]:
    """Return `factory` as `build` is to see it: `ours` have their types, and `theirs` take anything."""

    def call(**values: Any) -> Any:
        return factory(**values, **unchecked)

    free = (inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None) for n in theirs)
    vars(call)["__signature__"] = inspect.Signature([*ours.values(), *free])
    call.__annotations__ = {name: parameter.annotation for name, parameter in ours.items()}
    return call


def _is_dataclass(hint: Any) -> bool:
    return inspect.isclass(hint) and dataclasses.is_dataclass(hint)


def _is_plain(hint: Any, inside: bool = False) -> bool:
    """Return whether `build` takes every value of this type. `inside` a collection, pydantic does."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if _is_dataclass(hint):
        return not inside and all(map(_is_plain, typing.get_type_hints(hint).values()))
    if origin in (typing.Union, types.UnionType):
        options = [part for part in parts if part is not type(None)]
        # `build` reads any value as a float, or as a dataclass, where the type allows one.
        greedy = (float in options and not inside) or any(map(_is_dataclass, options))
        alone = len(options) == 1
        return (alone or not greedy) and all(_is_plain(option, inside) for option in options)
    if origin in (list, dict, Sequence):
        return all(_is_plain(part, inside=True) for part in parts)
    return origin is Literal or hint in (Any, bool, int, float, str)


def _is_special(change: _Change) -> bool:
    """Return whether only LightningCLI reads `change`: an object, `key+`, a file or `.inf`."""
    key, value, _ = change
    is_file = isinstance(value, str) and value.endswith(_FILES)
    is_infinite = isinstance(value, float) and math.isinf(value)
    return "class_path" in f"{key}{value}" or key.endswith("+") or is_file or is_infinite


def _parameter(change: _Change) -> str:
    return change.key.partition(".")[0].removesuffix("+")


def _flag(where: str, change: _Change) -> str:
    text = change.value if isinstance(change.value, str) else json.dumps(change.value)
    return f"--{where}.{change.key}={change.typed or text}"


def _given(changes: list[_Change], parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    """Return the changes as one mapping. A dataclass is changed field by field, from its default."""
    hints = {name: parameter.annotation for name, parameter in parameters.items()}
    given: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if _is_dataclass(type(parameter.default)):
            given[name] = dataclasses.asdict(parameter.default)
        elif isinstance(parameter.default, tuple):  # checkpoints hold it as a list, and compare it
            given[name] = list(parameter.default)
        if _is_dataclass(parameter.annotation):
            fields = typing.get_type_hints(parameter.annotation)
            hints |= {f"{name}.{field}": hint for field, hint in fields.items()}
    for key, value, typed in changes:
        hint = hints.get(key)
        if typed is not None and value is not None and hint in (str, str | None):
            value = typed
        by_field = any(map(_is_dataclass, (hint, *typing.get_args(hint))))
        given = merge(given, {key: value}) if by_field else assigned(given, key, value)
    return given
