"""Arms of several groups in one search, where few images would leave a GPU's passes half empty."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from advjury.attacks.base import Attack
from advjury.attacks.running import Outcome, run_stacked


class SharedSearches:
    """For groups that all attack one and the same batch.

    Who shares a search follows from the groups alone, not from which are finished, since the size
    of a pass decides its rounding.

    Args:
        groups: The arms of each.
        room: How many arms fill a pass.
    """

    def __init__(self, groups: Iterable[Iterable[Attack]], room: int) -> None:
        self._stack_of: dict[Attack, list[Attack]] = {}
        self._waiting: dict[Attack, Outcome] = {}
        filling: dict[Hashable, list[Attack]] = {}
        for arms in map(list, groups):
            for key in dict.fromkeys(arm.stack_key for arm in arms if arm.stack_key is not None):
                own = [arm for arm in arms if arm.stack_key == key and arm not in self._stack_of]
                if key not in filling or len(filling[key]) + len(own) > room:
                    filling[key] = []
                filling[key] += own
                self._stack_of |= dict.fromkeys(own, filling[key])

    def run(self, arms: Sequence[Attack], *batch: Any) -> list[Outcome]:
        """`run_stacked(arms, *batch)`. The other arms of their search wait for their groups."""
        if arms[0].stack_key is None:
            return run_stacked(arms, *batch)
        for arm in arms:
            if arm not in self._waiting:
                stack = self._stack_of[arm]
                self._waiting.update(zip(stack, run_stacked(stack, *batch), strict=True))
        found = {arm: self._waiting.pop(arm) for arm in dict.fromkeys(arms)}
        return [found[arm] for arm in arms]
