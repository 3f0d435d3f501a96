"""HopSkipJump walks along the decision boundary, and sees only the predicted class."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack
from advjury.attacks.engine.confirm_float32 import STRETCHES
from advjury.attacks.engine.problem import Problem, Unfinished, in_turn
from advjury.attacks.norms import select
from advjury.attacks.pgd import PGD
from advjury.errors import require
from advjury.support.torch_modes import per_row

_STARTS, _TARGETED_STARTS = 100, 30
_HALVINGS = 12  # of a jump, before it is given up
# Shares of the distance to the clean image. In 10 bits, a narrow probe measures only rounding error.
_PROBE_RADIUS, _ROUGH_PROBE_RADIUS = 0.01, 0.2
_PROBES_AT_ONCE = 16  # fixed, so that the draws and their sum do not depend on the batch


@dataclass(frozen=True, kw_only=True)
class HopSkipJump(Attack):
    """HopSkipJump (Chen et al., 2020, algorithm 2) returns the closest success that it saw.

    Step t estimates the boundary's normal from `probes`·√t random directions (equation 16), jumps
    ‖δ‖/√t along it, halves the jump until it is misclassified, and bisects back to the boundary.
    The start is misclassified noise. Since a classifier tends to give all fine noise one class,
    later tries are coarser, which the paper's are not. Without a start the image stays clean. For a
    target the paper starts from an image of that class. Here unbounded PGD makes one, if the model
    has gradients, and its passes are not counted as queries.

    The directions are random signs, where the paper's are Gaussian. In float16 it probes at 20% of
    its distance, since that precision could not resolve the usual 1%.

    Args:
        norm: The norm in which the change is minimised: `2` or `inf`.
        steps: The most steps that an image takes.
        probes: How many directions the first step tries.
        max_probes: The most directions that any step tries.
        queries: If given, the most queries that each image gets, including the check in float32.
    """

    family: ClassVar[str] = "hop"
    takes_target: ClassVar[bool] = True

    norm: str = "2"
    steps: int = 50
    probes: int = 100
    max_probes: int = 10_000
    queries: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("probes", "max_probes")
        require(self.norm != "1", "HopSkipJump works in norm 2 or inf. For norm 1, use Square.")

    @property
    def effort(self) -> str:
        return f"{self.steps} steps" if self.queries is None else f"{self.queries} queries"

    @property
    def passes(self) -> float:
        planned = sum(self._probes(step) + 15 for step in range(1, self.steps + 1))
        return planned if self.queries is None else min(planned, self.queries)

    def search(self, problem: Problem) -> Tensor:
        return in_turn(problem, [self._walk])

    def _probes(self, step: int) -> int:
        return min(int(self.probes * math.sqrt(step)), self.max_probes)

    def _walk(self, problem: Problem) -> Tensor:
        result = problem.x.clone()
        limit = torch.iinfo(torch.long).max if self.queries is None else self.queries
        reserved = 2 + len(STRETCHES) if problem.searcher.rough else 0
        allowance = torch.full_like(problem.y, max(0, limit - reserved))
        tries = _STARTS if problem.targets is None else _TARGETED_STARTS
        start, found, allowance = _first_success(problem, allowance, _noise, tries, problem.x)
        if problem.targets is not None and len(lost := problem[~found]):
            start[~found] = examples = _target_examples(lost)
            found[~found] = lost.fooled(lost.predict(examples))
        rows = found.nonzero()[:, 0]
        if not len(rows):
            return result
        problem, allowance = problem[rows], allowance[rows]
        x = problem.x
        # Finer than the probes' reach across the boundary, which is their radius / √d.
        bisections = math.ceil(math.log2(math.sqrt(x[0].numel()) / _probe_radius(problem)))
        point, allowance = self._bisect(problem, start[rows], bisections, allowance)
        best = point
        for step in range(1, self.steps + 1):
            # The last step takes what probes are left, after a reserve for its jump.
            probes = (allowance - bisections - 2).clamp(0, self._probes(step))
            max_probes = int(probes.max())
            if max_probes == 0:
                break
            normal = _normal(problem.fork("probes", step), point, probes, max_probes)
            normal = normal if problem.mask is None else normal * problem.mask
            length = norms.size(point - x, self.norm) / math.sqrt(step)
            jump = per_row(length, x) * norms.ascent(normal, self.norm)
            allowance = torch.where(probes > 0, allowance - probes, 0)
            ahead, _, allowance = _first_success(
                problem, allowance, _halved, _HALVINGS, point, jump
            )
            point, allowance = self._bisect(problem, ahead, bisections, allowance)
            closer = norms.size(point - x, self.norm) < norms.size(best - x, self.norm)
            best = select(closer, point, best)
        result[rows] = best
        return result

    def _bisect(
        self, problem: Problem, far: Tensor, count: int, allowance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the misclassified side of the boundary between `far` and the clean image."""
        x, point = problem.x, far
        scale, radius = x.new_ones(len(x)), norms.size(far - x, "inf")
        for halving in range(1, count + 1):
            tried = scale - 0.5**halving
            if self.norm == "2":
                candidate = x.lerp(far, per_row(tried, x))
            else:
                candidate = norms.confine(far, x, "inf", tried * radius)
            fooled = problem.fooled(problem.predict(candidate)) & (allowance >= halving)
            point, scale = select(fooled, candidate, point), torch.where(fooled, tried, scale)
        return point, (allowance - count).clamp(min=0)


