"""Making a witness: an adversarially trained copy of the classifier."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.datamodules.augmentation import augment
from advjury.detectors import Witness
from advjury.errors import require
from advjury.lightning_modules.base import Optimizer, Schedule
from advjury.lightning_modules.classifier import Classifying
from advjury.lightning_modules.fine_tuning_base import Tuning, freeze_unused
from advjury.lightning_modules.stored_settings import UNSAVED
from advjury.networks.trainable_copy import Replica
from advjury.support.limits import check_pixels
from advjury.support.torch_modes import input_gradients


class WitnessModule(Tuning, Classifying):
    """Tunes a copy of the classifier with N-FGSM (de Jorge et al., 2022).

    A step adds uniform noise of ±2ε, takes one signed step of ε without projecting, and learns from
    the result. That costs two passes. Images without labels take the classifier's.

    Args:
        eps: ε, in L∞. A larger one holds against larger attacks, and errs on more clean images.
        shift: Move training images by up to this many pixels.
        flip: Mirror half of the training images.
        classifier: A module, a checkpoint or `classifier:`'s settings; by default the datamodule's.
    """

    network: Replica
    may_be_named = True
    passes_per_step = 5

    def __init__(
        self,
        eps: float = 2 / 255,
        shift: int = 2,
        flip: bool = False,
        optimizer: Optimizer = "sgd",
        lr: float = 0.03,
        momentum: float = 0.9,
        weight_decay: float = 2e-4,
        schedule: Schedule = "triangle",
        classifier: Any = None,
    ) -> None:
        super().__init__(classifier)
        require(eps > 0, f"eps must be above 0, such as 2/255, not {eps}.")
        check_pixels("eps", eps)
        require(shift >= 0, f"shift must be 0 or more pixels, not {shift}.")
        self.save_hyperparameters(logger=False, ignore=UNSAVED)

    def make_network(self, shape: Sequence[int], classes: int) -> Replica:
        network = Replica(self.classifier, tuple(shape))
        weights = [w.requires_grad_() for w in network.parameters() if w.is_floating_point()]
        blank = network.normalize.mean.new_full((2, *shape), 0.5)
        with input_gradients(blank.device):
            logits = network(blank)
            require(
                logits.requires_grad,
                "The classifier has no weights to tune, so the witness (a second, adversarially "
                "trained classifier) cannot be made from it. Name a network as `witness.model` or "
                "`witness.architecture`.",
            )
            freeze_unused(weights, logits)
        return network.train()

    def detector(self) -> Witness:
        """Return a detector around a frozen copy of the network."""
        return Witness(self.network)

    def forward(self, x: Tensor) -> Tensor:
        """Return the witness's logits [N, classes] of images [N, C, H, W] in [0, 1]."""
        return self.network(x)

    def numbered(self, batch: Any, loader: int = 0) -> Any:
        if isinstance(batch, Tensor) or (isinstance(batch, list | tuple) and len(batch) == 1):
            x = batch if isinstance(batch, Tensor) else batch[0]
            with torch.no_grad():
                batch = x, self.classifier(x).argmax(1)
        return super().numbered(batch, loader)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch, eps = self.numbered(batch), self.hparams["eps"]
        x, y = augment(batch.images, self.hparams["shift"], self.hparams["flip"]), batch.labels
        x = (x + 2 * eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1).requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(self(x), y, reduction="sum"), x)
        x = (x.detach() + eps * slope.sign()).clamp(0, 1)
        return self.log_loss(F.cross_entropy(self(x), y), batch)
