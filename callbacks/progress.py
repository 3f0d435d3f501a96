"""Showing and logging how a stage is getting on."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_QUIET_SECONDS = 60


class StageProgress(Callback):
    """One bar for a whole stage. Where output goes to a file, a line a minute instead."""

    def __init__(self, title: str, console: Console) -> None:
        self.title, self.console = title, console
        self._bar: Progress | None = None
        self._said_at = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer.estimated_stepping_batches, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._show(trainer, trainer.global_step)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            counts = (
                trainer.num_test_batches or trainer.num_predict_batches or trainer.num_val_batches
            )
            self._start(sum(counts) if isinstance(counts, list) else counts, 0)

    def on_test_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        if trainer.state.fn != "fit":
            self._show(trainer, batch_idx + 1)

    on_validation_start = on_predict_start = on_test_start
    on_validation_batch_end = on_predict_batch_end = on_test_batch_end  # type: ignore[assignment]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], metrics=_metrics(trainer))
            self._bar.stop()
            self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self.teardown(trainer, pl_module, "")

    def _start(self, total: float, done: int) -> None:
        self._bar = Progress(
            TextColumn("{task.description:<32}", markup=False),
            BarColumn(12),
            TextColumn("{task.percentage:>3.0f}%"),
            TimeElapsedColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.fields[metrics]}", markup=False),
            console=self.console,
            refresh_per_second=4,
        )
        self._bar.add_task(self.title, total=total, completed=done, metrics="")
        self._bar.start()

    def _show(self, trainer: Trainer, done: int) -> None:
        assert self._bar is not None
        task = self._bar.tasks[0]
        self._bar.update(task.id, completed=done, metrics=_metrics(trainer))
        if not self.console.is_terminal and time.monotonic() - self._said_at > _QUIET_SECONDS:
            self.console.print(f"{self.title}: {task.percentage:.0f}% {task.fields['metrics']}")
            self._said_at = time.monotonic()


class Vitals(Callback):
    """Logs the learning rate, and the images trained on each second by all ranks."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    on_validation_end = on_train_epoch_start = on_train_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        seconds, self._since = time.perf_counter() - self._since, time.perf_counter()
        values = {"train/images_per_second": len(batch) * trainer.world_size / seconds}
        if trainer.lr_scheduler_configs:
            values["train/lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        pl_module.log_dict(values, batch_size=len(batch))


def _metrics(trainer: Trainer) -> str:
    """What validation found or, before it has run, the training loss."""
    metrics = dict(trainer.progress_bar_metrics)
    if len(metrics) > 1:
        metrics = {name: value for name, value in metrics.items() if not name.endswith("/loss")}
    return "  ".join(f"{name} {value:.3f}" for name, value in metrics.items())
