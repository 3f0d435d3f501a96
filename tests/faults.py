"""The command line with the fault that `FAULT` names, for any launcher: `python -m tests.faults`.

A rank that sleeps stands for one in a collective of NCCL, which never notices a dead peer.
"""

import os
import signal
import sys
import time
from pathlib import Path

from lightning.pytorch import Trainer

from advjury.cli import main
from advjury.distributed import ranks, signals, watchdog
from advjury.lightning_modules.base import Module


def hangs(*arguments):
    time.sleep(200)


def raises():
    if ranks.rank() == 1:
        raise ZeroDivisionError("a bug")
    hangs()


def raises_and_sticks():
    Trainer._teardown = hangs
    raises()


def root_is_killed():
    return hangs() if ranks.rank() else os.kill(os.getpid(), signal.SIGKILL)


def other_is_killed():
    return os.kill(os.getpid(), signal.SIGKILL) if ranks.rank() else hangs()


def awaits_signal():
    while not signals.received():
        time.sleep(0.1)


def install(fault, out):
    """At the start of the first training batch."""

    def hook(*arguments):
        Path(out, "fault").touch()
        fault()

    Module.on_train_batch_start = hook


def hurried(fault, out, rank):
    """A `before` for `forked`, with shorter waits."""
    watchdog.GRACE, watchdog.SILENCE = 2, 5
    install(fault, out)


if __name__ == "__main__":
    if "FAULT" in os.environ:
        install(globals()[os.environ["FAULT"]], sys.argv[sys.argv.index("--out") + 1])
    main()
