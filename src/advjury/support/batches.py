"""These batches flow from datamodules to modules and callbacks."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass
class _Batch:
    ids: Tensor
    """Each source image's id [N], an int64, is its place in its data set."""
    labels: Tensor
    """The labels [N] are int64 class indices."""

    def __len__(self) -> int:
        return len(self.ids)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Return the same batch on `device`."""
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=non_blocking)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return dataclasses.replace(self, **moved)


class _Pair:
    """As in a plain batch, `x, y = batch` gives the clean images and their labels."""

    images: Tensor
    labels: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.labels))

    def __getitem__(self, place: int) -> Tensor:
        return (self.images, self.labels)[place]


@dataclass
class ImageBatch(_Batch, _Pair):
    """This batch holds clean images."""

    images: Tensor
    """The images [N, C, H, W] lie in [0, 1]."""


@dataclass
class LogitBatch(_Batch):
    """This batch holds what the classifier made of N images under the A attacks of one group."""

    group: str
    arms: tuple[str, ...]
    """These are the attacks' names."""
    logits: Tensor
    """These logits [N, classes] are of the clean images."""
    variant_logits: Tensor
    """These logits [N, A, classes] are of the attacked images."""
    fooled: Tensor
    """This mask [N, A] is true where the prediction is wrong, and is the target if there is one."""
    stalled: Tensor
    """This mask [N, A] is true where a zero or non-finite gradient makes failure prove nothing."""

    @property
    def correct(self) -> Tensor:
        """Return the mask [N] of the clean images that are classified correctly."""
        return self.logits.argmax(1) == self.labels

    def largest(self, count: int | None) -> Self:
        """Keep the `count` largest logits, in order. A label is then 0 if it was the prediction."""
        if count is None or count >= self.logits.shape[1]:
            return self
        logits, variants = self.logits.topk(count).values, self.variant_logits.topk(count).values
        labels = (~self.correct).long()
        return dataclasses.replace(self, labels=labels, logits=logits, variant_logits=variants)


@dataclass
class AttackedBatch(LogitBatch, _Pair):
    """This batch holds N images with their variants under the A attacks of one group."""

    images: Tensor
    """These are the clean images [N, C, H, W]."""
    variants: Tensor
    """These are the attacked images [N, A, C, H, W]. Failed attacks stay, masked by `fooled`."""
    noisy: Tensor
    """These copies [N, M, C, H, W] have random noise of each attack's size. M is A or 0."""

    def without_images(self) -> LogitBatch:
        """Return the batch without its images, small enough to keep across epochs."""
        fields = dataclasses.fields(LogitBatch)
        return LogitBatch(**{field.name: getattr(self, field.name) for field in fields})
