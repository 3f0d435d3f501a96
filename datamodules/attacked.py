"""Images that are attacked as they arrive on the device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import nn

from advjury.attacks import Group, Suite, load_suite
from advjury.data.checks import check_last_classes
from advjury.data.load_data import Splits
from advjury.data.load_model import load_model, model_config
from advjury.data.sources import Sources
from advjury.data.surrogates import with_surrogates
from advjury.datamodules import old_flaws, user_loaders
from advjury.datamodules.batches import EvaluationBatches
from advjury.datamodules.cache import AttackCache, arm_behaviours, behaviours
from advjury.datamodules.images import ImageDataModule
from advjury.errors import require
from advjury.networks import Classifier
from advjury.support.batches import AttackedBatch, ImageBatch, LogitBatch
from advjury.support.code_hash import identify
from advjury.support.image_ids import Numbering


def classifier_inputs(classifier: Classifier, shape: Sequence[int]) -> dict[str, Any]:
    """Return what a stage's key takes from a classifier that is attacked where it now is."""
    inputs = {"classifier": classifier.fingerprint(), "precisions": classifier.precisions(shape)}
    return inputs | behaviours(classifier, shape)


class Attacker:
    """Attacks batches with a suite. `AttackedDataModule` explains the arguments."""

    def __init__(
        self,
        attacks: Any,
        train_attacks: Any = None,
        noise: bool | None = None,
        remember_logits: bool = False,
        cache_dir: str | Sequence[str] | None = None,
    ) -> None:
        self.suite = self.train_suite = load_suite(attacks, "attacks")
        if train_attacks is not None:
            self.train_suite = load_suite(train_attacks, "train_attacks")
        self.noise = self.suite.protocol == "dss" if noise is None else noise
        self.remembered: dict[int, LogitBatch] | None = {} if remember_logits else None
        self.largest: int | None = None
        """Remember only so many of each image's logits, if it has more."""
        self._folders = [
            Path(f) for f in ([cache_dir] if isinstance(cache_dir, str) else cache_dir or ())
        ]
        self.cache_limit = math.inf
        """The most bytes that the cache's first folder may hold."""
        self._cache: AttackCache | None = None

    @property
    def cache_overflowed(self) -> bool:
        """Return whether the cache had no room for some of this rank's attacked images."""
        return self._cache is not None and self._cache.overflowed

    def cache(self, classifier: Classifier) -> AttackCache | None:
        """Return the cache of attacked images, if there is a folder for one."""
        if self._folders and self._cache is None:
            self._cache = AttackCache(self._folders, classifier, self.cache_limit)
        return self._cache

    def learn_patterns(self, classifier: Classifier, splits: Splits, seed: int) -> None:
        """Give the universal attacks their patterns. Training and evaluation get different ones."""

        def fitted(group: Group, use: str) -> Group:
            if not group.unfitted:
                return group
            batch = splits.for_patterns.batch(slice(group.examples))
            batch = batch.to(classifier.normalize.mean.device)
            return group.with_patterns(group.seeded(seed, use).learn_patterns(classifier, batch))

        self.suite, self.train_suite = (
            replace(suite, groups=tuple(fitted(group, use) for group in suite.groups))
            for suite, use in ((self.suite, "test"), (self.train_suite, "fit"))
        )

    def evaluation(self, classifier: Classifier, batch: ImageBatch, group: Group) -> AttackedBatch:
        """Return `batch` under a group that is seeded already."""
        if cache := self.cache(classifier):
            return cache.attack(group, batch, self.noise)
        return group.attack(classifier, batch, self.noise)

    def training(
        self, classifier: Classifier, batch: ImageBatch, seed: int, epoch: int, index: int
    ) -> LogitBatch:
        """Return an epoch's batch number `index`, under the group whose turn it is."""
        group = self.train_suite.groups[index % len(self.train_suite.groups)]
        if self.remembered is None:
            return group.seeded(seed, epoch).attack(classifier, batch, self.noise)
        if index not in self.remembered:
            attacked = group.seeded(seed).attack(classifier, batch)
            self.remembered[index] = attacked.without_images().largest(self.largest)
        return self.remembered[index]


