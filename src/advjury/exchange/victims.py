"""This module loads the model that `attack` or `evaluate` is given, and says what images it takes."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advjury import configs
from advjury.data.folders import FolderStore, normal_name, read_class_names
from advjury.data.layouts import Listing
from advjury.data.load_data import Data, Splits
from advjury.data.load_model import ModelConfig, load_model
from advjury.data.sources import Sources, find_file
from advjury.data.stores import UNKNOWN, Images, Predictions, Store, spread
from advjury.errors import DataWarning, InputError, require
from advjury.experiment.config.layers import read_experiment
from advjury.guard import Guard
from advjury.networks import Classifier
from advjury.networks.loading.hubs import is_published
from advjury.support.image_files import Preprocessing
from advjury.support.image_sets import ArraySet, FileSet, ImageSet
from advjury.support.settings import build

_SAMPLED = 128
_SHAPING_KEYS = ("size", "channels", "resize", "crop", "interpolation")


@dataclass(frozen=True, eq=False)
class Victim:
    """This is a classifier with the way that it reads images.

    Args:
        class_names: The names of its `classes` by label, as far as they are known.
        class_folders: The labels that an experiment gives to class folders.
        code: A hash of a user's own model's code.
    """

    classifier: Classifier
    shaping: Preprocessing
    classes: int
    class_names: Mapping[int, str]
    guard: Guard | None = None
    class_folders: Mapping[str, int] = field(default_factory=dict)
    config: ModelConfig = field(default_factory=ModelConfig)
    data_dir: Path = Path("data")
    code: str | None = None

    @classmethod
    def of_guard(cls, guard: Guard, data_dir: Path = Path("data")) -> "Victim":
        """Return the classifier of a guard."""
        blank = torch.zeros(1, *guard.shape, device=guard.natural_scores.device)
        classes = guard.classifier.count_classes(blank)
        parts = guard.classifier, guard.preprocessing, classes, guard.class_names, guard
        return cls(*parts, config=ModelConfig(model=guard.classifier), data_dir=data_dir)

    def sample(self, images: ImageSet, labels: Tensor) -> Splits:
        """Return some of the images as the calibration split, on which models are checked.

        They are labelled ones, if any of the `labels` [N] are known.
        """
        known = (labels != UNKNOWN).nonzero()[:, 0].tolist()
        candidates = known or range(images.count)
        rows = [candidates[place] for place in spread(len(candidates), _SAMPLED)]
        store = _store(images, rows)
        store.known_labels = labels[rows] if known else None
        predictions = None if known else Predictions(self.classifier, len(rows))
        chosen = Images(store, torch.arange(len(rows), device="cpu"), self.shaping, predictions)
        sources = Sources(None, store, self.data_dir)
        return Splits({"calibration": chosen}, sources, self.shaping, self.classes, {}, [])

    def check_shape(self, images: ImageSet) -> None:
        """Refuse arrays with other channels than the model's, and warn of ones that are resized."""
        if not isinstance(images, ArraySet) or images.has_shape(self.shaping.shape):
            return
        found = (
            f"'{images.name}' holds images of shape {list(images.shape)}, and the model takes "
            f"{list(self.shaping.shape)}"
        )
        require(
            images.shape[0] == self.shaping.channels or (not self.guard and images.shape[0] == 1),
            f"{found}. Check that the images are meant for this model, and are laid out as [N, C, "
            "H, W] or [N, H, W, C].",
        )
        warnings.warn(f"{found}, so they are resized.", DataWarning, stacklevel=2)


def is_guard_folder(model: Any) -> bool:
    """Return whether `model` names a folder, which can only be a guard's or a run's."""
    return isinstance(model, str | os.PathLike) and Path(model).expanduser().is_dir()


def load_victim(model: Any, images: ImageSet, data_dir: str | Path | None = None) -> Victim:
    """Load `model`, as `attack` takes it. If it states no size, it gets that of the `images`."""
    if is_guard_folder(model):
        model = Guard.load(Path(model).expanduser())
    if isinstance(model, Guard):
        return Victim.of_guard(model, Path(data_dir or Data.data_dir).expanduser())
    config, data = _sections(model)
    folder = Path(data_dir or data.data_dir).expanduser()
    requested = {key: getattr(data, key) for key in _SHAPING_KEYS if getattr(data, key) is not None}
    sources = Sources(None, _store(images, spread(images.count, _SAMPLED)), folder, requested)
    loaded = load_model(config, sources)
    order: Any = data.class_names or {}
    if isinstance(order, str):
        order = read_class_names(find_file(order, folder))
    pairs = (
        order.items() if isinstance(order, Mapping) else zip(order, range(len(order)), strict=True)
    )
    return Victim(
        loaded.classifier,
        sources.preprocessing(loaded.preferred),
        loaded.spec.classes,
        dict(enumerate(loaded.class_names)),
        class_folders={normal_name(name): label for name, label in pairs},
        config=config,
        data_dir=folder,
        code=loaded.spec.code,
    )


def _sections(model: Any) -> tuple[ModelConfig, Data]:
    """Return the `classifier` and `data` sections that `model` stands for."""
    if not isinstance(model, str | os.PathLike):
        settings = model if isinstance(model, Mapping) else {"model": model}
        return build(ModelConfig, settings, "model"), Data()
    name, path = os.fspath(model), Path(model).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") or name in configs.bundled("experiments"):
        return _experiment_sections(name)
    if path.is_file():
        require(
            path.suffix.lower() in (".pt2", ".ckpt"),
            f"'{name}' does not say which network it is for. Name an experiment file whose "
            "`classifier:` has this file as `checkpoint`, and the network as `architecture` or "
            "`model`.",
        )
        return ModelConfig(checkpoint=str(path.resolve())), Data()
    if ".py:" in name:
        return ModelConfig(model=name), Data()
    # A mistyped folder such as runs/demi would pass for a name on a hub.
    if is_published(name) and not (len(path.parts) > 1 and Path(path.parts[0]).is_dir()):
        return ModelConfig(architecture=name), Data()
    raise InputError(
        f"There is no model '{name}'. Name a guard's folder, a published model such as "
        "timm/resnet18.a1_in1k, or an experiment file with a `classifier:`."
    )


def _experiment_sections(name: str) -> tuple[ModelConfig, Data]:
    from advjury.experiment.config.training import SECTIONS, read_training  # imports Lightning

    settings = read_experiment(name)
    data = build(Data, settings.get("data"), "data")
    section = settings.get("classifier")
    training = read_training("classifier", SECTIONS["classifier"], section, Path(data.data_dir))
    require(
        not training.trains,
        f"'{name}' has no trained classifier. Set `classifier.checkpoint`, or run the experiment "
        "and name the run's guard folder.",
    )
    return training.model, data


def _store(images: ImageSet, rows: list[int]) -> Store:
    if isinstance(images, FileSet):
        return FolderStore(Listing(images.root, [images.files[row] for row in rows], [], []))
    assert isinstance(images, ArraySet)
    return Sources.of(images.as_stored(rows)).unseen
