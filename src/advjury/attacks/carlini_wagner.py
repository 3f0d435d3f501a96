"""Carlini and Wagner's attacks: Adam on the logit margin, in a tanh box."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack
from advjury.attacks.losses import lead
from advjury.attacks.norms import select
from advjury.attacks.problem import Problem, Unfinished
from advjury.errors import require
from advjury.runtime import per_row

# The box ends where tanh reaches this, not at 1, where a saturated pixel could never move again.
_EDGE = 0.9
_LIMIT = math.atanh(_EDGE)
_FASTEST = 0.3  # of the automatic learning rates


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(Attack):
    """Carlini and Wagner (2017, section VI). Returns the closest success, or the clean image.

    With m = z_y − max z_k, L2 minimises ‖δ‖² + c·max(m + κ, 0) and searches c for each image.
    L∞ lowers m inside a box of radius τ, which is the paper's penalty Σ max(|δ_i| − τ, 0) taken as
    a constraint, and bisects τ. In each round the learning rate falls along a cosine, which the
    paper's does not. L∞ with `eps` is MEAD's CWi: one fixed box, a constant learning rate, and a
    stop at the first success.

    Args:
        norm: `2` or `inf`.
        eps: For L∞, the fixed box. For L2, successes beyond it do not count.
        steps: Of each round.
        rounds: How many values of c or τ are tried.
        c: Its first value. By default four times what a linear model would need.
        confidence: κ, the lead that a wrong class needs.
        learning_rate: Adam's. By default it suits `steps` and, for L2, the image's linearised
            distance, so that short runs work on any data; in a fixed box it is 0.01.
    """

    family: ClassVar[str] = "cw"

    norm: str = "2"
    eps: float | None = None
    steps: int = 100
    rounds: int = 10
    c: float | None = None
    confidence: float = 0.0
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("steps", "rounds", "c", "learning_rate")
        require(self.norm != "1", "Carlini-Wagner works in norm 2 or inf. For norm 1, use FAB.")

    @property
    def _fixed_box(self) -> bool:
        return self.norm == "inf" and self.eps is not None

    @property
    def effort(self) -> str:
        return f"{self.steps * (1 if self._fixed_box else self.rounds)} steps"

    @property
    def passes(self) -> float:
        if self._fixed_box:
            return 2 * min(self.steps, 20)
        return self.steps * self.rounds * (2 if self.norm == "2" else 1)

    def search(self, problem: Problem) -> Tensor:
        found = problem.x.clone()
        enough = problem.fooled(problem.logits, self.confidence)
        rows = (~enough if self.confidence else problem.correct).nonzero()[:, 0]
        if len(rows):
            found[rows] = (self._l2 if self.norm == "2" else self._linf)(problem[rows])
        return found

    def _l2(self, problem: Problem) -> Tensor:
        x = best = problem.x
        distance = x.new_full((len(x),), torch.inf)
        too_small, enough = x.new_zeros(len(x)), distance
        _, first_gradient, _ = problem.gradient(x, problem.lead)
        c, rate = self._first_guess(problem, first_gradient)
        for _ in range(self.rounds):
            adam = _Adam(torch.zeros_like(x), torch.ones_like(x), x)
            succeeded = torch.zeros_like(c, dtype=torch.bool)
            for step in range(self.steps):
                point = adam.point()
                gradient, logits = first_gradient, problem.logits
                if step:
                    _, gradient, logits = problem.gradient(point, problem.lead)
                fooled, delta = problem.fooled(logits, self.confidence), point - x
                length = norms.size(delta, "2")
                closer = fooled & (length < distance)
                best, distance = select(closer, point, best), torch.where(closer, length, distance)
                succeeded |= fooled
                ascent = per_row(c * ~fooled, x) * gradient - 2 * delta
                adam.step(ascent, per_row(rate, x) * _cosine(step / self.steps))
            enough = torch.where(succeeded, c, enough)
            too_small = torch.where(succeeded, too_small, c)
            c = torch.where(enough.isfinite(), (too_small + enough) / 2, (c * 10).clamp(max=1e10))
            if self.learning_rate is None:
                rate = torch.where(enough.isfinite(), rate, (2 * rate).clamp(max=_FASTEST))
        return best if self.eps is None else select(distance <= self.eps, best, x)

    def _first_guess(self, problem: Problem, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """c [N] and the learning rate [N]. A linear model's δ is (m + κ)·g / ‖g‖², at c = 2‖δ‖ / ‖g‖."""
        missing = (
            self.confidence - lead(problem.logits, problem.y) + problem.clearance(problem.logits)
        )
        reach = (missing.to(gradient.dtype) / norms.size(gradient, "2") ** 2).nan_to_num(1, 1, 1)
        c = 8 * reach
        rate = (25 / self.steps * reach * norms.size(gradient, "inf")).clamp(1e-5, _FASTEST)
        return (
            c if self.c is None else torch.full_like(c, self.c),
            rate if self.learning_rate is None else torch.full_like(c, self.learning_rate),
        )

    def _linf(self, problem: Problem) -> Tensor:
        x = best = problem.x
        if self.eps is not None:
            return self._inside(problem, x, x.new_full((len(x),), self.eps))
        too_small, radius, enough = x.new_zeros(len(x)), x.new_ones(len(x)), x.new_ones(len(x))
        for _ in range(self.rounds):
            found = self._inside(problem, best, radius)
            length = norms.size(found - x, "inf")
            best, enough = select(length > 0, found, best), torch.where(length > 0, length, enough)
            too_small = torch.where(length > 0, too_small, radius)
            # A later round can succeed below a radius that failed.
            too_small = torch.where(too_small < enough, too_small, 0.9 * enough)
            radius = (too_small + enough) / 2
        return best

    def _inside(self, problem: Problem, start: Tensor, radius: Tensor) -> Tensor:
        """The first success within `radius` [N] in L∞, or the clean image."""
        x, left = problem.x, Unfinished(problem)
        reach = per_row(radius, x)
        adam = _Adam((x - reach).clamp(min=0), (x + reach).clamp(max=1), start)
        found, done = x, torch.zeros_like(radius, dtype=torch.bool)
        for step in range(self.steps):
            done, found, adam.state = left.drop(step, done, found, adam.state)
            if not left:
                break
            point = adam.point()
            _, gradient, logits = left.problem.gradient(point, left.problem.lead)
            fooled = left.problem.fooled(logits, self.confidence) & ~done
            found, done = select(fooled, point, found), done | fooled
            if self._fixed_box:
                adam.step(gradient, self.learning_rate or 0.01)
            else:
                rate = self.learning_rate or 6 / self.steps
                adam.step(gradient, rate * _cosine(step / self.steps))
        return left.finish(found)


