"""Choosing the guard's detector by the share of attacks that it catches at its threshold."""

import math
from collections.abc import Mapping, Sequence

from advjury.detectors.jury import Jury
from advjury.evaluation.metrics import Classes
from advjury.evaluation.protocols import family
from advjury.evaluation.results import mean_known
from advjury.experiment.context import Context
from advjury.experiment.stages.fit import refit_without
from advjury.experiment.stages.fitted import FittedJury


def shares_caught(context: Context, fitted: FittedJury) -> dict[str, dict[str, float]]:
    """Return each candidate's mean share `caught` of the fitting suite's groups, in calibration.

    `caught_unseen` is the same with each group's attack families left out of the fit. It is missing
    where the fitting suite has too few families.
    """
    candidates, rate = context.config.candidates(fitted.jury), context.config.guard.false_alarm_rate
    by_families: dict[frozenset[str], list[int]] = {}
    for place, part in enumerate(fitted.calibration[:-1]):
        by_families.setdefault(frozenset(map(family, part.table.arms)), []).append(place)
    seen = _caught(fitted, candidates, range(len(fitted.calibration) - 1), rate)
    left_out = list(filter(fitted.can_leave_out, by_families)) if candidates.names[1:] else []
    unseen: dict[str, list[float]] = {name: [] for name in seen}
    for refitted in refit_without(context, fitted, candidates.names, left_out):
        refitted.jury.aggregates = candidates.aggregates
        places = by_families[refitted.left_out]
        for name, shares in _caught(refitted, refitted.jury, places, rate).items():
            unseen[name] += shares
    figures = {}
    for name in seen:
        means = {"caught": mean_known(seen[name]), "caught_unseen": mean_known(unseen[name])}
        figures[name] = {key: mean for key, mean in means.items() if not math.isnan(mean)}
    return figures


def chosen(figures: Mapping[str, Mapping[str, float]], candidates: Jury, images: int) -> str:
    """Return the candidate with the best mean figure, or else a veto that comes close to it.

    Close is within the largest standard error that a share of so many calibration `images` can have.
    A veto rests on several kinds of evidence, and so depends least on the attacks and images at hand.
    One with a witness comes first, since that holds best against an attacker who knows the guard.
    """
    means = {name: mean_known(row.values()) if row else 0 for name, row in figures.items()}

    def merit(name: str) -> tuple[bool, bool, float]:
        vetoes = name in candidates.aggregates and candidates.aggregates[name].vetoes
        members = (candidates.detectors[member] for member in candidates.members_of(name))
        return vetoes and any(member.second_classifier() for member in members), vetoes, means[name]

    least = max(means.values()) - 0.5 / math.sqrt(images)
    return max((name for name in means if means[name] >= least), key=merit)


def _caught(
    fitted: FittedJury, jury: Jury, places: Sequence[int], rate: float
) -> dict[str, list[float]]:
    """Return each candidate's share caught in these calibration groups.

    On few images one threshold is mostly luck, so this averages over all up to twice the `rate`.
    """
    naturals = fitted.natural_scores(jury)
    images = len(fitted.naturals.table)
    count = max(1, min(images, int(2 * rate * (images + 1)) - 1))
    shares: dict[str, list[float]] = {name: [] for name in naturals}
    for place in places:
        table, scores = fitted.calibration[place].table, fitted.calibration_scores(jury, place)
        for name in shares:
            positives = Classes.of(scores[name], table.fooled, table.correct).flat[1]
            above = positives[:, None] > naturals[name].topk(count).values
            shares[name].append(float(above.double().mean()))
    return shares
