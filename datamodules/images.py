"""Clean images, for the classifier and the inpainter."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from advjury.datamodules.batches import EvaluationBatches, TrainingBatches
from advjury.datamodules.splits import Data
from advjury.datamodules.stores import Images
from advjury.errors import require
from advjury.support.settings import build


class ImageDataModule(LightningDataModule):
    """Yields `ImageBatch`es. Validation uses the calibration split.

    Args:
        images: The data set and its splits.
        batch_size: Of a training step, over all devices together.
        eval_batch_size: Of an evaluation step, on each device.
        train_split: The split to train on.
        test_split: The split to test and predict on.
        train_images: Train on only this many.
        val_images: Validate on only this many.
        test_images: Test and predict on only this many.
        test_offset: Where in their split those start.
        seed: Of initial weights, order, augmentation and attacks.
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
    ) -> None:
        super().__init__()
        sizes = (batch_size, eval_batch_size, train_images, val_images, test_images)
        valid = all(size is None or size > 0 for size in sizes)
        require(valid, "Batch sizes and numbers of images must be at least 1.")
        self.images = build(Data, images, "images") if isinstance(images, Mapping) else images
        self.batch_size, self.eval_batch_size, self.seed = batch_size, eval_batch_size, seed
        self._selections = {
            "train": (train_split, train_images, 0),
            "val": ("calibration", val_images, 0),
            "test": (test_split, test_images, test_offset),
        }

    def selection(self, use: str) -> Images:
        """The images for `train`, `val` or `test`."""
        split, count, offset = self._selections[use]
        images = self.images[split]
        if count is None or count >= len(images):
            return images
        return images[(offset + torch.arange(count)) % len(images)]

    def inputs(self, *uses: str) -> dict[str, Any]:
        """Hashes of all that the batches for these uses are made from."""
        return {f"{use} images": self.selection(use).fingerprint() for use in uses}

    def train_dataloader(self) -> TrainingBatches:
        device = None if self.trainer is None else self.trainer.strategy.root_device
        images = self.selection("train")
        return TrainingBatches(images, self.batch_size, self.seed, self._position, device)

    def val_dataloader(self) -> EvaluationBatches:
        return self._evaluation("val")

    def test_dataloader(self) -> EvaluationBatches:
        return self._evaluation("test")

    def predict_dataloader(self) -> EvaluationBatches:
        return self._evaluation("test")

    def _evaluation(self, use: str) -> EvaluationBatches:
        return EvaluationBatches(self.selection(use), self.eval_batch_size)

    def _position(self) -> tuple[int, int]:
        if self.trainer is None:
            return 0, 0
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        return self.trainer.current_epoch, progress.current.completed
