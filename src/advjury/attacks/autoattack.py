"""AutoAttack runs four attacks in turn."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from advjury.attacks.apgd import APGD
from advjury.attacks.base import Attack, Bounded
from advjury.attacks.engine.problem import Problem, in_turn
from advjury.attacks.fab import FAB
from advjury.attacks.norms import select
from advjury.attacks.square import Square


@dataclass(frozen=True, kw_only=True)
class AutoAttack(Bounded):
    """AutoAttack (Croce and Hein, 2020) runs APGD-CE, targeted APGD, targeted FAB and Square.

    Each gets the images that are still classified correctly. For L1, APGD-CE has five restarts and
    targeted APGD at most five targets (Croce and Hein, 2021). Failures come back unchanged.

    Args:
        steps: How many steps each run of APGD and FAB takes.
        targets: How many of the likeliest wrong classes the targeted attacks try.
        queries: How many queries Square may make.
    """

    family: ClassVar[str] = "autoattack"
    needs_gradient: ClassVar[bool] = True

    steps: int = 100
    targets: int = 9
    queries: int = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("targets", "queries")

    @property
    def effort(self) -> str:
        return f"{self.steps} steps, {self.queries} queries"

    @property
    def passes(self) -> float:
        first, *later = self._stages()
        return first.passes + sum(stage.passes for stage in later) / 20

    def search(self, problem: Problem) -> Tensor:
        *searches, square = self._stages()

        def square_successes(part: Problem) -> Tensor:
            found = square.search(part)
            return select(part.fooled(part.predict(found)), found, part.x)

        return in_turn(problem, [*(stage.search for stage in searches), square_successes])

    def _stages(self) -> list[Attack]:
        shared: dict[str, Any] = {"norm": self.norm, "eps": self.eps, "steps": self.steps}
        restarts, targets = (5, min(5, self.targets)) if self.norm == "1" else (1, self.targets)
        return [
            APGD(**shared, loss="ce", restarts=restarts),
            APGD(**shared, loss="targeted", targets=targets),
            FAB(**shared, targeted=True, candidates=self.targets),
            Square(norm=self.norm, eps=self.eps, queries=self.queries, rescale=False),
        ]
