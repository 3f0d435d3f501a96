"""Images that are attacked as they arrive on the device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from advjury.attacks import Suite, load_suite
from advjury.datamodules.batches import EvaluationBatches, Step, TrainingBatches
from advjury.datamodules.cache import AttackCache, precision_key
from advjury.datamodules.classifiers import SavedClassifier
from advjury.datamodules.images import ImageDataModule
from advjury.errors import require
from advjury.networks import Classifier
from advjury.support.records import LogitBatch
from advjury.support.settings import build


def classifier_inputs(classifier: Classifier, shape: Sequence[int]) -> dict[str, str]:
    """What a stage's key takes from a classifier that is attacked where it now is."""
    return {"classifier": classifier.fingerprint()} | precision_key(classifier, shape)


class AttackedDataModule(ImageDataModule):
    """Yields `AttackedBatch`es, made on each rank's own device.

    Evaluation takes every image through every group of the suite. Training gives its batches to
    the groups in turn, with new random draws in each epoch.

    Args:
        classifier: The classifier under attack: a `SavedClassifier`'s settings, or a module.
        attacks: A suite: its name, its file or its settings.
        train_attacks: Another suite for training.
        noise: Add noisy copies, as DSS's protocol does. By default, if the suite follows it.
        remember_logits: Attack each training batch once, and from then on yield its logits alone
            (a `LogitBatch`), in a fixed order.
        cache_dir: Keep the attacked evaluation images in this folder, and reuse them. Of several
            folders, the later ones are only read.
    """

    def __init__(
        self,
        classifier: Any,
        attacks: Any,
        train_attacks: Any = None,
        noise: bool | None = None,
        remember_logits: bool = False,
        cache_dir: str | list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.suite: Suite = load_suite(attacks, "attacks")
        self.train_suite = self.suite
        if train_attacks is not None:
            self.train_suite = load_suite(train_attacks, "train_attacks")
        self.noise = self.suite.protocol == "dss" if noise is None else noise
        self.remember_logits = remember_logits
        if not isinstance(classifier, nn.Module | SavedClassifier):
            classifier = build(SavedClassifier, classifier, "classifier")
        if isinstance(classifier, SavedClassifier):
            classifier = classifier.load(self.images)
        self.classifier = Classifier.of(classifier)
        folders = [cache_dir] if isinstance(cache_dir, str) else cache_dir or []
        self._cache = AttackCache(list(map(Path, folders)), self.classifier) if cache_dir else None
        self._remembered: dict[int, LogitBatch] = {}
        for use in ("val", "test"):
            split, count, offset = self._selections[use]
            self._selections[use] = (split, count or self.suite.images, offset)

    def inputs(self, *uses: str) -> dict[str, Any]:
        return super().inputs(*uses) | classifier_inputs(self.classifier, self.images.shape)

    def setup(self, stage: str) -> None:
        self._remembered.clear()
        if self.trainer is not None:
            require(
                self.trainer.precision not in ("16-true", "bf16-true", "64-true"),
                f"Attacks need float32 images, which precision={self.trainer.precision} converts. "
                "Use bf16-mixed or 32-true.",
            )
            self.classifier.to(self.trainer.strategy.root_device)

    def train_dataloader(self) -> TrainingBatches:
        batches = super().train_dataloader()
        if self.remember_logits:
            batches.seed = None
        return batches

    def _evaluation(self, use: str) -> EvaluationBatches:
        return EvaluationBatches(self.selection(use), self.eval_batch_size, len(self.suite.groups))

    def on_after_batch_transfer(self, batch: Step, dataloader_idx: int) -> LogitBatch:
        if batch.epoch is not None:
            return self._training_batch(batch)
        group = self.suite.groups[batch.index].seeded(self.seed)
        if self._cache is not None:
            return self._cache.attack(group, batch, self.noise)
        return group.attack(self.classifier, batch, self.noise)

    def _training_batch(self, batch: Step) -> LogitBatch:
        groups = self.train_suite.groups
        group = groups[batch.index % len(groups)]
        if not self.remember_logits:
            return group.seeded(self.seed, batch.epoch).attack(self.classifier, batch, self.noise)
        if batch.index not in self._remembered:
            attacked = group.seeded(self.seed).attack(self.classifier, batch)
            self._remembered[batch.index] = attacked.without_images()
        return self._remembered[batch.index]
