"""`advjury serve`: a guard behind HTTP."""

import argparse
import importlib.util

from advjury.cli.guard_arguments import add_guard, false_alarm_rate, loader
from advjury.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_guard(parser)
    parser.epilog = (
        "With LIT_SERVER_API_KEY set, callers must send that key as the header X-API-Key."
    )
    parser.add_argument(
        "--host",
        choices=("127.0.0.1", "0.0.0.0", "::"),
        default="127.0.0.1",
        help="default: 127.0.0.1",
    )
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument(
        "--batch-size",
        type=int,
        default=16,
        metavar="N",
        help="images judged at once (default: 16)",
    )
    parser.add_argument(
        "--max-upload", type=float, default=20, metavar="MB", help="the largest file (default: 20)"
    )
    parser.add_argument(
        "--hide-score",
        action="store_true",
        help="leave out score and confidence, which help attackers",
    )


def run(options: argparse.Namespace) -> None:
    require(
        1024 <= options.port <= 65535, f"--port must be from 1024 to 65535, not {options.port}."
    )
    require(options.batch_size >= 1, "--batch-size must be at least 1.")
    require(0 < options.max_upload <= 10_000, "--max-upload must be above 0, and at most 10000 MB.")
    require(
        importlib.util.find_spec("litserve"),
        "Serving needs LitServe. Run `pip install 'advjury[serve]'`.",
    )
    from advjury.guard.service import serve

    load, most_bytes = loader(options, false_alarm_rate(options)), round(options.max_upload * 1e6)
    serve(load, options.host, options.port, options.batch_size, most_bytes, options.hide_score)
