"""`advjury calibrate`: a new guard, whose threshold suits the user's own clean images."""

import argparse
from pathlib import Path

from advjury.cli.guard_arguments import add_guard, false_alarm_rate, loader
from advjury.cli.output_arguments import add_force
from advjury.errors import require

_BATCH = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_guard(parser)
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="IMAGES", help="files and folders of clean images"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="a new folder for the recalibrated guard",
    )
    add_force(parser)


def run(options: argparse.Namespace) -> None:
    import torch

    from advjury.evaluation.metrics import conformal_rank
    from advjury.guard import files
    from advjury.reports.terminal import plain_console, print_rates
    from advjury.support.folder_changes import names_in
    from advjury.support.outputs import Outputs
    from advjury.support.side_files import readable_images

    old = files.home_of(options.guard)
    outputs = Outputs("calibrate", options.force, [old / name for name in files.FILES])
    outputs.check(options.out / name for name in files.FILES)
    holds_others = options.out.is_file() or names_in(options.out) - set(files.FILES)
    require(
        options.force or not holds_others,
        f"'{options.out}' exists and holds other files. Name a new folder, or add --force.",
    )
    paths, rate = readable_images(options.images), false_alarm_rate(options)
    guard = loader(options, None)()  # the old images may be too few for the new rate
    conformal_rank(len(paths), guard.false_alarm_rate if rate is None else rate, "give more images")
    batches = (
        torch.stack([guard.preprocessing.read(path) for path in paths[start : start + _BATCH]])
        for start in range(0, len(paths), _BATCH)
    )
    drift = guard.calibrate(batches, rate)
    assert guard._origin is not None
    files.save(options.out, guard, guard._origin, outputs)
    console = plain_console()
    console.print(str(drift))
    print_rates(console, guard.trade_off(), len(guard.natural_scores), guard.false_alarm_rate)
    console.print(f"\nGuard:   {options.out} (false-alarm rate {guard.false_alarm_rate:g})")
