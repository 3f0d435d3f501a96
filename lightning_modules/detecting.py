"""What the modules that train detectors share."""

import torch
from lightning.pytorch import Callback
from torch import Tensor

from advjury.callbacks import AgreeCallback
from advjury.detectors.aggregation import agree_log_odds
from advjury.lightning_modules.base import Module
from advjury.support.chunks import by_version
from advjury.support.records import AttackedBatch


class DetectingModule(Module):
    """Offers its detectors to an `AgreeCallback`, and predicts with them."""

    def detector_log_odds(self, images: Tensor) -> dict[str, Tensor]:
        """Each detector's log-odds [N] for images [N, C, H, W]."""
        raise NotImplementedError

    def configure_callbacks(self) -> list[Callback]:
        given = getattr(self.trainer, "callbacks", [])
        return [] if any(isinstance(own, AgreeCallback) for own in given) else [AgreeCallback()]

    def predict_step(self, batch: AttackedBatch, batch_idx: int) -> dict[str, Tensor]:
        """`fooled` and each detector's probability [N, 1 + A]: the clean image, then its variants."""
        scores = by_version(self.detector_log_odds, batch.images[:, None], batch.variants)
        if len(scores) > 1:
            scores["agree"] = agree_log_odds(torch.stack(list(scores.values()), -1))
        fooled = torch.cat([~batch.correct[:, None], batch.fooled], 1)
        return {"fooled": fooled} | {name: z.double().sigmoid() for name, z in scores.items()}
