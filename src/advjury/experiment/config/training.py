"""The training sections: `classifier`, and one for each network that a detector needs."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from advjury.data.load_model import ModelConfig, find_checkpoint
from advjury.datamodules.images import as_transform
from advjury.detectors.registry import CLASSES
from advjury.errors import Problems, require, unknown
from advjury.experiment.config.detectors import Roster
from advjury.lightning_modules import ClassifierModule, Module
from advjury.lightning_modules.classifier import DEFAULT_ARCHITECTURE
from advjury.lightning_modules.stored_settings import UNSAVED, stored_settings
from advjury.support.imports import is_bundled
from advjury.support.private_paths import without_credentials
from advjury.support.settings import arguments, build, plain
from advjury.support.storage import read_checkpoint

_NETWORKS = filter(None, (kind.trained_network for kind in CLASSES.values()))
SECTIONS = {"classifier": ClassifierModule} | {n.section: n.module for n in _NETWORKS if n.module}
"""The module of each top-level training section. Each also names a folder of the run."""


@dataclass(frozen=True)
class Length:
    """The keys that every training section has beside its module's arguments.

    Args:
        epochs: How many times training goes through its images.
        batch_size: The images in a training step, over all devices together.
        images: Train on only this many images; by default on all.
        validations: The most times that the network is validated during training.
        transform: Augmentation: a function of one resized training image [C, H, W] in [0, 1], or
            its import path.
        checkpoint: A checkpoint of the section's module, which is loaded in place of training.
            `inpainter` also takes that of a `DSSModule`. A module that was trained against another
            classifier is refused.
    """

    epochs: int = 10
    batch_size: int = 128
    images: int | None = None
    validations: int = 10
    transform: Any = None
    checkpoint: str | None = None

    def __post_init__(self) -> None:
        sizes = (self.epochs, self.batch_size, self.validations, self.images)
        valid = all(size is None or size >= 1 for size in sizes)
        require(valid, "epochs, batch_size, images and validations must be at least 1.")
        as_transform(self.transform)


@dataclass(frozen=True)
class _FineTuning:
    train: bool = False
    """Fine-tune the network that the section names, with the section's training settings, before
    the run uses it. By default it is used as it is."""


@dataclass(frozen=True)
class Training:
    """One checked training section.

    Args:
        kind, arguments: The class of its LightningModule, and that class's arguments.
        curriculum: The attacks that the module learns from, if it has any.
        model: The trained classifier that the section names, if that is `given`.
        checkpoint: A checkpoint of the module, which stands in for training.
        published: The settings of a pretrained network that stands in for it, and that `load` it.
    """

    name: str
    kind: type[Module]
    arguments: dict[str, Any]
    length: Length
    curriculum: Any
    model: ModelConfig
    checkpoint: Path | None
    trains: bool
    published: Any = None

    @property
    def place(self) -> tuple[str, ...]:
        return (self.name,) if self.name in SECTIONS else ("networks", self.name)

    def new_module(self) -> Module:
        """Return a module that has checked its arguments, but has no network yet."""
        return build(self.kind, self.arguments, self.name)

    def describe(self) -> dict[str, Any]:
        """Return all settings that decide the weights, as a stage's key holds them."""
        if self.published:
            return asdict(self.published)
        if self.checkpoint:
            return {"checkpoint": self.length.checkpoint}
        if not self.trains:
            return self.model.describe()
        # An option that is off is no part of the key.
        optional = ("attack", *UNSAVED) if is_bundled(self.kind) else ()
        settings = {k: v for k, v in self.arguments.items() if v is not None or k not in optional}
        if issubclass(self.kind, ClassifierModule) and settings.get("architecture", "") is None:
            settings["architecture"] = DEFAULT_ARCHITECTURE
        if "checkpoint" in settings:
            settings["checkpoint"] = without_credentials(settings["checkpoint"])
        sizes = {name: getattr(self.length, name) for name in ("epochs", "batch_size", "images")}
        named = self.model.describe() if self.model.given and self.kind.may_be_named else {}
        attacks = self.curriculum.first.describe() if self.curriculum else {}
        return named | plain(settings) | sizes | attacks


