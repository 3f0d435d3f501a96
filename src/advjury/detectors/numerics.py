"""These small tensor routines serve several detectors."""

import torch
from torch import Tensor


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the squared distances [N, M] of rows [N, D] and [M, D]. Near copies need float64."""
    norms = a.square().sum(1, keepdim=True) + b.square().sum(1)
    return torch.addmm(norms, a, b.T, alpha=-2).clamp(min=0)


def finite_log(values: Tensor, floor: float = 1e-12) -> Tensor:
    """Return log(values + floor) of values that are at least zero, as a float32 feature."""
    return (values + floor).log().float()


def evenly_spaced(rows: Tensor, most: int) -> Tensor:
    """Return up to `most` of `rows` from their whole range, since they may be sorted by class."""
    count = min(len(rows), most)
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]
