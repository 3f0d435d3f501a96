"""Running fitted detectors over a split, on any number of devices."""

from collections.abc import Mapping
from functools import partial

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from advjury.attacks.base import predict
from advjury.detectors import Detector, Observation
from advjury.detectors.jury import shared_features
from advjury.networks import Classifier
from advjury.support.chunks import Chunks
from advjury.support.records import AttackedBatch, ImageBatch
from advjury.support.runtime import full_precision


class EvaluationModule(LightningModule):
    """`test_step` returns per-image columns for a `RowCollector`.

    On attacked batches these are the columns of a `FeatureTable`, and on clean ones what the
    detectors' `prepare` needs.
    """

    def __init__(self, classifier: Classifier, detectors: Mapping[str, Detector]) -> None:
        super().__init__()
        # No submodule: the Trainer would move it back to the CPU, and so discard its CUDA graphs.
        self._classifier = (classifier,)
        self.names = list(detectors)
        self.members = nn.ModuleList(detectors.values())

    @property
    def classifier(self) -> Classifier:
        return self._classifier[0]

    def on_test_start(self) -> None:
        self.classifier.to(self.device)

    def test_step(self, batch: AttackedBatch | ImageBatch, batch_idx: int) -> dict[str, Tensor]:
        if isinstance(batch, AttackedBatch):
            return self._features(batch)
        with full_precision(self.device):
            rows = torch.arange(len(batch), device=self.device)
            return Chunks(len(batch)).named(partial(self._reference, batch), rows)

    def _features(self, batch: AttackedBatch) -> dict[str, Tensor]:
        detectors: dict = dict(zip(self.names, self.members, strict=True))
        noisy = batch.noisy[:, :1]  # one copy for each image keeps the classes in proportion
        versions = batch.images[:, None], batch.variants, noisy
        features = shared_features(detectors, self.classifier, *versions)
        harmless = batch.fooled[:, :0]
        if noisy.shape[1]:
            predicted = predict(self.classifier, noisy[:, 0]).argmax(1)
            harmless = (predicted == batch.logits.argmax(1))[:, None]
        masks = {"correct": batch.correct, "fooled": batch.fooled, "stalled": batch.stalled}
        return masks | {"harmless": harmless} | {f"values/{n}": v for n, v in features.items()}

    def _reference(self, batch: ImageBatch, rows: Tensor) -> dict[str, Tensor]:
        x, labels = batch.images[rows], batch.labels[rows]
        columns = {"labels": labels}
        for name, detector in zip(self.names, self.members, strict=True):
            assert isinstance(detector, Detector)
            seen = Observation(self.classifier, x, detector.hidden_layers(self.classifier, x))
            columns |= {f"{name}/{k}": v for k, v in detector.reference(seen, labels).items()}
        return columns
