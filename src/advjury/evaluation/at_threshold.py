"""This module counts what a threshold does: the attacks caught, and the images that get through."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advjury.evaluation.metrics import Classes, threshold_at
from advjury.tables import FOLDS, FeatureTable, ScoreTable


class Operation(NamedTuple):
    """These are the counts for one detector and group, at the detector's threshold."""

    images: int
    positives: int
    """On this many images, some attack fooled the classifier."""
    caught: int
    """On this many of the positives, every successful attack is rejected."""

    @property
    def evaded(self) -> float:
        """Return the share of `images` that are misclassified and accepted."""
        return (self.positives - self.caught) / self.images if self.images else math.nan

    @property
    def share_caught(self) -> float:
        return self.caught / self.positives if self.positives else math.nan


def operation(table: ScoreTable, detector: str) -> Operation | None:
    """Count what a detector catches in a group. Return None if the table knows no threshold."""
    scores = Classes.of(table.values[detector], table.fooled, table.counted)
    about = table.detectors[detector]
    threshold = about.get("threshold")
    if "false_alarm_rate" in about:
        threshold = _by_fold(scores.negatives, about["false_alarm_rate"])
    if threshold is None:
        return None
    caught = scores.is_positive & (scores.lowest > threshold)
    return Operation(len(caught), int(scores.is_positive.sum()), int(caught.sum()))


def trade_off(table: FeatureTable, scores: Tensor, keep: Tensor) -> tuple[list[float], list[float]]:
    """Return the shares of clean images rejected, and of images misclassified and accepted, at
    thresholds from high to low. `scores` are [N, 1 + A], and the images to `keep` [N] count."""
    classes = Classes.of(scores, table.fooled, keep)
    clean = classes.negatives[:, 0]
    if not len(clean):
        return [], []
    levels = torch.linspace(1, 0.5, 51, dtype=clean.dtype)
    thresholds = clean.quantile(levels, interpolation="higher")[:, None]
    rejected, evaded = clean > thresholds, classes.is_positive & (classes.lowest <= thresholds)
    return rejected.double().mean(1).tolist(), evaded.double().mean(1).tolist()


def _by_fold(negatives: Tensor, rate: float) -> Tensor | None:
    """Return each image's threshold [N] from the other folds, as DSS has no calibration split."""
    folds = torch.arange(len(negatives), device=negatives.device) % FOLDS
    thresholds = negatives.new_empty(len(negatives))
    for fold in folds.unique():
        others = negatives[folds != fold].flatten()
        if len(others) < 1 / rate - 1:
            return None
        thresholds[folds == fold] = threshold_at(others, rate)
    return thresholds
