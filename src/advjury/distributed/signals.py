"""This module stops all ranks together, at a safe point, when any of them gets a signal."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

PARENT_PID = "ADVJURY_PARENT_PID"
"""This environment variable tells the processes that rank zero starts who started them."""

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR1")]
_received: list[int] = []


class Interrupted(Exception):
    """Every rank raises this once the work so far is saved."""

    def __init__(self, number: int) -> None:
        super().__init__(
            f"Stopped by {signal.Signals(number).name}. Progress is saved: "
            "run the same command again to continue."
        )
        self.exit_code = 128 + number


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Only take note of Ctrl-C, SIGTERM and SIGUSR1. A second Ctrl-C stops at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.signal(number, _take_note) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if _take_note not in before.values():
            _received.clear()


def ignore_signals() -> None:
    """Ignore the signals in a worker process, which gets a terminal's Ctrl-C together with the run."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def received() -> int:
    """Return the first signal that this process got, or 0."""
    return _received[0] if _received else 0


def _take_note(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and number in _received:
        os._exit(128 + number)  # files are written atomically, so this loses only recent steps
    if not _received:
        with suppress(OSError):  # `print` is not safe inside a handler
            os.write(2, b"\nStopping after the current batch.\n")
    _received.append(number)
