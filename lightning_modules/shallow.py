"""Training AGREE's shallow detectors."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.attacks.losses import LOSSES
from advjury.detectors import Shallow
from advjury.detectors.shallow import shallow_network
from advjury.errors import require
from advjury.lightning_modules.base import Optimizer, Schedule
from advjury.lightning_modules.detecting import DetectingModule
from advjury.support.records import LogitBatch
from advjury.support.runtime import full_precision


class ShallowModule(DetectingModule):
    """Four detectors on logits, trained together; each sees only the attacks with its own loss.

    The naturals are the negatives, and the positives are the successful attacks on correctly
    classified images. The two classes weigh the same in each batch; the authors' code weights
    them A/N and N/A, which over-corrects. The defaults are the paper's (section 4.1).

    Args:
        width: Of the two hidden layers.
    """

    network: nn.ModuleDict

    def __init__(
        self,
        width: int = 256,
        optimizer: Optimizer = "sgd",
        lr: float = 0.01,
        momentum: float = 0.0,
        weight_decay: float = 5e-4,
        schedule: Schedule = "constant",
    ) -> None:
        super().__init__()
        require(width >= 1, f"width must be at least 1, not {width}.")
        self.save_hyperparameters(logger=False)
        self._arms: dict[tuple[str, str], list[int]] = {}

    def make_network(self, shape: Sequence[int], classes: int) -> nn.Module:
        width = self.hparams["width"]
        return nn.ModuleDict({loss: shallow_network(classes, width) for loss in LOSSES})

    def detectors(self) -> dict[str, Shallow]:
        """Frozen copies of the four, by name."""
        return {
            f"shallow-{loss}": Shallow(copy.deepcopy(net)) for loss, net in self.network.items()
        }

    def setup(self, stage: str) -> None:
        super().setup(stage)
        groups = self.attacked_data.train_suite.groups
        for loss in LOSSES:
            for group in groups:
                losses = [getattr(arm, "loss", None) for arm in group.arms.values()]
                self._arms[group.name, loss] = [i for i, own in enumerate(losses) if own == loss]
            require(
                stage != "fit" or any(self._arms[group.name, loss] for group in groups),
                f"No training attack has the loss '{loss}'. Give one `loss: [ace, kl, fr, gini]`.",
            )

    def training_step(self, batch: LogitBatch, batch_idx: int) -> Tensor:
        losses = self._losses(batch)
        self.log_dict(
            {f"train/{name}/loss": v for name, v in losses.items()}, batch_size=len(batch)
        )
        self.log("train/attack_success", batch.fooled.float().mean(), batch_size=len(batch))
        return self.log_loss(torch.stack(list(losses.values())).sum(), batch)

    def detector_log_odds(self, images: Tensor) -> dict[str, Tensor]:
        """Each detector's log-odds [N] for images [N, C, H, W]."""
        logits = self.classifier(images).float()
        with full_precision(images.device):
            return {f"shallow-{loss}": network(logits) for loss, network in self.network.items()}

    def _losses(self, batch: LogitBatch) -> dict[str, Tensor]:
        """Balanced binary cross-entropy. Masks keep every weight in the graph, which DDP needs."""
        losses = {}
        for loss, network in self.network.items():
            arms = self._arms[batch.group, loss]
            fooled, logits = (_picked(own, arms) for own in (batch.fooled, batch.variant_logits))
            counts = fooled & batch.correct[:, None]
            missed = F.softplus(-network(logits.float()).float())
            alarms = F.softplus(network(batch.logits.float()).float())
            positives = (missed * counts).sum() / counts.sum().clamp(min=1)
            losses[f"shallow-{loss}"] = (alarms.mean() + positives) / 2
        return losses


def _picked(values: Tensor, arms: Sequence[int]) -> Tensor:
    """`values[:, arms]`, which would send the list to a GPU and wait for it."""
    return torch.cat([values[:, :0], *(values[:, arm, None] for arm in arms)], 1)
