"""What the commands that open a saved guard share."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from advjury.errors import DataWarning, require

if TYPE_CHECKING:
    from advjury.guard import Guard


def add_guard(parser: argparse.ArgumentParser, device: bool = True) -> None:
    """Declare the argument GUARD, and the options that `loader` reads."""
    parser.add_argument("guard", type=Path, metavar="GUARD", help="a run's guard folder")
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
    parser.add_argument(
        "--false-alarm-rate", metavar="RATE", help="such as 0.01 or 1%%, in place of the saved one"
    )
    if device:
        parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")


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


def image_files(given: list[Path]) -> list[Path]:
    """Return the images in these files and folders, and warn of any that are left out."""
    from advjury.support.image_files import describe_skipped, find_images

    skipped: list[Path] = []
    paths = find_images(given, skipped)
    if skipped:
        warnings.warn(describe_skipped(skipped), DataWarning, stacklevel=2)
    require(paths, f"There are no images in '{given[0]}'. Check the path.")
    return paths