def read_training(name: str, module: Any, section: Any, data_dir: Path) -> Training:
    """Check one section. `module` is the class of its LightningModule, or the import path of that."""
    kind: Any = pkgutil.resolve_name(module) if isinstance(module, str) else module
    section = section or {}
    require(
        isinstance(section, Mapping),
        f"{name} must hold `key: value` settings. Name a file of weights as `{name}.checkpoint`.",
    )

    def part(reader: Any) -> dict[str, Any]:
        return {k: v for k, v in section.items() if k in inspect.signature(reader).parameters}

    may_name = kind.may_be_named or name == "classifier"
    optional = [kind.curriculum, kind.published, *[ModelConfig, _FineTuning] * may_name]
    readers = filter(None, [Length, kind, *optional])
    known = [key for reader in readers for key in inspect.signature(reader).parameters]
    known = [key for key in known if key not in ("classifier", "attacks")]  # the run gives these
    problems = Problems()
    problems.found += [unknown("key", k, known).within(name) for k in section if k not in known]
    with problems.noted():
        length = build(Length, part(Length), name)
    problems.report()

    model = build(ModelConfig, part(ModelConfig) if may_name else {}, name)
    if kind.published and section.get("architecture") is not None:
        require(
            length.checkpoint is None, f"In {name}: give `architecture` or `checkpoint`, not both."
        )
        published = build(kind.published, part(kind.published), name)
        defaults = arguments(kind, {}, name)
        return Training(name, kind, defaults, length, None, model, None, False, published)
    checkpoint, saved = None, dict[str, Any]()
    if length.checkpoint is not None and name != "classifier":
        file = find_checkpoint(length.checkpoint, data_dir)
        if not may_name or (file.suffix == ".ckpt" and not model.allow_pickle):
            content = read_checkpoint(file)
            saved = content if isinstance(content, dict) else {}
        if not may_name or saved.get("advjury", {}).get("module") == kind.__name__:
            checkpoint, model = file, ModelConfig()
    require(
        model.given or not (kind.may_be_named and part(ModelConfig).keys() - {"checkpoint"}),
        f"In {name}: some settings describe a separate model, but no trained model is named. Add "
        "`checkpoint`, `model` or a published `architecture`, or remove those settings to fine-tune "
        "a copy of the classifier.",
    )
    tunes = may_name and build(_FineTuning, part(_FineTuning), name).train
    trains = checkpoint is None and (tunes or not model.given)
    values = arguments(kind, part(kind) if trains else {}, name)
    if checkpoint:
        stored = stored_settings(kind, saved)
        values |= {key: stored[key] for key in (values.keys() & stored) - {*UNSAVED}}
    curriculum = kind.curriculum and kind.curriculum(**part(kind.curriculum))
    training = Training(name, kind, values, length, curriculum, model, checkpoint, trains)
    training.new_module()
    return training


def read_trainings(
    settings: Mapping[str, Any], detectors: Roster, data_dir: Path
) -> dict[str, Training]:
    """Return the sections that the detectors need, by name. Any other section is only checked."""
    needed: dict[str, Training] = {}
    for name, entry in detectors.entries.items():
        if (needs := entry.spec.trained_network) and needs.module:
            section = settings.get(needs.section) if needs.section in SECTIONS else entry.training
            training = read_training(needs.section, needs.module, section, data_dir)
            first, where = needed.setdefault(needs.section, training), f"detectors.{name}"
            require(
                first.describe() == training.describe()
                and first.kind.__name__ == training.kind.__name__,
                f"{where} trains '{needs.section}' differently from another detector. Give both "
                "the same training settings, or give one another `section` in its "
                "`trained_network`.",
            )
            if not training.published:
                entry.spec.cls.check_training(entry.spec.arguments, training.arguments, where)
    for name, module in SECTIONS.items():
        if name not in ("classifier", *needed) and settings.get(name):
            read_training(name, module, settings[name], data_dir)
    return needed
