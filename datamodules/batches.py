"""Which images each rank gets at each step.

These are plain iterables, so that Lightning adds no sampler: its own repeats single images to even
out the ranks, and starts an epoch from the top after a resume.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from advjury.data.stores import Images
from advjury.datamodules.prefetch import Reader
from advjury.distributed import ranks
from advjury.support.batches import ImageBatch
from advjury.support.randomness import derive_seed


@dataclass
class Step(ImageBatch):
    """A batch that knows its place."""

    epoch: int | None
    """None outside training."""
    index: int
    """In training, the batch's place in its epoch. In evaluation, the round."""


class TrainingBatches:
    """Shuffled batches, each divided among the ranks: `size` is the same on any number of devices.

    Args:
        seed: Decides the order, which is new in every epoch. None keeps the images' own order.
        position: The current epoch, and how many of its batches are done.
        device: Where arrays are kept if they fit, so that no step waits for a copy.
    """

    def __init__(
        self,
        images: Images,
        size: int,
        seed: int | None,
        position: Callable[[], tuple[int, int]],
        reader: Reader,
        device: torch.device | None = None,
    ) -> None:
        self.images, self.size, self.seed, self.position = images, size, seed, position
        self.reader = reader
        self._held = None if device is None or reader.transform else images.held_on(device)

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.size)

    def __iter__(self) -> Iterator[Step]:
        epoch, done = self.position()  # read at the first `next`, after a checkpoint is restored
        count, world = len(self.images), ranks.world_size()
        order = torch.arange(count)
        if self.seed is not None:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
            order = torch.randperm(count, generator=generator)
        order, jobs = order if self._held is None else order.to(self._held.ids.device), []
        for index in range(done % len(self), len(self)):
            start = index * self.size
            # Batch norm needs two images on each rank; a shorter batch borrows from the start.
            stop = max(min(start + self.size, count), start + 2 * world)
            places = torch.arange(start, stop, device=order.device) % count
            rows = order[places].tensor_split(world)[ranks.rank()]
            jobs.append((rows, derive_seed(self.seed, epoch, index, ranks.rank())))
        batches = self.reader.batches(self.images, jobs)
        if self._held is not None:
            batches = (self._held.batch(rows) for rows, _ in jobs)
        for index, batch in enumerate(batches, done % len(self)):
            yield Step(**vars(batch), epoch=epoch, index=index)

    # The Trainer's own progress is the only state. Having these tells it that resuming is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EvaluationBatches:
    """Batches fixed by position and dealt whole to the ranks, in `rounds` passes over the images.

    A rank that would run out repeats the last batch, so all take equally many steps. `Rows` drops
    the repeats by id. With `repeats` set to False, it ends one step early instead.
    """

    def __init__(
        self, images: Images, size: int, reader: Reader, done: Collection[int] = ()
    ) -> None:
        """Batches whose ids are all `done` are left out."""
        self.images, self.reader, self.rounds, self.repeats = images, reader, 1, True
        every, finished = torch.arange(len(images)).split(size), set(done)
        self.rows = [rows for rows in every if not finished.issuperset(images.ids[rows].tolist())]

    def __len__(self) -> int:
        return math.ceil(len(self.rows) * self.rounds / ranks.world_size())

    @property
    def spare(self) -> bool:
        """Return whether the batches run out before this rank's last step."""
        return (len(self) - 1) * ranks.world_size() + ranks.rank() >= len(self.rows) * self.rounds

    def __iter__(self) -> Iterator[Step]:
        last, world = len(self.rows) * self.rounds - 1, ranks.world_size()
        steps = len(self) - (self.spare and not self.repeats)
        numbers = (min(step * world + ranks.rank(), last) for step in range(steps))
        turns = [divmod(number, len(self.rows)) for number in numbers]
        batches = self.reader.batches(self.images, [(self.rows[place], 0) for _, place in turns])
        for (index, _), batch in zip(turns, batches, strict=True):
            yield Step(**vars(batch), epoch=None, index=index)
