"""The spatial attack shifts and rotates images."""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.attacks.base import Attack
from advjury.attacks.engine.problem import Problem, Unfinished
from advjury.attacks.norms import select
from advjury.support.limits import check_limit


@dataclass(frozen=True, kw_only=True)
class Spatial(Attack):
    """This attack searches a grid of shifts and rotations for each image (Engstrom et al., 2019).

    Mild transforms come first, and an image stops at its first success. One that is never fooled
    returns the transform that came closest. A range with a single point is its negative end, as in
    ART, so `shifts=1, angles=1` is one fixed transform.

    Args:
        rows, columns: The largest vertical (`rows`) and horizontal (`columns`) shift, in pixels.
        degrees: The largest rotation; positive is anticlockwise.
        shifts: Grid points along each of the two shifts.
        angles: Grid points along the rotation.
    """

    family: ClassVar[str] = "spatial"
    takes_target: ClassVar[bool] = True

    rows: float = 3
    columns: float = 3
    degrees: float = 30
    shifts: int = 5
    angles: int = 31

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("shifts", "angles")
        check_limit("shifts² × angles", self.shifts**2 * self.angles, 100_000)

    @property
    def effort(self) -> str:
        count = len(self._grid())
        return f"{count} transform{'s' * (count > 1)}"

    @property
    def passes(self) -> float:
        return math.ceil(len(self._grid()) / 3)

    def search(self, problem: Problem) -> Tensor:
        unfinished = Unfinished(problem)
        point, done = problem.x, torch.zeros_like(problem.correct)
        value = torch.full_like(problem.logits[:, 0], -torch.inf)
        for step, move in enumerate(self._grid()):
            done, point, value = unfinished.drop(step, done, point, value)
            if not unfinished:
                break
            candidate = transform(unfinished.problem.x, *move)
            lead, logits = unfinished.problem.evaluate(candidate, unfinished.problem.lead)
            better = (lead > value) & ~done
            point, value = select(better, candidate, point), torch.where(better, lead, value)
            done = done | unfinished.problem.fooled(logits)
        return unfinished.finish(point)

    def _grid(self) -> list[tuple[float, ...]]:
        ends = self.rows, self.columns, self.degrees
        counts = self.shifts, self.shifts, self.angles
        axes = [
            sorted({end * (2 * index / max(count - 1, 1) - 1) for index in range(count)})
            for end, count in zip(ends, counts, strict=True)
        ]

        def severity(move: tuple[float, ...]) -> float:
            return sum((part / end) ** 2 for part, end in zip(move, ends, strict=True) if end)

        return sorted(itertools.product(*axes), key=severity)


def transform(x: Tensor, rows: float, columns: float, degrees: float) -> Tensor:
    """Shift `x` [N, C, H, W], then rotate it about its centre; bicubic, and filled with black."""
    if rows == columns == degrees == 0:
        return x
    height, width = x.shape[2:]
    down, across = (
        torch.arange(side, device=x.device, dtype=x.dtype) - (side - 1) / 2 for side in x.shape[2:]
    )
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    source_column = cos * across - sin * down[:, None] - columns
    source_row = sin * across + cos * down[:, None] - rows
    grid = torch.stack([2 * source_column / width, 2 * source_row / height], 2)
    moved = F.grid_sample(x, grid.expand(len(x), -1, -1, -1), "bicubic", align_corners=False)
    return moved.clamp(0, 1)