class AttackedDataModule(ImageDataModule):
    """Yields `AttackedBatch`es, made on each rank's own device.

    Evaluation takes every image through every group of the suite. Training gives its batches to
    the groups in turn, with new random draws in each epoch.

    Args:
        classifier: The classifier under attack: a module, a checkpoint or `classifier:`'s settings.
        attacks: A suite: its name, its file or its settings.
        train_attacks: Another suite for training.
        noise: Add noisy copies, as DSS's protocol does. By default, if the suite follows it.
        remember_logits: Attack each training batch once, and from then on yield its logits alone
            (a `LogitBatch`), in a fixed order.
        cache_dir: Keep the attacked evaluation images in this folder, and reuse them. Of several
            folders, the later ones are only read.
        datamodule: Your own, with one loader of `(images, labels)` for each use, in place of
            `images` and the sizes. In evaluation each group is then a dataloader.
    """

    def __init__(
        self,
        classifier: Any,
        attacks: Any,
        train_attacks: Any = None,
        noise: bool | None = None,
        remember_logits: bool = False,
        cache_dir: str | list[str] | None = None,
        datamodule: LightningDataModule | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        attacker = Attacker(attacks, train_attacks, noise, remember_logits, cache_dir)
        for use in ("val", "test"):
            split, count, offset = self._selections[use]
            self._selections[use] = (split, count or attacker.suite.images, offset)
        self.inner, self._numbered = datamodule, Numbering()
        self._config = None if isinstance(classifier, nn.Module) else model_config(classifier)
        if self._config is None:
            self.classifier = Classifier.of(classifier)
        elif datamodule is None:  # a user's is not set up yet, so its images' shape is unknown
            self.follow(model := load_model(self._config, self.images.sources))
            self.classifier = model.classifier
            if self._config.min_accuracy != 0:
                check_last_classes(self.classifier, self.splits)
        if datamodule is None:
            attacker.suite = with_surrogates(attacker.suite, self.splits)
            training = train_attacks and with_surrogates(attacker.train_suite, self.splits)
            attacker.train_suite = training or attacker.suite
        self.attacker = attacker

    @property
    def suite(self) -> Suite:
        """Return the suite that evaluation runs."""
        return self.attacker.suite

    def inputs(self, *uses: str) -> dict[str, Any]:
        if self.inner is not None:  # which is not set up yet
            return {"datamodule's code": identify(type(self.inner))}
        inputs = super().inputs(*uses) | classifier_inputs(self.classifier, self.splits.shape)
        for group in self.suite.groups:
            found = arm_behaviours(group, self.classifier, self.splits.shape)
            inputs |= {f"attack {group.name}/{name}": numbers for name, numbers in found.items()}
        return inputs

    def old_flaw(self, use: str) -> str:
        suite = self.attacker.train_suite if use == "train" else self.suite
        arms = (arm for group in suite.groups for arm in group.arms.values())
        x = self.selection(use)[: old_flaws.SAMPLED].floats
        return super().old_flaw(use) or old_flaws.in_attacks(arms, self.classifier, x)

    def prepare_data(self) -> None:
        if self.inner is not None:
            self.inner.trainer = self.trainer
            self.inner.prepare_data()

    def setup(self, stage: str) -> None:
        if self.attacker.remembered:
            self.attacker.remembered.clear()
        if self.inner is not None:
            self.inner.trainer, self._numbered = self.trainer, Numbering()
            self.inner.setup(stage)
            use = {"fit": "train", "validate": "val", "test": "test"}.get(stage, "predict")
            if self._config is not None:
                sources = Sources.of(user_loaders.first_images(self._inner_loader(use)))
                self.classifier, self._config = load_model(self._config, sources).classifier, None
        if self.trainer is not None:
            require(
                self.trainer.precision not in ("16-true", "bf16-true", "64-true"),
                "Attacks need float32 images, but the Trainer's "
                f"precision={self.trainer.precision} converts them to another type. Use bf16-mixed "
                "or 32-true.",
            )
            self.classifier.to(self.trainer.strategy.root_device)
        if self.inner is None:
            self.attacker.learn_patterns(self.classifier, self.splits, self.seed)

    def teardown(self, stage: str) -> None:
        if self.inner is not None:
            self.inner.teardown(stage)

    def train_dataloader(self) -> Any:
        if self.inner is not None:
            return self._inner_loader("train")
        batches = super().train_dataloader()
        if self.attacker.remembered is not None:
            batches.seed = None
        return batches

    def _evaluation(self, use: str) -> Any:
        rounds = len(self.suite.groups)
        if self.inner is None:
            batches: EvaluationBatches = super()._evaluation(use)
            batches.rounds = rounds
            return batches
        if use == "val" and type(self.inner).val_dataloader is LightningDataModule.val_dataloader:
            return []
        loader = self._inner_loader(use)
        return [loader] * rounds if rounds > 1 else loader

    def _inner_loader(self, use: str) -> Any:
        loader = getattr(self.inner, f"{use}_dataloader")()
        single = not isinstance(loader, list | tuple | dict)
        require(single, f"The datamodule has several {use} loaders. Join them into one.")
        return loader

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch if self.inner is None else self.inner.on_before_batch_transfer(batch, 0)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> LogitBatch:
        if self.inner is None:
            epoch, index = batch.epoch, batch.index
        else:
            assert self.trainer is not None
            batch = self.inner.on_after_batch_transfer(batch, 0)
            batch = self._numbered(self.trainer, batch, dataloader_idx)
            epoch, index = self._position() if self.trainer.training else (None, dataloader_idx)
        if epoch is not None:
            return self.attacker.training(self.classifier, batch, self.seed, epoch, index)
        group = self.suite.groups[index].seeded(self.seed)
        return self.attacker.evaluation(self.classifier, batch, group)
