"""`advjury detect`: a saved guard's verdict on image files."""

import argparse
import json
import math
import os
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from advjury.errors import InputError, require

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("guard", type=Path, metavar="GUARD", help="a run's guard folder")
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files and folders")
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
    parser.add_argument("--format", choices=("table", "csv", "json"), default="table")
    parser.add_argument(
        "--false-alarm-rate", metavar="RATE", help="such as 0.01 or 1%%, in place of the saved one"
    )
    parser.add_argument(
        "--batch-size", type=int, default=64, metavar="N", help="images read at once (default: 64)"
    )
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")


def run(options: argparse.Namespace) -> None:
    """Print rows as they are judged. An unreadable one is rejected and named, and the exit is not 0."""
    import torch

    from advjury.guard import Guard
    from advjury.support.image_files import describe_skipped, find_images

    for member in options.member:
        require("=" in member, f"--member needs NAME=IMPORT_PATH, not '{member}'.")
    try:
        torch.empty(0, device=options.device)
    except (RuntimeError, AssertionError):
        raise InputError(f"Device '{options.device}' is not available. Try cpu.") from None
    require(options.batch_size >= 1, "--batch-size must be at least 1.")
    skipped: list[Path] = []
    paths = find_images(options.images, skipped)
    require(paths or skipped, f"There are no images in '{options.images[0]}'. Check the path.")
    members = dict(member.split("=", 1) for member in options.member)
    rate = _rate(options.false_alarm_rate)
    guard = Guard.load(options.guard, options.model, members, rate, options.device)

    faults: list[InputError] = []
    counts: Counter[bool] = Counter()

    def read(path: Path) -> torch.Tensor:
        try:
            return guard.preprocessing.read(path)
        except InputError as error:
            faults.append(error)
            return torch.full(guard.shape, math.nan)

    def judged(batch: list[Path]) -> Iterator[Row]:
        verdict = guard(torch.stack([read(path) for path in batch]))
        counts.update(verdict.rejected.tolist())
        for row, (path, label) in enumerate(zip(batch, verdict.label.tolist(), strict=True)):
            objected = [name for name, own in verdict.objected.items() if own[row]]
            yield {
                "file": os.fsencode(path).decode(errors="backslashreplace"),
                "label": label,
                **({"class": guard.class_names.get(label, "")} if guard.class_names else {}),
                "score": float(verdict.score[row]),
                "rejected": bool(verdict.rejected[row]),
                **({"objected": ", ".join(objected)} if len(verdict.objected) > 1 else {}),
                "members": {name: float(own[row]) for name, own in verdict.members.items()},
            }

    size, width = options.batch_size, max((len(_shown(str(path))) for path in paths), default=0)
    rows = (
        row for start in range(0, len(paths), size) for row in judged(paths[start : start + size])
    )
    form: dict[str, Any] = {
        "table": partial(_table, width=max(width, 4)),
        "csv": _csv,
        "json": _json,
    }
    try:
        for text in form[options.format](rows):
            print(text, end="", flush=True)
    except KeyboardInterrupt:
        print(f"Stopped after {counts.total():,} of {len(paths):,} images.", file=sys.stderr)
        sys.exit(130)
    print(
        f"{counts[True]} of {len(paths)} rejected by {guard.detector}, at a "
        f"score above {guard.threshold:.3f} (false-alarm rate {guard.false_alarm_rate:g}).",
        file=sys.stderr,
    )
    problems = [*map(str, faults[:1]), *([describe_skipped(skipped)] if skipped else [])]
    if faults[1:]:
        problems.insert(1, f"{len(faults) - 1} more could not be read; all have label -1.")
    require(not problems, " ".join(problems))


def _rate(text: str | None) -> float | None:
    from advjury.support.settings import parse_number

    if text is None:
        return None
    return parse_number(text.removesuffix("%"), "--false-alarm-rate") / (100 if "%" in text else 1)


def _shown(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _table(rows: Iterable[Row], width: int) -> Iterator[str]:
    for number, row in enumerate(rows):
        if number == 0:
            yield (
                f"{'file':<{width}}  label    score  verdict" + "   class" * ("class" in row) + "\n"
            )
        verdict = "REJECTED" if row["rejected"] else "accepted"
        line = f"{_shown(row['file']):<{width}}  {row['label']:>5}  {row['score']:>7.2f}  {verdict}"
        line = f"{line}  {_shown(row.get('class', ''))}".rstrip()
        yield line + (f"  (by {_shown(row['objected'])})" if row.get("objected") else "") + "\n"


def _csv(rows: Iterable[Row]) -> Iterator[str]:
    from advjury.support.sheets import csv_text

    for number, row in enumerate(rows):
        flat = row | {f"score_{name}": score for name, score in row["members"].items()}
        del flat["members"]
        yield csv_text([flat], header=number == 0)


def _json(rows: Iterable[Row]) -> Iterator[str]:
    def finite(score: float) -> float | None:  # JSON has no infinity
        return score if math.isfinite(score) else None

    yield "["
    for number, row in enumerate(rows):
        members = {name: finite(score) for name, score in row["members"].items()}
        text = json.dumps(row | {"score": finite(row["score"]), "members": members}, indent=2)
        yield "," * (number > 0) + "\n" + textwrap.indent(text, "  ")
    yield "\n]\n"
