"""A fitted jury, with the features that it learnt from and its scores of images that it did not."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor, nn

from advjury.callbacks.writers import describe_arms
from advjury.detectors.heads import platt
from advjury.detectors.jury import Columns, Jury
from advjury.evaluation.metrics import threshold_at
from advjury.evaluation.protocols import examples, examples_of, family
from advjury.evaluation.thresholds import scores_in_turn
from advjury.experiment.stages.features import FeatureJob, Version
from advjury.networks import Classifier
from advjury.tables import FOLDS, Arm, FeatureTable

Refittable = TypeVar("Refittable", bound=nn.Module)


@dataclass(frozen=True)
class Collected:
    """The finished features of one fitting group, or of `natural` images and their harmless changes."""

    job: FeatureJob
    keep_misclassified: bool
    natural: bool = False

    @cached_property
    def table(self) -> FeatureTable:
        """Return the table, which stays in memory because every head reads it."""
        return self.job.table().as_natural() if self.natural else self.job.table()

    @property
    def result(self) -> str:
        return self.job.stage.result

    def counted(self, without_fold: int | None = None) -> Tensor:
        """Return the mask [N] of the rows that the fitting suite counts, apart from one fold's."""
        counted = self.table.correct | self.keep_misclassified
        return (
            counted if without_fold is None else counted & (self.table.ids % FOLDS != without_fold)
        )


@dataclass(frozen=True)
class FittedJury:
    """The experiment's whole jury, with the features that its heads are fitted on.

    Args:
        versions: Each member's version, as `prepare_members` returned it.
        calibration: All that was collected on the calibration split, with the natural images last.
        features: What each detector learns from, by its name and the split.
        hashes: A hash of each fitted detector's head and calibration.
        held_out: For a head that learnt from the calibration images, the scores of each of their
            tables [N, versions] by copies that did not learn from those rows.
        left_out: The attack families that these heads never met.
    """

    jury: Jury
    versions: Mapping[str, Version]
    calibration: Sequence[Collected]
    features: Mapping[tuple[str, str], Sequence[Collected]]
    hashes: Mapping[str, str]
    held_out: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)
    left_out: frozenset[str] = frozenset()

    @property
    def naturals(self) -> Collected:
        """Return the images that thresholds are set on."""
        return self.calibration[-1]

    @torch.no_grad()
    def detector_scores(self, name: str, place: int) -> Tensor:
        """Return a detector's scores [N, versions] of the table at this `place` of `calibration`."""
        if name in self.held_out:
            return self.held_out[name][place]
        features = self.jury.inputs(name, self.calibration[place].table.values)
        return self.jury.detectors[name].score(features.flatten(0, 1)).view(features.shape[:2])

    def calibration_scores(self, jury: Jury, place: int) -> Columns:
        """Return the `detector_scores` of a part of the jury, and those of its aggregates."""
        scores = self._scores_by_detector(jury, place)
        return scores | jury.aggregate(scores, jury.log_odds(scores))

    def natural_scores(self, jury: Jury) -> Columns:
        """Return the scores [N] of the `naturals` that each detector's threshold is set on."""
        scores = self._scores_by_detector(jury, -1)
        calibrated = {m for name in jury.aggregates for m in jury.calibrated_members(name)}

        def calibration(name: str, fold: int) -> Tensor:
            scored, adversarial = self.scored_examples(name, fold)
            return (
                platt(scored, adversarial)
                if adversarial.any()
                else jury.detectors[name].calibration
            )

        folds = self.naturals.table.ids % FOLDS
        return scores_in_turn(
            jury, scores, folds, lambda k: {n: calibration(n, k) for n in calibrated}
        )

    def thresholds(self, jury: Jury, rate: float) -> dict[str, float]:
        """Return the threshold that a guard with each detector would have at this false-alarm `rate`."""
        return {n: threshold_at(scores, rate) for n, scores in self.natural_scores(jury).items()}

    def arms(self, name: str) -> list[Arm]:
        """Return the attacks that a detector's head was fitted on."""
        attacked = (part for part in self.features.get((name, "fit"), ()) if not part.natural)
        return [arm for part in attacked for arm in describe_arms(part.job.group)]

    def tables(self, name: str, split: str, without_fold: int | None = None) -> list[FeatureTable]:
        """Return a detector's tables. Adaptive ones repeat, to hold about a third of the positives."""
        tables = [
            part.table.rows(part.counted(without_fold)) for part in self.features[name, split]
        ]
        if split == "fit" and self.jury.detectors[name].head.clean_only:
            return [table.without_noise() for table in tables]
        adaptive = [table for table in tables if any("against" in arm for arm in table.arms)]
        every, few = (sum(int(table.fooled.sum()) for table in some) for some in (tables, adaptive))
        return [*tables, *adaptive * max(0, round((every - few) / (2 * max(1, few))) - 1)]

    def examples(
        self, name: str, split: str, without_fold: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return a detector's features [N, F] and bool labels [N]."""
        return examples(self.jury, name, self.tables(name, split, without_fold), self._meets)

    def scored_examples(self, name: str, without_fold: int | None = None) -> tuple[Tensor, Tensor]:
        """Return a detector's scores [N] and bool labels [N] on the calibration split."""
        scored = []
        for place, part in enumerate(self.calibration):
            if any(part is used for used in self.features[name, "calibration"]):
                rows = part.counted(without_fold)
                scored.append(
                    (part.table.rows(rows), self.detector_scores(name, place)[rows, :, None])
                )
        scores, adversarial = examples_of(scored, self._meets)
        return scores[:, 0], adversarial

    def can_leave_out(self, families: Collection[str]) -> bool:
        """Return whether every detector would still have successful attacks to learn from."""
        without = replace(self, left_out=frozenset(families))
        needed = [key for key in self.features if key[1] == "calibration" or self.arms(key[0])]
        folds = range(FOLDS) if self.held_out else [None]
        return all(without.examples(*key, fold)[1].any() for key in needed for fold in folds)

    def _scores_by_detector(self, jury: Jury, place: int) -> Columns:
        return {n: self.detector_scores(n, place) for n in jury.scorers if n in jury.detectors}

    def _meets(self, arm: Arm) -> bool:
        return family(arm) not in self.left_out


def copy_for_refitting(module: Refittable) -> Refittable:
    """Return a copy of a detector or a jury that shares its frozen classifiers, which are large."""
    frozen = {id(part): part for part in module.modules() if isinstance(part, Classifier)}
    return copy.deepcopy(module, frozen)
