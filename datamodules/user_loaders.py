"""What has to be known of a user's own loader before the first step.

A module reads one batch for the images' shape. A new classifier also reads all labels, unless
`classes` is given or the data set lists them.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from advjury.distributed import ranks
from advjury.errors import InputError, require
from advjury.support.image_ids import unpacked
from advjury.support.randomness import seeded

_LOOPS = {
    "fit": "fit_loop",
    "validate": "validate_loop",
    "test": "test_loop",
    "predict": "predict_loop",
}


def first_loader(trainer: Any, stage: str) -> Any:
    """Return the loader that `trainer` is about to go through."""
    loader = getattr(trainer, _LOOPS[stage])._data_source.dataloader()
    loader = list(loader.values()) if isinstance(loader, Mapping) else loader
    return loader[0] if isinstance(loader, list | tuple) else loader


def first_images(loader: Any) -> Tensor:
    """Return a few images [N, C, H, W] of the loader's first batch."""
    with seeded(0, torch.device("cpu")):
        batches = iter(loader)
        require(batches is not loader, "The loader can be read only once. Pass a DataLoader.")
        for batch in batches:
            alone = isinstance(batch, list | tuple) and len(batch) == 1
            x = batch if isinstance(batch, Tensor) else (batch if alone else unpacked(batch))[0]
            valid = isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point()
            require(
                valid, "Images must be a float tensor [N, C, H, W] in [0, 1]. Check the loader."
            )
            return x[:4]
    raise InputError("The loader is empty. Check its data set.")


def count_classes(loader: Any) -> int:
    """Count the data set's `classes` or, without them, go once over the labels."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None) is None:
        with suppress(AttributeError, TypeError):
            return len(dataset.classes)  # type: ignore[union-attr]
    with seeded(0, torch.device("cpu")):
        largest = max(int(unpacked(batch)[1].max()) for batch in loader)
    return max(2, 1 + ranks.largest(largest)[0])