class _Adam:
    """Adam's ascent on w, for the image centre + scale·tanh(w) between `low` and `high`."""

    def __init__(self, low: Tensor, high: Tensor, start: Tensor) -> None:
        centre, scale = (low + high) / 2, (high - low) / (2 * _EDGE)
        w = ((start - centre) / scale.clamp(min=1e-30)).clamp(-_EDGE, _EDGE).atanh()
        # One tensor [N, 5, ...], so that rows are dropped in one place.
        self.state = torch.stack([centre, scale, w, torch.zeros_like(w), torch.zeros_like(w)], 1)
        self._steps = 0

    def point(self) -> Tensor:
        centre, scale, w, _, _ = self.state.unbind(1)
        return torch.addcmul(centre, scale, w.tanh()).clamp_(0, 1)

    def step(self, gradient: Tensor, rate: float | Tensor) -> None:
        _, scale, w, mean, square = self.state.unbind(1)
        gradient = gradient * scale * (1 - w.tanh().square())
        self._steps += 1
        mean.lerp_(gradient, 0.1)
        square.lerp_(gradient.square(), 0.001)
        spread = (square / (1 - 0.999**self._steps)).sqrt_().add_(1e-12)
        w.addcdiv_(mean * (rate / (1 - 0.9**self._steps)), spread).clamp_(-_LIMIT, _LIMIT)


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
