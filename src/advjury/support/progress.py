"""This module shows how long work is getting on."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_QUIET_SECONDS = 60


class Bar:
    """A progress bar. Where output goes to a file, a line a minute instead."""

    def __init__(self, title: str, console: Console, total: float, done: int = 0) -> None:
        self.title, self.console = title, console
        self._said_at = time.monotonic()
        self._bar = Progress(
            TextColumn("{task.description:<32}", markup=False),
            BarColumn(12),
            TextColumn("{task.percentage:>3.0f}%"),
            TimeElapsedColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.fields[metrics]}", markup=False),
            console=console,
            refresh_per_second=4,
        )
        self._bar.add_task(title, total=total, completed=done, metrics="")
        self._bar.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @property
    def done(self) -> int:
        return int(self._bar.tasks[0].completed)

    def show(self, done: int | None, metrics: str | None = None) -> None:
        """Change what is given."""
        task = self._bar.tasks[0]
        metrics = task.fields["metrics"] if metrics is None else metrics
        self._bar.update(task.id, completed=done, metrics=metrics)
        if not self.console.is_terminal and time.monotonic() - self._said_at > _QUIET_SECONDS:
            self.console.print(f"{self.title}: {task.percentage:.0f}% {metrics}")
            self._said_at = time.monotonic()

    def stop(self) -> None:
        self._bar.stop()
