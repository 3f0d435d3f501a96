"""Teaching detectors the attacks that were made against them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from advjury.attacks import Group, load_suite
from advjury.attacks.adaptive import Adaptive, Target
from advjury.errors import require
from advjury.tables import FeatureTable


@dataclass(frozen=True)
class Hardening:
    """A detector's `harden` key.

    Args:
        attacks: Adaptive ones, as a suite's group gives them.
        rounds: How often the detector is attacked and fitted again.
        images: Each round takes so many more of the fit split.
    """

    attacks: Any
    rounds: int = 3
    images: int = 200

    def __post_init__(self) -> None:
        require(min(self.rounds, self.images) >= 1, "rounds and images must be at least 1.")
        self._arms()

    def group(self, name: str, detector: str, target: Target) -> Group:
        """The attacks, ready to run against `target`."""
        arms = self._arms().items()
        return Group(name, {n: replace(a, against=detector).aimed_at(target) for n, a in arms})

    def _arms(self) -> dict[str, Adaptive]:
        (group,) = load_suite({"groups": {"hardening": self.attacks}}, "attacks").groups
        arms = {name: arm for name, arm in group.arms.items() if isinstance(arm, Adaptive)}
        require(
            len(arms) == len(group.arms),
            "attacks must be adaptive, such as `selective`. Put ordinary ones under `fitting`.",
        )
        return arms


def balanced(tables: Sequence[FeatureTable]) -> list[FeatureTable]:
    """`tables`, with the adaptive ones repeated until they hold about a third of the positives."""
    adaptive = [table for table in tables if any("against" in arm for arm in table.arms)]
    every, few = (sum(int(table.fooled.sum()) for table in some) for some in (tables, adaptive))
    return [*tables, *adaptive * max(0, round((every - few) / (2 * max(1, few))) - 1)]
