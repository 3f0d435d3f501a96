"""`advjury serve`: a guard behind HTTP."""

import argparse
import importlib.util
import os

from advjury.cli.guard_arguments import add_guard, false_alarm_rate, loader
from advjury.errors import require

_KEY_VARIABLE = "LIT_SERVER_API_KEY"
_LIBRARIES = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_guard(parser)
    parser.epilog = (
        f"With {_KEY_VARIABLE} set, callers must send that key as the header X-API-Key. Uploads in "
        "progress may hold 500 MB in all, or twice --max-upload if that is more. A request's "
        "headers must arrive within 10 seconds. The process ends if it hangs for 60 seconds."
    )
    parser.add_argument(
        "--host",
        choices=("127.0.0.1", "0.0.0.0", "::"),
        default="127.0.0.1",
        help="the address to listen on (default: 127.0.0.1, this machine only)",
    )
    parser.add_argument(
        "--port", type=int, default=8000, help="the port to listen on (default: 8000)"
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        default=16,
        metavar="N",
        help="images judged at once (default: 16)",
    )
    parser.add_argument(
        "--max-upload",
        type=float,
        default=20,
        metavar="MB",
        help="the largest file accepted (default: 20)",
    )
    parser.add_argument(
        "--max-queue",
        type=int,
        default=512,
        metavar="N",
        help="the most images that may wait, and the most files in one request (default: 512)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=30,
        metavar="SECONDS",
        help="the deadline of a request (default: 30)",
    )
    parser.add_argument(
        "--hide-score",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="leave out what helps attackers: score, confidence, and a rejected image's label "
        "(default: hidden)",
    )


def run(options: argparse.Namespace) -> None:
    require(
        1024 <= options.port <= 65535, f"--port must be from 1024 to 65535, not {options.port}."
    )
    require(options.batch_size >= 1, "--batch-size must be at least 1.")
    require(0 < options.max_upload <= 10_000, "--max-upload must be above 0, and at most 10000 MB.")
    require(options.max_queue >= 1, "--max-queue must be at least 1.")
    require(0 < options.timeout <= 86_400, "--timeout must be above 0, and at most 86400 seconds.")
    key = os.environ.get(_KEY_VARIABLE)
    require(
        key is None or key.strip(),
        f"{_KEY_VARIABLE} is set but empty. Give it a key, or unset it to serve without one.",
    )
    require(
        all(map(importlib.util.find_spec, _LIBRARIES)),
        "Serving needs more libraries. In advjury's source folder, run `pip install -e "
        "'.[serve]'`.",
    )
    from advjury.guard.files import checksum
    from advjury.guard.service import Settings, serve

    settings = Settings(
        host=options.host,
        port=options.port,
        batch_size=options.batch_size,
        most_bytes=round(options.max_upload * 1e6),
        most_images=options.max_queue,
        timeout=options.timeout,
        hide_score=options.hide_score,
        api_key=key and key.strip(),  # as HTTP strips a header
    )
    options.guard = options.guard.resolve()  # a link may move on to the next guard at any time
    serve(loader(options, false_alarm_rate(options)), checksum(options.guard), settings)
