"""Auto-PGD is projected gradient ascent that chooses its own step size."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.attacks.base import Bounded
from advjury.attacks.engine.cuda_graphs import repeat
from advjury.attacks.engine.objectives import NAMES, aim, read_loss
from advjury.attacks.engine.problem import Aim, Objective, Problem, in_turn
from advjury.attacks.engine.steps import Seen, State, Step
from advjury.attacks.norms import select
from advjury.support.torch_modes import per_row


@dataclass(frozen=True, kw_only=True)
class APGD(Bounded):
    """APGD follows Croce and Hein (2020, algorithm 1) and, for L1, Croce and Hein (2021).

    It takes every step and returns the last misclassified iterate. An image that it cannot fool, or
    that is misclassified already, comes back unchanged. In L1 it passes through the budgets 3ε and
    2ε first, as in AutoAttack.

    Args:
        steps: How many steps each run takes.
        loss: As for `FGSM`, or `targeted`: DLR towards each of the likeliest wrong classes in turn.
        restarts: Runs from new random starts, for the images that are not fooled yet.
        targets: How many of the likeliest wrong classes `targeted` tries in turn.
    """

    family: ClassVar[str] = "apgd"
    needs_gradient: ClassVar[bool] = True
    tolerates_bfloat16: ClassVar[bool] = True

    steps: int = 100
    loss: Any = "ce"
    restarts: int = 1
    targets: int = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("restarts", "targets")
        object.__setattr__(self, "loss", read_loss(self.loss, (*NAMES, "targeted")))

    @property
    def passes(self) -> float:
        runs = self.restarts * (self.targets if self.loss == "targeted" else 1)
        return (2 * self.steps + 1) * (1 + (runs - 1) / 4)

    def objective(self, problem: Problem, rank: int) -> Objective:
        """Return the objective that the steps raise. `rank` counts the targets from 0."""
        if self.loss != "targeted" or problem.targets is not None:
            return aim("dlr" if self.loss == "targeted" else self.loss, problem)
        dlr = losses.steady_dlr if problem.searcher.rough else losses.dlr
        return Aim(dlr, (problem.y, problem.rivals(problem.logits, rank + 1)[:, rank]))

    def search(self, problem: Problem) -> Tensor:
        ranks = (
            problem.rivals(problem.logits, self.targets).shape[1] if self.loss == "targeted" else 1
        )
        runs = [partial(self._run, rank) for rank in range(ranks) for _ in range(self.restarts)]
        return in_turn(problem, runs)

    def _run(self, rank: int, problem: Problem) -> Tensor:
        objective, x = self.objective(problem, rank), problem.x
        if self.norm != "1":
            start = x + self.eps * norms.random_direction(x, self.norm, problem.draws)
            state = _momentum_run(problem, objective, start, self.norm, self.eps, self.steps)
            return _successes(problem, state)
        # As in AutoAttack, two larger balls come first, and only the last one's successes count.
        start = x + problem.draws.normal(*x.shape[1:])
        warm_up = 3 * self.steps // 10
        for radius in (3 * self.eps, 2 * self.eps) if warm_up else ():
            state = _sparse_run(problem, objective, start, radius, warm_up, radius < 3 * self.eps)
            start = state["best"]
        steps = self.steps - 2 * warm_up
        state = _sparse_run(problem, objective, start, self.eps, steps, warm_up > 0)
        return _successes(problem, state)


@dataclass(frozen=True)
class _Move(Step):
    """This is APGD's step. Its state holds a run's current point, best point and last success."""

    rows: ClassVar[Literal["some"]] = "some"

    norm: str
    first: bool = False
    last: bool = False

    @property
    def differentiates(self) -> bool:
        return not self.last  # nothing would use its gradient

    def propose(self, state: State) -> Tensor:
        x, point, eps = state["x"], state["point"], state["eps"]
        length = per_row(state["length"], x)
        if self.norm == "1":
            ascent = norms.sparse_ascent(state["gradient"], point, state["moved"].ceil())
            return norms.project_l1(point + length * ascent, x, eps)
        ahead = point + length * norms.ascent(state["gradient"], self.norm)
        ahead = norms.confine(ahead, x, self.norm, eps)
        if self.first:
            return ahead
        ahead = point + 0.75 * (ahead - point) + 0.25 * (point - state["previous"])
        return norms.confine(ahead, x, self.norm, eps)

    def update(self, state: State, seen: Seen) -> State:
        better = seen.value > state["best value"]
        gradient = state["gradient"] if self.last else seen.gradient
        return {
            "previous": state["point"],
            "point": seen.point,
            "value": seen.value,
            "gradient": gradient,
            "rises": state["rises"] + (seen.value > state["value"]),
            "found": select(seen.fooled(state["y"]), seen.point, state["found"]),
            "best": select(better, seen.point, state["best"]),
            "best gradient": select(better, gradient, state["best gradient"]),
            "best value": torch.where(better, seen.value, state["best value"]),
        }


def _successes(problem: Problem, state: State) -> Tensor:
    """Return each last success. Where rounding hid any, float32 judges the run's best point."""
    found = state["found"]
    if not problem.searcher.rough:
        return found
    if len(rows := (found == problem.x).flatten(1).all(1).nonzero()[:, 0]):
        exact, best = problem.in_float32()[rows], state["best"][rows]
        with exact.searcher.arithmetic(best.device):
            found = found.index_put(
                (rows,), select(exact.fooled(exact.predict(best)), best, exact.x)
            )
    return found


