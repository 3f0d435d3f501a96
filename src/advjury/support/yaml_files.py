"""Reading YAML that users write, within limits on its size and depth."""

import re
from pathlib import Path
from typing import Any

import yaml

from advjury.errors import InputError, require
from advjury.support.text_files import read_text

_MOST_BYTES, _MOST_LEVELS, _MOST_VALUES = 1_000_000, 50, 1_000_000


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars, so `no` is text, `010` is ten and `1e-3` a number; no duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"'{key.value}' appears twice; merge the two"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+(_\d{3})*",
    "float": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|\.inf",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def parse_yaml(text: str, source: object) -> Any:
    """The value of a YAML text."""
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            require(
                depth <= _MOST_LEVELS, f"{source} nests over {_MOST_LEVELS} levels. Flatten it."
            )
        content = yaml.load(text, _Loader)
        _check_expanded_size(content, source)
        return content
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{source}{line} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def _check_expanded_size(content: Any, source: object) -> None:
    """Aliases can make a short text stand for an endless value."""
    pending, count = [content], 0
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
            count += len(item)
        if count > _MOST_VALUES:
            raise InputError(f"The aliases in {source} expand to over a million values. Use fewer.")


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping that a YAML file holds."""
    too_large = f"{path} is over 1 MB, too large for settings. Is it the right file?"
    content = parse_yaml(read_text(path, _MOST_BYTES, too_large), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` settings, but holds {content!r:.40}.")
    return content
