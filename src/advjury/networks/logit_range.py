"""This module says which part of a model's logits counts, where they lie far outside the usual range.

A model may rule classes out with a huge negative logit, add a large offset, or have a huge scale.
Logits of the usual size pass through all these functions as they are.
"""

import torch
from torch import Tensor

USUAL_RANGE = 16
"""The logits that count are at most so many times as large as the first two, or as their spread."""
LARGEST_LOGIT = 1000
"""A network that reads logits cannot learn from larger ones."""

_RULED_OUT_RATIO = 50
_EXTREME = 1e6
_LOWEST = -(2.0**60)  # its square is finite in float32, and its means are exact


def finite_logits(logits: Tensor) -> Tensor:
    """Return `logits` in float32 or better, with a huge negative number in place of −∞."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return wide.masked_fill(wide == -torch.inf, _LOWEST)


def ruled_out(logits: Tensor) -> Tensor:
    """Return which classes [..., K] lie so far below the first two that no image brings them back."""
    return logits < -_RULED_OUT_RATIO * _leading_size(logits)


def magnitude(logits: Tensor) -> Tensor:
    """Return the size [..., 1] of the largest logit that counts, among `logits` [..., K]."""
    sizes = logits.abs().nan_to_num(0, 0, 0).masked_fill(ruled_out(logits), 0)
    return sizes.amax(-1, keepdim=True).minimum(USUAL_RANGE * _leading_size(logits))


def contrasts(logits: Tensor, like: Tensor | None = None) -> Tensor:
    """Return `logits` [..., K] without the large offset of those `like` them, and 0 if ruled out."""
    like = (logits if like is None else like).detach()
    out, top = ruled_out(like), like.amax(-1, keepdim=True)
    spread = (top - like).masked_fill(out, 0).amax(-1, keepdim=True)
    offset = torch.where(top.abs() > USUAL_RANGE * spread.clamp(min=1), top, 0)
    return (logits - offset).masked_fill(out, 0)


def logit_unit(logits: Tensor) -> Tensor:
    """Return the `magnitude` [N] of `logits` [N, K] where it is extreme, and elsewhere 1."""
    size = magnitude(logits.detach())[:, 0]
    return torch.where((size > _EXTREME) | ((size > 0) & (size < 1 / _EXTREME)), size, 1)


def are_usual(logits: Tensor) -> bool:
    """Return whether `logits` [N, K] have no mask, no large offset and no extreme scale."""
    unchanged = contrasts(logits).equal(logits) and (logit_unit(logits) == 1).all()
    return bool(unchanged and logits.abs().max() < LARGEST_LOGIT)


def _leading_size(logits: Tensor) -> Tensor:
    leading = logits.detach().topk(min(2, logits.shape[-1])).values
    return leading.abs().nan_to_num(0, 0, 0).amax(-1, keepdim=True).clamp(min=1)
