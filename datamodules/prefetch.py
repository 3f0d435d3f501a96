"""Reading batches ahead of their use, in DataLoader workers."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from advjury.data.stores import Images
from advjury.datamodules.transforms import SeededTransform
from advjury.distributed.signals import ignore_signals
from advjury.errors import InputError
from advjury.support.batches import ImageBatch


@dataclass(frozen=True)
class Reader:
    """How a selection's batches are read.

    By default there is one worker less than each rank has cores, from 1 to 8. A transform with
    state other than a random generator runs without workers, so that no epoch repeats that state.

    Args:
        workers: How many processes read what is not in memory, or what is transformed.
        pin: Into pinned memory, from which a GPU copies without waiting.
        transform: Applied to each image [C, H, W] in [0, 1].
        redraws: Whether a Dataset's own random transforms draw anew for each batch, as in training.
    """

    workers: int = 0
    pin: bool = False
    transform: SeededTransform | None = None
    redraws: bool = False

    def batches(self, images: Images, jobs: Sequence[tuple[Tensor, int]]) -> Iterator[ImageBatch]:
        """Yield a batch for each job, which holds its rows and the seed of its transforms."""
        slow = self.transform is not None or not images.store.in_memory
        workers = min(self.workers, len(jobs) - 1) * slow * images.store.forks
        if self.transform and jobs and not self.transform.follows_seeds(images):
            workers = 0  # each epoch's workers would start from the same state
        # The classifier that labels unlabelled images stays in this process.
        reading: Any = _Reading(replace(images, predictions=None), jobs, self)
        found: Any = map(reading.__getitem__, range(len(jobs)))
        stop = None
        if workers > 0:
            loader = DataLoader(
                reading,
                batch_size=None,
                num_workers=workers,
                pin_memory=self.pin,
                worker_init_fn=_ignore_signals,
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                generator=torch.Generator(),  # or it would draw from the global one
            )
            found = iter(loader)
            # At exit Python would send them the SIGTERM that they ignore, and wait.
            stop = Finalize(None, found.__del__, exitpriority=0)
        try:
            for (rows, seed), read in zip(jobs, found, strict=False):
                if isinstance(read, InputError):
                    raise read
                chosen, (x, labels) = images[rows], read
                if labels is None:
                    changed = self.transform or self.source(chosen, seed).store is not chosen.store
                    labels = chosen.labels_of(None if changed else x)
                yield ImageBatch(chosen.ids, labels, x)
        finally:
            if stop is not None:
                stop()

    def source(self, images: Images, seed: int) -> Images:
        """Return `images` as the job with this seed reads them."""
        return replace(images, store=images.store.redrawn(seed)) if self.redraws else images


@dataclass(frozen=True)
class _Reading:
    images: Images
    jobs: Sequence[tuple[Tensor, int]]
    reader: Reader

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor | None] | InputError:
        """An error is returned, since a DataLoader would bury it in its worker's traceback."""
        rows, seed = self.jobs[number]
        try:
            chosen, transform = self.reader.source(self.images[rows], seed), self.reader.transform
            x = chosen.floats if transform is None else transform(chosen.floats, seed)
            return x, None if chosen.store.known_labels is None else chosen.labels
        except InputError as error:
            return error


def _ignore_signals(worker: int) -> None:
    ignore_signals()  # the run saves first, and needs its workers until then
