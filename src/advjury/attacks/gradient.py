"""FGSM, BIM and PGD: one loop of projected gradient ascent."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack
from advjury.attacks.losses import LOSSES
from advjury.attacks.problem import Objective, Problem
from advjury.errors import require, unknown
from advjury.runtime import per_row


@dataclass(frozen=True, kw_only=True)
class _GradientAttack(Attack):
    norm: str = "inf"
    eps: float = 8 / 255
    loss: str = "ace"
    random_start: bool = False
    sparsity: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in LOSSES:
            raise unknown("loss", self.loss, LOSSES)
        require(
            self.sparsity is None or (self.norm == "1" and 0 < self.sparsity <= 1),
            "sparsity is the share of values that an L1 step moves. Give it with norm 1, "
            "above 0 and at most 1, such as 0.01.",
        )

    @property
    def _schedule(self) -> tuple[int, float]:
        """The number of steps and their length."""
        return 1, self.eps

    @property
    def passes(self) -> float:
        return 2 * self._schedule[0]

    @property
    def stack_key(self) -> Hashable:
        own_search = type(self).search is not _GradientAttack.search
        return None if own_search else (_GradientAttack, self.norm, self.sparsity)

    def objective(self, problem: Problem) -> Objective:
        """What the steps raise."""
        loss = LOSSES[self.loss]
        return lambda images, logits, rows: loss(logits, problem.y[rows], problem.logits[rows])

    def search(self, problem: Problem) -> Tensor:
        return _ascend([self], problem)

    @classmethod
    def search_stacked(cls, arms: Sequence[Self], problem: Problem) -> Tensor:
        return arms[0].search(problem) if len(arms) == 1 else _ascend(arms, problem)


def _ascend(arms: Sequence[_GradientAttack], problem: Problem) -> Tensor:
    """Run arms of one norm side by side; each leaves the stack after its last step."""
    count, norm, sparsity = len(problem) // len(arms), arms[0].norm, arms[0].sparsity
    parts = [problem[index * count : (index + 1) * count] for index in range(len(arms))]
    points = [
        norms.random_point(part.x, norm, arm.eps, part.draws) if arm.random_start else part.x
        for arm, part in zip(arms, parts, strict=True)
    ]
    places = torch.arange(len(problem), device=problem.x.device).split(count)
    taken = 0
    for until in sorted({arm._schedule[0] for arm in arms}):
        live = [index for index, arm in enumerate(arms) if arm._schedule[0] >= until]
        stack = problem[torch.cat([places[index] for index in live])]
        objective = _side_by_side([arms[index].objective(parts[index]) for index in live], count)
        x, point = stack.x, torch.cat([points[index] for index in live])
        eps = torch.cat([x.new_full((count,), arms[index].eps) for index in live])
        length = torch.cat([x.new_full((count,), arms[index]._schedule[1]) for index in live])
        for _ in range(until - taken):
            _, gradient, _ = stack.gradient(point, objective)
            if sparsity is None:
                point = point + per_row(length, x) * norms.ascent(gradient, norm)
                point = norms.confine(point, x, norm, eps)
            else:
                moved = torch.full_like(eps, round(sparsity * x[0].numel()))
                point = point + per_row(length, x) * norms.sparse_ascent(gradient, point, moved)
                point = norms.project_l1(point, x, eps)
        for index, piece in zip(live, point.split(count), strict=True):
            points[index] = piece
        taken = until
    return torch.cat(points)


def _side_by_side(objectives: Sequence[Objective], count: int) -> Objective:
    """One objective for a stack in which each of `objectives` has `count` rows."""

    def stacked(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
        values = []
        for index in range(rows.start // count, (rows.stop - 1) // count + 1):
            first = index * count
            start, stop = max(rows.start, first), min(rows.stop, first + count)
            here = slice(start - rows.start, stop - rows.start)
            own = slice(start - first, stop - first)
            values.append(objectives[index](images[here], logits[here], own))
        return torch.cat(values)

    return stacked


@dataclass(frozen=True, kw_only=True)
class FGSM(_GradientAttack):
    """One step of size `eps` (Goodfellow et al., 2015).

    Args:
        norm: `inf`, `2` or `1`.
        eps: The budget, in pixels of [0, 1].
        loss: `ace`, `kl`, `fr` or `gini`.
        random_start: Start at a random point of the ball, as MEAD does.
        sparsity: For L1, the share of the values that a step moves, followed by the exact
            projection (Tramèr and Boneh, 2019). By default the step is dense, as in MEAD.
    """

    family: ClassVar[str] = "fgsm"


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
    def _schedule(self) -> tuple[int, float]:
        return self.steps, self.eps / 4 if self.step_size is None else self.step_size


@dataclass(frozen=True, kw_only=True)
class PGD(BIM):
    """BIM from a random start (Madry et al., 2018)."""

    family: ClassVar[str] = "pgd"

    random_start: bool = True
