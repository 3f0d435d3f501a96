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

from advjury.cli.guard_arguments import add_guard, false_alarm_rate, loader
from advjury.errors import InputError, require

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_guard(parser)
    parser.epilog = (
        "An unreadable file is rejected with the label -1. The exit code is 2 if a file was "
        "unreadable or was skipped for its format. Rejected images alone leave it at 0."
    )
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="IMAGES", help="image files and folders"
    )
    parser.add_argument(
        "--format",
        choices=("table", "csv", "json"),
        default="table",
        help="how to print the results (default: table)",
    )
    parser.add_argument(
        "--batch-size", type=int, default=64, metavar="N", help="images read at once (default: 64)"
    )


def run(options: argparse.Namespace) -> None:
    """Print rows as they are judged. An unreadable one is rejected and named, and the exit is not 0."""
    import torch

    from advjury.support.image_files import describe_skipped, find_images

    load = loader(options, false_alarm_rate(options))
    require(options.batch_size >= 1, "--batch-size must be at least 1.")
    skipped: list[Path] = []
    paths = find_images(options.images, skipped)
    require(paths or skipped, f"There are no images in '{options.images[0]}'. Check the path.")
    guard = load()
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
            objected = [name for name, flags in verdict.objected.items() if flags[row]]
            yield {
                "file": os.fsencode(path).decode(errors="backslashreplace"),
                "label": label,
                **({"class": guard.class_names.get(label, "")} if guard.class_names else {}),
                "score": float(verdict.score[row]),
                "rejected": bool(verdict.rejected[row]),
                **({"objected": ", ".join(objected)} if len(verdict.objected) > 1 else {}),
                "members": {name: float(scores[row]) for name, scores in verdict.members.items()},
                "confidence": float(verdict.confidence[row]),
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
        problems.insert(
            1,
            f"{len(faults) - 1} more could not be read; unreadable files are rejected, with label "
            "-1.",
        )
    require(not problems, " ".join(problems))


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
        if row.get("class"):
            line += f"  {_shown(row['class'])} ({row['confidence']:.0%})"
        yield line + (f"  (by {_shown(row['objected'])})" if row.get("objected") else "") + "\n"


def _csv(rows: Iterable[Row]) -> Iterator[str]:
    from advjury.support.sheets import csv_text

    for number, row in enumerate(rows):
        flat = row | {f"score_{name}": score for name, score in row["members"].items()}
        del flat["members"]
        flat["confidence"] = flat.pop("confidence")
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
