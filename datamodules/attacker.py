"""Turning clean batches into attacked ones, for a datamodule or for a module that has none."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from advjury.attacks import Group, load_suite
from advjury.datamodules.cache import AttackCache
from advjury.networks import Classifier
from advjury.support.records import AttackedBatch, ImageBatch, LogitBatch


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
        self._cache: AttackCache | None = None

    def evaluation(self, classifier: Classifier, batch: ImageBatch, group: Group) -> AttackedBatch:
        """`batch` under a group that is seeded already."""
        if not self._folders:
            return group.attack(classifier, batch, self.noise)
        self._cache = self._cache or AttackCache(self._folders, classifier)
        return self._cache.attack(group, batch, self.noise)

    def training(
        self, classifier: Classifier, batch: ImageBatch, seed: int, epoch: int, index: int
    ) -> LogitBatch:
        """An epoch's batch number `index`, under the group whose turn it is."""
        group = self.train_suite.groups[index % len(self.train_suite.groups)]
        if self.remembered is None:
            return group.seeded(seed, epoch).attack(classifier, batch, self.noise)
        if index not in self.remembered:
            attacked = group.seeded(seed).attack(classifier, batch)
            self.remembered[index] = attacked.without_images().largest(self.largest)
        return self.remembered[index]
