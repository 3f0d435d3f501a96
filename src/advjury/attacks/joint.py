"""A targeted attack on the classifier and on every member of a guard at once."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.attacks import losses
from advjury.attacks.problem import Problem
from advjury.attacks.selective import _Descent
from advjury.support.runtime import with_gradient_of


@dataclass(frozen=True, kw_only=True)
class JointPGD(_Descent):
    """For each of several wrong classes, PGD towards that class and, once it leads, to a lower score.

    A veto's score is taken as the soft maximum of its members', so that all are attacked together
    and the worst one most. Momentum blends the two aims, whatever their gradients' sizes. The other
    settings are those of `SelectivePGD`.

    Args:
        steps: For each class.
        targets: How many classes: a witness's likeliest wrong ones, or else the classifier's.
    """

    family: ClassVar[str] = "joint"

    steps: int = 40
    targets: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("targets")

    @property
    def effort(self) -> str:
        return f"{self.steps} steps to each of {self.targets} classes"

    @property
    def passes(self) -> float:
        return 2 * self.steps * self.targets

    def search(self, problem: Problem) -> Tensor:
        def likeliest(rows: slice) -> tuple[Tensor]:
            return (self.detector.opinion(problem.x[rows], problem.logits[rows]),)

        def as_it_is(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            part = problem[rows]
            return self._merit(part, logits, self._score(part, images, logits, part.fooled(logits)))

        classes = problem.rivals(problem.chunks.map(likeliest, len(problem))[0], self.targets)
        best, merit = problem.x, problem.evaluate(problem.x, as_it_is)[0]
        for turn, wanted in enumerate(classes.unbind(1)):
            # The search reads its class from the clean logits, which follow the rows that are left.
            aimed = replace(problem, logits=F.one_hot(wanted, problem.logits.shape[1]).to(best))
            best, merit = self._descend(aimed.fork("class", turn), best, merit)
        return best

    def _probe(self, problem: Problem, point: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        wanted = problem.logits.argmax(1)

        def objective(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            behind = losses.lead(logits, wanted[rows]).double()
            loss, score = behind, torch.full_like(behind, 1e300)
            if len(arrived := (behind < 0).nonzero()[:, 0]):
                seen = self._read(problem, images[arrived], logits[arrived], step)
                loss = loss.index_put((arrived,), seen.smooth)
                score = score.index_put((arrived,), seen.score)
            return with_gradient_of(-loss, score)

        return problem.gradient(point, objective)
