"""MEAD's metrics come from an exact and tie-aware ROC. Higher scores are more suspicious."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advjury.errors import InputError, require
from advjury.support.torch_modes import as_tensor

_PICKS_AT_ONCE = 100_000


@dataclass(frozen=True)
class Detection:
    """The rates are fractions, and are NaN if there are no positives or no negatives."""

    auroc: float
    fpr95: float
    """This is the smallest false-positive rate that flags at least 95% of the positives."""
    positives: int
    negatives: int


class Classes(NamedTuple):
    """These are MEAD's negatives and positives among the versions of N images."""

    negatives: Tensor
    """These scores [N, 1 + M] are of the clean image and its noisy copies."""
    lowest: Tensor
    """This is the lowest score [N] of an image's successful attacks, or infinity without any."""
    is_positive: Tensor
    """This mask [N] is true where some attack succeeded."""

    @classmethod
    def of(cls, scores: Tensor, fooled: Tensor, keep: Tensor | None = None) -> "Classes":
        """Sort `scores` [N, 1 + A + M] by `fooled` [N, A], for the images to `keep` [N]."""
        if keep is not None:
            scores, fooled = scores[keep], fooled[keep]
        attacks = fooled.shape[1]
        sizes = [1, attacks, scores.shape[1] - 1 - attacks]
        clean, attacked, noisy = scores.detach().double().split(sizes, 1)
        masked = torch.where(fooled, attacked, math.inf)
        lowest = torch.nn.functional.pad(masked, (0, 1), value=math.inf).amin(1)
        return cls(torch.cat([clean, noisy], 1), lowest, fooled.any(1))

    @property
    def flat(self) -> tuple[Tensor, Tensor]:
        """Return all negatives' scores and all positives', each as a vector."""
        return self.negatives.flatten(), self.lowest[self.is_positive]


def mead(natural: Any, attacked: Any, fooled: Any) -> Detection:
    """Judge one detector under simultaneous attacks (AGREE, section 4.1).

    Every clean image is a negative. An image is a positive if any attack fooled the classifier, and
    its score is the lowest among those attacks, so all of them must be caught. Combine several
    detectors' scores before the call.

    Args:
        natural: [N] scores of the clean images, on any scale.
        attacked: [N, A] scores of their variants. Those of failed attacks are ignored.
        fooled: [N, A] booleans that say whether each attack fooled the classifier.
    """
    natural, attacked, fooled = as_tensor(natural), as_tensor(attacked), as_tensor(fooled)
    if attacked.ndim != 2 or natural.shape != attacked.shape[:1] or fooled.shape != attacked.shape:
        shapes = ", ".join(str(list(part.shape)) for part in (natural, attacked, fooled))
        raise InputError(f"mead needs natural [N], attacked [N, A], fooled [N, A], not {shapes}.")
    require(((fooled == 0) | (fooled == 1)).all(), "fooled must hold only True and False.")
    fooled = fooled.bool().to(attacked.device)
    scores = torch.cat([natural.to(attacked.device).double()[:, None], attacked.double()], 1)
    return detection(*Classes.of(scores, fooled).flat)


