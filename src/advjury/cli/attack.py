"""`advjury attack`: attacked images as PNG files, with a table of what they do."""

import argparse
from pathlib import Path

from advjury import configs
from advjury.cli.guard_arguments import add_labels, add_own_code, loader
from advjury.cli.output_arguments import add_force
from advjury.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "guard",
        metavar="MODEL",
        help="a guard's folder, a published model's name, or an experiment file with a classifier",
    )
    parser.add_argument(
        "images",
        type=Path,
        nargs="+",
        metavar="IMAGES",
        help="files and folders, or one .npy, .npz or .pt file",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output folder")
    parser.add_argument(
        "--attack",
        action="append",
        metavar="NAME",
        help="the attack to run; may be repeated (default: pgd)",
    )
    parser.add_argument(
        "--eps", metavar="E", help="how far the attack may change an image, such as 8/255"
    )
    parser.add_argument(
        "--suite",
        metavar="NAME",
        help="a set of attacks, in place of --attack: a YAML file, or "
        f"{', '.join(configs.bundled('suites'))}",
    )
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of the attack or the suite, as in steps=50",
    )
    add_labels(parser)
    parser.add_argument(
        "--device", help="the torch device, such as cpu (default: a GPU if there is one)"
    )
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help="images attacked and saved at once"
    )
    parser.add_argument("--data-dir", metavar="DIR", help="where checkpoints are (default: data)")
    add_own_code(parser)
    add_force(parser)


def run(options: argparse.Namespace) -> None:
    from advjury.exchange.attack import attack
    from advjury.exchange.victims import is_guard_folder
    from advjury.experiment.config.layers import changed
    from advjury.support.devices import best_device

    model, options.device = options.guard, options.device or best_device()
    if options.model or options.member:
        require(
            is_guard_folder(model),
            "--model and --member are for a guard, and MODEL is not a guard's folder. Leave them "
            "out.",
        )
        model = loader(options, None)()
    shared = ("eps", "suite", "labels", "device", "batch_size", "data_dir", "force")
    attack(
        model,
        options.images,
        options.out,
        options.attack,
        settings=changed({}, assignments=options.set),
        **{name: getattr(options, name) for name in shared},
    )
