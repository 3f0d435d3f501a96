"""Training the small score network of EPS."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from advjury.detectors import EPS
from advjury.errors import require
from advjury.lightning_modules.base import Module, Optimizer, Schedule
from advjury.networks.denoiser import TIME_LABELS, Denoiser, diffuse
from advjury.networks.diffusion_model import PublishedDiffusion
from advjury.support.batches import ImageBatch
from advjury.support.randomness import Draws


class EPSModule(Module):
    """Denoising score matching: the mean squared error of the predicted noise.

    The paper uses a full diffusion model. EPS asks only about the faintest noise, so this network
    is small and learns that range alone. To use a full one, give `architecture` in a run's section
    `score_network`, as `PublishedDiffusion` describes.

    Args:
        width: Channels of the hidden layers.
        depth: How many hidden layers.
        steps: Times are drawn from [0.001, steps / 1000]. It should cover the detector's `steps`.
    """

    any_classes = True
    published = PublishedDiffusion

    def __init__(
        self,
        width: int = 32,
        depth: int = 2,
        steps: int = 20,
        optimizer: Optimizer = "adam",
        lr: float = 5e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        schedule: Schedule = "cosine",
    ) -> None:
        super().__init__()
        require(min(width, depth) >= 1, "The denoiser's width and depth must be at least 1.")
        require(1 <= steps <= 1000, f"steps must lie between 1 and 1000, not {steps}.")
        self.save_hyperparameters(logger=False)

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        return Denoiser(shape[0], self.hparams["width"], self.hparams["depth"])

    def detector(self) -> EPS:
        """Return an unfitted detector around a frozen copy of the network."""
        return EPS(copy.deepcopy(self.network), self.hparams["steps"])

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = self.numbered(batch)
        return self.log_loss(self._errors(batch.images, self.current_epoch).mean(), batch)

    def measure(self, batch: ImageBatch) -> dict[str, Tensor]:
        return {"loss": self._errors(batch.images)}

    def _errors(self, x: Tensor, epoch: int | None = None) -> Tensor:
        draws = Draws.for_images(x, "diffusion", self.seed, epoch)
        t = (1 + (self.hparams["steps"] - 1) * draws.fork("time").uniform()) / 1000
        noise = draws.normal(*x.shape[1:])
        predicted = self.network(diffuse(x, t, noise), TIME_LABELS * t)
        return (predicted.float() - noise).square().mean((1, 2, 3))
