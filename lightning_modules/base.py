"""What the modules share: building, seeding, exact validation means and safe checkpoints."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from advjury.data.load_model import LoadedModel, load_model, model_config
from advjury.data.sources import Sources
from advjury.datamodules import AttackedDataModule, ImageDataModule, user_loaders
from advjury.datamodules.feature_tables import TableDataModule
from advjury.datamodules.images import has_splits
from advjury.detectors.state import migrated
from advjury.distributed import ranks
from advjury.errors import InputError, require, unknown
from advjury.lightning_modules.stored_settings import stored_settings
from advjury.networks import Classifier
from advjury.networks.loading.models import ModelSpec
from advjury.networks.loading.weights import check_weights
from advjury.support.image_ids import Numbering
from advjury.support.imports import is_bundled
from advjury.support.limits import check_limits
from advjury.support.native_numbers import all_native
from advjury.support.randomness import derive_seed, generators
from advjury.support.settings import build, plain
from advjury.support.storage import FORMAT_VERSION, read_checkpoint, without_version

Optimizer = Literal["adam", "sgd"]
Schedule = Literal["constant", "cosine", "steps", "triangle"]

_TRAINING_ONLY = {"optimizer", "lr", "momentum", "weight_decay", "schedule", "shared_lr"}
_TRAINING_ONLY |= {"shift", "flip", "noise", "c", "attack"}

# The learning rate's factor, from the share of training that is done.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "steps": lambda done: 0.1 ** ((done >= 0.5) + (done >= 0.75)),
    "triangle": lambda done: max(0.0, min(0.01 + 4.95 * done, 1.25 * (1 - done))),
}


def grey_sources(shape: Sequence[int]) -> Sources:
    """Return stand-in images of `shape` (C, H, W), to load a classifier for where there is no data."""
    return Sources.of(torch.full((2, *shape), 0.5, device="cpu"))


class Module(LightningModule):
    """This is the base of advjury's LightningModules.

    Subclasses write `make_network`, `training_step` and `measure`. Their constructors take plain
    values, among them `optimizer`, `lr`, `momentum`, `weight_decay` and `schedule`, and call
    `save_hyperparameters(logger=False)`. The network is made when the images' shape and classes are
    known: by the Trainer, from a checkpoint, or by `build`.

    A detector's checkpoint holds a hash of the classifier, not its weights. Only LiBRe's and the
    witness's hold the copy that they tune.

    Args:
        optimizer: The optimiser. `adam` is AdamW.
        lr: The learning rate, which `schedule` scales.
        momentum: SGD's momentum, or Adam's β₁.
        weight_decay: The optimiser's weight decay.
        schedule: How the learning rate changes. `cosine` falls to 0. `steps` divides the rate by
            ten after half and after three quarters of training. `triangle` rises for the first
            fifth, and then falls to 0.
        classifier: The classifier that the module works with: a module, a checkpoint or the
            settings of `classifier:`.
    """

    network: nn.Module
    any_classes: ClassVar[bool] = False
    """Whether the network does not depend on the number of classes."""
    trained_against: str | None = None
    """After `load_from_checkpoint`: the hash of the classifier, if it was trained with one."""
    passes_per_step: ClassVar[float] = 3
    """How much longer a training step takes than `measure`, for a run's estimate."""
    may_be_named: ClassVar[bool] = False
    """Whether the network is a classifier, so that a run's section may name a trained one."""
    published: ClassVar[type | None] = None
    """A class like `PublishedDiffusion`, if a section's `architecture` may replace the training."""
    curriculum: ClassVar[type | None] = None
    """For a module that learns from attacks: a class like `ShallowAttacks`, made from its section."""

    def __init__(self, classifier: Any = None) -> None:
        super().__init__()
        self._built_for: tuple[list[int], int] | None = None
        self._measured, self._numbering = ranks.GroupedRows(), Numbering()
        self._callers_states: list[Tensor] = []
        # In a list, so that it is no submodule and enters no checkpoint.
        self._given: list[Any] = [] if classifier is None else [classifier]
        self._model: LoadedModel | None = None
        self._lacks_attack = False

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        """Return an untrained network for images of `shape` (C, H, W)."""
        raise NotImplementedError

    def measure(self, batch: Any) -> dict[str, Tensor]:
        """Return per-image values [N], whose means are logged at validation and test."""
        return {}

    def predictions(self, batch: Any) -> dict[str, Tensor]:
        """Return per-image values [N, ...], which `predict_step` returns."""
        return self.measure(batch)

    def starting_from(self, classifier: Classifier) -> Self:
        """Work with `classifier`, so that clean images suffice as data."""
        self._given, self._model = [classifier], None
        return self

    def load_model(self, sources: Sources) -> LoadedModel | None:
        """Load the module's classifier, once. Return it if the images have to follow it."""
        if self._model or not self._given:
            return self._model
        if not isinstance(self._given[0], nn.Module):
            self._model = load_model(model_config(self._given[0]), sources)
            self._given = [self._model.classifier]
        elif any(store.known_labels is None for store in sources.stores):  # it has to label them
            x = sources.sample(1, {}).to(self.classifier.normalize.mean.device)
            spec = ModelSpec(None, x.shape[1:], self.classifier.count_classes(x))
            return LoadedModel(self.classifier, spec)
        return self._model

    def inputs(self) -> dict[str, Any]:
        """Return hashes of what decides the weights, beside the settings and the data."""
        return {}

    def build(self, shape: Sequence[int], classes: int, seed: int = 0) -> Self:
        """Make `self.network`, unless it exists."""
        self._check_recipe()
        wanted = (list(shape), classes)
        if self._built_for is None:
            with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed(seed, type(self).__name__))
                self.network = self.make_network(shape, classes)
            self._built_for = wanted
        require(
            self._built_for[0] == wanted[0] and (self._built_for[1] == classes or self.any_classes),
            f"{type(self).__name__} was made for images of shape {self._built_for[0]} and "
            f"{self._built_for[1]} classes, but the data have shape {wanted[0]} and {classes} "
            "classes. Use the data that the module was trained on.",
        )
        return self

    def _check_recipe(self) -> None:
        recipe = self.hparams
        if is_bundled(type(self)):
            recipe.update(all_native(recipe))  # a checkpoint with NumPy's would not load
            check_limits(recipe)
        if "lr" in recipe:
            valid = recipe["lr"] > 0 and recipe["weight_decay"] >= 0 and 0 <= recipe["momentum"] < 1
            require(valid, "lr must be above 0, weight_decay 0 or more, and momentum in [0, 1).")
            for key, known in (("optimizer", ("adam", "sgd")), ("schedule", _SCHEDULES)):
                if recipe[key] not in known:
                    raise unknown(key, recipe[key], known)

    def adopt(self, about: dict[str, Any]) -> None:
        """Take the form that a checkpoint's weights need, from its `advjury` entry."""
        if self._given:
            self.load_model(grey_sources(about["shape"]))
        self.build(about["shape"], about["classes"])

    @property
    def _datamodule(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    @property
    def seed(self) -> int:
        """Return the datamodule's seed, or else Lightning's global one."""
        if isinstance(self._datamodule, ImageDataModule):
            return self._datamodule.seed
        return int(os.environ.get("PL_GLOBAL_SEED", 0))

    @property
    def classifier(self) -> Classifier:
        """Return the classifier under attack: the module's, or else the datamodule's."""
        if self._given:
            self._given[0] = Classifier.of(self._given[0])
            return self._given[0]
        if not isinstance(self._datamodule, AttackedDataModule):
            raise InputError(f"{type(self).__name__} needs `classifier=` or an AttackedDataModule.")
        return self._datamodule.classifier

    def numbered(self, batch: Any, loader: int = 0) -> Any:
        """Return `batch` with `ids`, `images` and `labels`, also if it is a plain pair."""
        return self._numbering(self.trainer, batch, loader)

    def setup(self, stage: str) -> None:
        require(
            stage != "fit" or not self._lacks_attack,
            "The checkpoint's attack names code or files, which are not loaded automatically, for "
            "safety. To continue training, pass that attack to `load_from_checkpoint` as "
            "`attack=`, or pass `attack=None`.",
        )
        self._numbering = Numbering()
        if has_splits(data := self._datamodule):
            data.follow(self.load_model(data.images.sources))
            self.build(data.splits.shape, data.splits.classes, self.seed)
        elif not isinstance(data, TableDataModule):  # which comes with a module that is built
            loader = user_loaders.first_loader(self.trainer, stage)
            x = user_loaders.first_images(loader)
            self.load_model(Sources.of(x))
            classes = self._built_for[1] if self._built_for else self.count_classes(loader, x)
            self.build(x.shape[1:], classes, self.seed)
        for classifier in self._given:
            classifier.to(self.trainer.strategy.root_device)

    def count_classes(self, loader: Any, x: Tensor) -> int:
        """Count the classes of a user's `loader`, which gave `x`. Return 0 if the network needs none."""
        if self.any_classes:
            return 0
        if not self._classifier_hash():
            return user_loaders.count_classes(loader)
        return self.classifier(x.to(self.classifier.normalize.mean.device)).shape[1]

    def configure_optimizers(self) -> Any:
        recipe = self.hparams
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        shared = {"lr": recipe["lr"], "weight_decay": recipe["weight_decay"]}
        optimizer: torch.optim.Optimizer
        if recipe["optimizer"] == "sgd":
            optimizer = torch.optim.SGD(parameters, momentum=recipe["momentum"], **shared)
        else:
            optimizer = torch.optim.AdamW(parameters, betas=(recipe["momentum"], 0.999), **shared)
        return self.scheduled(optimizer)

    def scheduled(self, optimizer: torch.optim.Optimizer) -> Any:
        """Return `optimizer` with the recipe's schedule, as `configure_optimizers` returns them."""
        factor = _SCHEDULES[self.hparams["schedule"]]
        steps = max(1, self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor(step / steps))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self) -> None:
        self._callers_states = [generator.get_state() for generator in generators(self.device)]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Checkpoints hold no generator state; seeding by position makes a resume exact.
        seed = derive_seed(self.seed, self.current_epoch, batch_idx, ranks.rank())
        for generator in generators(self.device):
            generator.manual_seed(seed)

    def on_train_end(self) -> None:
        for generator, state in zip(generators(self.device), self._callers_states, strict=False):
            generator.set_state(state)

    def log_loss(self, loss: Tensor, batch: Any) -> Tensor:
        """Log a training step's loss, and return it."""
        # For its own bar Lightning reads the value after every step, which waits for a GPU.
        shown = self.trainer.progress_bar_callback is not None
        self.log("train/loss", loss, prog_bar=shown, batch_size=len(batch))
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch = self.numbered(batch, dataloader_idx)
        self._measured[getattr(batch, "group", str(dataloader_idx))].add(
            batch.ids, self.measure(batch)
        )

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        return self.predictions(self.numbered(batch, dataloader_idx))

    def on_validation_epoch_end(self) -> None:
        self._log_means("val")

    def on_test_epoch_end(self) -> None:
        self._log_means("test")

    def _log_means(self, prefix: str) -> None:
        groups = list(self._measured.join().values())
        self._measured.clear()
        for name in sorted(groups[0].keys() - {"ids"}) if groups else ():
            mean = torch.cat([rows[name] for rows in groups]).double().mean()
            self.log(f"{prefix}/{name}", float(mean), prog_bar=True, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        assert self._built_for is not None
        checkpoint["advjury"] = {
            "format_version": FORMAT_VERSION,
            "module": type(self).__name__,
            "shape": self._built_for[0],
            "classes": self._built_for[1],
            "classifier": self._classifier_hash(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        about = self._about(checkpoint, self.trainer.ckpt_path)
        hashes = (about["classifier"], self._classifier_hash())
        require(
            None in hashes or hashes[0] == hashes[1],
            f"'{self.trainer.ckpt_path}' was trained against another classifier. Use the "
            "classifier that it was trained with, or train the module again.",
        )
        if self.trainer.state.fn != "fit":  # while fitting, a changed setting is a wish
            for key, saved in checkpoint.get("hyper_parameters", {}).items():
                require(
                    key in _TRAINING_ONLY or plain(saved) == plain(self.hparams.get(key)),
                    f"'{self.trainer.ckpt_path}' was fitted with {key}={saved}, but the settings "
                    f"say {self.hparams.get(key)}. Give the settings that it was fitted with.",
                )
        self.adopt(about)
        # Lightning would fail later, with a traceback, and would not say what to do.
        check_weights(
            self.state_dict(), migrated(checkpoint["state_dict"], self), self.trainer.ckpt_path
        )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **changes: Any
    ) -> Self:
        """Return the module that a checkpoint holds. Unlike Lightning, import nothing it names."""
        checkpoint = read_checkpoint(Path(checkpoint_path))
        about = cls._about(checkpoint, checkpoint_path)
        classifier = changes.pop("classifier", None)
        settings = stored_settings(cls, checkpoint) | changes
        module = build(cls, settings, str(checkpoint_path))
        module._lacks_attack = "attack" in checkpoint.get("hyper_parameters", {}).keys() - settings
        if classifier is not None:
            module.starting_from(classifier)
        module.trained_against = about["classifier"]
        module.adopt(about)
        check_weights(
            module.state_dict(), migrated(checkpoint["state_dict"], module), checkpoint_path
        )
        module.load_state_dict(checkpoint["state_dict"])
        return module.to(map_location or "cpu")

    @classmethod
    def for_run(cls, checkpoint_path: Path, classifier: Classifier | None) -> Self:
        """Return the module for a training section's `checkpoint`."""
        return cls.load_from_checkpoint(checkpoint_path, classifier=classifier)

    @classmethod
    def _about(cls, checkpoint: Any, path: object) -> dict[str, Any]:
        about = checkpoint.get("advjury") if isinstance(checkpoint, dict) else None
        about = without_version(about, path)
        require(
            about["module"] in [parent.__name__ for parent in cls.__mro__],
            f"'{path}' holds a {about['module']}, not a {cls.__name__}. Check the path.",
        )
        return about

    def _classifier_hash(self) -> str | None:
        known = self._given or isinstance(self._datamodule, AttackedDataModule)
        return self.classifier.fingerprint() if known else None
