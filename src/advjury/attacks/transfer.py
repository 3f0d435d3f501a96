"""These attacks add momentum, resizing and smoothing to BIM, so that they transfer to other models."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.engine.cuda_graphs import repeat
from advjury.attacks.engine.problem import Problem
from advjury.attacks.engine.steps import Seen, State, Step
from advjury.attacks.pgd import BIM
from advjury.errors import require
from advjury.support.resampling import gaussian_smoothing, shrunk_and_padded
from advjury.support.torch_modes import per_row


@dataclass(frozen=True, kw_only=True)
class MIFGSM(BIM):
    """MI-FGSM steps along g ← μ·g + ∇ / ‖∇‖₁ (Dong et al., 2018, equation 6), and returns the last.

    `DIFGSM` and `TIFGSM` differ in their defaults alone, which are those of torchattacks.

    Args:
        momentum: The weight μ of the earlier direction.
        diversity: The chance that a step sees the image shrunk, at a random place on black.
        smallest: The least share of its side that it then keeps.
        kernel: The odd side of the Gaussian that smooths ∇, which spans ±3σ. 1 is none.
    """

    family: ClassVar[str] = "mi-fgsm"

    momentum: float = 1.0
    diversity: float = 0.0
    smallest: float = 0.9
    kernel: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.diversity <= 1, f"diversity is a probability, at most 1, not {self.diversity:g}."
        )
        require(
            0 < self.smallest <= 1,
            f"smallest must be above 0 and at most 1, not {self.smallest:g}.",
        )
        require(self.kernel % 2, f"kernel must be odd, not {self.kernel}.")
        require(
            self.sparsity is None,
            f"{self.family} changes every pixel at each step. Leave sparsity out.",
        )

    def _once(self, problem: Problem) -> Tensor:
        x, (steps, length) = problem.x, self._schedule
        numbers = {"eps": self.eps, "length": length, "momentum": self.momentum}
        state = {name: x.new_full((len(x),), value) for name, value in numbers.items()}
        state |= {"point": self._start(problem), "velocity": torch.zeros_like(x)}
        times = self._windows(problem) if self.diversity and steps else steps
        step = _Transfer(self.norm, self.kernel)
        return repeat(step, problem, self.objective(problem), state, times, steps)["point"].clone()

    def _windows(self, problem: Problem) -> Tensor:
        """Return the height, width, top and left [N, steps, 4] of the image in each step."""
        draws = problem.draws.fork("windows").uniform(self.steps, 4).to(problem.x.dtype)
        shrinks, sizes, places = draws[..., 0] < self.diversity, [], []
        for side, place in zip(problem.x.shape[2:], draws[..., 2:].unbind(-1), strict=True):
            least = max(1, int(side * self.smallest))
            shrunk = (least + draws[..., 1] * (side - least)).floor()
            sizes.append(torch.where(shrinks, shrunk, side))
            places.append((place * (side - sizes[-1] + 1)).floor())
        return torch.stack([*sizes, *places], -1)


@dataclass(frozen=True, kw_only=True)
class DIFGSM(MIFGSM):
    """DI-FGSM takes its steps on diverse inputs (Xie et al., 2019).

    The paper enlarges the image. Here it is shrunk, so that models of a fixed input size work, and
    each image has its own draws.
    """

    family: ClassVar[str] = "di-fgsm"

    momentum: float = 0.0
    diversity: float = 0.5


@dataclass(frozen=True, kw_only=True)
class TIFGSM(DIFGSM):
    """TI-FGSM also smooths the gradient (Dong et al., 2019, equation 9)."""

    family: ClassVar[str] = "ti-fgsm"

    kernel: int = 15


@dataclass(frozen=True)
class _Transfer(Step):
    norm: str
    kernel: int

    def shown(self, state: State, point: Tensor) -> Tensor:
        if "now" not in state:
            return point
        height, width, top, left = state["now"].unbind(1)
        down = shrunk_and_padded(point.shape[2], height, top)
        across = shrunk_and_padded(point.shape[3], width, left)
        return down[:, None] @ point @ across[:, None].mT

    def update(self, state: State, seen: Seen) -> State:
        slope = seen.gradient
        if self.kernel > 1:
            down, across = (
                gaussian_smoothing(side, self.kernel, slope) for side in slope.shape[2:]
            )
            slope = down @ slope @ across * state.get("mask", 1)
        velocity = per_row(state["momentum"], slope) * state["velocity"] + norms.unit(slope, "1")
        ahead = seen.point + per_row(state["length"], slope) * norms.ascent(velocity, self.norm)
        return {
            "point": norms.confine(ahead, state["x"], self.norm, state["eps"]),
            "velocity": velocity,
        }
