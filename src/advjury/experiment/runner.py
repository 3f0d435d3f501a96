"""The one stage runner: it keys, skips, resumes and times stages, and decides who does their work."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from rich.console import Console
from torch.nn.modules.batchnorm import _BatchNorm

from advjury.callbacks.checkpointing import Checkpointing, Stopping
from advjury.callbacks.progress import StageProgress, Vitals
from advjury.distributed import ranks
from advjury.distributed.signals import deferred_signals
from advjury.errors import require
from advjury.experiment import launchers
from advjury.experiment.config.trainer import TrainerSettings, quiet_lightning
from advjury.experiment.folder import RunFolder
from advjury.experiment.hardware import Hardware
from advjury.experiment.loggers import Dashboards, check_loggers
from advjury.experiment.stage_record import Stage
from advjury.reports.terminal import plain_console
from advjury.support.storage import write_tensors


@dataclass
class Runner:
    """A locked folder, running processes and dashboards."""

    rehearses: ClassVar[bool] = False
    """In a dry run, stages are opened and none is worked on."""

    folder: RunFolder
    settings: TrainerSettings
    dashboards: Dashboards
    checkpoint_seconds: float

    @property
    def hardware(self) -> Hardware:
        return self.settings.hardware

    @property
    def console(self) -> Console:
        """Return the console, which prints on rank zero only."""
        return self.folder.console

    def open(self, stage: Stage) -> Stage:
        """Return `stage` with its folder, where it has to be known beforehand whether it is finished."""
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
        """Return a Trainer that works in the stage's folder and stops cleanly on a signal."""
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
        arguments = self.settings.arguments(stage.name)
        callbacks = [*callbacks, *arguments.pop("callbacks"), Vitals(), checkpointing]
        with self.dashboards.open(stage) as loggers, _keeping_batch_norms(module):
            trainer = self.trainer(stage, callbacks, logger=loggers, **(arguments | settings))
            trainer.fit(module, datamodule=data, ckpt_path=latest)


@contextmanager
def running(
    out: Path,
    trainer: TrainerSettings,
    logger: str,
    config: Mapping[str, Any],
    checkpoint_seconds: float,
) -> Iterator[Runner]:
    """Start the processes and lock the folder. Check all settings before this."""
    hardware = trainer.hardware
    check_loggers(logger, trainer)
    require(
        hardware.devices == 1
        or launchers.started()
        or hasattr(sys.modules["__main__"], "__file__"),
        "Several devices need a script file, which is started again for each. In a notebook, use "
        "one device.",
    )
    with deferred_signals(), quiet_lightning():
        hardware.launch()
        folder = RunFolder(out, plain_console(quiet=ranks.rank() != 0))
        with hardware.tuned(), folder.locked():
            dashboards = Dashboards(logger, folder, config, trainer)
            yield Runner(folder, trainer, dashboards, checkpoint_seconds)


@contextmanager
def _keeping_batch_norms(module: LightningModule) -> Iterator[None]:
    """Put the batch norms back. After syncing, Lightning leaves a class that stages do not know."""
    layers = {n: layer for n, layer in module.named_modules() if isinstance(layer, _BatchNorm)}
    yield
    for name, other in list(module.named_modules()):
        if isinstance(other, _BatchNorm) and type(layers.get(name, other)) is not type(other):
            layers[name].load_state_dict(other.state_dict())
            module.set_submodule(name, layers[name])
