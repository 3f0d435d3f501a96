"""Arms of several groups share a search, where few images would leave a GPU's passes half empty."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from advjury.attacks.engine.running import Arm, Outcome, run_stacked


class SharedSearches:
    """This plans and runs the searches of groups that all attack the same batch.

    Who shares a search follows from the groups alone, not from which are finished, since the size
    of a pass decides its rounding.

    Args:
        groups: The arms of each group.
        room: How many arms fill a pass.
    """

    def __init__(self, groups: Iterable[Iterable[Arm]], room: int) -> None:
        self._stack_of: dict[Arm, list[Arm]] = {}
        self._waiting: dict[Arm, Outcome] = {}
        filling: dict[Hashable, list[Arm]] = {}
        for arms in map(list, groups):
            for key in dict.fromkeys(arm.stack_key for arm in arms if arm.stack_key is not None):
                new = [arm for arm in arms if arm.stack_key == key and arm not in self._stack_of]
                if key not in filling or len(filling[key]) + len(new) > room:
                    filling[key] = []
                filling[key] += new
                self._stack_of |= dict.fromkeys(new, filling[key])

    def run(self, arms: Sequence[Arm], *batch: Any) -> list[Outcome]:
        """Return `run_stacked(arms, *batch)`, and keep the outcomes of the search's other arms."""
        if arms[0].stack_key is None:
            return run_stacked(arms, *batch)
        for arm in arms:
            if arm not in self._waiting:
                stack = self._stack_of[arm]
                self._waiting.update(zip(stack, run_stacked(stack, *batch), strict=True))
        outcomes = {arm: self._waiting.pop(arm) for arm in dict.fromkeys(arms)}
        return [outcomes[arm] for arm in arms]
