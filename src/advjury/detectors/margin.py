"""The margin is the control: it measures how close an image is to the decision boundary."""

import torch
from torch import Tensor

from advjury.detectors.base import Detector
from advjury.detectors.numerics import finite_log
from advjury.detectors.observation import Observation
from advjury.errors import require


class Margin(Detector):
    """This detector suspects images whose two largest logits are close. It needs no fitting.

    It finds attacks that stop at the boundary, and ranks overshooting ones below chance. The
    features are [N, 1 + min(top, classes)]: the score −log(gap), then the largest logits in order.

    Args:
        top: How many sorted logits follow the score.
    """

    def __init__(self, top: int = 10) -> None:
        super().__init__()
        require(top >= 0, f"top must be at least 0, not {top}.")
        self.top = top

    def extract(self, seen: Observation) -> Tensor:
        largest = seen.logits.topk(min(max(self.top, 2), seen.logits.shape[1])).values
        gap = largest[:, :1].double() - largest[:, 1:2]
        return torch.cat([-finite_log(gap, 1e-8), largest[:, : self.top].float()], 1)
