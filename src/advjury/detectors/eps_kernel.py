"""The deep kernel of EPS (Liu et al., 2020) is trained for the power of a two-sample test."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.detectors.numerics import squared_distances
from advjury.detectors.state import Fitted
from advjury.support.randomness import Draws
from advjury.support.torch_modes import input_gradients

_BATCH = 128
_RATE = 2e-3


class DeepKernel(Fitted):
    """The kernel is κ(u, v) = [(1 − e)·exp(−‖φu − φv‖² / s₀) + e]·exp(−‖u − v‖² / s).

    φ is two convolutions of stride 2, a spatial mean and a linear map. The paper flattens the map
    instead, which takes ten times the examples that are at hand here.
    """

    first: Tensor
    second: Tensor
    linear: Tensor
    scales: Tensor
    """The scales are log s₀, log s and the log-odds of e."""

    def __init__(self) -> None:
        super().__init__()
        self.declare("first", "second", "linear", "scales")

    def embed(self, u: Tensor) -> Tensor:
        """Return the embedding φu [N, 32] of maps `u` [N, C, H, W]."""
        for weight in (self.first, self.second):
            u = F.leaky_relu(F.conv2d(u, weight, stride=2, padding=1), 0.2)
        return u.mean((2, 3)) @ self.linear

    def forward(self, u: Tensor, embedded_u: Tensor, v: Tensor, embedded_v: Tensor) -> Tensor:
        """Return log κ [N, M], in the precision of `u`, from maps and their embeddings."""
        log_s0, log_s, floor = self.scales.to(u.dtype)
        near = -squared_distances(embedded_u.to(u.dtype), embedded_v.to(u.dtype)) / log_s0.exp()
        mixed = torch.logaddexp(F.logsigmoid(-floor) + near, F.logsigmoid(floor))
        return mixed - squared_distances(u.flatten(1), v.flatten(1).to(u.dtype)) / log_s.exp()

    def fit(self, natural: Tensor, attacked: Tensor, steps: int, draws: Draws) -> None:
        """Maximise MMD² / √variance between paired maps [N, C, H, W], by Adam."""
        shapes = {
            "first": (16, natural.shape[1], 3, 3),
            "second": (32, 16, 3, 3),
            "linear": (32, 32),
        }
        with input_gradients(natural.device), natural.device:
            for name, shape in shapes.items():
                start = draws.fork(name).normal(*shape)[0] * math.sqrt(2 / math.prod(shape[1:]))
                setattr(self, name, start)
            self.first /= natural.std().clamp(min=1e-12)
            # The paper's bandwidths belong to its network; these start from the typical distance.
            spreads = [2 * z.var(0).sum() + 1e-12 for z in (self.embed(natural), natural)]
            self.scales = torch.stack([spreads[0], 10 * spreads[1], natural.new_tensor(0.01)]).log()
            weights = [weight.requires_grad_() for weight in self.buffers()]
            # A step must be small beside the first weights, which carry the maps' scale.
            rates = [_RATE * float(self.first.detach().std()) * 4, _RATE, _RATE, 10 * _RATE]
            groups = [{"params": [w], "lr": rate} for w, rate in zip(weights, rates, strict=True)]
            optimizer = torch.optim.Adam(groups, maximize=True)
            for step in range(steps):
                rows = draws.fork("batch", step).uniform(len(natural))[0].argsort()[:_BATCH]
                self._power(torch.cat([natural[rows], attacked[rows]])).backward()
                optimizer.step()
                optimizer.zero_grad()
            for weight in weights:
                weight.requires_grad_(False)

    def _power(self, both: Tensor) -> Tensor:
        count, embedded = len(both) // 2, self.embed(both)
        k = self(both, embedded, both, embedded).exp()
        h = k[:count, :count] + k[count:, count:] - k[:count, count:] - k[count:, :count]
        means = (h.sum(1) - h.diagonal()) / (count - 1)
        return means.mean() / (4 * means.var(correction=0) + 1e-8).sqrt()
