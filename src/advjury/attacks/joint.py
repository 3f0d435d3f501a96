"""The joint attack targets the classifier and every member of a guard at once."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.attacks import losses
from advjury.attacks.engine.problem import Problem
from advjury.attacks.selective import _Descent
from advjury.support.torch_modes import with_gradient_of

_MIN_FLAT_SHARE = 0.1  # of an image's pixels


@dataclass(frozen=True, kw_only=True)
class JointPGD(_Descent):
    """This attack runs PGD towards each of several wrong classes, and then to a lower score.

    A veto's score is taken as the soft maximum of its members', so that all are attacked together
    and the worst one most. Momentum blends the two aims, whatever their gradients' sizes. The other
    settings are those of `SelectivePGD`.

    Long first steps can carry an image over a jump in the score, such as a change of the label that
    a member looks at, and no gradient leads back. So the best class is tried again with short steps.

    An image with large flat areas, such as a digit's background, is attacked once more with those
    left alone. Any noise there gives it away, and signed steps never return to exactly none.

    Args:
        steps: How many steps it takes towards each class.
        targets: How many classes: a witness's likeliest wrong ones, or else the classifier's.
        retries: How many more descents, with half as many steps of a quarter the length. The first
            starts at the image, and the others at random points.
    """

    family: ClassVar[str] = "joint"

    steps: int = 40
    targets: int = 3
    retries: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("targets")

    @property
    def effort(self) -> str:
        return f"{self.steps} steps to each of {self.targets} classes"

    @property
    def passes(self) -> float:
        return self.steps * (2 * self.targets + self.retries)

    def search(self, problem: Problem) -> Tensor:
        def opinion(rows: slice) -> tuple[Tensor]:
            return (self.detector.opinion(problem.x[rows], problem.logits[rows]),)

        classes = problem.rivals(problem.chunks.map(opinion, len(problem))[0], self.targets)
        best, merit = problem.x, problem.evaluate(problem.x, self._merit_objective(problem))[0]
        best, merit = self._towards(classes, problem, best, merit)

        flat = _flat(problem.x)
        mask = ~flat.expand_as(problem.x) if problem.mask is None else problem.mask & ~flat
        again = (flat.flatten(1).float().mean(1) >= _MIN_FLAT_SHARE) & mask.flatten(1).any(1)
        if len(rows := again.nonzero()[:, 0]):
            spared = replace(problem, mask=mask)[rows]
            found, _ = self._towards(classes[rows], spared, best[rows], merit[rows])
            best = best.index_put((rows,), found)
        return best

    def _towards(
        self, classes: Tensor, problem: Problem, best: Tensor, merit: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the `best` points and their `merit` [N] after descents to `classes` [N, K]."""
        promising = classes[:, 0]
        for turn, wanted in enumerate(classes.unbind(1)):
            best, reached = self._descend(_aimed(problem, wanted).fork("class", turn), best, merit)
            promising, merit = torch.where(reached > merit, wanted, promising), reached
        for retry in range(self.retries):
            step_size, steps = self._length(0) / 4, math.ceil(self.steps / 2)
            careful = replace(self, steps=steps, step_size=step_size, random_start=retry > 0)
            aimed = _aimed(problem, promising).fork("retry", retry)
            best, merit = careful._descend(aimed, best, merit)
        return best, merit

    def _probe(self, problem: Problem, point: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        wanted = problem.logits.argmax(1)

        def objective(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            behind = losses.lead(logits, wanted[rows]).double()
            loss, score = behind, torch.full_like(behind, 1e300)
            if len(arrived := (behind < 0).nonzero()[:, 0]):
                reading = self._read(problem, images[arrived], logits[arrived], step)
                loss = loss.index_put((arrived,), reading.smooth)
                score = score.index_put((arrived,), reading.score)
            return with_gradient_of(-loss, score)

        return problem.gradient(point, objective)


def _aimed(problem: Problem, classes: Tensor) -> Problem:
    """Return `problem` with `classes` [N] as its clean logits, which follow the remaining rows."""
    return replace(problem, logits=F.one_hot(classes, problem.logits.shape[1]).to(problem.x))


def _flat(x: Tensor) -> Tensor:
    """Return which pixels [N, 1, H, W] of `x` have the colour of all their neighbours."""
    spread = F.max_pool2d(x, 3, 1, 1) + F.max_pool2d(-x, 3, 1, 1)
    return (spread == 0).all(1, keepdim=True)
