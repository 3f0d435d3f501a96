"""`advjury calibrate`: a new guard, whose threshold suits the user's own clean images."""

import argparse
from pathlib import Path

from advjury.cli.guard_arguments import add_guard, false_alarm_rate, image_files, loader

_BATCH = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_guard(parser)
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="IMAGES", help="files and folders of clean images"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")


def run(options: argparse.Namespace) -> None:
    import torch

    from advjury.evaluation.metrics import conformal_rank
    from advjury.guard.files import check_vacant
    from advjury.reports.terminal import plain_console, print_rates

    check_vacant(options.out)
    paths, rate = image_files(options.images), false_alarm_rate(options)
    guard = loader(options, None)()  # the old images may be too few for the new rate
    conformal_rank(len(paths), guard.false_alarm_rate if rate is None else rate, "give more images")
    batches = (
        torch.stack([guard.preprocessing.read(path) for path in paths[start : start + _BATCH]])
        for start in range(0, len(paths), _BATCH)
    )
    drift = guard.calibrate(batches, rate)
    guard.save(options.out)
    console = plain_console()
    console.print(str(drift))
    print_rates(console, guard.trade_off(), len(guard.natural_scores), guard.false_alarm_rate)
    console.print(f"\nGuard:   {options.out} (false-alarm rate {guard.false_alarm_rate:g})")
