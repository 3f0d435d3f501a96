"""A stage's loggers: CSV always, W&B or TensorBoard on request, and the user's own."""

import os
import shlex
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from advjury.callbacks.csv_logger import CsvLogger
from advjury.callbacks.dashboards import Prefixed
from advjury.distributed import ranks
from advjury.errors import DamagedFileError, first_line, require
from advjury.experiment.config.trainer import TrainerSettings
from advjury.experiment.folder import RunFolder
from advjury.experiment.stage_record import Stage
from advjury.support.private_paths import without_credentials
from advjury.support.storage import fingerprint, read_json, safe_name, write_json

_PATIENCE = 30  # seconds that W&B may take to start or to finish
RUN_ID = "wandb.json"


def check_loggers(kind: str, trainer: TrainerSettings) -> None:
    """Refuse two W&B loggers: a process has one open run, so the user's would end with a stage."""
    has_wandb = any(isinstance(logger, WandbLogger) for logger in trainer.loggers)
    require(
        not (has_wandb and kind == "wandb" and trainer.scope is not None),
        "trainer.logger holds a WandbLogger already. Leave out either that or --logger wandb.",
    )


class Dashboards:
    """Opens loggers for the stages of one run.

    W&B never prompts, and gets 30 seconds to start or finish a run. A resumed stage keeps its W&B
    id.

    Args:
        kind: `csv`, `wandb` or `tensorboard`.
        config: The run's resolved settings.
        trainer: The settings with the user's own loggers, which all stages share.
    """

    def __init__(
        self, kind: str, run: RunFolder, config: Mapping[str, Any], trainer: TrainerSettings
    ) -> None:
        self.kind, self.run, self.config, self.trainer = kind, run, config, trainer
        self._mode: str | None = None

    @contextmanager
    def open(self, stage: Stage) -> Iterator[list[Logger]]:
        """Yield the loggers of `stage`. Other ranks get one that writes nothing."""
        loggers: list[Logger] = [CsvLogger(stage.folder)]
        if ranks.rank() == 0 and self.kind == "tensorboard":
            loggers.append(
                TensorBoardLogger(stage.folder, "tensorboard", "", default_hp_metric=False)
            )
        if ranks.rank() == 0 and self.kind == "wandb":
            loggers.append(WandbLogger(experiment=self._start_wandb(stage)))
        users, scope = self.trainer.loggers, self.trainer.scope
        if scope is not None:
            users = [Prefixed(logger, f"{scope}{stage.name}/") for logger in users]
            loggers, users = (
                [*loggers, *users],
                [],
            )  # the evaluation has no Trainer to finalize them
        failed = True
        try:
            yield [*loggers, *users]
            failed = False
        finally:
            for logger in loggers:
                logger.finalize("failed" if failed else "success")
                if isinstance(logger, WandbLogger):  # or the next stage would log into this run
                    self._finish_wandb(logger.experiment, failed)

    def _finish_wandb(self, run: Any, failed: bool) -> None:
        folder = shlex.quote(str(Path(run.dir).parent))
        try:
            run.finish(exit_code=int(failed))
        except TimeoutError:
            self.run.console.print(
                f"W&B did not get all of {run.job_type} within {_PATIENCE} seconds. "
                f"To upload the rest, run `wandb sync --no-skip-online {folder}`."
            )

    def _start_wandb(self, stage: Stage) -> Any:
        import wandb

        if self._mode is None:
            self._mode = wandb.setup().settings.mode
            if self._mode in ("offline", "dryrun"):
                self._go_offline("WANDB_MODE or its settings say so")
            elif self._mode != "disabled" and wandb.run is None:  # an open run is logged in
                self._log_in()

        sweep = "WANDB_SWEEP_ID" in os.environ and stage.name == "fit"

        # The same stage of the same folder has the same id, so a resume continues its run.
        known = fingerprint(self.run.uid, stage.name, stage.key)
        with suppress(FileNotFoundError, DamagedFileError, KeyError):
            known = safe_name(str(read_json(stage.folder / RUN_ID)["id"]))  # it names a folder

        def start(run_id: str) -> Any:
            online = self._mode == "online"
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT", "advjury"),
                group=os.environ.get("WANDB_RUN_GROUP", f"{self.run.path.name}-{self.run.uid}"),
                job_type=stage.name,
                name=None if sweep else stage.name,
                id=None if sweep else run_id,
                resume=None if sweep else "allow",  # offline too, or a sync replaces earlier parts
                dir=self.run.path,
                config=without_credentials(self.config),
                mode=self._mode,  # type: ignore[arg-type]
                settings=wandb.Settings(
                    console="off",
                    quiet=True,
                    silent=not online,
                    init_timeout=_PATIENCE,
                    finish_timeout=_PATIENCE,
                    finish_timeout_raises=True,
                ),
            )

        try:
            try:
                run = start(known)
            except wandb.Error as error:
                if sweep or "deleted" not in str(error):
                    raise
                self.run.console.print(f"The W&B run {known} was deleted. Starting a new one.")
                run = start(known := uuid.uuid4().hex[:16])
        except wandb.Error as error:
            self._go_offline(f"the server refused the run ({first_line(error)})")
            run = start(known)
        if not sweep:
            write_json(stage.folder / RUN_ID, {"id": known})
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
