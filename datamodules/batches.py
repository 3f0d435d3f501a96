"""Which images each rank gets at each step.

These are plain iterables, so that Lightning adds no sampler: its own repeats single images to even
out the ranks, and starts an epoch from the top after a resume.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from advjury.datamodules.stores import Images
from advjury.support import ranks
from advjury.support.randomness import derive_seed
from advjury.support.records import ImageBatch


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
        seed: Of the order, which is new in every epoch. None keeps the images' own order.
        position: The current epoch, and how many of its batches are done.
        device: Where arrays are kept if they fit, so that no step waits for a copy.
    """

    def __init__(
        self,
        images: Images,
        size: int,
        seed: int | None,
        position: Callable[[], tuple[int, int]],
        device: torch.device | None = None,
    ) -> None:
        self.images, self.size, self.seed, self.position = images, size, seed, position
        self._held = None if device is None else images.held_on(device)

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.size)

    def __iter__(self) -> Iterator[Step]:
        epoch, done = self.position()  # read at the first `next`, after a checkpoint is restored
        count, world = len(self.images), ranks.world_size()
        order = torch.arange(count)
        if self.seed is not None:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
            order = torch.randperm(count, generator=generator)
        source = self.images if self._held is None else self._held
        order = order.to(source.ids.device)
        for index in range(done % len(self), len(self)):
            start = index * self.size
            # Batch norm needs two images on each rank; a shorter batch borrows from the start.
            stop = max(min(start + self.size, count), start + 2 * world)
            places = torch.arange(start, stop, device=order.device) % count
            rows = order[places].tensor_split(world)[ranks.rank()]
            yield Step(**vars(source.batch(rows)), epoch=epoch, index=index)

    # The Trainer's own progress is the only state. Having these tells it that resuming is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EvaluationBatches:
    """Batches fixed by position and dealt whole to the ranks, in `rounds` passes over the images.

    A rank that would run out repeats the last batch, so all take equally many steps. `Rows` drops
    the repeats by id.
    """

    def __init__(self, images: Images, size: int, rounds: int = 1) -> None:
        self.images, self.size = images, size
        self.per_round = math.ceil(len(images) / size)
        self.total = self.per_round * rounds

    def __len__(self) -> int:
        return math.ceil(self.total / ranks.world_size())

    def __iter__(self) -> Iterator[Step]:
        for step in range(len(self)):
            number = min(step * ranks.world_size() + ranks.rank(), self.total - 1)
            index, place = divmod(number, self.per_round)
            batch = self.images.batch(slice(place * self.size, (place + 1) * self.size))
            yield Step(**vars(batch), epoch=None, index=index)
