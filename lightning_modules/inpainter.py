"""Training DSS's inpainter."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from advjury.callbacks.dashboards import log_images
from advjury.errors import require
from advjury.lightning_modules.base import Module, Optimizer, Schedule
from advjury.networks import Classifier, Inpainter
from advjury.support.batches import ImageBatch
from advjury.support.limits import check_pixels
from advjury.support.randomness import Draws
from advjury.support.storage import read_checkpoint
from advjury.support.torch_modes import per_row


class InpainterModule(Module):
    """Partial convolutions that fill scattered holes.

    The loss is the mean absolute error on the known elements plus `hole_weight` times that on the
    holes. Liu et al.'s VGG terms are left out, and each region is averaged over its own size.

    Args:
        width: Channels of the U-Net's first level.
        levels: The U-Net's number of resolutions.
        min_holes: The smallest share of an image's elements that is masked.
        max_holes: The largest share of an image's elements that is masked.
        hole_weight: The weight of the error on the holes.
        noise: Training inputs get uniform noise of up to this size, and the targets stay clean.
            The generated image is then also denoised, which DSS's distances pick up.
    """

    any_classes = True

    def __init__(
        self,
        width: int = 16,
        levels: int = 3,
        min_holes: float = 0.01,
        max_holes: float = 0.16,
        hole_weight: float = 1.0,
        noise: float = 0.0,
        optimizer: Optimizer = "adam",
        lr: float = 3e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        schedule: Schedule = "cosine",
    ) -> None:
        super().__init__()
        require(
            0 < min_holes <= max_holes < 1,
            "The shares of masked pixels must satisfy 0 < min_holes <= max_holes < 1.",
        )
        require(min(width, levels) >= 1, "The inpainter's width and levels must be at least 1.")
        require(noise >= 0, f"noise must be 0 or more, such as 8/255, not {noise}.")
        check_pixels("noise", noise)
        self.save_hyperparameters(logger=False)

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        return Inpainter(shape[0], self.hparams["width"], self.hparams["levels"])

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return the generated images [N, C, H, W], where `mask` is false in the holes."""
        return self.network(x, mask)

    @classmethod
    def for_run(cls, checkpoint_path: Path, classifier: Classifier | None) -> Self:
        """A checkpoint of `DSSModule` lends its inpainter."""
        checkpoint = read_checkpoint(checkpoint_path)
        about = checkpoint.get("advjury", {}) if isinstance(checkpoint, dict) else {}
        if "inpainter" not in about:
            return super().for_run(checkpoint_path, classifier)
        module = cls(*about["inpainter"][1:]).build(about["shape"], about["classes"])
        state, prefix = checkpoint["state_dict"], "network.inpainter."
        module.network.load_state_dict({k: state[prefix + k] for k in module.network.state_dict()})
        return module

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = self.numbered(batch)
        x = batch.images
        mask = self._mask(x, self.current_epoch)
        radius = self.hparams["noise"] * per_row(torch.rand(len(x), device=x.device), x)
        noisy = (x + radius * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
        errors = self._errors(x, mask, self.network(noisy, mask))
        return self.log_loss(errors["loss"].mean(), batch)

    def measure(self, batch: ImageBatch) -> dict[str, Tensor]:
        mask = self._mask(batch.images)
        return self._errors(batch.images, mask, self.network(batch.images, mask))

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        super().validation_step(batch, batch_idx, dataloader_idx)
        if batch_idx == 0 and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            x = batch[0][:8]
            mask = self._mask(x)
            restored = torch.where(mask, x, self.network(x, mask).float())
            rows = torch.stack([x, torch.where(mask, x, 0.5), restored])
            log_images(self.loggers, "restorations", rows, self.global_step)

    def _mask(self, x: Tensor, epoch: int | None = None) -> Tensor:
        """Return a mask [N, C, H, W] that is false in the holes. Their share differs by image."""
        draws = Draws.for_images(x, "holes", self.seed, epoch)
        low, high = self.hparams["min_holes"], self.hparams["max_holes"]
        share = per_row(low + (high - low) * draws.fork("share").uniform(), x)
        noise = draws.uniform(*x.shape[1:])
        # DSS's holes often take several channels of a pixel, so half of the images lose whole ones.
        whole = per_row(draws.fork("whole").uniform() < 0.5, x)
        return torch.where(whole, noise[:, :1], noise) >= share

    def _errors(self, x: Tensor, mask: Tensor, generated: Tensor) -> dict[str, Tensor]:
        error = (generated.float() - x).abs().flatten(1)
        known, holes = (
            (error * region).sum(1) / region.sum(1).clamp(min=1)
            for region in (mask.flatten(1), ~mask.flatten(1))
        )
        return {"loss": known + self.hparams["hole_weight"] * holes, "hole_error": holes}
