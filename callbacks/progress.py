"""Showing and logging how a stage is getting on."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from rich.console import Console

from advjury.support.progress import Bar


class StageProgress(Callback):
    """One bar for a whole stage."""

    def __init__(self, title: str, console: Console) -> None:
        self.title, self.console = title, console
        self._bar: Bar | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer.estimated_stepping_batches, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        assert self._bar is not None
        self._bar.show(trainer.global_step, _metrics(trainer) if _logs_now(trainer) else None)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            counts = (
                trainer.num_test_batches or trainer.num_predict_batches or trainer.num_val_batches
            )
            self._start(sum(counts) if isinstance(counts, list) else counts, 0)

    def on_test_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int, *args: Any
    ) -> None:
        if trainer.state.fn != "fit" and self._bar is not None:
            self._bar.show(batch_idx + 1, _metrics(trainer))

    on_validation_start = on_predict_start = on_test_start
    on_validation_batch_end = on_predict_batch_end = on_test_batch_end  # type: ignore[assignment]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._bar is not None:
            self._bar.show(None, _metrics(trainer))
            self._bar.stop()
            self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self.teardown(trainer, pl_module, "")

    def _start(self, total: float, done: int) -> None:
        self._bar = Bar(self.title, self.console, total, done)


class Vitals(Callback):
    """Logs the learning rate, and the images trained on each second by all ranks."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since, self._images = time.perf_counter(), 0

    on_validation_end = on_train_epoch_start = on_train_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._images += len(batch) * trainer.world_size
        if not _logs_now(trainer):
            return
        if pl_module.device.type == "cuda":  # the host is ahead of it
            torch.cuda.synchronize(pl_module.device)
        values = {"train/images_per_second": self._images / (time.perf_counter() - self._since)}
        if trainer.lr_scheduler_configs:
            values["train/lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        pl_module.log_dict(values, batch_size=len(batch))
        self.on_train_start(trainer, pl_module)


def _logs_now(trainer: Trainer) -> bool:
    """Return whether the loggers read this step's values. Only then may the host wait for a GPU."""
    return trainer._logger_connector.should_update_logs


def _metrics(trainer: Trainer) -> str:
    """Return what validation found or, before it has run, the training loss."""
    metrics = dict(trainer.progress_bar_metrics)
    if "train/loss" in trainer.callback_metrics:
        metrics["train/loss"] = float(trainer.callback_metrics["train/loss"])
    if len(metrics) > 1:
        metrics = {name: value for name, value in metrics.items() if not name.endswith("/loss")}
    return "  ".join(f"{name} {value:.3f}" for name, value in metrics.items())
