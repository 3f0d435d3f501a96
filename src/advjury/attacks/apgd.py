"""Auto-PGD: projected gradient ascent that chooses its own step size."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.attacks.base import Attack
from advjury.attacks.norms import select
from advjury.attacks.problem import Objective, Problem, in_turn
from advjury.errors import unknown
from advjury.runtime import per_row

_LOSSES = ("ce", "dlr", "targeted", *losses.LOSSES)


@dataclass(frozen=True, kw_only=True)
class APGD(Attack):
    """APGD (Croce and Hein, 2020, algorithm 1; for L1, Croce and Hein, 2021).

    It takes every step and returns the last misclassified iterate. An image that it cannot fool,
    or that is misclassified already, comes back unchanged.

    Args:
        norm: `inf`, `2` or `1`.
        eps: The budget.
        steps: Of each run.
        loss: `ce` (or `ace`), `dlr`, `targeted` (DLR towards one class), `kl`, `fr` or `gini`.
        restarts: Runs from new random starts, for the images that are not fooled yet.
        targets: How many of the likeliest wrong classes `targeted` tries in turn.
    """

    family: ClassVar[str] = "apgd"

    norm: str = "inf"
    eps: float = 8 / 255
    steps: int = 100
    loss: str = "ce"
    restarts: int = 1
    targets: int = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("restarts", "targets")
        if self.loss not in _LOSSES:
            raise unknown("loss", self.loss, _LOSSES)

    @property
    def effort(self) -> str:
        return f"{self.steps} steps"

    @property
    def passes(self) -> float:
        runs = self.restarts * (self.targets if self.loss == "targeted" else 1)
        return (2 * self.steps + 1) * (1 + (runs - 1) / 4)

    def objective(self, problem: Problem, rank: int) -> Objective:
        """What the steps raise. `rank` counts the targets from 0."""
        y = problem.y
        if self.loss == "targeted":
            targets = problem.rivals(problem.logits, rank + 1)[:, rank]
            return lambda images, logits, rows: losses.dlr(logits, y[rows], targets[rows])
        if self.loss == "dlr":
            return lambda images, logits, rows: losses.dlr(logits, y[rows])
        loss = losses.LOSSES["ace" if self.loss == "ce" else self.loss]
        return lambda images, logits, rows: loss(logits, y[rows], problem.logits[rows])

    def search(self, problem: Problem) -> Tensor:
        ranks = min(self.targets, problem.logits.shape[1] - 1) if self.loss == "targeted" else 1
        runs = [partial(self._run, rank) for rank in range(ranks) for _ in range(self.restarts)]
        return in_turn(problem, runs)

    def _run(self, rank: int, problem: Problem) -> Tensor:
        objective, x = self.objective(problem, rank), problem.x
        if self.norm != "1":
            start = x + self.eps * norms.random_direction(x, self.norm, problem.draws)
            return _with_momentum(problem, objective, start, self.norm, self.eps, self.steps).found
        # As in AutoAttack, two larger balls come first, and only the last one's successes count.
        start = x + problem.draws.normal(*x.shape[1:])
        warm_up = 3 * self.steps // 10
        for radius in (3 * self.eps, 2 * self.eps) if warm_up else ():
            start = _sparse(problem, objective, start, radius, warm_up, radius < 3 * self.eps).best
        steps = self.steps - 2 * warm_up
        return _sparse(problem, objective, start, self.eps, steps, warm_up > 0).found


class _Path:
    """A run's current point, its best so far, and its last success."""

    def __init__(self, problem: Problem, objective: Objective, start: Tensor) -> None:
        self.problem, self.objective = problem, objective
        self.value, self.gradient, logits = problem.gradient(start, objective)
        self.point = self.best = start
        self.best_value, self.best_gradient = self.value, self.gradient
        self.found = select(problem.fooled(logits), start, problem.x)

    def move(self, point: Tensor, last: bool) -> None:
        if last:  # nothing would use its gradient
            self.value, logits = self.problem.evaluate(point, self.objective)
        else:
            self.value, self.gradient, logits = self.problem.gradient(point, self.objective)
        self.point = point
        self.found = select(self.problem.fooled(logits), point, self.found)
        better = self.value > self.best_value
        self.best = select(better, point, self.best)
        self.best_gradient = select(better, self.gradient, self.best_gradient)
        self.best_value = torch.where(better, self.value, self.best_value)

    def return_to_best(self, rows: Tensor) -> None:
        self.point = select(rows, self.best, self.point)
        self.gradient = select(rows, self.best_gradient, self.gradient)


def _with_momentum(
    problem: Problem, objective: Objective, start: Tensor, norm: str, eps: float, steps: int
) -> _Path:
    x = problem.x
    path = _Path(problem, objective, norms.confine(start, x, norm, eps))
    previous, length = path.point, x.new_full((len(x),), 2 * eps)
    gap, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    checkpoint, checked_value = gap, path.best_value
    rises, halved = torch.zeros_like(length), torch.ones_like(length, dtype=torch.bool)
    for step in range(1, steps + 1):
        point, value = path.point, path.value
        ahead = point + per_row(length, x) * norms.ascent(path.gradient, norm)
        ahead = norms.confine(ahead, x, norm, eps)
        if step > 1:
            ahead = point + 0.75 * (ahead - point) + 0.25 * (point - previous)
            ahead = norms.confine(ahead, x, norm, eps)
        previous = point
        path.move(ahead, last=step == steps)
        rises += path.value > value
        if step == checkpoint:
            halved = (rises <= 0.75 * gap) | (~halved & (path.best_value <= checked_value))
            length = torch.where(halved, length / 2, length)
            path.return_to_best(halved)
            gap = max(gap - shrink, shortest)
            checkpoint, checked_value, rises = step + gap, path.best_value, torch.zeros_like(rises)
    return path


def _sparse(
    problem: Problem, objective: Objective, start: Tensor, eps: float, steps: int, warm: bool
) -> _Path:
    x = problem.x
    path = _Path(problem, objective, norms.project_l1(start, x, eps))

    def support() -> Tensor:
        return (path.best != x).flatten(1).sum(1)

    length = x.new_full((len(x),), eps)
    used = support() if warm else torch.full_like(length, x[0].numel())
    moved = used / 1.5 if warm else used / 5
    for step in range(1, steps + 1):
        ascent = norms.sparse_ascent(path.gradient, path.point, moved.ceil())
        ahead = norms.project_l1(path.point + per_row(length, x) * ascent, x, eps)
        path.move(ahead, last=step == steps)
        if step % max(int(0.04 * steps), 1) == 0:
            before, used = used, support()
            sparser = used < 0.95 * before
            moved = used / 1.5
            length = torch.where(sparser, eps, (length / 1.5).clamp(min=eps / 10))
            path.return_to_best(sparser)
    return path
