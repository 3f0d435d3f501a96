"""Running fitted detectors over a split, on any number of devices."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from advjury.detectors.jury import Columns, Jury
from advjury.evaluation.protocols import feature_columns
from advjury.networks import Classifier
from advjury.support.batches import AttackedBatch, ImageBatch
from advjury.support.chunks import Chunks
from advjury.tables import FeatureTable


class EvaluationModule(LightningModule):
    """A jury for the Trainer. At validation an `AgreeCallback` judges it.

    `test_step` returns per-image columns for a `RowCollector`. On attacked batches these are the
    columns of a `FeatureTable`, and on clean ones what the jury's `prepare` needs.

    Args:
        earlier: This jury's table of the same test images, whose clean features are used again.
    """

    def __init__(
        self, classifier: Classifier, jury: Jury, earlier: FeatureTable | None = None
    ) -> None:
        super().__init__()
        # No submodule: the Trainer would move it back to the CPU, and so discard its CUDA graphs.
        self._classifier = (classifier,)
        self.jury, self.earlier = jury, earlier

    @property
    def classifier(self) -> Classifier:
        return self._classifier[0].to(self.device)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """The callback does the work."""

    def test_step(self, batch: AttackedBatch | ImageBatch, batch_idx: int) -> Columns:
        if isinstance(batch, AttackedBatch):
            return feature_columns(self.jury, self.classifier, batch, self.earlier)

        def read(rows: Tensor) -> Columns:
            return self.jury.reference(self.classifier, batch.images[rows], batch.labels[rows])

        rows = torch.arange(len(batch), device=self.device)
        return Chunks(len(batch)).named(read, rows) | {"labels": batch.labels}
