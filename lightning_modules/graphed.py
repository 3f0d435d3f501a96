"""A network's training passes as CUDA graphs, since a small network outruns the host."""

import gc
from typing import Any

import torch
from torch import Tensor, nn

from advjury.support import capturing


class Graphed:
    """`network`, forward and backward, for the largest batch so far. A shorter one runs as it is.

    Its gradients are overwritten by the next pass, so they must not be accumulated.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network, self._size, self._captures = network, 0, 0
        self._replay: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) < self._size:
            return self.network(x)
        # An attack's graph, as at validation, frees the cuBLAS workspace that these were warmed up with.
        if len(x) > self._size or self._captures != capturing.captures:
            self._replay = None
            gc.collect()  # torch's graphed functions are in reference cycles
            self._record(x)
            self._size, self._captures = len(x), capturing.captures
        return self._replay(x)

    def _record(self, x: Tensor) -> None:
        buffers = [(buffer, buffer.clone()) for buffer in self.network.buffers()]
        dtype, mixed = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with capturing.uncollected(), torch.autocast("cuda", dtype, mixed, cache_enabled=False):
            # In a container of its own, whose `forward` is the one that gets replaced.
            container = nn.Sequential(self.network)
            self._replay = torch.cuda.make_graphed_callables(container, (x.clone(),))
        for buffer, before in buffers:  # the trial passes must not enter batch norm's statistics
            buffer.data.copy_(before)
