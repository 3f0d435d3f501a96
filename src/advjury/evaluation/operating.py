"""What happens at a threshold: false alarms, attacks caught, and images that get through."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advjury.evaluation.metrics import Classes, conformal_rank
from advjury.tables import FOLDS, FeatureTable, ScoreTable


class Operation(NamedTuple):
    """Counts for one detector and group."""

    images: int
    false_alarms: int
    """Clean images that are rejected."""
    positives: int
    """Images on which some attack fooled the classifier."""
    caught: int
    """Those on which every such attack is rejected."""

    @property
    def evaded(self) -> float:
        """The share of `images` that are misclassified and accepted."""
        return (self.positives - self.caught) / self.images if self.images else math.nan

    @property
    def share_caught(self) -> float:
        return self.caught / self.positives if self.positives else math.nan


def operation(table: ScoreTable, detector: str, arms: Tensor | None = None) -> Operation | None:
    """Under the `arms` [A] that are true, or all. None if the table knows no threshold."""
    fooled = table.fooled if arms is None else table.fooled & arms
    scores = Classes.of(table.values[detector], fooled, table.correct | table.keep_misclassified)
    about = table.detectors[detector]
    threshold = about.get("threshold")
    if "false_alarm_rate" in about:
        threshold = _by_fold(scores.negatives, about["false_alarm_rate"])
    if threshold is None:
        return None
    caught = scores.is_positive & (scores.lowest > threshold)
    counts = (scores.negatives[:, 0] > threshold, scores.is_positive, caught)
    return Operation(len(caught), *(int(own.sum()) for own in counts))


def natural_scores(scores: Tensor, harmless: Tensor) -> Tensor:
    """[N]: each image's highest of `scores` [N, 1 + M], clean or after a change that is `harmless`.

    A threshold from these holds for the clean images and for each change alike.
    """
    return scores.masked_fill(torch.nn.functional.pad(~harmless, (1, 0)), -math.inf).amax(1)


def trade_off(table: FeatureTable, scores: Tensor, keep: Tensor) -> tuple[list[float], list[float]]:
    """For thresholds from high to low: the shares of clean images rejected, and of images
    misclassified and accepted. `scores` are [N, 1 + A], for the images to `keep`."""
    own = Classes.of(scores, table.fooled, keep)
    clean = own.negatives[:, 0]
    if not len(clean):
        return [], []
    thresholds = clean.quantile(
        torch.linspace(1, 0.5, 51, dtype=clean.dtype), interpolation="higher"
    )
    through = own.is_positive & (own.lowest <= thresholds[:, None])
    return (clean > thresholds[:, None]).double().mean(1).tolist(), through.double().mean(
        1
    ).tolist()


def _by_fold(negatives: Tensor, rate: float) -> Tensor | None:
    """[N]. DSS's protocol has no calibration split, so a fold's threshold is from the other folds."""
    folds = torch.arange(len(negatives), device=negatives.device) % FOLDS
    thresholds = negatives.new_empty(len(negatives))
    for fold in folds.unique():
        others = negatives[folds != fold].flatten().sort().values
        if len(others) < 1 / rate - 1:
            return None
        thresholds[folds == fold] = others[conformal_rank(len(others), rate) - 1]
    return thresholds
