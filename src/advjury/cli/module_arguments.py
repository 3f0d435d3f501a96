"""The arguments of `fit`, `validate`, `test` and `predict`, in LightningCLI's form."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import jsonargparse
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from advjury import configs, datamodules, lightning_modules
from advjury.cli.class_config import Section
from advjury.errors import InputError, require
from advjury.experiment.config.class_paths import importable, short_error
from advjury.experiment.config.trainer import HARDWARE, TrainerSettings
from advjury.experiment.module_commands import SingleRun
from advjury.lightning_modules.classifier import DEFAULT_ARCHITECTURE
from advjury.lightning_modules.stored_settings import UNSAVED
from advjury.support.settings import merge
from advjury.support.storage import safe_name
from advjury.support.yaml_files import read_yaml

# Trainer arguments that change how a run is shown or placed, but not what it learns.
_INCIDENTAL = (
    "logger",
    "log_every_n_steps",
    "profiler",
    "default_root_dir",
    "enable_model_summary",
    "strategy",
    *HARDWARE,
)
_READING = ("data_dir", "num_workers")
# What a stage's key holds in place of these settings when they are not set.
_UNSET = (
    ("model.init_args.architecture", lightning_modules.ClassifierModule, DEFAULT_ARCHITECTURE),
    ("data.init_args.images.resize", datamodules.ImageDataModule, "crop"),
)
_BASES: dict[str, Any] = {"model": LightningModule, "data": LightningDataModule}


def read_command(command: str, arguments: list[str]) -> SingleRun:
    """Parse the arguments, and make the module and datamodule that they describe."""
    parser = _parser(command)
    names, rest = _take(arguments, r"-c|--config")
    if any(re.match(r"(-h|--help|--[\w.]+\.help)(=|$)", word) for word in rest):
        parser.parse_args(rest)  # prints and exits
    flags, rest = _take(rest, r"--(model|data)(\..+)?")
    require(
        names or any(flag.startswith("--model") for flag, _ in flags),
        f"{command} needs --config: a YAML file, or one of {', '.join(configs.bundled('modules'))}.",
    )
    files = [configs.locate(name, "modules", "overlays") for _, name in names]
    given: dict[str, Any] = {}
    for file in files:
        given = merge(given, read_yaml(file))
    sections = {where: Section(where, base) for where, base in _BASES.items()}
    for where, section in sections.items():
        section.read("", given.pop(where, None))
    for flag, text in flags:
        where, _, key = flag.removeprefix("--").partition(".")
        sections[where].read_flag(key, text)

    rest = ["--config", json.dumps(importable(given)), *rest] if given else rest
    try:
        options = parser.parse_args([w for w in rest if not w.startswith("--print_config")])
        if options.data_dir is not None:
            sections["data"].read("images.data_dir", options.data_dir)
        model, make_model = sections["model"].checked()
        data, make_data = sections["data"].checked()
        # With every default filled in, as --print_config shows it and as a stage's key holds it.
        whole = parser.parse_args(rest, parser.parse_object({"model": model, "data": data}))
        made = parser.instantiate(options)
        module, datamodule = make_model(), make_data()
        for key, kind, stored in _UNSET:
            if whole.get(key, "") is None and any(
                isinstance(o, kind) for o in (module, datamodule)
            ):
                whole[key] = stored
        plain = json.loads(parser.dump(whole, format="json"))
    except (jsonargparse.ArgumentError, ValueError) as error:
        raise short_error(error, parser) from None

    defaults = parser.get_defaults().trainer
    changed = {k: made.trainer[k] for k in vars(defaults) if options.trainer[k] != defaults[k]}
    changed.pop("enable_checkpointing", None)
    changed.pop("enable_progress_bar", None)
    root = changed.pop("default_root_dir", None)
    trainer = TrainerSettings(changed)

    out = Path(options.out or root or Path("runs", files[0].stem if files else "module"))
    if "WANDB_SWEEP_ID" in os.environ:  # each trial of a sweep needs a folder of its own
        out /= safe_name(os.environ.get("WANDB_RUN_ID", "trial"))
    keyed = {k: plain["trainer"][k] for k in changed if k not in _INCIDENTAL and changed[k] != []}
    settings = {where: _settings(plain[where]) for where in sections}
    settings["trainer"] = keyed | {"precision": trainer.hardware.precision}
    checkpoint = Path(options.ckpt_path) if options.ckpt_path else None
    return SingleRun(
        module,
        datamodule,
        trainer,
        settings,
        out,
        options.logger,
        checkpoint,
        options.checkpoint_seconds,
    )


def _parser(command: str) -> LightningArgumentParser:
    parser = LightningArgumentParser(
        prog=f"advjury {command}",
        description=f"{command.title()} one LightningModule. `--model.help CLASS` lists its settings.",
        exit_on_error=False,
        allow_abbrev=False,
        parser_mode="yaml",
    )
    names = ", ".join(configs.bundled("modules", "overlays"))
    parser.add_argument("-c", "--config", action="config", help=f"YAML files, or any of: {names}.")
    parser.add_argument("--out", type=str | None, help="The run's folder; runs/CONFIG by default.")
    parser.add_argument("--data-dir", type=str | None, help="Where data sets are.")
    parser.add_argument(
        "--logger",
        type=Literal["csv", "wandb", "tensorboard"],
        default="csv",
        help="Where to log metrics; CSV files are always written.",
    )
    parser.add_argument(
        "--ckpt_path",
        type=str | None,
        help="The checkpoint to load; by default the latest in --out.",
    )
    parser.add_argument(
        "--checkpoint_seconds",
        type=float,
        default=120,
        help="Seconds between checkpoints within an epoch.",
    )
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, sub_configs=True)
    for where, base in _BASES.items():  # a `Section` reads, checks and makes these
        parser.add_lightning_class_args(base, where, subclass_mode=True, required=False)
    return parser


def _take(arguments: list[str], pattern: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the flags that match `pattern`, each with its value, and all the other words."""
    taken, rest, words = [], [], iter(arguments)
    for word in words:
        flag, equals, text = word.partition("=")
        if re.fullmatch(pattern, flag):
            value = text if equals else next(words, None)
            if flag in ("-c", "--config"):
                require(value, "--config needs a file or a bundled name after it.")
            if value is None or (value.startswith("--") and not equals):
                raise InputError(f"{flag} needs a value after it.")
            taken.append((flag, value))
        else:
            rest.append(word)
    return taken, rest


def _settings(section: dict[str, Any]) -> dict[str, Any]:
    """Return what decides the weights, without options that are off, or how images are read."""
    values = dict(section.get("init_args", {}))
    if isinstance(values.get("images"), dict):
        values["images"] = {k: v for k, v in values["images"].items() if k not in _READING}
        for option in ("deal", "content_order"):
            if not values["images"].get(option):
                values["images"].pop(option, None)
    values.pop("cache_dir", None)
    if section["class_path"].startswith("advjury."):
        off = {key for key in (*UNSAVED, "transform", "datamodule") if values.get(key) is None}
        values = {key: value for key, value in values.items() if key not in (*off, *_READING)}
    return {"class": section["class_path"]} | values
