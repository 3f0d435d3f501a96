"""Adaptive attacks know a detector. Here are their base class and a black-box one."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from advjury.attacks import losses
from advjury.attacks.base import Attack, optional
from advjury.attacks.engine.problem import Objective, Problem
from advjury.attacks.square import Square
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.support.chunks import Chunks
from advjury.support.code_hash import identify
from advjury.support.imports import is_bundled

MERIT_GAP = 2000  # more than asinh spans in float64


class Reading(NamedTuple):
    """A reading holds a detector's outputs for N images, in float64 and with gradients."""

    score: Tensor
    """The score [N] rises with suspicion."""
    votes: Tensor
    """The votes [N, K] are the log-odds of an aggregate's members, or of the single detector."""
    features: Tensor
    """The features [N, F] are those of all the detector's members."""
    smooth: Tensor
    """The smooth score [N] is the score or, for a veto, a soft maximum over the members."""


class Target(Protocol):
    """A target is a fitted detector as its attacker sees it. `detectors.attack_target` implements it."""

    floor: float
    """The floor is the lowest score of a natural image. Going below it gains nothing."""
    threshold: float
    """A score below the threshold is sure to be accepted."""
    version: str
    """The version is a hash of all that decides the detector's readings."""

    def move(self, device: torch.device) -> None: ...

    def read(
        self, classifier: Classifier, images: Tensor, logits: Tensor, draws: int, label: int = 0
    ) -> Reading:
        """Return the outputs, for a random detector averaged over `draws` that follow `label`."""

    def opinion(self, images: Tensor, logits: Tensor) -> Tensor:
        """Return the logits [N, classes] of the detector's witnesses, or else `logits`."""

    def guides(self, classifier: Classifier) -> tuple[Tensor, Reading]:
        """Return the logits and the reading of some natural images."""


@dataclass(frozen=True, kw_only=True)
class Adaptive(Attack):
    """An adaptive attack aims at a classifier and a detector. Call it as `attack(guard, x, y)`.

    Args:
        against: The name of the detector that the attack tries to evade. By default the guard's; in
            an experiment, the attack runs once for each of the suite's detectors.
        draws: For a detector that uses randomness, how many draws the attack averages over. The
            detector is judged with other draws.
        quantize: Search among 8-bit images, since rounding afterwards would undo much of the work.
            A group that rounds its images sets this. `penalised`, and the adaptive forms of Square
            outside L∞, are only rounded afterwards.
    """

    needs_float32: ClassVar[bool] = True

    against: str | None = None
    draws: int = 4
    quantize: bool = optional(False)
    _target: Target | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("draws")
        require(
            self.surrogate is None,
            "An adaptive attack uses the guard's own model, and takes no surrogate. Leave "
            "`surrogate` out.",
        )

    @property
    def reads_logits(self) -> bool:
        return True  # also where a gradient attack is the other base

    def aimed_at(self, target: Target) -> Self:
        """Return this attack with its detector attached, ready to run on the classifier alone."""
        return dataclasses.replace(self, _target=target)

    @property
    def detector(self) -> Target:
        if self._target is None:
            raise InputError(
                f"The attack '{self.family}' needs a fitted detector. Call it on a Guard, or list "
                "it under an experiment's `suites`."
            )
        return self._target

    @property
    def inputs(self) -> dict[str, Any]:
        key = "target" if self.target is None else "detector"
        hashes = {} if self._target is None else {key: self._target.version}
        code = super().inputs if is_bundled(type(self)) else {"code": identify(type(self))}
        return hashes | code

    @property
    def stack_key(self) -> Hashable:
        return None

    def __call__(
        self,
        classifier: Callable[[Tensor], Tensor],
        x: Tensor,
        y: Tensor | None = None,
        **aims: Any,
    ) -> Tensor:
        guard: Any = classifier
        if hasattr(guard, "as_target"):
            return self.aimed_at(guard.as_target(self.against, x))(guard.classifier, x, y, **aims)
        return super().__call__(classifier, x, y, **aims)

    @classmethod
    def search_stacked(cls, arms: Sequence[Self], problem: Problem) -> Tensor:
        (arm,) = arms
        arm.detector.move(problem.x.device)
        halved = Chunks(max(2, problem.chunks.size // 2))  # a detector holds many passes' graphs
        return arm.search(dataclasses.replace(problem, chunks=halved))

    def _read(self, problem: Problem, images: Tensor, logits: Tensor, label: int = 0) -> Reading:
        return self.detector.read(problem.classifier, images, logits, self.draws, label)

    def _score(
        self, problem: Problem, images: Tensor, logits: Tensor, wanted: Tensor, label: int = 0
    ) -> Tensor:
        """Return the score [N] where `wanted` [N], else 0. A detector costs more than a sync."""
        scores, rows = logits.new_zeros(len(logits), dtype=torch.float64), wanted.nonzero()[:, 0]
        if not len(rows):
            return scores
        return scores.index_put(
            (rows,), self._read(problem, images[rows], logits[rows], label).score
        )

    def _merit_objective(self, problem: Problem) -> Objective:
        """Return `_merit` as an objective, which scores only the misclassified images."""

        def value(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            part = problem[rows]
            return self._merit(part, logits, self._score(part, images, logits, part.fooled(logits)))

        return value

    def _merit(self, problem: Problem, logits: Tensor, score: Tensor) -> Tensor:
        """Return a rank [N] that puts any misclassification first, and then a lower score.

        It is above 0 once nothing is left to gain.
        """
        fooled, lead = problem.fooled(logits), losses.lead(logits, problem.goals).double()
        score = score.nan_to_num(torch.inf)
        merit = torch.where(fooled, -score.asinh(), lead.asinh() - MERIT_GAP) - MERIT_GAP
        return merit.masked_fill(fooled & (score < self.detector.floor), torch.inf)


@dataclass(frozen=True, kw_only=True)
class AdaptiveSquare(Adaptive, Square):
    """This Square attack first fools the classifier, and then lowers the score while that holds.

    It needs no gradient of either, so it also shows where gradients mislead.
    """

    family: ClassVar[str] = "adaptive-square"

    queries: int = 1000

    @property
    def passes(self) -> float:
        return self.queries

    def search(self, problem: Problem) -> Tensor:
        if self.quantize and self.norm == "inf":  # it tries corners, and these are whole levels
            eps = math.floor(255 * self.eps + 1e-4) / 255
            return dataclasses.replace(self, eps=eps, quantize=False).search(problem)
        return super().search(problem)

    def objective(self, problem: Problem) -> Objective:
        return self._merit_objective(problem)

    def _finished(self, problem: Problem) -> Tensor:
        return torch.zeros_like(problem.correct)
