"""FGSM, BIM and PGD: one loop of projected gradient ascent."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack, Problem
from advjury.attacks.losses import LOSSES
from advjury.errors import unknown


@dataclass(frozen=True, kw_only=True)
class _GradientAttack(Attack):
    norm: str = "inf"
    eps: float = 8 / 255
    loss: str = "ace"
    random_start: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in LOSSES:
            raise unknown("loss", self.loss, LOSSES)

    def _ascend(self, problem: Problem, steps: int, step_size: float) -> Tensor:
        def objective(images: Tensor, logits: Tensor) -> Tensor:
            return LOSSES[self.loss](logits, problem.y, problem.logits)

        x = point = problem.x
        if self.random_start:
            point = norms.random_point(x, self.norm, self.eps, problem.draws)
        for _ in range(steps):
            _, gradient, _ = problem.gradient(point, objective)
            point = point + step_size * norms.ascent(gradient, self.norm)
            point = norms.confine(point, x, self.norm, self.eps)
        return point


@dataclass(frozen=True, kw_only=True)
class FGSM(_GradientAttack):
    """One step of size `eps` (Goodfellow et al., 2015).

    Args:
        norm: `inf`, `2` or `1`.
        eps: The budget, in pixels of [0, 1].
        loss: `ace`, `kl`, `fr` or `gini`.
        random_start: Start at a random point of the ball, as MEAD does.
    """

    family: ClassVar[str] = "fgsm"

    @property
    def passes(self) -> float:
        return 2

    def search(self, problem: Problem) -> Tensor:
        return self._ascend(problem, 1, self.eps)


@dataclass(frozen=True, kw_only=True)
class BIM(_GradientAttack):
    """Repeated small steps from the clean image (Kurakin et al., 2017); returns the last.

    Args:
        steps: How many.
        step_size: Their length in the attack's norm; `eps / 4` by default.
    """

    family: ClassVar[str] = "bim"

    steps: int = 10
    step_size: float | None = None

    @property
    def effort(self) -> str:
        return f"{self.steps} steps"

    @property
    def passes(self) -> float:
        return 2 * self.steps

    def search(self, problem: Problem) -> Tensor:
        step_size = self.eps / 4 if self.step_size is None else self.step_size
        return self._ascend(problem, self.steps, step_size)


@dataclass(frozen=True, kw_only=True)
class PGD(BIM):
    """BIM from a random start (Madry et al., 2018)."""

    family: ClassVar[str] = "pgd"

    random_start: bool = True
