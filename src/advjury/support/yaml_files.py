"""This module reads the YAML that users write, within limits on its size and depth."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from advjury.errors import InputError
from advjury.support.text_files import read_text

_MOST_BYTES, _MOST_LEVELS, _MOST_VALUES = 1_000_000, 50, 1_000_000


class _Constructor(SafeConstructor):
    """This constructor keeps names such as `2024-05-01` and `20240501_1200` as text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_scalar)
_Constructor.add_constructor(
    "tag:yaml.org,2002:int",
    lambda _, node: (
        int(node.value) if re.fullmatch(r"[-+]?\d+(_\d{3})*", node.value) else node.value
    ),
)


def parse_yaml(text: str, source: object) -> Any:
    """Return the value of YAML 1.2 text, in which `no` is text, `010` ten and `1e-3` a number."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = _Constructor, _MOST_LEVELS
    try:
        content = yaml.load(text)
    except MaxDepthExceededError:
        raise InputError(f"{source} nests over {_MOST_LEVELS} levels. Flatten it.") from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(" with value ")[0]  # a duplicate key's, still empty
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise InputError(f"{source}{line} is not valid YAML: {problem}.{hint}") from None
    except YAMLError:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    _check_expanded_size(content, source)
    return content


def _check_expanded_size(content: Any, source: object) -> None:
    """Refuse too many values, since aliases can make a short text stand for an endless one."""
    pending, count = [content], 0
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
            count += len(value)
        if count > _MOST_VALUES:
            raise InputError(f"The aliases in {source} expand to over a million values. Use fewer.")


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping that a YAML file holds.

    Files are YAML 1.2, and a repeated key is an error. A file may have 1 MB, 50 levels and, with
    its aliases expanded, a million values.
    """
    too_large = f"{path} is over 1 MB, too large for settings. Is it the right file?"
    content = parse_yaml(read_text(path, _MOST_BYTES, too_large), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` settings, but holds {content!r:.40}.")
    return content
