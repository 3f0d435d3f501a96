"""Reading batches ahead of their use, in DataLoader workers."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from advjury.data.stores import Images
from advjury.distributed.signals import ignore_signals
from advjury.errors import InputError, require
from advjury.support.batches import ImageBatch
from advjury.support.randomness import seeded
from advjury.support.torch_modes import check_images

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Reader:
    """How a selection's batches are read.

    Args:
        workers: How many processes read what is not in memory, or what is transformed.
        pin: Into pinned memory, from which a GPU copies without waiting.
        transform: Applied to each image [C, H, W] in [0, 1].
    """

    workers: int = 0
    pin: bool = False
    transform: Transform | None = None

    def batches(self, images: Images, jobs: Sequence[tuple[Tensor, int]]) -> Iterator[ImageBatch]:
        """Yield a batch for each job, which holds its rows and the seed of its transforms."""
        slow = self.transform is not None or not images.store.in_memory
        workers = min(self.workers, len(jobs) - 1) * slow * images.store.forks
        # The classifier that labels unlabelled images stays in this process.
        reading: Any = _Reading(replace(images, predictions=None), jobs, self.transform)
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
            for (rows, _), read in zip(jobs, found, strict=False):
                if isinstance(read, InputError):
                    raise read
                chosen, (x, labels) = images[rows], read
                if labels is None:
                    labels = chosen.labels_of(None if self.transform else x)
                yield ImageBatch(chosen.ids, labels, x)
        finally:
            if stop is not None:
                stop()


@dataclass(frozen=True)
class _Reading:
    images: Images
    jobs: Sequence[tuple[Tensor, int]]
    transform: Transform | None

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor | None] | InputError:
        """An error is returned, since a DataLoader would bury it in its worker's traceback."""
        rows, seed = self.jobs[number]
        try:
            chosen = self.images[rows]
            x = chosen.floats if self.transform is None else self._transformed(chosen.floats, seed)
            return x, None if chosen.store.known_labels is None else chosen.labels
        except InputError as error:
            return error

    def _transformed(self, x: Tensor, seed: int) -> Tensor:
        assert self.transform is not None
        with seeded(seed, x.device):
            changed = [self.transform(image) for image in x]
        require(
            all(isinstance(image, Tensor) and image.shape == x.shape[1:] for image in changed),
            f"transform must return a tensor {list(x.shape[1:])}, like the one it gets. "
            "Set the size under `data`.",
        )
        check_images(x := torch.stack(changed))
        return x


def _ignore_signals(worker: int) -> None:
    ignore_signals()  # the run saves first, and needs its workers until then
