"""The patch attack repaints one square of the image."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.engine.problem import Problem
from advjury.attacks.pgd import PGD
from advjury.attacks.universal import Patterned
from advjury.support.randomness import Draws


@dataclass(frozen=True, kw_only=True)
class Patch(Patterned):
    """This attack repaints a square at a random place, in any colours, and returns its last iterate.

    Each image's own patch is found by PGD inside the square. A universal one is learnt by `fit`, at
    new places in each step (Brown et al., 2017, without rotation and scaling).

    Args:
        area: The pixels that the square covers or, below 1, their share. Its side is rounded down.
        step_size: How far a step moves each value. A universal patch's steps shrink from this.
        universal: Use one patch for all images.
    """

    family: ClassVar[str] = "patch"

    area: float = 0.05
    step_size: float = 16 / 255
    universal: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("area")

    @property
    def is_universal(self) -> bool:
        return self.universal

    @property
    def effort(self) -> str:
        learnt = f" on up to {self.examples} images, universal" if self.universal else ""
        return f"{norms.pixels_text(self.area)} {self.steps} steps{learnt}"

    @property
    def passes(self) -> float:
        return 1 if self.universal else 2 * self.steps

    def search(self, problem: Problem) -> Tensor:
        if self.universal:
            return super().search(problem)
        square = self._square(problem.x, problem.draws)[0].expand_as(problem.x)
        inside = replace(problem, mask=square if problem.mask is None else square & problem.mask)
        pgd = PGD(eps=1, steps=self.steps, step_size=self.step_size, loss=self.loss)
        return inside.visible(pgd.search(inside))

    def _square(self, x: Tensor, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        """Return each image's square [N, 1, H, W], and the patch's row [N, H] and column [N, W]."""
        side, offsets = self._pattern_shape(x)[1], []
        for axis, length in enumerate(x.shape[2:]):
            start = draws.fork("place", axis).integers(length - side + 1)
            offsets.append(torch.arange(length, device=x.device) - start[:, None])
        down, across = ((offset >= 0) & (offset < side) for offset in offsets)
        rows, columns = (offset.clamp(0, side - 1) for offset in offsets)
        return down[:, None, :, None] & across[:, None, None], rows, columns

    def _pattern_shape(self, x: Tensor) -> tuple[int, ...]:
        side = min(math.isqrt(norms.pixel_count(self.area, x)), *x.shape[2:])
        return x.shape[1], side, side

    def _first_pattern(self, x: Tensor, draws: Draws) -> Tensor:
        return draws.uniform(*self._pattern_shape(x)).to(x.dtype)

    def _laid(self, patterns: Tensor, x: Tensor, draws: Draws) -> Tensor:
        square, rows, columns = self._square(x, draws)
        spread = patterns.take_along_dim(rows[:, None, :, None], 2)
        return torch.where(square, spread.take_along_dim(columns[:, None, None], 3), x)

    def _stepped(self, pattern: Tensor, slope: Tensor, share: float) -> Tensor:
        return (pattern + share * self.step_size * slope.sign()).clamp(0, 1)
