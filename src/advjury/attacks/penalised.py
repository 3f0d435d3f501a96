"""AGREE's adaptive attacks (B.3.1) add α times a penalty for each detector to an ordinary attack."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.attacks.adaptive import MERIT_GAP, Adaptive, AdaptiveSquare
from advjury.attacks.base import optional
from advjury.attacks.carlini_wagner import CarliniWagner, LinfStep
from advjury.attacks.engine.objectives import aim, canonical
from advjury.attacks.engine.problem import Objective, Problem
from advjury.attacks.engine.steps import Seen, State
from advjury.attacks.pgd import PGD
from advjury.errors import require

# The authors' code averages the penalty over 500 images, and sums these losses over them. Its
# Fisher-Rao loss also lacks equation 4's factor 2.
_AUTHORS_WEIGHTS = {"kl": 1 / 500, "fr": 2 / 500, "gini": 1 / 500}


@dataclass(frozen=True, kw_only=True)
class Penalised(Adaptive, PGD):
    """AGREE's adaptive attack (B.3.1) is PGD on ℓ + α·Σₖ BCE(dₖ, t). It returns the last step.

    dₖ are the log-odds of an aggregate's members, or those of the one detector. t is 1 while the
    image is misclassified, so until then the second term pushes towards "adversarial". Both terms
    are per image. To attack an aggregate's members singly, list them in a suite, as in
    `against: [shallow-ace, shallow-kl]`.

    Args:
        alpha: The weight α of the penalty.
        natural: Push towards "natural" throughout.
        authors_weights: Weigh the penalty as the authors' code does, whatever the batch size here:
            by α / 500 for `kl` and `gini`, by α / 250 for `fr`, and by α for the other losses. Set
            this to compare with the paper's figures.
    """

    family: ClassVar[str] = "penalised"
    takes_target: ClassVar[bool] = False

    alpha: float = 1.0
    natural: bool = False
    authors_weights: bool = optional(False)

    def objective(self, problem: Problem) -> Objective:
        loss = canonical(self.loss)
        is_meads = loss in list(losses.LOSSES)
        share = _AUTHORS_WEIGHTS.get(loss, 1) if is_meads and self.authors_weights else 1

        def value(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            labels, votes = problem.y[rows], self._read(problem, images, logits).votes
            wrong = (logits.argmax(1) != labels) | self.natural
            penalty = F.softplus(torch.where(wrong[:, None], -votes, votes)).sum(1)
            if is_meads:
                fooling = losses.unscaled(loss, logits, labels, problem.logits[rows])
            else:
                fooling = aim(loss, problem)(images, logits, rows)
            return fooling + share * self.alpha * penalty

        return value


@dataclass(frozen=True, kw_only=True)
class _Hinged(Adaptive):
    alpha: float = 1.0

    def _hinges(self, problem: Problem, confidence: float = 0) -> Objective:
        """Return the objective −max(m + κ, 0) − α·Σₖ max(dₖ, 0), which is 0 once all are fooled."""

        def value(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            needed = confidence + problem.clearance(logits.detach())
            missing = (needed - problem.lead(images, logits, rows)).relu()
            return -missing - self.alpha * self._read(problem, images, logits).votes.relu().sum(1)

        return value


@dataclass(frozen=True, kw_only=True)
class PenalisedSquare(_Hinged, AdaptiveSquare):
    """AGREE's adaptive Square lowers max(m, 0) + α·Σₖ max(dₖ, 0), and stops an image at 0.

    m is the label's lead, and dₖ are log-odds as in `Penalised`. So the search goes on until the
    image is misclassified and no member calls it adversarial. The authors' code counts those members
    in place of adding their log-odds, and may give up a misclassification for a lower penalty.

    Args:
        alpha: The weight α of the penalty.
    """

    family: ClassVar[str] = "penalised-square"

    queries: int = 100

    def objective(self, problem: Problem) -> Objective:
        hinges = self._hinges(problem)

        def value(images: Tensor, logits: Tensor, rows: slice) -> Tensor:
            reached, fooled = hinges(images, logits, rows), problem[rows].fooled(logits)
            rank = reached.asinh() - MERIT_GAP * ~fooled
            return rank.masked_fill(fooled & (reached == 0), torch.inf)

        return value


@dataclass(frozen=True, kw_only=True)
class PenalisedCW(_Hinged, CarliniWagner):
    """AGREE's adaptive CWi lowers max(m + κ, 0) + α·Σₖ max(dₖ, 0) in a fixed L∞ box, and stops at 0.

    m is the label's lead, and dₖ are log-odds as in `Penalised`. It returns the misclassified step
    with the lowest penalty, or else the clean image. The authors' code uses the penalty only to
    choose each step's length, and gives up an image that a member still calls adversarial.

    Args:
        alpha: The weight α of the penalty.
    """

    family: ClassVar[str] = "penalised-cw"

    norm: str = "inf"
    eps: float = 8 / 255
    steps: int = 50

    def __post_init__(self) -> None:
        require(
            norms.parse_norm(self.norm) == "inf",
            "penalised-cw works in norm inf. For another, use `penalised` or `selective`.",
        )
        super().__post_init__()

    @property
    def passes(self) -> float:
        return 2 * self.steps

    def search(self, problem: Problem) -> Tensor:
        return self._linf(problem)  # a misclassified image still has the detector to fool

    def _linf_objective(self, problem: Problem) -> Objective:
        return self._hinges(problem, self.confidence)

    @property
    def _linf_step(self) -> LinfStep:
        return _KeepingBest(self.confidence, self.eps, self.quantize)


@dataclass(frozen=True)
class _KeepingBest(LinfStep):
    """This step keeps the success with the highest objective, and finishes an image at 0."""

    eps: float
    quantize: bool

    def propose(self, state: State) -> Tensor:
        point = super().propose(state)
        return norms.to_8_bits(point, state["x"], "inf", self.eps) if self.quantize else point

    def update(self, state: State, seen: Seen) -> State:
        best = state.get("value", torch.full_like(seen.value, -torch.inf))
        better = seen.fooled(state["y"], self.confidence) & (seen.value > best)
        return {
            **self._ascended(state, seen.gradient, state["now"][:, 0]),
            "found": norms.select(better, seen.point, state["found"]),
            "value": torch.where(better, seen.value, best),
            "done": state["done"] | (better & (seen.value == 0)),
        }
