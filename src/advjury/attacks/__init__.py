"""Attacks: frozen settings that are called as `attack(classifier, x, y)`."""

from advjury.attacks.base import Attack, Problem, StalledAttackWarning
from advjury.attacks.gradient import BIM, FGSM, PGD
from advjury.attacks.groups import Group
from advjury.attacks.suites import Suite, load_suite

__all__ = [
    "BIM",
    "FGSM",
    "PGD",
    "Attack",
    "Group",
    "Problem",
    "StalledAttackWarning",
    "Suite",
    "load_suite",
]
