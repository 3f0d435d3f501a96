"""This is the one check that a faster form of a network computes what the network itself does.

A folded copy, another memory layout, a lower precision, compiled code and a CUDA graph are all used
only after `disagreement` has compared their logits and gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from advjury.errors import first_line
from advjury.networks.logit_range import contrasts
from advjury.support.chunks import out_of_memory

Network = Callable[[Tensor], Tensor]


class FallbackWarning(UserWarning):
    """A faster way did not work for this model, so a slower one is used."""


class Response(NamedTuple):
    """A response holds the logits [N, classes] of some images, and a gradient [N, ...] of them."""

    logits: Tensor
    gradient: Tensor


class _Tolerance(NamedTuple):
    outputs: float
    """This bounds the largest error, as a share of the largest output."""
    gradient: float
    """This bounds a row's median error, as a share of its length. Rounding flips ReLUs."""


_EXACT = _Tolerance(1e-4, 0.02)
_ROUNDED = {torch.float16: _Tolerance(1e-2, 0.45), torch.bfloat16: _Tolerance(5e-2, 0.45)}


@torch.enable_grad()
def respond(network: Network, images: Tensor, scale: float = 1.0) -> Response:
    """Return the logits of `images` [N, C, H, W], and the input gradient of a fixed mix of them.

    On its way back the gradient is `scale` times as large, as it is in a search in float16.
    """
    images = images.clone().requires_grad_()
    logits = network(images.clone())  # a model may work on its input in place
    if not logits.requires_grad:
        return Response(logits, torch.zeros_like(images))
    mix = torch.arange(logits.shape[1], device=logits.device, dtype=torch.float32).mul(2.4).cos()
    weights = (scale * mix / mix.norm()).to(logits.dtype) * logits.detach().isfinite()
    (gradient,) = torch.autograd.grad(logits, images, weights, materialize_grads=True)
    return Response(logits.detach(), gradient / scale)


def disagreement(found: Response, expected: Response, dtype: torch.dtype = torch.float32) -> str:
    """Say how two responses differ by more than the rounding of `dtype`, or return "" if they agree.

    TF32 keeps as many bits as float16, and is checked as that.
    """
    pairs = zip(found, expected, strict=True)
    if any(new.isfinite().sum() < old.isfinite().sum() for new, old in pairs):
        return "it overflows"
    if not same_logits(found.logits, expected.logits, dtype):
        return "its logits differ"
    gradient, reference = _finite(found.gradient).flatten(1), _finite(expected.gradient).flatten(1)
    errors = ((gradient - reference).norm(dim=1) / reference.norm(dim=1))[reference.any(1)]
    if len(errors) and errors.median() > _ROUNDED.get(dtype, _EXACT).gradient:
        return "its gradients differ"
    return ""


def flaw_of(
    network: Network,
    images: Tensor,
    expected: Response,
    dtype: torch.dtype = torch.float32,
    scale: float = 1.0,
) -> str:
    """Run `network` on `images`, and return its error or its `disagreement` with `expected`."""
    try:
        return disagreement(respond(network, images, scale), expected, dtype)
    except Exception as error:  # users' models and compilers raise errors of many kinds
        if out_of_memory(error):
            raise
        return first_line(error)


def same_outputs(found: Tensor, expected: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Return whether two outputs of a network or layer are equal up to the rounding of `dtype`."""
    if found.shape != expected.shape or not found.is_floating_point() or not found.numel():
        return False
    if not torch.equal(found.isfinite(), expected.isfinite()):
        return False
    found, expected = found.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    allowed = _ROUNDED.get(dtype, _EXACT).outputs * expected.abs().max()
    return bool((found - expected).abs().max() <= allowed)


def same_logits(found: Tensor, expected: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Return `same_outputs` for logits [N, classes], where no offset or mask widens the tolerance."""
    alike = found.shape == expected.shape
    return alike and same_outputs(contrasts(found, expected), contrasts(expected), dtype)


def _finite(values: Tensor) -> Tensor:
    return values.double().nan_to_num(0, 0, 0)
