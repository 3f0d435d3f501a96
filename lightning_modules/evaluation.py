"""Running fitted detectors over a split, on any number of devices."""

from collections.abc import Mapping

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from advjury.detectors import Detector, Observation
from advjury.detectors.jury import shared_features
from advjury.networks import Classifier
from advjury.records import AttackedBatch, ImageBatch
from advjury.runtime import full_precision


class EvaluationModule(LightningModule):
    """`test_step` returns per-image columns for a `RowCollector`.

    On attacked batches these are the columns of a `FeatureTable`, and on clean ones what the
    detectors' `prepare` needs.
    """

    def __init__(self, classifier: Classifier, detectors: Mapping[str, Detector]) -> None:
        super().__init__()
        self.classifier = classifier
        self.names = list(detectors)
        self.members = nn.ModuleList(detectors.values())

    def test_step(self, batch: AttackedBatch | ImageBatch, batch_idx: int) -> dict[str, Tensor]:
        with full_precision(self.device):
            if isinstance(batch, AttackedBatch):
                return self._features(batch)
            return self._reference(batch)

    def _features(self, batch: AttackedBatch) -> dict[str, Tensor]:
        detectors: dict = dict(zip(self.names, self.members, strict=True))
        noisy = batch.noisy[:, :1]  # one copy for each image keeps the classes in proportion
        versions = [
            shared_features(detectors, self.classifier, x.contiguous())
            for x in (batch.images, *batch.variants.unbind(1), *noisy.unbind(1))
        ]
        harmless = batch.fooled[:, :0]
        if noisy.shape[1]:
            harmless = (self.classifier(noisy[:, 0]).argmax(1) == batch.logits.argmax(1))[:, None]
        masks = {"correct": batch.correct, "fooled": batch.fooled, "stalled": batch.stalled}
        values = {f"values/{n}": torch.stack([v[n] for v in versions], 1) for n in self.names}
        return masks | {"harmless": harmless} | values

    def _reference(self, batch: ImageBatch) -> dict[str, Tensor]:
        columns = {"labels": batch.labels}
        for name, detector in zip(self.names, self.members, strict=True):
            assert isinstance(detector, Detector)
            layers = detector.hidden_layers(self.classifier, batch.images)
            seen = Observation(self.classifier, batch.images, layers)
            columns |= {f"{name}/{k}": v for k, v in detector.reference(seen, batch.labels).items()}
        return columns
