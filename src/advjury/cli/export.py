"""`advjury export`: a guard as one file that runs without advjury."""

import argparse
from pathlib import Path

from advjury.cli.guard_arguments import add_guard, false_alarm_rate, loader
from advjury.cli.output_arguments import add_force

_MOST_CHECKED = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_guard(parser, device=False)
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="the file to write, ending in .pt2 or .onnx"
    )
    parser.add_argument(
        "--check",
        type=Path,
        nargs="+",
        metavar="IMAGES",
        help=f"also check on up to {_MOST_CHECKED} of these images that the export gives the "
        "guard's verdicts",
    )
    add_force(parser)


def run(options: argparse.Namespace) -> None:
    import torch

    from advjury.guard.export import check_name, export, instructions
    from advjury.support.outputs import Outputs
    from advjury.support.side_files import readable_images

    check_name(options.file)
    outputs = Outputs("export", options.force, filter(None, [options.model]))
    outputs.check([options.file])
    paths = readable_images(options.check)[:_MOST_CHECKED] if options.check else []
    guard = loader(options, false_alarm_rate(options))()
    images = torch.stack([guard.preprocessing.read(path) for path in paths]) if paths else None
    agreement = export(guard, options.file, images, outputs)
    print(
        f"Wrote {options.file}. It gives the guard's verdicts on {agreement.images} images, with scores "
        f"within {agreement.largest_difference:.2g}.\nInput:   {instructions(guard)}\n"
        "Outputs: label (int64), score (float64) and rejected (bool), each [N]. An image with values "
        "outside [0, 1] is rejected, with label -1."
    )