def _initial_state(problem: Problem, objective: Objective, start: Tensor, eps: float) -> State:
    start = problem.visible(start)
    value, gradient, logits = problem.gradient(start, objective)
    state = dict.fromkeys(("previous", "point", "best"), start)
    state |= {"value": value, "best value": value, "gradient": gradient, "best gradient": gradient}
    radius = start.new_full((len(start),), eps)
    found = select(problem.fooled(logits), start, problem.x)
    return state | {"found": found, "eps": radius, "rises": torch.zeros_like(radius)}


def _take_steps(
    move: _Move, problem: Problem, objective: Objective, state: State, span: range, steps: int
) -> State:
    """Return the state after the `span` of a run's `steps`, which count from 1."""

    def variant_at(step: int) -> _Move:
        return replace(move, first=step == 1 and move.norm != "1", last=step == steps)

    for variant, alike in itertools.groupby(span, variant_at):
        planned = 1 if variant.first or variant.last else steps
        state = repeat(variant, problem, objective, state, len(list(alike)), planned)
    return state


def _back_to_best(state: State, rows: Tensor) -> State:
    point = select(rows, state["best"], state["point"])
    return state | {
        "point": point,
        "gradient": select(rows, state["best gradient"], state["gradient"]),
    }


def _momentum_run(
    problem: Problem, objective: Objective, start: Tensor, norm: str, eps: float, steps: int
) -> State:
    state = _initial_state(problem, objective, norms.confine(start, problem.x, norm, eps), eps)
    state["length"] = 2 * state["eps"]
    interval, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    halved, taken = torch.ones_like(problem.correct), 0
    while taken < steps:
        earlier_best = state["best value"]
        span = range(taken + 1, min(taken + interval, steps) + 1)
        state = _take_steps(_Move(norm), problem, objective, state, span, steps)
        stuck = ~halved & (state["best value"] <= earlier_best)
        halved = (state["rises"] <= 0.75 * interval) | stuck
        state = _back_to_best(state, halved)
        state["length"] = torch.where(halved, state["length"] / 2, state["length"])
        state["rises"] = torch.zeros_like(state["rises"])
        taken, interval = taken + interval, max(interval - shrink, shortest)
    return state


def _sparse_run(
    problem: Problem, objective: Objective, start: Tensor, eps: float, steps: int, warm: bool
) -> State:
    x, gap = problem.x, max(int(0.04 * steps), 1)
    state = _initial_state(problem, objective, norms.project_l1(start, x, eps), eps)

    def support() -> Tensor:
        return (state["best"] != x).flatten(1).sum(1)

    changed_count = support() if warm else torch.full_like(state["eps"], x[0].numel())
    state |= {"length": state["eps"], "moved": changed_count / 1.5 if warm else changed_count / 5}
    for taken in range(0, steps, gap):
        span = range(taken + 1, min(taken + gap, steps) + 1)
        state = _take_steps(_Move("1"), problem, objective, state, span, steps)
        earlier_count, changed_count = changed_count, support()
        sparser = changed_count < 0.95 * earlier_count
        length = torch.where(sparser, eps, (state["length"] / 1.5).clamp(min=eps / 10))
        state = _back_to_best(state, sparser) | {"length": length, "moved": changed_count / 1.5}
    return state
