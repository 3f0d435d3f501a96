"""The page of commands, from the parsers that read the command line."""

import argparse
import re
from collections.abc import Iterable, Iterator

from advjury import cli
from advjury.cli import module_arguments
from generators.markup import joined, names, prose, table

_STATED_DEFAULT = re.compile(r" \(default: (.*)\)$|^default: (.*)$")


def commands_page() -> str:
    """Return every command with its arguments."""
    return joined(_blocks())


def _blocks() -> Iterator[str]:
    main, parsers = cli._parser()
    (choice,) = (a for a in main._actions if isinstance(a, argparse._SubParsersAction))
    purposes = {action.dest: _sentence(action.help) for action in choice._choices_actions}
    anchors = {name: f"advjury-{name}" for name in parsers}
    anchors |= dict.fromkeys(cli.MODULE_COMMANDS, f"advjury-{'-'.join(cli.MODULE_COMMANDS)}")
    rows = ([f"[`{name}`](#{anchors[name]})", purposes[name]] for name in parsers)
    yield table(["Command", "Purpose"], rows)
    for name, parser in parsers.items():
        if name not in cli.MODULE_COMMANDS:
            yield from (f"## `advjury {name}`", prose(parser.description or "") or purposes[name])
            yield from _command(parser)
    yield from _module_commands()


def _command(parser: argparse.ArgumentParser) -> Iterator[str]:
    positional, optional, *titled = parser._action_groups
    actions = positional._group_actions + optional._group_actions
    usage = (
        _spelling(action) for action in actions if action.required or not action.option_strings
    )
    yield f"```text\n{' '.join([parser.prog, *usage])} [options]\n```"
    yield _arguments(actions)
    for group in titled:
        yield f"{_sentence(group.title)} {prose(group.description or '')}"
        yield _arguments(group._group_actions)
    yield prose(parser.epilog or "")


def _module_commands() -> Iterator[str]:
    """Yield one section for the four commands, since they share their flags."""
    actions = module_arguments._parser("fit")._actions
    trainer_actions = [action for action in actions if action.dest.startswith("trainer.")]
    yield f"## `advjury {'`, `'.join(cli.MODULE_COMMANDS)}`"
    yield (
        "These commands work on one LightningModule, and take their flags as LightningCLI does. "
        "`--model.NAME` and `--data.NAME` set an argument of the [module or datamodule](classes.md)."
    )
    yield _arguments(action for action in actions if action not in trainer_actions)
    flags = (a.option_strings[0] for a in trainer_actions if not a.dest.endswith(".help"))
    yield f"These flags set the arguments of Lightning's `Trainer`: {names(flags)}."


def _arguments(actions: Iterable[argparse.Action]) -> str:
    shown = (a for a in actions if a.help != argparse.SUPPRESS and "--help" not in a.option_strings)
    return table(["Argument", "Default", "Meaning"], map(_row, shown))


def _row(action: argparse.Action) -> list[str]:
    """Return an argument's cells. A default that its help states moves to the defaults' column."""
    text = (action.help or "") % vars(action)
    if action.required:
        default = "required"
    elif action.nargs != 0 and action.default not in (None, [], "", argparse.SUPPRESS):
        default = f"`{action.default}`"
    else:
        stated = _STATED_DEFAULT.search(text)
        default = prose(stated[1] or stated[2]) if stated else ""
    return [f"`{_spelling(action)}`", default, _sentence(_STATED_DEFAULT.sub("", text))]


def _spelling(action: argparse.Action) -> str:
    """Return an argument as it is typed, such as `--out DIR` or `IMAGES...`."""
    value = str(action.metavar or action.dest.upper())
    if action.choices:
        value = "{" + ",".join(map(str, action.choices)) + "}"
    forms: dict[object, str] = {0: "", "?": f"[{value}]", "*": f"[{value}...]", "+": f"{value}..."}
    flags = (flag for flag in action.option_strings if ":" not in flag)  # jsonargparse adds those
    return f"{', '.join(flags)} {forms.get(action.nargs, value)}".strip()


def _sentence(text: str | None) -> str:
    """Return a line of `--help` with a capital letter and a full stop."""
    return prose(f"{text[0].upper()}{text[1:].removesuffix('.')}.") if text else ""
