"""What one poisoned shallow detector does to AGREE and to simpler rules, from a run's stored scores.

Each of the four members is poisoned in turn, and the figures are the mean of those four cases. The
poison changes the probability that the rule receives. The threshold is set with the poisoned member
in place, on the run's natural calibration images, at the run's false-alarm rate.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from advjury.detectors.aggregation import RULES
from advjury.detectors.registry import SHALLOW
from advjury.errors import InputError, require
from advjury.evaluation.at_threshold import operation
from advjury.evaluation.metrics import detection, threshold_at
from advjury.evaluation.results import classes, mean_known, percent
from advjury.evaluation.thresholds import worst_version
from advjury.reports.run import Run
from advjury.tables import FeatureTable, ScoreTable

Poison = Callable[[Tensor, Tensor], Tensor]
"""A poison changes a member's log-odds [N, V], given which of the versions [V] are attacked."""

POISONS: dict[str, Poison] = {
    "sound": lambda log_odds, attacked: log_odds,
    "stuck at 0": lambda log_odds, attacked: torch.full_like(log_odds, -torch.inf),
    "stuck at 1": lambda log_odds, attacked: torch.full_like(log_odds, torch.inf),
    "random": lambda log_odds, attacked: torch.rand_like(log_odds).logit(),
    "inverted": lambda log_odds, attacked: -log_odds,
    "backdoored": lambda log_odds, attacked: log_odds.masked_fill(attacked, -torch.inf),
}
# Each has a rule, and says whether the members are Platt-scaled first, as in `agree-trimmed`.
AGGREGATES = {
    "agree": ("agree", False),
    "agree-trimmed": ("trimmed", True),
    "trimmed, unscaled": ("trimmed", False),
    "plain mean": ("mean", False),
}
NATURALS = "features/naturals/calibration/features.safetensors"


class Figures(NamedTuple):
    """These are fractions. All but the worst group's AUROC are means over a suite's groups."""

    auroc: float
    worst: float
    caught: float
    false_alarms: float


def judge(
    tables: Sequence[ScoreTable],
    naturals: Tensor,
    rate: float,
    aggregate: str,
    poison: Poison,
    poisoned: int,
) -> Figures:
    """Return an aggregate's figures if the member at the place `poisoned` has this `poison`.

    `naturals` [N, V, 4] are the members' scores that the threshold is set on, for a false-alarm `rate`.
    """
    rule, scaled = AGGREGATES[aggregate]
    lines = [tables[0].detectors[name]["calibration"] if scaled else (1, 0) for name in SHALLOW]
    slopes, intercepts = naturals.new_tensor(lines).T

    def combined(members: Tensor, attacks: int) -> Tensor:
        log_odds, versions = slopes * members + intercepts, torch.arange(members.shape[1])
        attacked = (versions >= 1) & (versions <= attacks)
        log_odds[..., poisoned] = poison(log_odds[..., poisoned], attacked)
        return RULES[rule](log_odds)

    threshold = threshold_at(worst_version(combined(naturals, 0)), rate)
    aurocs, caught, false_alarms = [], [], []
    for table in tables:
        scores = combined(torch.stack([table.values[n] for n in SHALLOW], -1), len(table.arms))
        about = {aggregate: {"threshold": threshold}}
        judged = replace(table, values={aggregate: scores}, detectors=about)
        negatives, positives = classes(judged, aggregate).flat
        aurocs.append(detection(negatives, positives).auroc)
        caught.append(operation(judged, aggregate).share_caught)
        false_alarms.append(float((negatives > threshold).double().mean()))
    return Figures(fmean(aurocs), min(aurocs), fmean(caught), mean_known(false_alarms))


def measure(run: Run, suite: str) -> dict[tuple[str, str], Figures]:
    """Return the figures by poison and aggregate, over the groups in which some attack succeeded."""
    tables = [table for table in run.suites.get(suite, ()) if table.fooled[table.counted].any()]
    require(
        tables and tables[0].protocol == "mead" and tables[0].values.keys() >= SHALLOW.keys(),
        f"'{run.folder}' has no MEAD suite '{suite}' that judges `agree`. Name another run or --suite.",
    )
    features = FeatureTable.load(run.folder / NATURALS).values
    naturals = torch.cat([features[name] for name in SHALLOW], -1).double()
    rate, figures = run.about["guard"]["false_alarm_rate"], {}
    for name, poison in POISONS.items():
        for aggregate in AGGREGATES:
            torch.manual_seed(0)  # every rule meets the same random member
            cases = [
                judge(tables, naturals, rate, aggregate, poison, k) for k in range(len(SHALLOW))
            ]
            figures[name, aggregate] = Figures(*map(fmean, zip(*cases, strict=True)))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run with the detector `agree`")
    parser.add_argument("--suite", default="mead")
    options = parser.parse_args()
    try:
        run = Run.load(options.run)
        figures = measure(run, options.suite)
    except InputError as error:
        parser.error(str(error))
    print("| One member is | Rule | Mean AUROC | Worst group | Caught | False alarms |")
    print("|---|---|--:|--:|--:|--:|")
    for labels, rates in figures.items():
        print(f"| {' | '.join([*labels, *map(percent, rates)])} |")
    print(
        f"\nIn percent, over suite {options.suite}, and averaged over which member is poisoned. Each "
        f"threshold is set for {100 * run.about['guard']['false_alarm_rate']:g}% false alarms on the "
        "calibration images, with that member in place. False alarms are counted on the suite's clean "
        "images."
    )


if __name__ == "__main__":
    main()
