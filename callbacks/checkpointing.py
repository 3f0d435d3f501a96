"""Checkpoints that are always whole, always the latest, and saved before a signal stops a run."""

import io
import os
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import CheckpointIO

from advjury.callbacks.csv_logger import CsvLogger
from advjury.distributed import ranks
from advjury.distributed.signals import Interrupted, deferred_signals, received
from advjury.distributed.watchdog import Lifeline
from advjury.errors import DamagedFileError, SharedError
from advjury.support.storage import read_checkpoint, write_bytes, writing

LAST, PREVIOUS = "last.ckpt", "previous.ckpt"


class AtomicCheckpointIO(CheckpointIO):
    """A Trainer plugin: writes are atomic and never fail silently; reads are weights-only."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_bytes(Path(path), buffer.getbuffer())

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        checkpoint = read_checkpoint(Path(path))
        # A ModelCheckpoint deletes the files that its state names, if they seem to be in its folder.
        for name, state in checkpoint.get("callbacks", {}).items():
            if "best_k_models" in state:
                checkpoint["callbacks"][name] = _with_normal_paths(state)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


def _with_normal_paths(state: Any) -> Any:
    """Return a callback's state without `..` in its paths, which are keys or values."""
    if isinstance(state, dict):
        return {_with_normal_paths(key): _with_normal_paths(value) for key, value in state.items()}
    return os.path.normpath(state) if isinstance(state, str) and ".." in state else state


def stop_if_signalled() -> None:
    """Raise `Interrupted` on every rank if any has got a signal. Every rank must call this."""
    if number := ranks.largest(received())[0]:
        _stop(number)


def _stop(number: int) -> NoReturn:
    raise Interrupted(number) from (SharedError() if ranks.rank() else None)


class Stopping(Callback):
    """Ends evaluation between two batches when any rank has got a signal."""

    def __init__(self) -> None:
        self._handlers = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning's handler communicates from inside the signal, and hangs unless all ranks got it.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        self._handlers.enter_context(deferred_signals())

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._handlers.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        if Lifeline.current:  # now, since the Trainer's teardown may wait for a stuck GPU
            Lifeline.current.announce(exception)
        self._handlers.close()

    def on_test_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        stop_if_signalled()

    on_predict_batch_start = on_test_batch_start

    def on_validation_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.state.fn != "fit":  # while fitting, the epoch's checkpoint comes first
            stop_if_signalled()


class Checkpointing(Stopping, Checkpoint):
    """Keeps `last.ckpt` and the one before it, `previous.ckpt`.

    It saves after every epoch, within an epoch every `every_seconds`, and when any rank gets
    SIGTERM, SIGUSR1 or Ctrl-C, after which it raises `Interrupted`. Give the Trainer
    `plugins=AtomicCheckpointIO()` and `fit(ckpt_path=checkpointing.latest())`.

    Args:
        folder: Where the checkpoints are written.
        every_seconds: How often to save within an epoch.
    """

    def __init__(self, folder: str | Path, every_seconds: float = 120) -> None:
        super().__init__()
        self.folder, self.every_seconds = Path(folder), every_seconds
        self._saved_at = time.monotonic()

    def latest(self) -> Path | None:
        """Return the newest checkpoint that is whole."""
        for path in (self.folder / LAST, self.folder / PREVIOUS):
            try:
                if path.exists():
                    read_checkpoint(path)
                    return path
            except DamagedFileError:
                message = (
                    f"'{path}' is damaged. Training goes on from the checkpoint before that one, "
                    "if there is any."
                )
                warnings.warn(message, stacklevel=2)
                with writing(path):
                    path.replace(path.with_suffix(".damaged"))
        return None

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        # After a checkpoint of an epoch's last batch, Lightning would skip that epoch's validation.
        # Gradients that are still accumulating are not saved at all.
        if not trainer.is_last_batch and not trainer.fit_loop._should_accumulate():
            self._save(trainer, due=time.monotonic() - self._saved_at >= self.every_seconds)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, due=True)

    def _save(self, trainer: Trainer, due: bool) -> None:
        anywhere, signal = ranks.largest(due, received())
        if anywhere or signal:
            for logger in trainer.loggers:
                if isinstance(logger, CsvLogger):
                    logger.flush()
            # The new file is whole before either old one is touched.
            newest = self.folder / "next.ckpt"
            trainer.save_checkpoint(newest, weights_only=False)
            ranks.on_root(lambda: self._rotate(newest))
            self._saved_at = time.monotonic()
        if signal:
            _stop(signal)

    def _rotate(self, newest: Path) -> None:
        last = self.folder / LAST
        with writing(last):
            if last.exists():
                last.replace(self.folder / PREVIOUS)
            newest.replace(last)