def _probe_radius(problem: Problem) -> float:
    return _ROUGH_PROBE_RADIUS if problem.searcher.rough else _PROBE_RADIUS


def _noise(problem: Problem, attempt: int, point: Tensor) -> Tensor:
    """Return uniform noise: first in each pixel, then in blocks of changing size."""
    channels, *size = point.shape[1:]
    blocks = [max(side >> attempt % 6, 1) for side in size]
    noise = problem.draws.fork("start", attempt).uniform(channels, *blocks).to(point.dtype)
    return problem.visible(F.interpolate(noise, size))


def _target_examples(problem: Problem) -> Tensor:
    """Return images that are well inside their target classes. A zero gradient here is no stall."""
    uncounted = replace(problem, stalls=problem.stalls.clone())
    return problem.visible(PGD(eps=1, steps=50, step_size=0.02).search(uncounted))


def _halved(problem: Problem, attempt: int, point: Tensor, jump: Tensor) -> Tensor:
    return (point + jump / 2**attempt).clamp(0, 1)


def _first_success(
    problem: Problem,
    allowance: Tensor,
    propose: Callable[..., Tensor],
    attempts: int,
    point: Tensor,
    *state: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's first success or else `point`, which rows had one, and the queries left."""
    unfinished, allowance = Unfinished(problem), allowance.clone()
    found, done = torch.zeros_like(allowance, dtype=torch.bool), allowance <= 0
    rows, rest = torch.arange(len(point), device=point.device), list(state)
    for attempt in range(attempts):
        done, point, rows, *rest = unfinished.drop(attempt, done, point, rows, *rest)
        if not unfinished:
            break
        candidate = propose(unfinished.problem, attempt, point, *rest)
        fooled = unfinished.problem.fooled(unfinished.problem.predict(candidate)) & ~done
        allowance[rows] -= (~done).long()
        found[rows] |= fooled
        point, done = select(fooled, candidate, point), done | fooled | (allowance[rows] <= 0)
    return unfinished.finish(point), found, allowance


def _normal(problem: Problem, point: Tensor, probes: Tensor, max_probes: int) -> Tensor:
    """Return Σ (φ_b − mean φ)·u_b over `probes` [N] directions u_b with outcomes φ_b = ±1."""
    radius = _probe_radius(problem) * norms.size(point - problem.x, "2")
    signed, unsigned = torch.zeros_like(point), torch.zeros_like(point)
    balance = torch.zeros_like(radius)
    for first in range(0, max_probes, _PROBES_AT_ONCE):
        count = min(_PROBES_AT_ONCE, max_probes - first)
        # Random signs lie on the sphere as they are, and cost less than Gaussian draws.
        signs = problem.draws.fork(first).signs(count, *point.shape[1:]).to(point.dtype)
        reach = per_row(radius, signs) / math.sqrt(point[0].numel())
        tried = torch.addcmul(point[:, None], reach, signs).clamp_(0, 1)
        logits = problem.predict(tried.flatten(0, 1)).unflatten(0, (len(point), count))
        fooled = torch.stack([problem.fooled(one) for one in logits.unbind(1)], 1)
        counted = torch.arange(first, first + count, device=point.device) < probes[:, None]
        outcomes = (fooled.to(point.dtype) * 2 - 1) * counted
        weights = torch.stack([outcomes, counted.to(point.dtype)], 1)
        sums = (weights @ tried.sub_(point[:, None]).flatten(2)).unflatten(2, point.shape[1:])
        signed, unsigned = signed + sums[:, 0], unsigned + sums[:, 1]
        balance = balance + outcomes.sum(1)
    # Centring a unanimous answer would leave nothing.
    mean = torch.where(balance.abs() < probes, balance / probes.clamp(min=1), 0)
    return signed - per_row(mean, point) * unsigned
