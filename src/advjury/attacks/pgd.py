"""FGSM, BIM and PGD share one loop of projected gradient ascent."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Bounded, optional
from advjury.attacks.engine.cuda_graphs import repeat
from advjury.attacks.engine.objectives import CHEAP, aim, canonical, read_loss
from advjury.attacks.engine.problem import Aim, Objective, Problem
from advjury.attacks.engine.steps import Seen, State, Step
from advjury.attacks.losses import LOSSES, lead, steering
from advjury.errors import require
from advjury.support.imports import is_bundled
from advjury.support.torch_modes import per_row


@dataclass(frozen=True, kw_only=True)
class _GradientAttack(Bounded):
    """These attacks follow the gradient of a loss.

    Args:
        loss: What the attack raises: `ce` or `ace` (cross-entropy), `dlr` (difference of logits
            ratio), `margin`, `kl` (as in TRADES), `fr` (Fisher-Rao), `gini`, or a function
            `(logits, y) -> [N]` or its import path. A function gets parts of the batch, so it
            cannot hold data of its own for each image.
        random_start: Start at a random point of the ball, as MEAD does.
        sparsity: For L1, the share of the values that a step moves, followed by the exact
            projection (Tramèr and Boneh, 2019). By default the step is dense, as in MEAD.
        restarts: Runs after the first start at random, on the images that are not fooled yet. Each
            image keeps its first success, or else its closest try.
    """

    seeks_boundary: ClassVar[bool] = False
    needs_gradient: ClassVar[bool] = True
    tolerates_bfloat16: ClassVar[bool] = True

    loss: Any = "ace"
    random_start: bool = False
    sparsity: float | None = None
    restarts: int = optional(1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("restarts")
        object.__setattr__(self, "loss", read_loss(self.loss))
        require(
            self.sparsity is None or (self.norm == "1" and 0 < self.sparsity <= 1),
            "sparsity is the share of values that an L1 step moves. Give it with norm 1, "
            "above 0 and at most 1, such as 0.01.",
        )

    @property
    def _schedule(self) -> tuple[int, float]:
        """Return the number of steps and their length."""
        return 1, self.eps

    @property
    def passes(self) -> float:
        return 2 * self._schedule[0] * (1 + (self.restarts - 1) / 2)

    @property
    def reads_logits(self) -> bool:
        return not is_bundled(type(self)) or not (callable(self.loss) or self.loss in CHEAP)

    @property
    def stack_key(self) -> Hashable:
        methods = ("search", "objective", "_once")
        overridden = any(getattr(type(self), m) is not getattr(_GradientAttack, m) for m in methods)
        stackable = not overridden and not self.options and canonical(self.loss) in list(LOSSES)
        return (_GradientAttack, self.norm, self.sparsity) if stackable else None

    def objective(self, problem: Problem) -> Objective:
        """Return the objective that the steps raise."""
        return aim(self.loss, problem)

    def search(self, problem: Problem) -> Tensor:
        found = self._once(problem)
        logits = problem.predict(found) if self.restarts > 1 else problem.logits
        for restart in range(1, self.restarts):
            if not len(rows := (~problem.fooled(logits)).nonzero()[:, 0]):
                break
            part = problem[rows].fork("restart", restart)
            tried = replace(self, random_start=True)._once(part)
            new_logits = part.predict(tried)
            better = lead(new_logits, part.goals) > lead(logits[rows], part.goals)
            found[rows[better]], logits[rows[better]] = tried[better], new_logits[better]
        return found

    def _start(self, problem: Problem) -> Tensor:
        if not self.random_start:
            return problem.x
        return norms.random_point(problem.x, self.norm, self.eps, problem.draws)

    def _once(self, problem: Problem) -> Tensor:
        return _ascend([self], problem)

    @classmethod
    def search_stacked(cls, arms: Sequence[Self], problem: Problem) -> Tensor:
        return arms[0].search(problem) if len(arms) == 1 else _ascend(arms, problem)


def _ascend(arms: Sequence[_GradientAttack], problem: Problem) -> Tensor:
    """Run arms of one norm side by side; each leaves the stack after its last step."""
    count, first = len(problem) // len(arms), arms[0]
    parts = [problem[index * count : (index + 1) * count] for index in range(len(arms))]
    points = [arm._start(part) for arm, part in zip(arms, parts, strict=True)]
    places = torch.arange(len(problem), device=problem.x.device).split(count)

    def per_arm(values: Sequence[float], like: Tensor) -> Tensor:
        return torch.cat([like.new_full((count,), value) for value in values])

    ends, taken = sorted({arm._schedule[0] for arm in arms}), 0
    for until in ends:
        live = [index for index, arm in enumerate(arms) if arm._schedule[0] >= until]
        stack = problem[torch.cat([places[index] for index in live])]
        if first.stack_key is None or problem.targets is not None:
            objective = first.objective(stack)
        else:
            names = [canonical(arms[index].loss) for index in live]
            loss_ids = per_arm([list(LOSSES).index(name) for name in names], stack.y)
            objective = Aim(steering, (stack.y, stack.logits, stack.rounding, loss_ids))
        state = {
            "point": torch.cat([points[index] for index in live]),
            "eps": per_arm([arms[index].eps for index in live], stack.x),
            "length": per_arm([arms[index]._schedule[1] for index in live], stack.x),
        }
        step = _Ascent(first.norm, first.sparsity)
        state = repeat(step, stack, objective, state, until - taken, planned=ends[-1])
        for index, piece in zip(live, state["point"].split(count), strict=True):
            points[index] = piece
        taken = until
    return torch.cat(points)


@dataclass(frozen=True)
class _Ascent(Step):
    norm: str
    sparsity: float | None

    def update(self, state: State, seen: Seen) -> State:
        x, eps, length = state["x"], state["eps"], per_row(state["length"], seen.point)
        if self.sparsity is None:
            ahead = seen.point + length * norms.ascent(seen.gradient, self.norm)
            return {"point": norms.confine(ahead, x, self.norm, eps)}
        moved = torch.full_like(eps, round(self.sparsity * x[0].numel()))
        ahead = seen.point + length * norms.sparse_ascent(seen.gradient, seen.point, moved)
        return {"point": norms.project_l1(ahead, x, eps)}


@dataclass(frozen=True, kw_only=True)
class FGSM(_GradientAttack):
    """FGSM takes one step of size `eps` (Goodfellow et al., 2015)."""

    family: ClassVar[str] = "fgsm"


@dataclass(frozen=True, kw_only=True)
class BIM(_GradientAttack):
    """BIM takes small steps from the clean image (Kurakin et al., 2017), and returns the last.

    Args:
        steps: How many steps it takes.
        step_size: A step's length in the attack's norm; `eps / 4` by default.
    """

    family: ClassVar[str] = "bim"

    steps: int = 10
    step_size: float | None = None

    @property
    def _schedule(self) -> tuple[int, float]:
        return self.steps, self.eps / 4 if self.step_size is None else self.step_size


@dataclass(frozen=True, kw_only=True)
class PGD(BIM):
    """PGD is BIM from a random start (Madry et al., 2018)."""

    family: ClassVar[str] = "pgd"

    random_start: bool = True
