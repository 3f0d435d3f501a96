"""A network's training passes as CUDA graphs, since a small network outruns the host."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def graphed(network: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """`network`, forward and backward, for inputs shaped like `x` under the present autocast.

    Its gradients are overwritten by the next pass, so they must not be accumulated.
    """
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    mixed = {
        "dtype": torch.get_autocast_dtype("cuda"),
        "enabled": torch.is_autocast_enabled("cuda"),
    }
    with torch.autocast("cuda", **mixed, cache_enabled=False):  # type: ignore[arg-type]
        # In a container of its own, whose `forward` is the one that gets replaced.
        replay = torch.cuda.make_graphed_callables(nn.Sequential(network), (x.clone(),))
    for buffer, before in buffers:  # the trial passes must not enter batch norm's statistics
        buffer.data.copy_(before)
    return replay  # type: ignore[return-value]
