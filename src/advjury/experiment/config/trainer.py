"""The `trainer` section of `run` and `fit`: the hardware, and what else a Trainer is given."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import jsonargparse
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from advjury.errors import InputError, first_line, require, unknown
from advjury.experiment.config.class_paths import importable, short_error
from advjury.experiment.hardware import Hardware
from advjury.support.code_hash import identify
from advjury.support.devices import refuse_mps
from advjury.support.native_numbers import native
from advjury.support.settings import build

HARDWARE = tuple(inspect.signature(Hardware).parameters)
_PARAMETERS = inspect.signature(Trainer).parameters
_KINDS: dict[str, Any] = {"callbacks": Callback, "logger": Logger, "strategy": Strategy}
_DDP = ("ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
_RECIPE = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "sync_batchnorm",
)
_IN_RUNS = (*_RECIPE, "strategy", "callbacks", "logger", "log_every_n_steps", "detect_anomaly")
_OBSERVERS = (
    callbacks.DeviceStatsMonitor,
    callbacks.LearningRateMonitor,
    callbacks.ModelCheckpoint,
    callbacks.ModelSummary,
    callbacks.RichModelSummary,
)
_REMEDIES = {
    "max_epochs": "Set `epochs` for each network, as in classifier.epochs=3.",
    "max_steps": "Set `epochs` and `images` for each network, as in classifier.epochs=3.",
    "limit_train_batches": "Set `images` for each network, as in classifier.images=1000.",
    "check_val_every_n_epoch": "Set `validations` for each network, as in classifier.validations=2.",
    "default_root_dir": "Give --out.",
}


class TrainerSettings:
    """Checked Trainer arguments.

    A run trains again after a change to accumulation, gradient clipping, `sync_batchnorm` or a
    callback that can change weights. Loggers, `strategy` and Lightning's own monitors and
    checkpoints do not count. On one device, `sync_batchnorm` and `strategy` are ignored. A user's
    `ModelCheckpoint` writes to `STAGE/checkpoints/` or `DIRPATH/STAGE/`. In a user's logger, names
    start with the stage, as in `classifier/train/loss`.

    Args:
        given: The arguments as objects. Those at Lightning's default do not count.
        scope: What precedes a stage's name in the user's loggers and checkpoint folders. It is
            None where a single Trainer has these to itself.
    """

    def __init__(self, given: Mapping[str, Any], scope: str | None = None) -> None:
        self.scope = scope
        placement = {key: given[key] for key in HARDWARE if key in given}
        refuse_mps(placement.get("accelerator", ""))
        self.hardware = build(Hardware, placement, "trainer").resolved()
        rest = {k: v for k, v in given.items() if k not in HARDWARE and v != _PARAMETERS[k].default}
        self.loggers = _listed(rest.pop("logger", None))
        self.callbacks = _listed(rest.pop("callbacks", None))
        plugins, strategy = _listed(rest.pop("plugins", None)), rest.pop("strategy", "ddp")
        require(
            strategy in _DDP or (isinstance(strategy, DDPStrategy) and _in_place(strategy)),
            f"trainer.strategy must be one of {', '.join(_DDP)}, or a DDPStrategy that neither "
            f"spawns nor forks, not {_name(strategy)}.",
        )
        if (self.hardware.devices or 1) * (self.hardware.num_nodes or 1) == 1:
            strategy = "ddp"  # which the hardware turns into none
            rest.pop("sync_batchnorm", None)
        require(
            "sync_batchnorm" not in rest or self.hardware.accelerator == "cuda",
            "PyTorch syncs batch norm on GPUs only. Leave trainer.sync_batchnorm out on a CPU.",
        )
        self._rehearse(rest)
        rest |= {"plugins": plugins} if plugins else {}
        self.others = rest | ({} if strategy == "ddp" else {"strategy": strategy})
        self.recipe = {key: rest[key] for key in _RECIPE if key in rest}
        """What changes the weights, as plain values. Empty unless the user set any."""
        if acting := [each for each in self.callbacks if type(each) not in _OBSERVERS]:
            self.recipe["callbacks"] = [f"{_name(each)} {identify(each)}" for each in acting]

    def arguments(self, stage: str) -> dict[str, Any]:
        """Return a Trainer's arguments but the loggers. In a run, no stage sees another's state."""
        if self.scope is None:
            return self.others | {"callbacks": list(self.callbacks)}
        copies = [_for_stage(deepcopy(each), self.scope + stage) for each in self.callbacks]
        return deepcopy(self.others) | {"callbacks": copies}

    def check(self, module: LightningModule) -> None:
        """Refuse what Lightning would, but only once `module` is about to be trained."""
        for key in {"accumulate_grad_batches", "gradient_clip_val"} & self.others.keys():
            require(
                module.automatic_optimization or not self.others[key],
                f"{type(module).__name__} uses manual optimisation, so leave trainer.{key} out.",
            )

    def describe(self) -> dict[str, Any]:
        """Return what was set beside the hardware, with objects by the name of their class."""
        lists = {"callbacks": self.callbacks, "logger": self.loggers}
        return self.others | {key: list(map(_name, items)) for key, items in lists.items() if items}

    def _rehearse(self, arguments: Mapping[str, Any]) -> None:
        """Let Lightning find fault now, before any process is started or file written."""
        if not (arguments or self.callbacks):
            return
        require(
            not any(isinstance(each, callbacks.ProgressBar) for each in self.callbacks),
            "A run draws its own progress bar. Remove yours from trainer.callbacks.",
        )
        for name, least in (("accumulate_grad_batches", 1), ("gradient_clip_val", 0)):
            valid = arguments.get(name, least) >= least
            require(valid, f"trainer.{name} must be at least {least}.")
        alone: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "logger": False}
        alone |= {"plugins": LightningEnvironment(), "enable_progress_bar": False}
        try:
            tried = self.callbacks if self.scope is None else deepcopy(self.callbacks)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                "Each stage of a run gets a copy of trainer.callbacks, but copying fails: "
                f"{first_line(error)}. Open files and connections in the callback's `setup`."
            ) from None
        try:
            with quiet_lightning():
                Trainer(**arguments, **alone, callbacks=list(tried))
        except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"In trainer: {first_line(error)}.") from None


def read_trainer(section: Any, scope: str = "") -> TrainerSettings:
    """Read an experiment's section, with objects as they are or as `class_path` and `init_args`."""
    require(isinstance(section, Mapping | None), "trainer must hold `key: value` settings.")
    section = {key: native(value) for key, value in (section or {}).items() if value is not None}
    rest = {key: value for key, value in section.items() if key not in HARDWARE}
    for key in rest.keys() - _IN_RUNS:
        if key not in _PARAMETERS:
            raise InputError(f"In trainer: {unknown('key', key, [*HARDWARE, *_IN_RUNS])}")
        remedy = _REMEDIES.get(key, "Leave it out, or train the module with `advjury fit`.")
        raise InputError(f"A run decides trainer.{key} for each of its stages. {remedy}")
    if (named := rest.get("logger")) in ("csv", "wandb", "tensorboard"):
        raise InputError(
            f"trainer.logger takes a Lightning logger, not a name. Give --logger {named}."
        )
    for key, value in rest.items():
        many = key in ("callbacks", "logger")
        section[key] = [_made(key, each) for each in _listed(value)] if many else _made(key, value)
    return TrainerSettings(section, scope)


