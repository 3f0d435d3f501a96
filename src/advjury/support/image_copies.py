"""This module finds copies of images among the numbers that are about to be passed on."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

_SAME = 0.999  # the correlation from which a row is a copy, whatever its scale
_ROWS_AT_ONCE = 1024


def image_rows(values: Tensor, size: int) -> Tensor:
    """Return `values` as rows [N, size], or no rows if its last sides do not make up that size."""
    fits = any(values.shape[start:].numel() == size for start in range(values.ndim))
    return values.reshape(-1, size) if fits else values.new_empty(0, size)


def holds_copies(tensors: Iterable[Tensor], images: Tensor) -> bool:
    """Return whether some tensor holds one of `images` [N, ...], also scaled or standardised."""
    pixels = images.detach().flatten(1).cpu().float()
    spread = pixels.std(0, correction=0)
    standardised = (pixels - pixels.mean(0)) / spread.where(spread > 0, 1)
    known = torch.cat([pixels, standardised])
    if images.ndim == 4:  # also with the channels last
        known = torch.cat([known, known.unflatten(1, images.shape[1:]).movedim(1, 3).flatten(1)])
    known = _directions(known)
    rows = (image_rows(tensor, pixels.shape[1]) for tensor in tensors)
    parts = (part for each in rows for part in each.split(_ROWS_AT_ONCE))
    return any((_directions(part.cpu().float()) @ known.T > _SAME).any() for part in parts)


def _directions(rows: Tensor) -> Tensor:
    # A flat row has no direction, and must not get one from rounding.
    return F.normalize(rows - rows.mean(1, keepdim=True), eps=1e-3)
