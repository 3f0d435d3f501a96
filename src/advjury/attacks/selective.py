"""These gradient attacks aim at a classifier and a detector together, and return their best step."""

import copy
import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.attacks.adaptive import Adaptive
from advjury.attacks.base import Bounded, optional
from advjury.attacks.engine.problem import Problem, Unfinished
from advjury.attacks.norms import select
from advjury.errors import require
from advjury.support.torch_modes import per_row, with_gradient_of

_LAST_STEP_SHARE = 0.02  # of the first


@dataclass(frozen=True, kw_only=True)
class _Descent(Bounded, Adaptive):
    """These attacks take signed steps towards a wrong class and a low detector score.

    Args:
        steps: How many steps it takes.
        step_size: The first step's length; `eps / 2` by default.
        momentum: The share of the earlier direction that a step keeps.
        random_start: Start at a random point of the ball.
    """

    needs_gradient: ClassVar[bool] = True

    steps: int = 100
    step_size: float | None = None
    momentum: float = 0.75
    random_start: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.momentum < 1, f"momentum must be below 1, not {self.momentum:g}.")

    @property
    def passes(self) -> float:
        return 2 * self.steps

    @abstractmethod
    def _probe(self, problem: Problem, point: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the score [N] where `point` is misclassified, the next direction, and the logits."""

    def search(self, problem: Problem) -> Tensor:
        merit = problem.x.new_full((len(problem),), -torch.inf, dtype=torch.float64)
        return self._descend(problem, problem.x, merit)[0]

    def _descend(self, problem: Problem, best: Tensor, merit: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `best` points so far and their `merit` [N], after one more descent."""
        unfinished, point = Unfinished(problem), problem.x
        rows, merits = torch.arange(len(problem), device=merit.device), merit.clone()
        if self.random_start:
            point = norms.random_point(point, self.norm, self.eps, problem.draws)
        velocity = torch.zeros_like(point)
        for step in range(self.steps + 1):
            state = unfinished.drop(step, merit > 0, best, point, merit, velocity, rows)
            _, best, point, merit, velocity, rows = state
            if not unfinished:
                break
            part = unfinished.problem
            tried = norms.to_8_bits(point, part.x, *self.ball) if self.quantize else point
            score, direction, logits = self._probe(part, tried, step)
            new_merit = self._merit(part, logits, score)
            best = select(new_merit > merit, part.visible(tried), best)
            merit = new_merit.maximum(merit)
            merits[rows] = merit
            # Where the score is flat, the best guess is that less change is less suspicious.
            flat = part.fooled(logits) & (norms.size(direction, "inf") == 0)
            direction = select(flat, part.x - point, direction)
            velocity = self.momentum * velocity + norms.unit(direction, "1")
            point = point + self._length(step) * norms.ascent(velocity, self.norm)
            point = norms.confine(point, part.x, self.norm, self.eps)
        return unfinished.finish(best), merits

    def _length(self, step: int) -> float:
        first = self.eps / 2 if self.step_size is None else self.step_size
        remaining = (1 + math.cos(math.pi * step / max(1, self.steps))) / 2
        return first * (_LAST_STEP_SHARE + (1 - _LAST_STEP_SHARE) * remaining)


@dataclass(frozen=True, kw_only=True)
class SelectivePGD(_Descent):
    """This adaptive attack aims at a wrong class until that leads, and then at a lower score.

    After Bryniarski et al. (2021), with momentum and steps that shrink along a cosine. An image
    stops once it is misclassified with a score below that of every natural image.

    Args:
        confidence: The lead in logits that the wrong class needs before a step goes to the score.
        further_steps: An image that is not yet misclassified and accepted gets a second descent of
            so many steps, which stops as soon as it is.
    """

    family: ClassVar[str] = "selective"

    confidence: float = 0.0
    further_steps: int = optional(0)

    @property
    def effort(self) -> str:
        return super().effort + f" and up to {self.further_steps} more" * bool(self.further_steps)

    @property
    def passes(self) -> float:
        return super().passes + self.further_steps / 5  # a guess: few images need them

    def search(self, problem: Problem) -> Tensor:
        best = super().search(problem)
        if not self.further_steps:
            return best
        until_accepted = copy.copy(self.detector)
        until_accepted.floor = until_accepted.threshold
        longer = replace(self, steps=self.further_steps).aimed_at(until_accepted)
        merit = problem.evaluate(best, longer._merit_objective(problem))[0]
        return longer._descend(problem.fork("further"), best, merit)[0]

    def _probe(self, problem: Problem, point: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        def objective(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            part = problem[rows]
            score = self._score(part, images, logits, part.fooled(logits), step)
            ahead = part.fooled(logits, self.confidence)
            return with_gradient_of(
                torch.where(ahead, -score, losses.lead(logits, part.goals)), score
            )

        return problem.gradient(point, objective)


@dataclass(frozen=True, kw_only=True)
class OrthogonalPGD(SelectivePGD):
    """This `SelectivePGD` keeps each step orthogonal to the other aim (Bryniarski et al., 2021)."""

    family: ClassVar[str] = "orthogonal"

    def _probe(self, problem: Problem, point: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        def hiding(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            score = self._read(problem, images, logits, step).score
            return with_gradient_of(-score, score)

        _, to_fool, logits = problem.gradient(point, problem.lead)
        score, to_hide, _ = problem.gradient(point, hiding)
        ahead = problem.fooled(logits, self.confidence)
        pursued = norms.unit(select(ahead, to_hide, to_fool), "2")
        other = norms.unit(select(ahead, to_fool, to_hide), "2")
        overlap = (pursued * other).flatten(1).sum(1)
        # Only a conflict is removed: where the aims agree, projecting would throw progress away.
        orthogonal = pursued - per_row(overlap.clamp(max=0), pursued) * other
        return score, select(overlap > -0.999, orthogonal, pursued), logits


@dataclass(frozen=True, kw_only=True)
class FeatureMatching(_Descent):
    """This attack copies the logits and detector features of a natural image of another class.

    After Sabour et al. (2016) and Tramèr et al. (2020). That image, the guide, is the least
    suspicious one of the likeliest wrong class. No gradient passes through the detector's head. In
    a run the guides come from the calibration split, and on a guard from the attacked batch itself.
    An image without a guide takes the steps of `SelectivePGD`.
    """

    family: ClassVar[str] = "matching"
    takes_target: ClassVar[bool] = False

    def _probe(self, problem: Problem, point: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        guide_logits, guides = self.detector.guides(problem.classifier)
        order = guides.score.argsort(stable=True)
        classes = guide_logits.argmax(1)[order]
        appeal = problem.logits[:, classes].masked_fill(classes == problem.y[:, None], -torch.inf)
        chosen, guided = order[appeal.argmax(1)], appeal.isfinite().any(1)

        def objective(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            reading = self._read(problem, images, logits, step)
            distance = _distance(logits, guide_logits, chosen[rows])
            distance = distance + _distance(reading.features, guides.features, chosen[rows])
            shortfall = (-losses.lead(logits, problem.y[rows])).clamp(min=0)
            distance = torch.where(guided[rows], distance, reading.score * (shortfall == 0))
            return with_gradient_of(-distance - shortfall, reading.score)

        return problem.gradient(point, objective)


def _distance(values: Tensor, naturals: Tensor, chosen: Tensor) -> Tensor:
    """Return the RMS distance [N] of `values` [N, F] from the `chosen` rows of `naturals` [M, F].

    Each column counts in units of the naturals' spread.
    """
    spread = naturals.std(0, correction=0)
    gaps = (values - naturals[chosen]) / torch.where(spread > 1e-6, spread, 1)
    return (gaps.square().mean(1) + 1e-12).sqrt()
