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
    """For each of several wrong classes t, PGD on softplus(maxₖ≠t zₖ − zₜ) plus the detector's score.

    Members that vote on the label are asked about t from the first step, so a witness is turned
    together with the classifier. A veto's score is the soft maximum of its members', so that all
    are attacked at once and the worst one most. The other settings are those of `SelectivePGD`.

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
            return (self.target.opinion(problem.x[rows], problem.logits[rows]),)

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
            seen = self.target.read(
                problem.classifier, images, logits, self.draws, step, wanted[rows]
            )
            loss = F.softplus(losses.lead(logits, wanted[rows])) + seen.smooth
            # The score is the detector's own only where the classifier does say that class.
            arrived = logits.argmax(1) == wanted[rows]
            return with_gradient_of(-loss, torch.where(arrived, seen.score, 1e300))

        return problem.gradient(point, objective)
