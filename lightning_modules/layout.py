"""Training in channels-last memory, which tensor cores prefer, where that changes no result."""

import copy
import warnings
from functools import partial

import torch
from torch import Tensor, nn

from advjury.distributed import ranks
from advjury.networks.agreement import FallbackWarning, Response, disagreement
from advjury.support.randomness import seeded
from advjury.support.torch_modes import input_gradients


def prefer_channels_last(network: nn.Module, images: Tensor) -> None:
    """Lay the weights out channels-last, unless that changes a logit or a gradient.

    Copies of `network` are tried on `images` [N, C, H, W], on their device. Every rank must call this.
    """
    flaw = _flaw(network, images, training=False) or _flaw(network, images, training=True)
    if flaw := max(ranks.gather(flaw)):  # DDP needs the same layout on all ranks
        message = (
            "Training runs without channels-last memory format, because the network fails a check "
            f"in that format: {flaw}. This affects only speed."
        )
        warnings.warn(message, FallbackWarning, stacklevel=1)
    else:
        network.to(memory_format=torch.channels_last)


def _flaw(network: nn.Module, images: Tensor, training: bool) -> str:
    trial = copy.deepcopy(network).train(training).to(images.device, torch.float32)
    expected = _responses(trial, images, torch.contiguous_format)
    found = _responses(trial, images, torch.channels_last)
    # In a deep, untrained network, a batch's statistics magnify rounding as much as float16 would.
    compare = partial(disagreement, dtype=torch.float16 if training else torch.float32)
    return next(filter(None, map(compare, found, expected)), "")


def _responses(network: nn.Module, images: Tensor, layout: torch.memory_format) -> list[Response]:
    """Return a response with the gradient of the images, and one for each convolution's weights."""
    with input_gradients(images.device), seeded(0, images.device):
        network.to(memory_format=layout)
        kernels = [weight for weight in network.parameters() if weight.ndim == 4]
        leaves = [tensor.requires_grad_() for tensor in (images.clone(), *kernels)]
        logits = network(leaves[0])
        # Batch norm would cancel a mix that is the same for every image.
        mix = torch.arange(logits.numel(), device=images.device).mul(2.4).cos().view_as(logits)
        gradients = torch.autograd.grad(logits, leaves, mix, materialize_grads=True)
    return [Response(logits.detach(), gradient[None]) for gradient in gradients]
