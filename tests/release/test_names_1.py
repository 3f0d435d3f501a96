"""Calls written against the first release still bind. Neither this file nor `v1/` is ever edited."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

import advjury
from advjury.cli import main

RELEASED = json.loads((Path(__file__).parent / "v1/names.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(released, function):
    """What stops a call that was valid for the `released` parameters, or changes its meaning."""
    now = {k: v for k, v in inspect.signature(function).parameters.items() if k != "self"}
    places = [name for name, own in now.items() if own.kind.name in POSITIONAL]
    kinds, required, found = {own.kind.name for own in now.values()}, set(), []
    for place, (name, kind, *default) in enumerate(text.split(" ", 2) for text in released):
        if kind.startswith("VAR_"):
            found += [f"{name} is gone"] * (kind not in kinds)
        elif name not in now:
            found.append(f"{name} is gone")
        elif kind in POSITIONAL and places[place : place + 1] != [name]:
            found.append(f"{name} has moved")
        elif not default:
            required.add(name)
        elif default[0] not in ("...", repr(now[name].default)):
            found.append(f"{name} has another default")
    needed = {
        n for n, own in now.items() if own.default is own.empty and "VAR" not in own.kind.name
    }
    return found + [f"{name} is now required" for name in sorted(needed - required)]


def test_breaks_are_noticed():
    released = ["a POSITIONAL_OR_KEYWORD", "b POSITIONAL_OR_KEYWORD 1"]
    assert not breaks(released, lambda a=0, b=1, c=2: 0)
    assert breaks(released, lambda a: 0) == ["b is gone"]
    assert breaks(released, lambda a, c=0, b=1: 0) == ["b has moved"]
    assert breaks(released, lambda a, b=2: 0) == ["b has another default"]
    assert breaks(released, lambda a, b=1, *, c: 0) == ["c is now required"]


def test_names_and_signatures():
    found = {}
    for place, released in RELEASED["python"].items():
        value = pkgutil.resolve_name(place)
        if released is not None and (problems := breaks(released, value)):
            found[place] = problems
    assert not found


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    shown = set(re.findall(r"(?<![\w-])--?[\w-]+", capsys.readouterr().out))
    assert shown >= set(RELEASED["flags"][command])


@pytest.mark.parametrize("kind", RELEASED["bundled"])
def test_bundled_settings(kind):
    folder = Path(pkgutil.resolve_name(f"{advjury.__name__}.configs").__file__).parent / kind
    assert {path.stem for path in folder.glob("*.yaml")} >= set(RELEASED["bundled"][kind])
