"""The L0 attack changes a few pixels, by any amount."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from advjury.attacks import losses, norms
from advjury.attacks.base import Attack
from advjury.attacks.engine.cuda_graphs import repeat
from advjury.attacks.engine.problem import Aim, Problem, Unfinished
from advjury.attacks.engine.steps import Seen, State, Step


@dataclass(frozen=True, kw_only=True)
class SparseL0(Attack):
    """This attack sets a few pixels to corners of the colour cube, and stops at its first success.

    It sums the margin's unit gradients at all its tries so far, and next tries the pixels and colours
    that raise that linear estimate most. On a linear model with two classes, the first such try is
    the best there is. An image that is never fooled returns the try that came closest.

    Args:
        pixels: The most pixels that may change, in all their channels. A value below 1 is their
            share of the image.
        steps: The most tries.
    """

    family: ClassVar[str] = "l0"
    takes_target: ClassVar[bool] = True
    needs_gradient: ClassVar[bool] = True

    pixels: float = 0.01
    steps: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("pixels", "steps")

    @property
    def effort(self) -> str:
        return f"{norms.pixels_text(self.pixels)} {self.steps} steps"

    @property
    def passes(self) -> float:
        return 2 * min(self.steps + 1, 2 * self.steps**0.5)

    def search(self, problem: Problem) -> Tensor:
        unfinished, step = Unfinished(problem), _Try(norms.pixel_count(self.pixels, problem.x))
        point, done, slope = problem.x, ~problem.correct, torch.zeros_like(problem.x)
        value = torch.full_like(problem.logits[:, 0], -torch.inf)
        taken, turns = 0, self.steps + 1  # the first looks at the clean image
        while taken < turns:
            done, point, value, slope = unfinished.drop(taken, done, point, value, slope)
            if not unfinished:
                break
            part, count = unfinished.problem, min(unfinished.next_drop(taken), turns) - taken
            state = {"done": done, "point": point, "value": value, "slope": slope}
            state = repeat(step, part, Aim(losses.lead, (part.goals,)), state, count, turns)
            done, point, value, slope = (state[n] for n in ("done", "point", "value", "slope"))
            taken += count
        return unfinished.finish(point)


@dataclass(frozen=True)
class _Try(Step):
    """A try changes the `pixels` that gain most along the state's `slope`."""

    rows: ClassVar[Literal["fewer"]] = "fewer"

    pixels: int

    def propose(self, state: State) -> Tensor:
        x, slope = state["x"], state["slope"]
        corner = torch.where(slope == 0, x, (slope > 0).to(x.dtype))
        gains = (slope * (corner - x)).sum(1).flatten(1)
        best = gains.topk(self.pixels).indices
        chosen = torch.zeros_like(gains, dtype=torch.bool).scatter(1, best, True)
        return torch.where(chosen.view_as(x[:, :1]), corner, x)

    def update(self, state: State, seen: Seen) -> State:
        better = (seen.value > state["value"]) & ~state["done"]
        return {
            "done": state["done"] | (better & (seen.value > seen.clearance)),
            "point": norms.select(better, seen.point, state["point"]),
            "value": torch.where(better, seen.value, state["value"]),
            "slope": state["slope"] + norms.unit(seen.gradient, "2"),
        }
