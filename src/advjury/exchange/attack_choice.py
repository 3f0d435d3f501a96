"""This module turns the attacks that `attack` is asked for into groups, with a folder for each arm."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from advjury.attacks import Attack, Group, Suite, load_suite
from advjury.attacks.suites import by_name, read_arms
from advjury.errors import DataWarning, require
from advjury.support.budget_text import in_levels
from advjury.support.settings import parse_number
from advjury.support.storage import safe_name


def read_attacks(attack: Any, suite: Any, eps: Any, settings: Mapping[str, Any]) -> Suite:
    """Return the attacks as a suite whose images are rounded to 8 bits.

    `settings` are those of each named `attack`, or else keys of the `suite`.
    """
    require(attack is None or suite is None, "Give --attack or --suite, and not both.")
    budget = {} if eps is None else {"eps": parse_number(eps, "eps")}
    if suite is None:
        loaded = _named(attack or "pgd", budget, settings)
    elif isinstance(suite, Suite):
        require(
            not budget and not settings,
            "A Suite object has its own settings, so `eps` and `settings` do not apply. Set them "
            "on its attacks.",
        )
        loaded = suite
    else:
        base = suite if isinstance(suite, Mapping) else {"base": suite}
        loaded = load_suite({**base, **settings, **budget})
    if budget:
        radii = [arm.ball[1] for group in loaded.groups for arm in group.arms.values()]
        require(
            budget["eps"] in radii,
            "--eps applies to none of these attacks: each has a fixed `eps`, or takes none. Leave "
            "--eps out.",
        )
    _check_levels(loaded)
    return replace(loaded, groups=tuple(replace(group, quantize=True) for group in loaded.groups))


def folders_of(suite: Suite) -> list[list[str]]:
    """Return the folder of each arm of each group. A single attack's is "", the output folder itself."""
    groups = suite.groups
    if len(groups) == 1:
        names = [list(groups[0].arms)]
    else:
        names = [
            [f"{group.name}-{arm}" if len(group.arms) > 1 else group.name for arm in group.arms]
            for group in groups
        ]
    if sum(map(len, names)) == 1:
        return [[""]]
    return [[safe_name(name.replace("#", "-")) for name in group] for group in names]


def budget_of(arm: Attack) -> str:
    """Return an attack's norm, radius and effort as text."""
    return in_levels(Group("", {"": arm}).budget)


def _named(attack: Any, budget: Mapping[str, Any], settings: Mapping[str, Any]) -> Suite:
    """Return one group of these attacks. Among several, the `budget` goes to those that take one."""
    chosen = list(attack) if isinstance(attack, list | tuple) else [attack]
    changes = {**settings, **(budget if len(chosen) == 1 else {})}
    require(
        not changes or not any(map(callable, chosen)),
        "An attack object has its own settings, so `eps` and `settings` do not apply. Give them "
        "to its constructor.",
    )
    named = []
    for entry in chosen:
        where = f"the attack {entry}" if isinstance(entry, str) else "attack"
        entry = {"attack": entry} if isinstance(entry, str) else entry
        entry = {**entry, **changes} if isinstance(entry, Mapping) else entry
        named += read_arms(entry, budget.get("eps"), {}, where)
    return Suite("attack", (Group("attack", by_name(named)),))


def _check_levels(suite: Suite) -> None:
    """Refuse attacks whose budgets are too small to change a saved image, or warn if only some are."""
    arms = [arm for group in suite.groups for arm in group.arms.values()]
    radii = [math.inf if arm.ball[1] is None else arm.ball[1] for arm in arms]
    if small := [radius for radius in radii if 255 * radius < 1 - 1e-4]:
        cause = (
            f"eps={small[0]:.4g} is less than 1/255, the smallest change that a PNG file can hold"
        )
        require(len(small) < len(arms), f"{cause}. Raise eps.")
        message = f"{cause}, so {len(small)} of the {len(arms)} attacks change nothing."
        warnings.warn(message, DataWarning, stacklevel=2)
