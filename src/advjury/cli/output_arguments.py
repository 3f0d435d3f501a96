"""What the commands that write users' files share."""

import argparse


def add_force(parser: argparse.ArgumentParser) -> None:
    """Declare `--force`, which the command passes to its `Outputs`."""
    parser.add_argument(
        "--force", action="store_true", help="overwrite files that this command did not write"
    )
