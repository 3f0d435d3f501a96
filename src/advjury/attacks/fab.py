"""The fast adaptive boundary attack seeks the smallest perturbation in L∞, L2 or L1."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack
from advjury.attacks.deepfool import nearest_boundary
from advjury.attacks.engine.problem import Problem, in_turn
from advjury.attacks.norms import select
from advjury.support.torch_modes import per_row

# The paper's α_max, η and β.
_MAX_BIAS, _OVERSHOOT, _RETREAT = 0.1, 1.05, 0.9


@dataclass(frozen=True, kw_only=True)
class FAB(Attack):
    """FAB (Croce and Hein, 2020, algorithm 1) returns the closest success, or the clean image.

    Each step linearises the nearest boundary, projects both the iterate and the clean image onto
    it inside [0, 1], and mixes the two. In place of the paper's final search, the result is
    bisected towards the clean image.

    Args:
        norm: The norm in which the change is minimised: `inf`, `2` or `1`.
        eps: If given, only successes within it count, and an image stops at the first run with one.
        steps: How many steps each run takes.
        candidates: How many of the likeliest wrong classes are considered.
        targeted: Make one run for each candidate, instead of one that differentiates them all.
        restarts: Runs after the first start at random, at half the best distance.
    """

    family: ClassVar[str] = "fab"
    needs_gradient: ClassVar[bool] = True
    takes_target: ClassVar[bool] = True

    norm: str = "inf"
    eps: float | None = None
    steps: int = 100
    candidates: int = 9
    targeted: bool = False
    restarts: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("candidates", "restarts")

    @property
    def passes(self) -> float:
        step = 3 * self.candidates if self.targeted else 2 + self.candidates
        return self.restarts * self.steps * step

    def search(self, problem: Problem) -> Tensor:
        count = problem.rivals(problem.logits, self.candidates).shape[1]
        ranks = [slice(r, r + 1) for r in range(count)] if self.targeted else [slice(count)]
        runs = [(rank, restart > 0) for rank in ranks for restart in range(self.restarts)]
        turns = [runs] if self.eps is None else [[run] for run in runs]
        return in_turn(problem, [partial(self._closest, turn) for turn in turns])

    def _closest(self, runs: list[tuple[slice, bool]], problem: Problem) -> Tensor:
        x = best = problem.x
        distance = x.new_full((len(x),), torch.inf)
        rivals = problem.rivals(problem.logits, self.candidates)
        for run, (ranks, random_start) in enumerate(runs):
            point = x
            if random_start:
                radius = distance.nan_to_num(posinf=self.eps or 1) / 2
                noise = norms.random_direction(x, self.norm, problem.draws.fork(run))
                point = problem.visible((x + per_row(radius, x) * noise).clamp(0, 1))
            for _ in range(self.steps):
                point = self._step(problem, point, rivals[:, ranks])
                fooled = problem.fooled(problem.predict(point))
                length = norms.size(point - x, self.norm)
                closer = fooled & (length < distance)
                best, distance = select(closer, point, best), torch.where(closer, length, distance)
                point = select(fooled, x.lerp(point, _RETREAT), point)
        best = _pull_back(problem, best)
        if self.eps is None:
            return best
        return select(norms.size(best - x, self.norm) <= self.eps, best, x)

    def _step(self, problem: Problem, point: Tensor, classes: Tensor) -> Tensor:
        x = problem.x
        gap, normal = nearest_boundary(problem, point, classes, self.norm)
        gap_at_x = gap + (normal * (x - point)).flatten(1).sum(1)
        from_point = norms.to_hyperplane(point, normal, -gap, self.norm)
        from_x = norms.to_hyperplane(x, normal, -gap_at_x, self.norm)
        near, far = norms.size(from_point, self.norm), norms.size(from_x, self.norm)
        bias = per_row((near / (near + far).clamp(min=1e-30)).clamp(max=_MAX_BIAS), x)
        return (point + _OVERSHOOT * from_point).lerp(x + _OVERSHOOT * from_x, bias).clamp(0, 1)


def _pull_back(problem: Problem, point: Tensor) -> Tensor:
    """Return the closest success that bisection finds on the last tenth of the way to `point`."""
    x, best = problem.x, point
    scale = x.new_ones(len(x))
    for halving in range(1, 6):
        tried = scale - (1 - _RETREAT) / 2**halving
        candidate = x.lerp(point, per_row(tried, x))
        fooled = problem.fooled(problem.predict(candidate))
        best, scale = select(fooled, candidate, best), torch.where(fooled, tried, scale)
    return best
