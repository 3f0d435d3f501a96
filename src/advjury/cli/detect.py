"""`advjury detect`: a saved guard's verdict on image files."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from advjury.errors import InputError, require

_BATCH = 64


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
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")


def run(options: argparse.Namespace) -> None:
    """Print a row for each image. An unreadable one is rejected and named, and the exit is not 0."""
    import torch

    from advjury.guard import Guard
    from advjury.support.image_files import find_images

    for member in options.member:
        require("=" in member, f"--member needs NAME=IMPORT_PATH, not '{member}'.")
    try:
        torch.empty(0, device=options.device)
    except (RuntimeError, AssertionError):
        raise InputError(f"Device '{options.device}' is not available. Try cpu.") from None
    torch.backends.cudnn.allow_tf32 = False  # as when the threshold was set
    paths = find_images(options.images)
    require(paths, f"There are no images in '{options.images[0]}'. Check the path.")
    members = dict(member.split("=", 1) for member in options.member)
    rate = _rate(options.false_alarm_rate)
    guard = Guard.load(options.guard, options.model, members, rate, options.device)

    rows: list[dict[str, Any]] = []
    faults: list[InputError] = []

    def read(path: Path) -> torch.Tensor:
        try:
            return guard.preprocessing.read(path)
        except InputError as error:
            faults.append(error)
            return torch.full(guard.shape, math.nan)

    for start in range(0, len(paths), _BATCH):
        batch = paths[start : start + _BATCH]
        verdict = guard(torch.stack([read(path) for path in batch]))
        for row, path in enumerate(batch):
            label = int(verdict.label[row])
            rows.append(
                {
                    "file": str(path),
                    "label": label,
                    **({"class": guard.class_names.get(label, "")} if guard.class_names else {}),
                    "score": float(verdict.score[row]),
                    "rejected": bool(verdict.rejected[row]),
                    "members": {name: float(own[row]) for name, own in verdict.members.items()},
                }
            )
    {"table": _table, "csv": _csv, "json": _json}[options.format](rows)
    print(
        f"{sum(row['rejected'] for row in rows)} of {len(rows)} rejected by {guard.detector}, at a "
        f"score above {guard.threshold:.3f} (false-alarm rate {guard.false_alarm_rate:g}).",
        file=sys.stderr,
    )
    if faults:
        more = (
            f" {len(faults) - 1} more could not be read; all have label -1." if faults[1:] else ""
        )
        raise InputError(f"{faults[0]}{more}")


def _rate(text: str | None) -> float | None:
    from advjury.support.settings import parse_number

    if text is None:
        return None
    return parse_number(text.removesuffix("%"), "--false-alarm-rate") / (100 if "%" in text else 1)


def _table(rows: list[dict[str, Any]]) -> None:
    def shown(text: str) -> str:
        return text if text.isprintable() else ascii(text)

    names = [shown(row["file"]) for row in rows]
    width = max(map(len, ["file", *names]))
    print(f"{'file':<{width}}  label    score  verdict" + "   class" * ("class" in rows[0]))
    for name, row in zip(names, rows, strict=True):
        verdict = "REJECTED" if row["rejected"] else "accepted"
        line = f"{name:<{width}}  {row['label']:>5}  {row['score']:>7.2f}  {verdict}"
        print(f"{line}  {shown(row.get('class', ''))}".rstrip())


def _csv(rows: list[dict[str, Any]]) -> None:
    from advjury.support.sheets import csv_text

    flat = [
        {key: value for key, value in row.items() if key != "members"}
        | {f"score_{name}": score for name, score in row["members"].items()}
        for row in rows
    ]
    sys.stdout.write(csv_text(flat))


def _json(rows: list[dict[str, Any]]) -> None:
    def finite(score: float) -> float | None:  # JSON has no infinity
        return score if math.isfinite(score) else None

    plain = [
        row
        | {
            "score": finite(row["score"]),
            "members": {n: finite(s) for n, s in row["members"].items()},
        }
        for row in rows
    ]
    print(json.dumps(plain, indent=2))
