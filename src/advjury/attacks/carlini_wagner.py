"""Carlini and Wagner's attacks run Adam on the logit margin, in a tanh box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack
from advjury.attacks.engine.cuda_graphs import repeat
from advjury.attacks.engine.problem import Aim, Objective, Problem, Unfinished
from advjury.attacks.engine.steps import Seen, State, Step
from advjury.attacks.losses import lead
from advjury.attacks.norms import select
from advjury.errors import require
from advjury.networks.logit_range import logit_unit
from advjury.support.limits import check_pixels
from advjury.support.torch_modes import per_row

# The box ends where tanh reaches this, not at 1, where a saturated pixel could never move again.
_EDGE = 0.9
_LIMIT = math.atanh(_EDGE)
_MAX_RATE = 0.3  # of the automatic learning rates


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(Attack):
    """This attack (Carlini and Wagner, 2017, VI) returns the closest success, or the clean image.

    With m = z_y − max z_k, L2 minimises ‖δ‖² + c·max(m + κ, 0) and searches c for each image. L∞
    lowers m inside a box of radius τ, which is the paper's penalty Σ max(|δ_i| − τ, 0) taken as a
    constraint, and bisects τ. In each round the learning rate falls along a cosine, which the
    paper's does not. L∞ with `eps` is MEAD's CWi: one fixed box, a constant learning rate, and a
    stop at the first success. The tanh box ends at tanh w = ±0.9, so that black and white pixels
    can move.

    Args:
        norm: The norm in which the change is minimised: `2` or `inf`.
        eps: For L∞, the fixed box. For L2, successes beyond it do not count.
        steps: How many steps each round takes.
        rounds: How many values of c or τ are tried.
        c: The first value of c. By default four times what a linear model would need.
        confidence: κ, the lead that a wrong class needs.
        learning_rate: Adam's rate. By default it suits `steps` and, for L2, the image's linearised
            distance, so that short runs work on any data; in a fixed box it is 0.01.
    """

    family: ClassVar[str] = "cw"
    needs_gradient: ClassVar[bool] = True
    takes_target: ClassVar[bool] = True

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
        if (self.learning_rate or 0) > 1:  # the whole box is three units wide
            check_pixels("learning_rate", self.learning_rate or 0)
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
        x, aim, step = problem.x, _margin(problem), _L2Step(self.confidence)
        distance = x.new_full((len(x),), torch.inf)
        too_small, enough = x.new_zeros(len(x)), distance
        value, gradient, _ = problem.gradient(x, aim)
        c, rate = self._first_guess(problem, gradient)
        schedule = _schedule(x, [_cosine(done / self.steps) for done in range(self.steps)])
        state, share = {"best": x, "distance": distance}, problem.searcher.clearance
        for _ in range(self.rounds):
            state |= _box(torch.zeros_like(x), torch.ones_like(x), x)
            state |= {"c": c, "rate": rate, "succeeded": torch.zeros_like(problem.correct)}
            # Every round starts at the clean image, whose gradient is known.
            first_state = state | {"x": x, "y": problem.goals, "now": schedule[:, 0]}
            seen = Seen(step.propose(first_state), value, gradient, problem.logits, share)
            state |= step.update(first_state, seen)
            state = repeat(step, problem, aim, state, schedule[:, 1:], self.rounds * self.steps)
            enough = torch.where(state["succeeded"], c, enough)
            too_small = torch.where(state["succeeded"], too_small, c)
            c = torch.where(enough.isfinite(), (too_small + enough) / 2, (c * 10).clamp(max=1e10))
            if self.learning_rate is None:
                rate = torch.where(enough.isfinite(), rate, (2 * rate).clamp(max=_MAX_RATE))
        best = state["best"]
        return best if self.eps is None else select(state["distance"] <= self.eps, best, x)

    def _first_guess(self, problem: Problem, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return c and the learning rate [N]. If linear, δ = (m + κ)·g / ‖g‖² at c = 2‖δ‖ / ‖g‖."""
        clean_lead = lead(problem.logits, problem.goals)
        missing = self.confidence - clean_lead + problem.clearance(problem.logits)
        missing = missing / logit_unit(problem.logits)
        reach = (missing.to(gradient.dtype) / norms.size(gradient, "2") ** 2).nan_to_num(1, 1, 1)
        c = 8 * reach
        rate = (25 / self.steps * reach * norms.size(gradient, "inf")).clamp(1e-5, _MAX_RATE)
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
        """Return the first success within `radius` [N] in L∞, or the clean image."""
        x, unfinished = problem.x, Unfinished(problem)
        reach = per_row(radius, x)
        state = {"done": torch.zeros_like(problem.correct), "found": x}
        state |= _box((x - reach).clamp(min=0), (x + reach).clamp(max=1), start)
        rate = self.learning_rate or (0.01 if self._fixed_box else 6 / self.steps)
        falling = [1 if self._fixed_box else _cosine(n / self.steps) for n in range(self.steps)]
        schedule = _schedule(x, [rate * share for share in falling])
        step, taken, planned = self._linf_step, 0, round(self.passes / 2)
        while taken < self.steps:
            state = dict(zip(state, unfinished.drop(taken, *state.values()), strict=True))
            if not unfinished:
                break
            part, until = unfinished.problem, unfinished.next_drop(taken)
            turns = schedule[: len(part), taken:until]
            state = repeat(step, part, self._linf_objective(part), state, turns, planned)
            taken = until
        return unfinished.finish(state["found"])

    def _linf_objective(self, problem: Problem) -> Objective:
        return _margin(problem)

    @property
    def _linf_step(self) -> "LinfStep":
        return LinfStep(self.confidence)


