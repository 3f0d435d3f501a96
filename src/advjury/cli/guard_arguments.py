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
    parser.add_argument(
        "guard",
        type=Path,
        metavar="GUARD",
        help="the `guard` folder that `advjury run` wrote: a classifier, a detector and a "
        "threshold",
    )
    add_own_code(parser)
    parser.add_argument(
        "--false-alarm-rate",
        metavar="RATE",
        help="the share of clean images to reject, such as 0.01 or 1%% (default: the guard's "
        "saved rate)",
    )
    if device:
        parser.add_argument(
            "--device", default="cpu", help="the torch device, such as cuda (default: cpu)"
        )


def add_own_code(parser: argparse.ArgumentParser) -> None:
    """Declare the options that name a user's code, which a guard does not store."""
    parser.add_argument(
        "--model",
        metavar="IMPORT_PATH",
        help="if the guard uses your own model: its class, as in nets.py:Net, or its .pt2 file",
    )
    parser.add_argument(
        "--member",
        action="append",
        default=[],
        metavar="NAME=IMPORT_PATH",
        help="if the guard uses your own detector: its name and code, as in "
        "mine=detectors.py:score",
    )


def add_labels(parser: argparse.ArgumentParser) -> None:
    """Declare `--labels`, which replaces those of the clean images."""
    parser.add_argument(
        "--labels",
        metavar="FILE",
        help="the clean images' labels as an array or a table, or `predicted` for the model's "
        "predictions (default: the labels stored with the images)",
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
