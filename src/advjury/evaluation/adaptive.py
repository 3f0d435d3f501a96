"""This module measures what adaptive attacks achieve, and checks that they work."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from advjury.evaluation.metrics import Classes, detection
from advjury.tables import Arm, ScoreTable

Row = dict[str, Any]

ATTACKS = {
    "ordinary": "non-adaptive attacks",
    "paper": "AGREE's adaptive attack",
    "singly": "AGREE's attack on single members",
    "stronger": "stronger adaptive attacks",
    "all": "worst case of all",
}
"""These are the values of the `attacks` column, with their captions."""

_PAPERS = ("penalised", "penalised-square", "penalised-cw")
_BLACK_BOX = ("adaptive-square", "penalised-square")
VERY_LARGE = 0.5  # in L∞, enough to turn any image grey
_BROKEN, _PLANTED = 0.9, 0.95
_NOISE = 0.02  # of the images: two runs of one attack differ by about this


class Check(NamedTuple):
    """This is one check of the attacks on one detector. A failure casts doubt on the attack."""

    suite: str
    detector: str
    name: str
    passed: bool
    found: str


def targets(table: ScoreTable) -> list[str]:
    """Return the detectors that this group's attacks know: none in a non-adaptive group."""
    aimed = {arm.get("against") for arm in table.arms}
    return [name for name in table.detectors if _aims(table, name) & aimed]


def adaptive_rows(table: ScoreTable) -> list[Row]:
    """Return the rows of `adaptive.csv`: each attacked detector under each kind of `ATTACKS` present.

    `evaded` is the share of `images` that some attack gets misclassified and accepted.
    """
    rows = []
    norm, eps = ball(table)
    for detector in targets(table):
        for kind, chosen in _kinds(table, detector).items():
            if any(map(chosen, table.arms)):
                rows.append(
                    {"suite": table.suite, "cell": table.group, "norm": norm, "eps": eps}
                    | {"detector": detector, "attacks": kind}
                    | _outcome(table, detector, chosen)
                )
    return rows


def checks(tables: Sequence[ScoreTable], binarization: Sequence[Row] = ()) -> list[Check]:
    """Run every check that the tables allow (Carlini et al., 2019), and add the binarization test's."""
    attacked: dict[tuple[str, str], list[ScoreTable]] = {}
    for table in tables:
        for detector in targets(table):
            # The paper's attack is there to be reproduced, not to be strong.
            if any(map(_kinds(table, detector)["stronger"], table.arms)):
                attacked.setdefault((table.suite, detector), []).append(table)
    outcomes = []
    for (suite, detector), groups in attacked.items():
        for name, cases in (
            ("More steps never help the defender", _more_steps),
            ("A larger budget never helps the defender", _larger_budget),
            ("A very large budget breaks the detector", _very_large_budget),
            ("Gradients are not masked", _black_box),
        ):
            if results := list(cases(groups, detector)):
                slack, text = min(results)
                outcomes.append(Check(suite, detector, name, slack >= -1e-9, text))
    for row in (row for row in binarization if row["trials"]):
        name = f"A planted example is found{' with the detector negated' * row['inverted']}"
        text = f"{row['found']} of {row['trials']} by the attacks, {row['sampled']} by sampling"
        passed = row["found"] >= _PLANTED * row["trials"] and row["found"] > row["sampled"]
        outcomes.append(Check(row["suite"], row["detector"], name, passed, text))
    return outcomes


# Each check yields its cases: by how much they pass, and what was found.
Cases = Iterator[tuple[float, str]]


def _more_steps(tables: Sequence[ScoreTable], detector: str) -> Cases:
    for table in tables:
        aimed = [arm for arm in table.arms if arm.get("against") == detector]
        for few, many in itertools.permutations(aimed, 2):
            if few["attack"] == many["attack"] not in _PAPERS and few["steps"] < many["steps"]:
                less, more = (_evaded(table, detector, arm.__eq__) for arm in (few, many))
                text = f"{less:.0%} with {few['steps']} steps, {more:.0%} with {many['steps']}"
                yield more - less + _NOISE, f"{table.group}, {few['attack']}: {text}"


def _larger_budget(tables: Sequence[ScoreTable], detector: str) -> Cases:
    for small, large in itertools.permutations(tables, 2):
        (norm, radius), (other_norm, other_radius) = ball(small), ball(large)
        if norm and norm == other_norm and radius < other_radius:
            less, more = (_evaded(table, detector, bool) for table in (small, large))
            yield more - less + _NOISE, f"{less:.0%} at {small.group}, {more:.0%} at {large.group}"


def _very_large_budget(tables: Sequence[ScoreTable], detector: str) -> Cases:
    for table in tables:
        norm, eps = ball(table)
        if norm == "inf" and eps >= VERY_LARGE:
            share = _evaded(table, detector, bool)
            yield share - _BROKEN, f"{share:.0%} at {table.group}"


def _black_box(tables: Sequence[ScoreTable], detector: str) -> Cases:
    for table in tables:
        aimed = [arm for arm in table.arms if arm.get("against") == detector]
        by_queries = [arm for arm in aimed if arm["attack"] in _BLACK_BOX]
        by_gradients = [arm for arm in aimed if arm not in by_queries]
        if by_queries and by_gradients:
            less = _evaded(table, detector, by_queries.__contains__)
            more = _evaded(table, detector, by_gradients.__contains__)
            text = f"{less:.0%} by queries, {more:.0%} by gradients"
            yield more - less + _NOISE, f"{table.group}: {text}"


def _aims(table: ScoreTable, detector: str) -> set[str]:
    """Return a detector's name, and its members' if AGREE's attack is aimed at each of them."""
    about = table.detectors[detector]
    singly = {arm["against"] for arm in table.arms if arm["attack"] in _PAPERS}
    members = set(about.get("members", ())) if "calibration" not in about else set()
    return {detector} | (members if members <= singly else set())


def _kinds(table: ScoreTable, detector: str) -> dict[str, Callable[[Arm], bool]]:
    aims = _aims(table, detector)
    return {
        "ordinary": lambda arm: not arm.get("against"),
        "paper": lambda arm: arm["attack"] in _PAPERS and arm["against"] in aims,
        "singly": lambda arm: arm["attack"] in _PAPERS and arm["against"] in aims - {detector},
        "stronger": lambda arm: arm["attack"] not in _PAPERS and arm.get("against") == detector,
        "all": bool,
    }


def _outcome(table: ScoreTable, detector: str, chosen: Callable[[Arm], bool]) -> Row:
    fooled = table.fooled & torch.tensor(list(map(chosen, table.arms)), device=table.fooled.device)
    scores = Classes.of(table.values[detector], fooled, table.counted)
    metrics = detection(*scores.flat)
    evaded = scores.is_positive & (scores.lowest <= table.detectors[detector]["threshold"])
    rates = {"auroc": metrics.auroc, "evaded": float(evaded.double().mean())}
    counts = {"positives": metrics.positives, "images": len(evaded)}
    rounded = {name: round(rate, 6) for name, rate in rates.items()}
    return rounded | counts | {"fpr95": round(metrics.fpr95, 6)}


def _evaded(table: ScoreTable, detector: str, chosen: Callable[[Arm], bool]) -> float:
    return _outcome(table, detector, chosen)["evaded"]


def ball(table: ScoreTable) -> tuple[str, float]:
    """Return the norm and budget that a group's adaptive attacks share, or `""` and NaN."""
    balls = {(arm["norm"], arm["eps"]) for arm in table.arms if arm.get("against")}
    return balls.pop() if len(balls) == 1 else ("", math.nan)
