"""A threshold comes from the scores of natural images that took no part in any fit."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from advjury.detectors.jury import Columns, Jury
from advjury.detectors.p_values import knots
from advjury.evaluation.metrics import conformal_rank


def worst_version(scores: Tensor) -> Tensor:
    """Return scores [N] from those [N, V] of V versions of N natural images, in the first one's order.

    The k-th largest is the highest of the versions' own k-th largest. So a threshold from them holds
    for the clean images and for each harmless change alike, and is no higher than one of these needs.
    """
    return scores.sort(0).values.amax(1)[scores[:, 0].argsort().argsort()]


def scores_in_turn(
    jury: Jury,
    scores: Mapping[str, Tensor],
    folds: Tensor,
    calibrations: Callable[[int], Mapping[str, Tensor]] = lambda fold: {},
) -> Columns:
    """Return each detector's and aggregate's `worst_version` [N], to set its threshold on.

    Aggregates scale their members on natural images, so each fold is scaled by the other folds alone.

    Args:
        scores: Each detector's scores [N, V] of V versions of N natural images.
        folds: Each image's fold [N].
        calibrations: For a fold, the members' slopes and intercepts as fitted without it.
    """
    like = next(iter(scores.values()), folds)
    combined = {name: torch.empty_like(like, dtype=torch.float64) for name in jury.aggregates}
    vetoes = (name for name, aggregate in jury.aggregates.items() if aggregate.vetoes)
    ranked = {member for name in vetoes for member in jury.members_of(name)}
    for fold in folds.unique().tolist() if jury.aggregates else ():
        held = folds == fold
        others = ~held if (~held).any() else held
        ranks = {name: knots(worst_version(scores[name][others]), len(folds)) for name in ranked}
        part = {name: versions[held] for name, versions in scores.items()}
        log_odds = {
            name: line[0] * part[name] + line[1] for name, line in calibrations(fold).items()
        }
        for name, versions in jury.aggregate(part, log_odds, ranks).items():
            combined[name][held] = versions
    return {name: worst_version(versions) for name, versions in {**scores, **combined}.items()}


def false_alarm_interval(count: int, rate: float) -> tuple[float, float]:
    """Return the central 95% of the false-alarm rates that thresholds from `count` images have.

    The rate above the k-th largest of n scores is distributed as Beta(k, n + 1 − k).
    """
    from scipy.stats import beta

    rank = conformal_rank(count, rate)
    low, high = beta.interval(0.95, count + 1 - rank, rank)
    return float(low), float(high)
