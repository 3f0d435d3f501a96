"""This module gives ids to the images of a user's own loader."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from advjury.errors import InputError
from advjury.support.batches import ImageBatch
from advjury.support.torch_modes import check_images


def unpacked(batch: Any) -> tuple[Tensor, Tensor]:
    """Return the images and labels of a batch `(images, labels, ...)`."""
    if isinstance(batch, ImageBatch) or (isinstance(batch, list | tuple) and len(batch) >= 2):
        return batch[0], batch[1]
    raise InputError(f"Batches must be (images, labels), not {type(batch).__name__}.")


class Numbering:
    """This numbers each pass over a loader from 0, so that what a sampler repeats counts once."""

    def __init__(self) -> None:
        self._pass: Any = None
        self._seen = 0

    def __call__(self, trainer: Any, batch: Any, loader: int = 0) -> ImageBatch:
        """Return `batch` with ids. It comes from the running `trainer`'s loader number `loader`."""
        if hasattr(batch, "ids"):
            return batch
        x, y = unpacked(batch)
        step = None if trainer.training else trainer.global_step
        now = id(trainer), trainer.state.stage, trainer.current_epoch, step, loader
        if now != self._pass:
            self._pass, self._seen = now, 0
            check_images(x)
        ids = (self._seen + torch.arange(len(x), device=x.device)) * trainer.world_size
        ids += trainer.global_rank
        sampler = getattr(_loaders(trainer)[loader], "sampler", None)
        if isinstance(sampler, DistributedSampler):
            ids %= len(sampler.dataset)  # type: ignore[arg-type]
        self._seen += len(x)
        return ImageBatch(ids, y, x)


def _loaders(trainer: Any) -> list[Any]:
    if trainer.training:
        loaders = trainer.train_dataloader
    elif trainer.testing or trainer.predicting:
        loaders = trainer.test_dataloaders if trainer.testing else trainer.predict_dataloaders
    else:
        loaders = trainer.val_dataloaders
    loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]
