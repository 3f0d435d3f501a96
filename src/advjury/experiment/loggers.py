"""A stage's loggers: CSV always, and W&B or TensorBoard on request."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from advjury.callbacks.csv_logger import CsvLogger
from advjury.errors import first_line
from advjury.experiment.folder import RunFolder, Stage
from advjury.support import ranks
from advjury.support.storage import fingerprint

_PATIENCE = 30  # seconds that W&B may take to start or to finish


class Dashboards:
    """Opens loggers for the stages of one run.

    Args:
        kind: `csv`, `wandb` or `tensorboard`.
        config: The run's resolved settings.
    """

    def __init__(self, kind: str, run: RunFolder, config: Mapping[str, Any]) -> None:
        self.kind, self.run, self.config = kind, run, config
        self._mode: str | None = None

    @contextmanager
    def open(self, stage: Stage) -> Iterator[list[Logger]]:
        """The loggers of `stage`. Other ranks get one that writes nothing."""
        loggers: list[Logger] = [CsvLogger(stage.folder)]
        if ranks.rank() == 0 and self.kind == "tensorboard":
            loggers.append(
                TensorBoardLogger(stage.folder, "tensorboard", "", default_hp_metric=False)
            )
        if ranks.rank() == 0 and self.kind == "wandb":
            loggers.append(WandbLogger(experiment=self._start_wandb(stage)))
        failed = True
        try:
            yield loggers
            failed = False
        finally:
            for logger in loggers:
                logger.finalize("failed" if failed else "success")
                if isinstance(logger, WandbLogger):  # or the next stage would log into this run
                    logger.experiment.finish(exit_code=int(failed))

    def _start_wandb(self, stage: Stage) -> Any:
        import wandb

        if self._mode is None:
            self._mode = wandb.setup().settings.mode
            if self._mode in ("offline", "dryrun"):
                self._go_offline("it was told to be")
            elif self._mode != "disabled" and wandb.run is None:  # an open run is logged in
                self._log_in()

        sweep = "WANDB_SWEEP_ID" in os.environ and stage.name == "fit"

        def start() -> Any:
            online = self._mode == "online"
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT", "advjury"),
                group=os.environ.get("WANDB_RUN_GROUP", f"{self.run.path.name}-{self.run.uid}"),
                job_type=stage.name,
                name=None if sweep else stage.name,
                # The same stage of the same folder has the same id, so a resume continues its run.
                id=None if sweep else fingerprint(self.run.uid, stage.name, stage.key),
                resume="allow" if online and not sweep else None,
                dir=self.run.path,
                config=dict(self.config),
                mode=self._mode,  # type: ignore[arg-type]
                settings=wandb.Settings(
                    console="off",
                    quiet=True,
                    silent=not online,
                    init_timeout=_PATIENCE,
                    finish_timeout=_PATIENCE,
                ),
            )

        try:
            run = start()
        except wandb.Error as error:
            self._go_offline(f"the server refused the run ({first_line(error)})")
            run = start()
        run.define_metric("*", step_metric="trainer/global_step")
        return run

    def _log_in(self) -> None:
        """Ask first: left to find out by itself, `wandb.init` would prompt or keep trying."""
        import wandb

        try:
            if not wandb.login(prompt=False, verify=True):
                self._go_offline("no API key was found")
        except wandb.Error as error:
            self._go_offline(
                f"the server cannot be reached or the API key is wrong ({first_line(error)})"
            )

    def _go_offline(self, reason: str) -> None:
        self._mode = "offline"
        self.run.console.print(
            f"W&B is offline, because {reason}. To upload later, run `wandb login` and then "
            f"`wandb sync {shlex.quote(str(self.run.path / 'wandb'))}/offline-run-*`."
        )
