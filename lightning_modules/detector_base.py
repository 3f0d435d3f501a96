"""What the modules that train detectors share."""

from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from advjury.callbacks import AgreeCallback
from advjury.datamodules.attacked import Attacker
from advjury.detectors.aggregation import agree_log_odds
from advjury.errors import InputError
from advjury.lightning_modules.base import Module
from advjury.support.batches import ImageBatch, LogitBatch
from advjury.support.chunks import by_version


class DetectingModule(Module):
    """Offers its detectors to an `AgreeCallback`, and predicts with them.

    Its batches come attacked from an `AttackedDataModule`, or it attacks them with its `attacks`.
    """

    def __init__(self, classifier: Any = None, attacks: Any = None) -> None:
        super().__init__(classifier)
        self._attacker = None if attacks is None else Attacker(attacks)

    @property
    def attacker(self) -> Attacker:
        """Return the datamodule's attacker, or else the module's."""
        attacker = getattr(self._datamodule, "attacker", self._attacker)
        if attacker is None:
            raise InputError(
                f"{type(self).__name__} needs attacked images. Give the module `classifier` and "
                "`attacks`, or use an AttackedDataModule."
            )
        return attacker

    def detector_log_odds(self, images: Tensor) -> dict[str, Tensor]:
        """Return each detector's log-odds [N] for images [N, C, H, W]."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.detector_log_odds(images)

    def configure_callbacks(self) -> list[Callback]:
        given = getattr(self.trainer, "callbacks", [])
        return [] if any(isinstance(each, AgreeCallback) for each in given) else [AgreeCallback()]

    def training_batch(self, batch: Any, batch_idx: int) -> Any:
        """Return `batch`, attacked unless it is already."""
        if not isinstance(batch := self.numbered(batch), ImageBatch):
            return batch
        place = self.seed, self.current_epoch, batch_idx
        return self.attacker.training(self.classifier, batch, *place)

    def attacked(self, batch: Any) -> list[Any]:
        """Return an evaluation `batch` under each group that it has not met."""
        if isinstance(batch, LogitBatch):
            return [batch]
        groups = (group.seeded(self.seed) for group in self.attacker.suite.groups)
        return [self.attacker.evaluation(self.classifier, batch, group) for group in groups]

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """The callback does the work."""

    def predictions(self, batch: Any) -> dict[str, Tensor]:
        """Return `fooled` and each detector's probability [N, 1 + A], with the clean image first."""
        groups = self.attacked(batch)
        variants = (group.variants for group in groups)
        scores = by_version(self.detector_log_odds, batch.images[:, None], *variants)
        if len(scores) > 1:
            scores["agree"] = agree_log_odds(torch.stack(list(scores.values()), -1))
        fooled = torch.cat([~groups[0].correct[:, None], *(group.fooled for group in groups)], 1)
        return {"fooled": fooled} | {name: z.double().sigmoid() for name, z in scores.items()}
