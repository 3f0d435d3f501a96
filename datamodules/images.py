"""Clean images, for the classifier and the inpainter."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import suggested_max_num_workers

from advjury.data.copies import usage
from advjury.data.load_data import Data, Splits, load_data
from advjury.data.load_model import LoadedModel
from advjury.data.stores import Images
from advjury.datamodules import old_flaws
from advjury.datamodules.batches import EvaluationBatches, TrainingBatches
from advjury.datamodules.prefetch import Reader
from advjury.datamodules.transforms import SeededTransform
from advjury.errors import DataWarning, require
from advjury.support.code_hash import identify
from advjury.support.imports import import_object
from advjury.support.settings import build

_MOST_WORKERS = 8


def as_transform(given: Any) -> Any:
    """Return a function of one image, from itself, its class, or the import path of either."""
    found = import_object(given) if isinstance(given, str) else given
    found = found() if isinstance(found, type) else found
    require(found is None or callable(found), f"transform must be callable, not {given!r:.60}.")
    return found


class ImageDataModule(LightningDataModule):
    """Yields `ImageBatch`es. Validation uses the calibration split.

    Args:
        images: The data set and its splits.
        batch_size: The images in a training step, over all devices together.
        eval_batch_size: The images in an evaluation step, on each device.
        train_split: The split to train on.
        test_split: The split to test and predict on.
        train_images: Train on only this many.
        val_images: Validate on only this many.
        test_images: Test and predict on only this many.
        test_offset: Skip this many images of the split that is tested.
        seed: The seed of initial weights, order, augmentation and attacks.
        num_workers: How many processes read images, in place of the number that `images` gives.
        transform: For training: a function of one image [C, H, W] in [0, 1], or its import path.
    """

    def __init__(
        self,
        images: Data = Data(),  # noqa: B008 (frozen)
        batch_size: int = 128,
        eval_batch_size: int = 128,
        train_split: str = "train",
        test_split: str = "test",
        train_images: int | None = None,
        val_images: int | None = None,
        test_images: int | None = None,
        test_offset: int = 0,
        seed: int = 0,
        num_workers: int | None = None,
        transform: Any = None,
        _splits: Splits | None = None,  # a run's, which it has loaded already
    ) -> None:
        super().__init__()
        sizes = (batch_size, eval_batch_size, train_images, val_images, test_images)
        valid = all(size is None or size > 0 for size in sizes)
        require(valid, "Batch sizes and numbers of images must be at least 1.")
        self.images = build(Data, images, "images") if isinstance(images, Mapping) else images
        self.batch_size, self.eval_batch_size, self.seed = batch_size, eval_batch_size, seed
        self.num_workers = self.images.num_workers if num_workers is None else num_workers
        require((self.num_workers or 0) >= 0, "num_workers must be 0 or more.")
        self.transform = as_transform(transform)
        self._splits, self._fixed = _splits, _splits is not None
        self._model: LoadedModel | None = None
        self.done: Collection[int] = ()
        """Ids that evaluation has finished, in a run that was interrupted."""
        self._selections = {
            "train": (train_split, train_images, 0),
            "val": ("calibration", val_images, 0),
            "test": (test_split, test_images, test_offset),
        }

    @property
    def splits(self) -> Splits:
        self._splits = self._splits or self._load(None)
        return self._splits

    def follow(self, model: LoadedModel | None) -> None:
        """Take the images' default size, their classes and any missing labels from `model`."""
        if model not in (None, self._model) and not self._fixed:
            self._model, self._splits = model, self._load(model)

    def _load(self, model: LoadedModel | None) -> Splits:
        selections = self._selections.values()
        used = usage((split, count and count + offset) for split, count, offset in selections)
        splits = load_data(self.images, self.images.sources, model, used=used)
        for note in splits.copies_note:
            warnings.warn(note, DataWarning, stacklevel=1)
        return splits

    def selection(self, use: str) -> Images:
        """Return the images for `train`, `val` or `test`."""
        split, count, offset = self._selections[use]
        images = self.splits[split]
        if count is None or count >= len(images):
            return images
        return images[(offset + torch.arange(count)) % len(images)]

    def inputs(self, *uses: str) -> dict[str, Any]:
        """Return hashes of all that the batches for these uses are made from."""
        inputs = {f"{use} images": self.selection(use).fingerprint() for use in uses}
        changed = self.transform is not None and "train" in uses
        return inputs | {"transform": identify(self.transform)} if changed else inputs

    def old_flaw(self, use: str) -> str:
        """Return why work on these batches can be wrong if it is from before format 3, or else ""."""
        transform = self.transform if use == "train" else None
        return old_flaws.in_images(self.selection(use)) or old_flaws.in_transform(transform)

    def train_dataloader(self) -> TrainingBatches:
        device = None if self.trainer is None else self.trainer.strategy.root_device
        images, reader = self.selection("train"), self._reader(self.transform, training=True)
        return TrainingBatches(images, self.batch_size, self.seed, self._position, reader, device)

    def val_dataloader(self) -> EvaluationBatches:
        return self._evaluation("val")

    def test_dataloader(self) -> EvaluationBatches:
        return self._evaluation("test")

    def predict_dataloader(self) -> EvaluationBatches:
        return self._evaluation("predict")

    def _evaluation(self, use: str) -> EvaluationBatches:
        images = self.selection("val" if use == "val" else "test")
        return EvaluationBatches(images, self.eval_batch_size, self._reader(), self.done)

    def _reader(self, transform: Any = None, training: bool = False) -> Reader:
        trainer, workers = self.trainer, self.num_workers
        if workers is None:
            workers = min(
                _MOST_WORKERS, suggested_max_num_workers(trainer.num_devices if trainer else 1)
            )
        pin = bool(trainer and trainer.strategy.root_device.type == "cuda")
        return Reader(
            workers, pin, None if transform is None else SeededTransform(transform), training
        )

    def _position(self) -> tuple[int, int]:
        if self.trainer is None:
            return 0, 0
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        return self.trainer.current_epoch, progress.current.completed


def has_splits(datamodule: Any) -> TypeGuard[ImageDataModule]:
    """Return whether `datamodule` is one of ours, and wraps none of a user's."""
    return isinstance(datamodule, ImageDataModule) and getattr(datamodule, "inner", None) is None