def _margin(problem: Problem) -> Aim:
    """Return the lead, in units that keep c and Adam's squares within their range."""
    return Aim(_lead_in_units, (problem.goals, logit_unit(problem.logits)))


def _lead_in_units(logits: Tensor, goals: Tensor, units: Tensor) -> Tensor:
    return lead(logits, goals) / units


def _box(low: Tensor, high: Tensor, start: Tensor) -> State:
    """Return Adam's state on w, for the image centre + scale·tanh(w) between `low` and `high`."""
    centre, scale = (low + high) / 2, (high - low) / (2 * _EDGE)
    w = ((start - centre) / scale.clamp(min=1e-30)).clamp(-_EDGE, _EDGE).atanh()
    zeros = torch.zeros_like(w)
    return {"centre": centre, "scale": scale, "w": w, "mean": zeros, "square": zeros}


def _schedule(x: Tensor, rates: Sequence[float]) -> Tensor:
    """Return [N, steps, 2]: each rate over the bias of Adam's mean, and the bias of its square."""
    rows = [(rate / (1 - 0.9**n), 1 - 0.999**n) for n, rate in enumerate(rates, 1)]
    return x.new_tensor(rows).expand(len(x), -1, -1)


@dataclass(frozen=True)
class _Adam(Step):
    confidence: float

    def propose(self, state: State) -> Tensor:
        return torch.addcmul(state["centre"], state["scale"], state["w"].tanh()).clamp_(0, 1)

    def _ascended(self, state: State, gradient: Tensor, rate: Tensor) -> State:
        w, bias = state["w"], per_row(state["now"][:, 1], gradient)
        gradient = gradient * state["scale"] * (1 - w.tanh().square())
        mean = state["mean"].lerp(gradient, 0.1)
        square = state["square"].lerp(gradient.square(), 0.001)
        spread = (square / bias).sqrt_().add_(1e-12)
        w = w.addcdiv(mean * per_row(rate, w), spread).clamp_(-_LIMIT, _LIMIT)
        return {"w": w, "mean": mean, "square": square}


@dataclass(frozen=True)
class _L2Step(_Adam):
    rows: ClassVar[Literal["some"]] = "some"

    def update(self, state: State, seen: Seen) -> State:
        fooled, delta = seen.fooled(state["y"], self.confidence), seen.point - state["x"]
        length = norms.size(delta, "2")
        closer = fooled & (length < state["distance"])
        ascent = per_row(state["c"] * ~fooled, delta) * seen.gradient - 2 * delta
        return {
            **self._ascended(state, ascent, state["rate"] * state["now"][:, 0]),
            "best": select(closer, seen.point, state["best"]),
            "distance": torch.where(closer, length, state["distance"]),
            "succeeded": state["succeeded"] | fooled,
        }


@dataclass(frozen=True)
class LinfStep(_Adam):
    """This is a step of Adam inside a box, which finishes an image at its first success."""

    rows: ClassVar[Literal["fewer"]] = "fewer"

    def update(self, state: State, seen: Seen) -> State:
        fooled = seen.fooled(state["y"], self.confidence) & ~state["done"]
        return {
            **self._ascended(state, seen.gradient, state["now"][:, 0]),
            "found": select(fooled, seen.point, state["found"]),
            "done": state["done"] | fooled,
        }


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
