"""DeepFool jumps repeatedly to the nearest linearised boundary."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack
from advjury.attacks.engine.problem import Problem, Unfinished
from advjury.errors import require
from advjury.support.torch_modes import per_row


@dataclass(frozen=True, kw_only=True)
class DeepFool(Attack):
    """DeepFool (Moosavi-Dezfooli et al., 2016, algorithm 2) stops at the first success.

    With f_k = z_k − z_y and w_k its gradient, a step is |f_k|·w_k / ‖w_k‖² for the k with the
    smallest |f_k| / ‖w_k‖. Unlike the paper it stays in [0, 1], and leaves out of w_k the values
    that the box already stops; otherwise each step would fall short on saturated images.

    Args:
        norm: The norm in which the change is minimised: `2` or `inf`.
        steps: The most steps that an image takes.
        overshoot: The share by which each step is lengthened.
        candidates: How many wrong classes, the likeliest at the current point, are considered.
    """

    family: ClassVar[str] = "deepfool"
    needs_gradient: ClassVar[bool] = True
    takes_target: ClassVar[bool] = True

    norm: str = "2"
    steps: int = 50
    overshoot: float = 0.02
    candidates: int = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("candidates")
        require(self.overshoot <= 1, f"overshoot is a share, such as 0.02, not {self.overshoot:g}.")
        require(self.norm != "1", "DeepFool works in norm 2 or inf. For norm 1, use FAB.")

    @property
    def passes(self) -> float:
        return min(self.steps, 4) * (2 + self.candidates)

    def search(self, problem: Problem) -> Tensor:
        unfinished = Unfinished(problem)
        point, logits, done = problem.x, problem.logits, ~problem.correct
        for _ in range(self.steps):
            # A step costs many passes, so waiting for the device after each one pays.
            done, point, logits = unfinished.drop(0, done, point, logits)
            if not unfinished:
                break
            rivals = unfinished.problem.rivals(logits, self.candidates)
            gap, normal = nearest_boundary(unfinished.problem, point, rivals, self.norm, boxed=True)
            direction = norms.ascent(normal, self.norm)
            rate = (direction * normal).flatten(1).sum(1)
            length = (gap.abs() / rate).nan_to_num(0, 0, 0) * (1 + self.overshoot)
            point = (point + per_row(length, point) * direction).clamp(0, 1)
            logits = unfinished.problem.predict(point)
            done = unfinished.problem.fooled(logits)
        return unfinished.finish(point)


def nearest_boundary(
    problem: Problem, point: Tensor, classes: Tensor, norm: str, boxed: bool = False
) -> tuple[Tensor, Tensor]:
    """Return z_k − z_y [N] and its gradient, for the k of `classes` [N, K] that is nearest.

    With `boxed`, values that cannot rise or fall any further inside [0, 1] have no gradient.
    """
    gaps, slopes = problem.linearise(point, classes)
    if boxed:
        slopes = slopes * (norms.room(point[:, None], slopes) > 0)
    steepness = norms.size(slopes.flatten(0, 1), norms.DUAL[norm]).reshape(gaps.shape)
    nearest = (gaps.abs() / steepness).nan_to_num(torch.inf, torch.inf).argmin(1)
    rows = torch.arange(len(point), device=point.device)
    return gaps[rows, nearest].nan_to_num(0, 0, 0), slopes[rows, nearest]
