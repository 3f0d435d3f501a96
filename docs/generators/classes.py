"""The page of Python names, from the `__all__` of advjury and of its packages."""

import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

import advjury
from generators.docstrings import attribute_texts, bundled_classes, description, parameter_texts
from generators.markup import joined, names, table

_LINE_LENGTH = 80
_MODULE_PREFIX = re.compile(r"(?<![\w'])(?:[a-z_]+\.)+(?=[A-Za-z_])")


def classes_page() -> str:
    """Return every public name, with its signature and its docstring."""
    return joined(_blocks())


def _blocks() -> Iterator[str]:
    found = pkgutil.walk_packages(advjury.__path__, "advjury.")
    modules = [advjury, *(import_module(module.name) for module in found if module.ispkg)]
    packages = [module for module in modules if hasattr(module, "__all__")]
    # By each object's id. One that two packages export is described under the first.
    paths = {
        id(getattr(package, name)): f"{package.__name__}.{name}"
        for package in reversed(packages)
        for name in package.__all__
    }
    for package in packages:
        yield from (f"## `{package.__name__}`", description(package))
        for name in sorted(package.__all__, key=str.lower):
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            yield f"### `{path}`"
            if paths[id(thing)] != path:
                yield f"This is {_link(paths[id(thing)])}."
            elif callable(thing):
                yield from _callable(name, thing)
                yield from _members(thing, paths) if inspect.isclass(thing) else ()
            else:
                yield f"This mapping has the keys {names(thing)}."


def _callable(name: str, thing: Any) -> Iterator[str]:
    parameters = _parameters(thing)
    words = [_MODULE_PREFIX.sub("", str(parameter)) for parameter in parameters]
    kinds = [parameter.kind for parameter in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        words.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    code = f"{name}({', '.join(words)})"
    if len(code) > _LINE_LENGTH:
        code = "\n".join([f"{name}(", *(f"    {word}," for word in words), ")"])
    if not inspect.isclass(thing) and "return" in thing.__annotations__:
        code += " -> " + _MODULE_PREFIX.sub(
            "", inspect.formatannotation(thing.__annotations__["return"])
        )
    yield from (f"```python\n{code}\n```", description(thing))
    texts = parameter_texts(thing)
    rows = ([f"`{p.name}`", texts[p.name]] for p in parameters if p.name in texts)
    yield table(["Argument", "Meaning"], rows)


def _parameters(thing: Any) -> list[inspect.Parameter]:
    if inspect.isclass(thing) and issubclass(thing, Warning):  # built-in classes have no signature
        return []
    parameters = inspect.signature(thing).parameters.items()
    return [p for name, p in parameters if name != "self" and not name.startswith("_")]


def _members(kind: type, paths: Mapping[int, str]) -> Iterator[str]:
    """Yield the documented attributes and methods, but not those of a parent on this page."""
    owners = bundled_classes(kind)
    parents = [owner for owner in owners[1:] if id(owner) in paths]
    described = {parameter.name for parameter in _parameters(kind)}
    described |= {name for parent in parents for name in dir(parent)}
    attributes, methods = {}, {}
    if parents:
        yield f"It also has the methods of its parent, {_link(paths[id(parents[0])])}."
    else:  # the attributes of a subclass hold what it has learnt, and are not for users to set
        attributes = {n: text for owner in owners for n, text in attribute_texts(owner).items()}
    for name in (name for owner in owners for name in vars(owner)):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, property | cached_property) and member.__doc__:
            text = description(member).removeprefix("Return ")
            attributes[name] = text[0].upper() + text[1:]
        elif inspect.isroutine(member) and getattr(kind, name).__doc__:
            methods[name] = getattr(kind, name)

    def is_shown(name: str) -> bool:
        return name not in described and (name == "__call__" or not name.startswith("_"))

    rows = ([f"`{name}`", attributes[name]] for name in filter(is_shown, attributes))
    yield table(["Attribute", "Meaning"], rows)
    for name in filter(is_shown, methods):
        yield f"#### `{kind.__name__}.{name}`"
        yield from _callable(name, methods[name])


def _link(path: str) -> str:
    return f"[`{path}`](#{path.replace('.', '').lower()})"
