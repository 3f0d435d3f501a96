"""What the docstrings of a class or a function say of it, of its parameters and of its attributes."""

import ast
import inspect
import itertools
import textwrap
from functools import cache
from typing import Any

from docstring_parser import Docstring, google

from advjury.support.imports import is_bundled
from generators.markup import joined, prose


def description(thing: Any) -> str:
    """Return the docstring of `thing` as Markdown, without its list of parameters."""
    parsed = _parsed(thing)
    text = f"{parsed.short_description or ''}\n\n{parsed.long_description or ''}".strip()
    returned = parsed.returns and f"Returns: {parsed.returns.description}"
    return prose(joined([text, returned or ""]))


def parameter_texts(thing: Any) -> dict[str, str]:
    """Return the description of each parameter as Markdown. A class inherits those of its parents."""
    is_class = isinstance(thing, type)
    owners: list[Any] = bundled_classes(thing) if is_class else [thing]
    texts: dict[str, str] = {}
    for owner in reversed(owners):
        texts |= attribute_texts(owner) if is_class else {}
        for entry in _parsed(owner).params:
            shared = entry.arg_name.split(", ")  # as in `mean, std: ...`
            texts |= dict.fromkeys(shared, prose(entry.description or ""))
    return texts


@cache
def attribute_texts(owner: type) -> dict[str, str]:
    """Return the strings that follow annotated attributes in the body of a class, as Markdown."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    texts = {}
    for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                texts[name] = prose(text)
    return texts


def bundled_classes(kind: type) -> list[Any]:
    """Return `kind` and then its parents, as far as they are advjury's."""
    return [owner for owner in kind.__mro__ if is_bundled(owner)]


def _parsed(thing: Any) -> Docstring:
    text = inspect.getdoc(thing) or ""
    is_made_up = text.startswith(f"{getattr(thing, '__name__', '')}(")  # by `dataclass`
    return google.parse("" if is_made_up else text)
