"""What the commands that open a saved guard share."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from advjury.errors import require

if TYPE_CHECKING:
    from advjury.guard import Guard


def add_guard(parser: argparse.ArgumentParser, device: bool = True) -> None:
    """Declare the argument GUARD, and the options that `loader` reads."""
    parser.add_argument("guard", type=Path, metavar="GUARD", help="a run's guard folder")
    add_own_code(parser)
    parser.add_argument(
        "--false-alarm-rate", metavar="RATE", help="such as 0.01 or 1%%, in place of the saved one"
    )
    if device:
        parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")


def add_own_code(parser: argparse.ArgumentParser) -> None:
    """Declare the options that name a user's code, which a guard does not store."""
    parser.add_argument(
        "--model", metavar="IMPORT_PATH", help="your own model's class, or .pt2 file"
    )
    parser.add_argument(
        "--member",
        action="append",
        default=[],
        metavar="NAME=IMPORT_PATH",
        help="your own detector's code",
    )


def add_labels(parser: argparse.ArgumentParser) -> None:
    """Declare `--labels`, which replaces those of the clean images."""
    parser.add_argument(
        "--labels",
        metavar="FILE",
        help="the clean images' labels as an array or a table, or `predicted` (default: their own)",
    )


def loader(options: argparse.Namespace, rate: float | None) -> Callable[[], "Guard"]:
    """Return a function that opens the guard at this false-alarm `rate`."""
    from advjury.guard import Guard

    for member in options.member:
        require("=" in member, f"--member needs NAME=IMPORT_PATH, not '{member}'.")
    device = getattr(options, "device", "cpu")
    members = dict(member.split("=", 1) for member in options.member)
    return partial(Guard.load, options.guard, options.model, members, rate, device)


def false_alarm_rate(options: argparse.Namespace) -> float | None:
    """Return the rate that was asked for, if any."""
    from advjury.support.settings import parse_number

    if (text := options.false_alarm_rate) is None:
        return None
    return parse_number(text.removesuffix("%"), "--false-alarm-rate") / (100 if "%" in text else 1)
