"""The data of a user's own datamodule are identified by reading them once, with seeded draws."""

import copy
from collections.abc import Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from advjury.datamodules.transforms import generators_of, seeded_with
from advjury.support.code_hash import identify
from advjury.support.storage import fingerprint

_CPU = torch.device("cpu")
_TRIED = 16  # items that have to come out alike twice
_STREAMED = 1000  # items of a stream, which may have no end
_CHUNK = 64


def identify_data(datamodule: LightningDataModule) -> str | None:
    """Return a hash of all training and validation items, whatever their order.

    It is None if they cannot be read without a Trainer, or if seeds do not make them repeatable.
    """
    with suppress(Exception):  # the fit will meet any real fault, and name it
        if _read(datamodule, _TRIED) == _read(datamodule, _TRIED):
            return fingerprint(_read(datamodule, None))
    return None


def _read(datamodule: LightningDataModule, most: int | None) -> list[list[str]]:
    """Return each loader's sorted hashes. A copy is set up, so that training gets an unused one."""
    datamodule = copy.deepcopy(datamodule)
    with seeded_with(generators_of(datamodule), 0, _CPU):
        datamodule.prepare_data()
    with seeded_with(generators_of(datamodule), 0, _CPU):
        datamodule.setup("fit")
        given = [datamodule.train_dataloader()]
        given += (
            [datamodule.val_dataloader()] if is_overridden("val_dataloader", datamodule) else []
        )
    combined = (
        each if isinstance(each, CombinedLoader) else CombinedLoader(each) for each in given
    )
    return [sorted(_hashes(loader, most)) for each in combined for loader in each.flattened]


def _hashes(loader: Any, most: int | None) -> list[str]:
    source = loader.dataset if isinstance(loader, DataLoader) else loader
    if source is loader or isinstance(source, IterableDataset):
        count = most or (len(source) if isinstance(source, Sized) else _STREAMED)
        with seeded_with(generators_of(source), 0, _CPU):
            return list(map(identify, islice(source, count)))
    chunks = DataLoader(
        Subset(_Hashes(source), range(len(source))[:most]),  # type: ignore[arg-type]
        _CHUNK,
        num_workers=0 if most else loader.num_workers,
        collate_fn=list,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=None if most else loader.multiprocessing_context,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    return [digest for chunk in chunks for digest in chunk]


class _Hashes(Dataset[str]):
    """This data set holds a hash for each item of another, whose random transforms it seeds."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.generators = dataset, generators_of(dataset)

    def __getitem__(self, place: int) -> str:
        with seeded_with(self.generators, place, _CPU):
            return identify(self.dataset[place])