def detection(negatives: Tensor, positives: Tensor) -> Detection:
    """Return the AUROC and FPR95 of two sets of scores."""
    negatives, positives = negatives.detach().double(), positives.detach().double()
    if negatives.isnan().any() or positives.isnan().any():
        raise InputError("Some scores are NaN, and cannot be ranked. Check the detector.")
    if len(negatives) == 0 or len(positives) == 0:
        return Detection(math.nan, math.nan, len(positives), len(negatives))
    below, not_above = _places(negatives.sort().values, positives)
    auroc = int((below + not_above).sum()) / (2 * len(negatives) * len(positives))
    threshold = positives.sort().values[len(positives) // 20]  # at most 5% lie below it
    fpr95 = int((negatives >= threshold).sum()) / len(negatives)
    return Detection(auroc, fpr95, len(positives), len(negatives))


def threshold_at(natural_scores: Tensor, rate: float) -> float:
    """Return the score that a new natural image exceeds with probability at most `rate`."""
    return float(natural_scores.sort().values[conformal_rank(len(natural_scores), rate) - 1])


def conformal_rank(count: int, rate: float, remedy: str = "enlarge data.calibration") -> int:
    """Return the threshold's rank among `count` natural scores in rising order: ⌈(n + 1)(1 − rate)⌉.

    A new natural image from the same distribution exceeds it with probability at most `rate`.
    """
    require(
        0 < rate < 1, f"The false-alarm rate must lie between 0 and 1, such as 0.05, not {rate}."
    )
    exact = Fraction(float(rate)).limit_denominator(10**9)
    rank = math.ceil((count + 1) * (1 - exact))
    if rank > count:
        raise InputError(
            f"A false-alarm rate of {rate:g} needs {_images_for(rate)} or more calibration "
            f"images, and there are {count}. Raise the rate, or {remedy}."
        )
    return rank


def _images_for(rate: float) -> str:
    return "a billion" if rate < 1e-9 else str(math.ceil(1 / rate) - 1)


def roc(negatives: Tensor, positives: Tensor) -> tuple[Tensor, Tensor]:
    """Return the false- and true-positive rates at each distinct threshold, from (0, 0) to (1, 1)."""
    thresholds = torch.cat([negatives, positives]).unique().flip(0)

    def rate(scores: Tensor) -> Tensor:
        flagged = len(scores) - torch.searchsorted(scores.sort().values, thresholds)
        return torch.cat([flagged.new_zeros(1), flagged]).double() / len(scores)

    return rate(negatives), rate(positives)


def auroc_interval(
    negatives: Tensor, positives: Tensor, is_positive: Tensor, resamples: int = 1000
) -> tuple[float, float]:
    """Return a 95% percentile interval of the AUROC, from a seeded bootstrap over source images.

    Args:
        negatives: [N, M] scores: each source image's clean and noisy versions.
        positives: [N + U] scores, which count where `is_positive` [N + U]. The last U source images
            have no clean version.
    """
    count, copies = len(positives), negatives.shape[1]
    if not is_positive.any():
        return math.nan, math.nan
    ordered, order = negatives.flatten().cpu().sort()
    is_positive = is_positive.cpu()
    below, not_above = _places(ordered, positives.cpu()[is_positive])
    generator = torch.Generator().manual_seed(0)
    aurocs = []
    at_once = max(1, _PICKS_AT_ONCE // (count * copies))
    for start in range(0, resamples, at_once):
        shape = (min(at_once, resamples - start), count)
        picks = torch.randint(count, shape, generator=generator, device="cpu")
        times = torch.zeros_like(picks).scatter_add_(1, picks, torch.ones_like(picks))
        passed = torch.nn.functional.pad(times[:, order // copies].cumsum(1), (1, 0))
        weights = times[:, is_positive]
        wins = ((passed[:, below] + passed[:, not_above]) * weights).sum(1)
        aurocs.append(wins.double() / (2 * passed[:, -1] * weights.sum(1)))
    spread = torch.cat(aurocs)
    return float(spread.nanquantile(0.025)), float(spread.nanquantile(0.975))


def share_interval(count: int, total: int) -> tuple[float, float]:
    """Return the exact 95% interval of the share `count / total` (Clopper and Pearson, 1934).

    A bootstrap would give a share of 0 or 1 no width.
    """
    from scipy.stats import binomtest

    low, high = binomtest(count, total).proportion_ci() if total else (math.nan, math.nan)
    return float(low), float(high)


def _places(ordered: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many of `ordered` lie below each score, and how many do not lie above it."""
    scores = scores.contiguous()
    return torch.searchsorted(ordered, scores), torch.searchsorted(ordered, scores, right=True)
