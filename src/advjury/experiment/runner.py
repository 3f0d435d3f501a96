"""The one stage runner: it keys, skips, resumes and times stages, and decides who does their work."""

import logging
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from rich.console import Console

from advjury.callbacks.checkpointing import Checkpointing, Stopping
from advjury.callbacks.progress import StageProgress, Vitals
from advjury.experiment.folder import RunFolder, Stage
from advjury.experiment.hardware import Hardware
from advjury.experiment.loggers import Dashboards
from advjury.support import ranks
from advjury.support.interrupts import deferred_signals
from advjury.support.storage import write_tensors


@dataclass
class Runner:
    """A locked folder, running processes and dashboards."""

    folder: RunFolder
    hardware: Hardware
    dashboards: Dashboards
    checkpoint_seconds: float

    @property
    def console(self) -> Console:
        """Prints on rank zero only."""
        return self.folder.console

    def open(self, stage: Stage) -> Stage:
        """`stage` with its folder, where it has to be known beforehand whether it is finished."""
        return stage if hasattr(stage, "folder") else self.folder.open(stage)

    def run(self, stage: Stage, again: bool = False) -> Stage:
        """Do the work of `stage`, unless it is finished and not wanted `again`."""
        if self.open(stage).finished and not again:
            return stage
        started = time.monotonic()

        def work() -> None:
            tensors = stage.work and stage.work(stage)
            if tensors is not None:
                write_tensors(stage.folder / stage.files[0], tensors, {})

        if stage.together:
            stage.together(stage)
        ranks.on_root(work)
        self.folder.finish(stage, time.monotonic() - started)
        return stage

    def trainer(self, stage: Stage, callbacks: Sequence[Callback] = (), **settings: Any) -> Trainer:
        """A Trainer that works in the stage's folder and stops cleanly on a signal."""
        callbacks = [*callbacks, StageProgress(stage.name, self.console)]
        checkpoints = any(isinstance(callback, Checkpointing) for callback in callbacks)
        defaults: dict[str, Any] = {
            "logger": False,
            "default_root_dir": stage.folder,
            "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "log_every_n_steps": 10,
            "callbacks": callbacks if checkpoints else [*callbacks, Stopping()],
        }
        placement = self.hardware.trainer_arguments()
        placement["plugins"] += settings.pop("plugins", [])
        return Trainer(**(defaults | placement | settings))

    def fit(
        self,
        stage: Stage,
        module: LightningModule,
        data: LightningDataModule,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        """Train `module`, going on from the stage's latest checkpoint."""
        checkpointing = Checkpointing(stage.folder, self.checkpoint_seconds)
        latest = ranks.on_root(checkpointing.latest)
        if latest is not None:
            self.console.print(f"{stage.name}: resuming from {latest}")
        with self.dashboards.open(stage) as loggers:
            own = settings.pop("logger", [])
            callbacks = [*callbacks, Vitals(), checkpointing]
            trainer = self.trainer(stage, callbacks, logger=[*loggers, *own], **settings)
            trainer.fit(module, datamodule=data, ckpt_path=latest)


@contextmanager
def running(
    out: Path, hardware: Hardware, logger: str, config: Mapping[str, Any], checkpoint_seconds: float
) -> Iterator[Runner]:
    """Start the processes and lock the folder. Check all settings before this."""
    with deferred_signals(), _quiet_lightning():
        hardware.launch()
        console = Console(quiet=ranks.rank() != 0, markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 140
        console.soft_wrap = True
        folder = RunFolder(out, console)
        with hardware.tuned(), folder.locked():
            yield Runner(folder, hardware, Dashboards(logger, folder, config), checkpoint_seconds)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Each of a run's many Trainers would repeat its banner, and advice that does not apply."""
    names = ("lightning.pytorch", "lightning.fabric")
    levels = {name: logging.getLogger(name).level for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec.*")
        for name in names:
            logging.getLogger(name).setLevel(logging.WARNING)
        try:
            yield
        finally:
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