def _made(key: str, value: Any) -> Any:
    """Return one value, or one item of a list, as `fit`'s parser makes it."""
    kind = _KINDS.get(key, ())
    if isinstance(value, kind):
        return value  # jsonargparse would copy it, which starts a WandbLogger's run
    require(
        not kind or isinstance(value, str | Mapping),
        f"trainer.{key} cannot hold {value!r}. Give an object of Lightning's, or its class_path.",
    )
    parser = jsonargparse.ArgumentParser(prog="advjury fit", exit_on_error=False)
    # The Trainer's own type for a logger also allows a bool, which is all that errors then say.
    hint = Logger if key == "logger" else _PARAMETERS[key].annotation
    parser.add_argument(f"--trainer.{key}", type=hint)
    try:
        parsed = parser.parse_object({"trainer": {key: importable(value)}})
        return parser.instantiate(parsed).trainer[key]
    except (jsonargparse.ArgumentError, ValueError, MisconfigurationException) as error:
        raise short_error(error, parser) from None
    except ImportError as error:  # of a logger's own package
        raise InputError(f"In trainer.{key}: {first_line(error)}.") from None


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Keep a run's many Trainers from repeating their banner, and advice that does not apply."""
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


def _for_stage(callback: Callback, stage: str) -> Callback:
    """Stages log different metrics, so a monitor that one of them lacks is only warned about."""
    if isinstance(callback, callbacks.EarlyStopping):
        callback.strict = False
    if isinstance(callback, callbacks.ModelCheckpoint):
        callback.dirpath = callback.dirpath and str(Path(callback.dirpath, stage))
        monitor, save = callback.monitor, callback._save_topk_checkpoint

        def save_best(trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
            if monitor is None or monitor in monitor_candidates:
                save(trainer, monitor_candidates)
            else:
                warnings.warn(
                    f"The stage {stage} logs no '{monitor}', so ModelCheckpoint saves no best "
                    "checkpoint there.",
                    stacklevel=1,
                )

        callback._save_topk_checkpoint = save_best  # type: ignore[method-assign]
    return callback


def _in_place(strategy: DDPStrategy) -> bool:
    """Return whether `strategy` works in the processes that are there, and keeps whole weights."""
    return strategy._start_method == "popen" and not isinstance(strategy, DeepSpeedStrategy)


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _name(value: Any) -> str:
    return repr(value) if isinstance(value, str) else type(value).__name__
