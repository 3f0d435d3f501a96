"""`fit`, `validate`, `test` and `predict` for one LightningModule."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from advjury.callbacks.checkpointing import LAST, PREVIOUS, Checkpointing
from advjury.callbacks.writers import PredictionWriter
from advjury.datamodules import AttackedDataModule, ImageDataModule, old_flaws
from advjury.datamodules.images import has_splits
from advjury.datamodules.user_data import identify_data
from advjury.distributed import ranks
from advjury.errors import InputError
from advjury.experiment.config.trainer import TrainerSettings
from advjury.experiment.loggers import RUN_ID
from advjury.experiment.runner import Runner, running
from advjury.experiment.stage_record import Stage, add_input, read_record
from advjury.experiment.stages.train import module_inputs
from advjury.lightning_modules import Module
from advjury.support.code_hash import identify
from advjury.support.folder_changes import changing, discard
from advjury.support.imports import is_bundled
from advjury.support.storage import file_hash, read_checkpoint, write_bytes, writing

_PREDICTIONS = "predictions.csv"
_CODE, _DATA = "datamodule's code", "datamodule's data"
_WAITING = Path("superseded", "start-of-fit")


@dataclass
class SingleRun:
    """A module with its data. Each command is a stage of the folder `out`, named after it.

    When `fit` starts from a checkpoint, flags override the checkpoint's settings, but its optimiser
    continues as it was saved.
    """

    module: LightningModule
    data: LightningDataModule
    trainer: TrainerSettings
    settings: Mapping[str, Any]
    """All that decides the outcome, as plain values."""
    out: Path
    logger: str
    checkpoint: Path | None
    checkpoint_seconds: float

    def run(self, command: str) -> None:
        """Check the inputs, start the processes and do `command`."""
        if command == "fit":
            self.trainer.check(self.module)
        uses = {"fit": ("train", "val"), "validate": ("val",)}.get(command, ("test",))
        if isinstance(self.module, Module) and has_splits(self.data):
            self.data.follow(self.module.load_model(self.data.images.sources))
        inputs = self.data.inputs(*uses) if isinstance(self.data, ImageDataModule) else {}
        inputs |= module_inputs(self.module)
        if not is_bundled(type(self.data)):
            inputs[_CODE] = identify(type(self.data))
        if self.checkpoint is not None:
            read_checkpoint(self._found(self.checkpoint))
        elif command != "fit" and not any(
            (self.out / "fit" / n).exists() for n in (LAST, PREVIOUS)
        ):
            raise InputError(
                f"There is no checkpoint in '{self.out / 'fit'}'. Run `fit` first, or give --ckpt_path."
            )
        seconds = self.checkpoint_seconds
        with running(self.out, self.trainer, self.logger, self.settings, seconds) as runner:
            if isinstance(self.data, AttackedDataModule) and self.data.inner is None:
                # Its precision depends on the device.
                classifier = self.data.classifier.to(runner.hardware.device)
                inputs["precisions"] = classifier.precisions(self.data.splits.shape)
            if command == "fit":
                self._fit(runner, inputs)
            else:
                self._evaluate(runner, command, inputs)

    def _extends(self, checkpoint: Path) -> bool:
        return checkpoint.resolve() == (self.out / "fit" / LAST).resolve()

    def _found(self, checkpoint: Path) -> Path:
        """Return `checkpoint`, or what stands in for the folder's own after a kill in mid-move."""
        spares = (self.out / _WAITING / LAST, self.out / "fit" / PREVIOUS)
        candidates = [checkpoint, *spares] if self._extends(checkpoint) else []
        return next(filter(Path.exists, candidates), checkpoint)

    def _fit(self, runner: Runner, inputs: dict[str, Any]) -> None:
        last, waiting, given = self.out / "fit" / LAST, self.out / _WAITING, self.checkpoint
        extends = given is not None and self._extends(given)
        if given is not None and not extends:
            inputs["starting checkpoint"] = file_hash(given)
        if not has_splits(self.data):
            inputs |= ranks.on_root(lambda: self._users_data(runner))

        def read_start() -> dict[str, bytes]:
            # Changed settings move the folder that may hold these very files.
            files = _start(self._found(given), extends) if given else {}
            if extends:
                _write_all(waiting, files)
            return files

        def place_start(stage: Stage) -> None:
            if start and not any(stage.folder.glob("*.ckpt")):
                _write_all(stage.folder, start)
            with writing(waiting):
                discard(waiting)

        start = ranks.on_root(read_start)

        def fit(stage: Stage) -> None:
            runner.fit(stage, self.module, self.data)

        def old_flaw() -> str:
            in_data = self.data.old_flaw("train") if has_splits(self.data) else ""
            return in_data or old_flaws.in_module(self.module)

        stage = runner.open(Stage(("fit",), self.settings, inputs, [LAST], fit, old_flaw=old_flaw))
        ranks.on_root(lambda: place_start(stage))
        runner.run(stage)
        runner.console.print(f"Checkpoint: {last}")

    def _users_data(self, runner: Runner) -> dict[str, str]:
        """Return what the fit's key takes from the data of a user's own datamodule."""
        inner = self.data.inner if isinstance(self.data, AttackedDataModule) else None
        digest = identify_data(inner or self.data)
        folder = self.out / "fit"
        record = read_record(folder)
        if digest is None:
            runner.console.print(
                "advjury cannot tell whether this datamodule's data have changed since an earlier "
                "fit. If you change the data, choose another --out."
            )
            digest = record["inputs"].get(_DATA) if record else None
        elif record and _DATA not in record["inputs"] and _CODE in record["inputs"]:
            add_input(folder, record, _DATA, digest)  # a fit that had no hash is not lost over it
        return {_DATA: digest} if digest else {}

    def _evaluate(self, runner: Runner, command: str, inputs: dict[str, Any]) -> None:
        given = self.checkpoint and self._found(self.checkpoint)
        checkpoint = given or ranks.on_root(Checkpointing(self.out / "fit").latest)
        if checkpoint is None:
            raise InputError(
                f"Every checkpoint in '{self.out / 'fit'}' is damaged. Run `fit` again."
            )
        inputs["checkpoint"] = file_hash(checkpoint)

        def evaluate(stage: Stage) -> None:
            settings = self.trainer.arguments(stage.name)
            callbacks = settings.pop("callbacks")
            if command == "predict":
                callbacks.append(PredictionWriter(stage.folder / _PREDICTIONS))
            with runner.dashboards.open(stage) as loggers:
                trainer = runner.trainer(stage, callbacks, logger=loggers, **settings)
                quiet = (
                    {"return_predictions": False} if command == "predict" else {"verbose": False}
                )
                getattr(trainer, command)(
                    self.module, datamodule=self.data, ckpt_path=checkpoint, **quiet
                )
            for name, value in trainer.callback_metrics.items():
                runner.console.print(f"{name:<56} {float(value):.4f}")

        stage = runner.run(Stage((command,), self.settings, inputs, together=evaluate), again=True)
        written = _PREDICTIONS if command == "predict" else "metrics.csv"
        runner.console.print(f"Written to {stage.folder / written}")


def _write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    with changing(folder) as draft:
        for name, content in files.items():
            write_bytes(draft / name, content)


def _start(checkpoint: Path, extends: bool) -> dict[str, bytes]:
    """Return the files that a fit starts with: the logs that led to `checkpoint`, and itself."""
    home = checkpoint.parent
    logs = [home / "metrics.csv"] if checkpoint.name in (LAST, PREVIOUS) else []
    if extends:  # a branch would write over the later steps on the dashboards
        logs += [home / RUN_ID, *home.glob("tensorboard/events.*")]
    logs = [path for path in logs if path.is_file() and not path.is_symlink()]
    files = {str(path.relative_to(home)): path.read_bytes() for path in logs}
    return files | {LAST: checkpoint.read_bytes()}
