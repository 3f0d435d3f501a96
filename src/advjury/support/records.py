"""The batches that flow from datamodules to modules and callbacks."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass
class _Batch:
    ids: Tensor
    """[N] int64: each source image's place in its data set."""
    labels: Tensor
    """[N] int64."""

    def __len__(self) -> int:
        return len(self.ids)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """The same batch on `device`."""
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
    """Clean images."""

    images: Tensor
    """[N, C, H, W] in [0, 1]."""


@dataclass
class LogitBatch(_Batch):
    """What the classifier made of N images under the A attacks of one group."""

    group: str
    arms: tuple[str, ...]
    """The attacks' names."""
    logits: Tensor
    """[N, classes], on the clean images."""
    variant_logits: Tensor
    """[N, A, classes]."""
    fooled: Tensor
    """[N, A] bool: the prediction is wrong, and is any target. Failed attacks stay, masked by this."""
    stalled: Tensor
    """[N, A] bool: the attack met a zero or non-finite gradient, so failure proves nothing."""

    @property
    def correct(self) -> Tensor:
        """[N] bool: the clean image is classified correctly."""
        return self.logits.argmax(1) == self.labels

    def largest(self, count: int | None) -> Self:
        """With at most `count` logits each, in order. A label is then 0 if it was the prediction."""
        if count is None or count >= self.logits.shape[1]:
            return self
        logits, variants = (own.topk(count).values for own in (self.logits, self.variant_logits))
        labels = (~self.correct).long()
        return dataclasses.replace(self, labels=labels, logits=logits, variant_logits=variants)


@dataclass
class AttackedBatch(LogitBatch, _Pair):
    """N images with their variants under the A attacks of one group."""

    images: Tensor
    """[N, C, H, W]."""
    variants: Tensor
    """[N, A, C, H, W]."""
    noisy: Tensor
    """[N, M, C, H, W]: copies with random noise of each attack's size. M is A or 0."""

    def without_images(self) -> LogitBatch:
        """The small part, to keep across epochs."""
        return LogitBatch(**{f.name: getattr(self, f.name) for f in dataclasses.fields(LogitBatch)})
