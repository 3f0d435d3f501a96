"""The command line. Nothing heavy is imported before the arguments are understood."""

import argparse
import errno
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from advjury import configs
from advjury.cli import aggregate, attack, calibrate, detect, evaluate, export, report, serve
from advjury.distributed.signals import PARENT_PID, Interrupted, ignore_signals
from advjury.errors import DataWarning, InputError, SharedError, StorageError, unknown
from advjury.support.malloc import keep_freed_memory

MODULE_COMMANDS = {
    "fit": "train one LightningModule",
    "validate": "validate one LightningModule",
    "test": "test one LightningModule",
    "predict": "write one LightningModule's predictions",
}

_PATH_REMEDIES = {
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check its permissions, and its folders'"),
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST), "Check the path"),
    errno.ELOOP: "Fix the symbolic link, which leads in a circle",
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.EROFS: "Choose a folder that can be written to",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. An error that the user can mend is one message and a non-zero exit."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with _telling_other_ranks(words), _plain_warnings():
            _dispatch(words)
            sys.stdout.flush()
    except (InputError, StorageError) as error:
        _exit(f"error: {error}", 2 if isinstance(error, InputError) else 1, error)
    except Interrupted as stop:
        _exit(str(stop), stop.exit_code, stop)
    except KeyboardInterrupt:
        _exit("Stopped. Run the same command again to continue.", 130)
    except OSError as error:
        if error.errno in _PATH_REMEDIES and error.filename is not None:
            remedy = _PATH_REMEDIES[error.errno]
            _exit(f"error: Cannot open '{error.filename}': {error.strerror}. {remedy}.", 2, error)
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # as after `| head`
            sys.exit(141)
        _exit(
            f"error: Cannot write the output: {error.strerror}. Free some space, and run it again.",
            1,
        )
    except (MemoryError, RuntimeError) as error:
        from advjury.support.chunks import out_of_memory

        if isinstance(error, MemoryError) or out_of_memory(error):
            _exit(
                "error: Out of memory. Lower the batch size (`batch_size` or --batch-size), a "
                "network's `width`, or `data.size`.",
                1,
            )
        if not any(text in str(error) for text in ("closed by peer", "reset by peer")):
            raise
        _exit("error: another process of this run has ended. Run the same command to continue.", 1)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print warnings about the data without our line of code, which is of no use to the user."""
    usual = warnings.formatwarning

    def text(message: Any, category: type[Warning], *rest: Any, **more: Any) -> str:
        ours = issubclass(category, DataWarning)
        return f"Warning: {message}\n" if ours else usual(message, category, *rest, **more)

    warnings.formatwarning = text
    try:
        yield
    finally:
        warnings.formatwarning = usual


@contextmanager
def _telling_other_ranks(words: list[str]) -> Iterator[None]:
    """Data may be missing on one node only. The ranks of the others would wait for it to join."""
    try:
        yield
    except Exception as error:
        launched = {"SLURM_PROCID", "TORCHELASTIC_RUN_ID"} & os.environ.keys()
        if launched and words and words[0] in ("run", *MODULE_COMMANDS):
            from advjury.experiment.launchers import abandon

            abandon(error)
        raise


def _parser() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(
        prog="advjury", description="Train, combine and evaluate detectors of adversarial images."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    run = commands.add_parser(
        "run",
        help="run or resume an experiment",
        description="Run an experiment: train and fit detectors, measure them under attack, "
        "and save a report and a guard (the classifier with a detector in front). "
        "The same command resumes a run that was stopped.",
        allow_abbrev=False,
    )
    run.add_argument(
        "experiment",
        nargs="?",
        default="demo",
        metavar="EXPERIMENT",
        help=f"a YAML file, or one of: {', '.join(configs.bundled('experiments'))} (default: demo)",
    )
    run.add_argument(
        "--out", type=Path, metavar="DIR", help="the output folder (default: runs/EXPERIMENT)"
    )
    run.add_argument("--data-dir", metavar="DIR", help="where data sets are (default: data)")
    run.add_argument("--devices", type=int, metavar="N", help="GPUs or CPU processes on each node")
    run.add_argument(
        "--logger",
        choices=("csv", "wandb", "tensorboard"),
        default="csv",
        help="where to log metrics; CSV files are always written (default: csv)",
    )
    run.add_argument(
        "--overlay",
        action="append",
        default=[],
        metavar="NAME",
        help="settings that override the experiment's: a YAML file, or "
        f"{', '.join(configs.bundled('overlays'))}",
    )
    run.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="change one setting, as in classifier.epochs=3",
    )
    run.add_argument(
        "--dry-run",
        action="store_true",
        help="check everything, say which stages (steps) would run and for how long, and write nothing",
    )
    run.set_defaults(work=_run)
    for name, module, purpose in (
        ("report", report, "make a run's report again, export it, or compare runs"),
        ("attack", attack, "attack images, and save them as PNG files"),
        ("evaluate", evaluate, "measure a guard on saved attacked images, from any tool"),
        ("detect", detect, "classify image files with a saved guard, and flag adversarial ones"),
        ("calibrate", calibrate, "set a guard's threshold from your own clean images"),
        ("export", export, "write a guard as one .pt2 or .onnx file"),
        ("serve", serve, "answer HTTP requests with a guard"),
        (
            "aggregate",
            aggregate,
            "combine a table of detectors' scores into one score, by the AGREE rule",
        ),
    ):
        command = commands.add_parser(name, help=purpose, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(work=module.run)
    for name, purpose in MODULE_COMMANDS.items():
        commands.add_parser(name, help=purpose)
    return parser, commands.choices


def _dispatch(arguments: list[str]) -> None:
    parser, commands = _parser()
    if not arguments:
        parser.print_help()
        return
    if not arguments[0].startswith("-") and arguments[0] not in commands:
        raise unknown("command", arguments[0], commands)
    keep_freed_memory()
    if arguments[0] in MODULE_COMMANDS:
        from advjury.cli.module_arguments import read_command

        read_command(arguments[0], arguments[1:]).run(arguments[0])
        return
    options, strays = parser.parse_known_args(arguments)
    if strays:
        flags = commands[options.command]._option_string_actions
        raise unknown("option", strays[0].partition("=")[0], flags)
    options.work(options)


def _run(options: argparse.Namespace) -> None:
    configs.locate(options.experiment, "experiments")  # before the slow imports
    from advjury.experiment.api import run

    run(**{name: value for name, value in vars(options).items() if name not in ("command", "work")})


def _exit(message: str, code: int, error: BaseException | None = None) -> NoReturn:
    if error is None or not isinstance(error.__cause__, SharedError):
        print(message, file=sys.stderr)
    elif os.environ.get(PARENT_PID) == str(os.getppid()):
        code = 0  # Lightning kills rank zero, and so its exit code, if a child of it fails
    else:
        # srun and torchrun end all ranks when one exits. Keep the code, and rank zero's message.
        ignore_signals()
        time.sleep(1)
    sys.exit(code)
