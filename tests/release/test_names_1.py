"""The first release's command-line flags and bundled settings still exist."""

import json
import pkgutil
import re
from pathlib import Path

import pytest

import advjury
from advjury.cli import main

RELEASED = json.loads((Path(__file__).parent / "v1/names.json").read_text())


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
