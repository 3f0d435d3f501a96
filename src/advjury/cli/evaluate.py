"""`advjury evaluate`: a saved guard's false alarms and catches, on images that were made anywhere."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from advjury.cli.guard_arguments import add_guard, add_labels, false_alarm_rate, loader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_guard(parser)
    for flag, purpose in (
        ("--clean", "the original images: files and folders, or one .npy, .npz or .pt file"),
        (
            "--attacked",
            "the attacked images: a folder, or a .npy, .npz or .pt file, for each attack",
        ),
    ):
        parser.add_argument(
            flag,
            type=Path,
            action="extend",
            nargs="+",
            required=True,
            metavar="IMAGES",
            help=purpose,
        )
    parser.add_argument(
        "--format",
        choices=("table", "csv", "json"),
        default="table",
        help="how to print the results (default: table)",
    )
    add_labels(parser)
    parser.add_argument(
        "--pairing",
        choices=("check", "trust", "none"),
        default="check",
        help="attacked images are paired with clean ones by name or row. `check` verifies the "
        "pairs by their pixels (default), `trust` does not, and `none` uses labels in "
        "place of pairs",
    )
    parser.add_argument(
        "--drop-misclassified",
        action="store_true",
        help="leave out images that the classifier gets wrong before any attack",
    )
    parser.add_argument(
        "--keep-floats", action="store_true", help="do not round attacked arrays to 8 bits"
    )
    parser.add_argument(
        "--batch-size", type=int, default=64, metavar="N", help="images read at once (default: 64)"
    )


def run(options: argparse.Namespace) -> None:
    from advjury.exchange.evaluate import evaluate
    from advjury.exchange.tables import evaluated_sets, evaluation_table, false_alarms_sentence
    from advjury.reports.terminal import plain_console, print_table
    from advjury.support.sheets import csv_text

    result = evaluate(
        loader(options, false_alarm_rate(options))(),
        options.clean,
        options.attacked,
        labels=options.labels,
        pairing=options.pairing,
        keep_misclassified=not options.drop_misclassified,
        keep_floats=options.keep_floats,
        batch_size=options.batch_size,
    )
    if options.format == "json":
        print(json.dumps(_finite(result), indent=2))
    elif options.format == "csv":
        shared = {k: v for k, v in result.items() if k not in ("attacked", "together", "labels")}
        rows = ({k: v for k, v in row.items() if k != "sets"} for row in evaluated_sets(result))
        sys.stdout.write(csv_text([row | shared for row in rows]))
    else:
        console = plain_console()
        console.print(false_alarms_sentence(result))
        print_table(console, evaluation_table(result))


def _finite(value: Any) -> Any:
    """Return `value` with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
