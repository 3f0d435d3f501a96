"""AutoAttack: four attacks in turn."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from advjury.attacks.apgd import APGD
from advjury.attacks.base import USUAL_EPS, Attack
from advjury.attacks.fab import FAB
from advjury.attacks.norms import select
from advjury.attacks.problem import Problem, in_turn
from advjury.attacks.square import Square


@dataclass(frozen=True, kw_only=True)
class AutoAttack(Attack):
    """The standard AutoAttack (Croce and Hein, 2020): APGD-CE, targeted APGD, targeted FAB, Square.

    Each gets the images that are still classified correctly. For L1, APGD-CE has five restarts and
    targeted APGD at most five targets (Croce and Hein, 2021). Failures come back unchanged.

    Args:
        norm: `inf`, `2` or `1`.
        eps: The budget.
        steps: Of each run of APGD and FAB.
        targets: How many of the likeliest wrong classes the targeted attacks try.
        queries: Square's.
    """

    family: ClassVar[str] = "autoattack"
    needs_gradient: ClassVar[bool] = True

    norm: str = "inf"
    eps: float = USUAL_EPS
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

        def last(part: Problem) -> Tensor:
            found = square.search(part)
            return select(part.fooled(part.predict(found)), found, part.x)

        return in_turn(problem, [*(stage.search for stage in searches), last])

    def _stages(self) -> list[Attack]:
        shared: dict[str, Any] = {"norm": self.norm, "eps": self.eps, "steps": self.steps}
        restarts, targets = (5, min(5, self.targets)) if self.norm == "1" else (1, self.targets)
        return [
            APGD(**shared, loss="ce", restarts=restarts),
            APGD(**shared, loss="targeted", targets=targets),
            FAB(**shared, targeted=True, candidates=self.targets),
            Square(norm=self.norm, eps=self.eps, queries=self.queries, rescale=False),
        ]
