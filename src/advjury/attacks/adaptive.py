"""Attacks that know a detector: what they share, the one of AGREE's paper, and one by queries."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.attacks import losses
from advjury.attacks.base import Attack
from advjury.attacks.gradient import PGD
from advjury.attacks.objectives import aim, canonical
from advjury.attacks.problem import Objective, Problem
from advjury.attacks.square import Square
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.support.chunks import Chunks
from advjury.support.identity import identify

_TIER = 2000  # more than asinh spans in float64


class Reading(NamedTuple):
    """What a detector makes of N images, in float64 and with gradients."""

    score: Tensor
    """[N]."""
    votes: Tensor
    """[N, K]: the log-odds of an aggregate's members, or else the detector's own."""
    features: Tensor
    """[N, F]: those of all its members."""
    smooth: Tensor
    """[N]: the score or, for a veto, a soft maximum that every member has a part in."""


class Target(Protocol):
    """A fitted detector as its attacker sees it. `detectors.target` has the implementation."""

    floor: float
    """The lowest score of a natural image. Going below it gains nothing."""
    version: str
    """A hash of all that decides its readings."""

    def move(self, device: torch.device) -> None: ...

    def read(
        self, classifier: Classifier, images: Tensor, logits: Tensor, draws: int, label: int = 0
    ) -> Reading:
        """A random detector is averaged over `draws`, which differ for each `label`."""

    def opinion(self, images: Tensor, logits: Tensor) -> Tensor:
        """Logits [N, classes]: its witnesses', or else the classifier's `logits`."""

    def guides(self, classifier: Classifier) -> tuple[Tensor, Reading]:
        """The logits and the reading of some natural images."""


@dataclass(frozen=True, kw_only=True)
class Adaptive(Attack):
    """An attack on a classifier and a detector together. Call it as `attack(guard, x, y)`.

    Args:
        against: The detector's name. By default the one that decides in the guard; in an
            experiment, each of the suite's detectors.
        draws: A random detector is averaged over so many, none of which it is judged on.
    """

    needs_float32: ClassVar[bool] = True

    against: str | None = None
    draws: int = 4
    _target: Target | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("draws")
        require(
            self.option("surrogate") is None, "An attack that knows the guard takes no surrogate."
        )

    @property
    def reads_logits(self) -> bool:
        return True  # also where a gradient attack is the other base

    def aimed_at(self, target: Target) -> Self:
        """This attack, ready to be run on the classifier alone."""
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
        key = "detector" if "target" in self.options else "target"
        own = {} if self._target is None else {key: self._target.version}
        return own | (super().inputs if self._bundled else {"code": identify(type(self))})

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
        chunks = Chunks(max(2, problem.chunks.size // 2))  # a detector holds many passes' graphs
        return arm.search(dataclasses.replace(problem, chunks=chunks))

    def _read(self, problem: Problem, images: Tensor, logits: Tensor, label: int = 0) -> Reading:
        return self.detector.read(problem.classifier, images, logits, self.draws, label)

    def _score(
        self, problem: Problem, images: Tensor, logits: Tensor, wanted: Tensor, label: int = 0
    ) -> Tensor:
        """The score [N] where `wanted` [N], and 0 elsewhere: detectors cost more than a sync."""
        scores, rows = logits.new_zeros(len(logits), dtype=torch.float64), wanted.nonzero()[:, 0]
        if not len(rows):
            return scores
        return scores.index_put(
            (rows,), self._read(problem, images[rows], logits[rows], label).score
        )

    def _merit(self, problem: Problem, logits: Tensor, score: Tensor) -> Tensor:
        """[N]: any wrong prediction ranks above any right one, and then a lower score does.

        It is above 0 once nothing is left to gain.
        """
        fooled, lead = problem.fooled(logits), losses.lead(logits, problem.goals).double()
        score = score.nan_to_num(torch.inf)
        merit = torch.where(fooled, -score.asinh(), lead.asinh() - _TIER) - _TIER
        return merit.masked_fill(fooled & (score < self.detector.floor), torch.inf)


@dataclass(frozen=True, kw_only=True)
class Penalised(Adaptive, PGD):
    """AGREE's adaptive attack (B.3.1): PGD on ℓ + α·Σₖ BCE(dₖ, t). It returns the last step.

    dₖ are the log-odds of an aggregate's members, or those of the one detector. t is 1 while the
    image is misclassified, so until then the second term pushes towards "adversarial". Both terms
    are per image; in the authors' code α is in effect α / 500 for all losses but `ace`.

    Args:
        alpha: α.
        natural: Push towards "natural" throughout.
    """

    family: ClassVar[str] = "penalised"
    takes_target: ClassVar[bool] = False

    alpha: float = 1.0
    natural: bool = False

    def objective(self, problem: Problem) -> Objective:
        def value(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            labels, votes = problem.y[rows], self._read(problem, images, logits).votes
            wrong = (logits.argmax(1) != labels) | self.natural
            penalty = F.softplus(torch.where(wrong[:, None], -votes, votes)).sum(1)
            if (loss := canonical(self.loss)) not in list(losses.LOSSES):
                return aim(loss, problem)(images, logits, rows) + self.alpha * penalty
            return (
                losses.unscaled(loss, logits, labels, problem.logits[rows]) + self.alpha * penalty
            )

        return value


@dataclass(frozen=True, kw_only=True)
class AdaptiveSquare(Adaptive, Square):
    """Square, which first fools the classifier and then lowers the score while that holds.

    It needs no gradient of either, so it also shows where gradients mislead.
    """

    family: ClassVar[str] = "adaptive-square"

    queries: int = 1000

    @property
    def passes(self) -> float:
        return self.queries

    def objective(self, problem: Problem) -> Objective:
        def value(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            part = problem[rows]
            return self._merit(part, logits, self._score(part, images, logits, part.fooled(logits)))

        return value

    def _finished(self, problem: Problem) -> Tensor:
        return torch.zeros_like(problem.correct)
