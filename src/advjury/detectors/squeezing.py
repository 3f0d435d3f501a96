"""Feature Squeezing (Xu et al., 2018): does the prediction survive a coarser image?"""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from advjury.detectors.base import Detector
from advjury.detectors.numerics import finite_log
from advjury.detectors.observation import Observation
from advjury.detectors.squeezers import median_filter, non_local_means, reduce_depth
from advjury.detectors.surrogates import straight_through
from advjury.errors import require, unknown

Squeezer = Literal["depth", "median", "nlm"]

_LEAST_SHIFT = 1e-40


class FeatureSqueezing(Detector):
    """maxⱼ ‖p(x) − p(Sⱼx)‖₁ over the squeezers Sⱼ. It needs no fitting.

    The features are [N, 1 + 3·squeezers]. The first is the score's logarithm. Each squeezer adds
    the logarithms of its L1 shift in probabilities and its L2 shift in logits, and the asinh of the
    lead that the predicted class has afterwards. Images are not rounded to 8 bits first, and
    non-local means only approximates OpenCV's. Gradients pass straight through it and the rounding.

    Args:
        squeezers: Any of `depth`, `median` and `nlm` (non-local means). By default the paper's:
            the first two on grey images, and all three on colour.
        bits: The depth to reduce to; by default 1 on grey images and 5 on colour.
        median_size: The side of the median's window.
        nlm_window, nlm_patch: The odd sides of the search window and of the compared patches.
        nlm_strength: h, in 8-bit levels.
    """

    tolerates_tf32 = True

    def __init__(
        self,
        squeezers: Sequence[Squeezer] | None = None,
        bits: int | None = None,
        median_size: int = 2,
        nlm_window: int = 13,
        nlm_patch: int = 3,
        nlm_strength: float = 2.0,
    ) -> None:
        super().__init__()
        require(
            squeezers is None or (len(squeezers) > 0 and not isinstance(squeezers, str)),
            f"squeezers must be a list such as [depth, median], not {squeezers!r}.",
        )
        for name in squeezers or ():
            if name not in get_args(Squeezer):
                raise unknown("squeezer", name, get_args(Squeezer))
        require(bits is None or 1 <= bits <= 8, f"bits must lie between 1 and 8, not {bits}.")
        require(median_size >= 2, f"median_size must be at least 2, not {median_size}.")
        for key, side in (("nlm_window", nlm_window), ("nlm_patch", nlm_patch)):
            require(side > 0 and side % 2, f"{key} must be odd and above 0, not {side}.")
        require(nlm_strength > 0, f"nlm_strength must be above 0, not {nlm_strength}.")
        self.squeezers = None if squeezers is None else tuple(squeezers)
        self.bits, self.median_size = bits, median_size
        self.nlm_window, self.nlm_patch, self.nlm_strength = nlm_window, nlm_patch, nlm_strength

    def extract(self, seen: Observation) -> Tensor:
        before = seen.logits.double()[:, None]
        after = torch.stack([seen.classifier(x) for x in self._squeezed(seen.images)], 1).double()
        predicted = before.argmax(2, keepdim=True).expand(-1, after.shape[1], 1)
        # The predicted class's change is minus the others' sum, which survives saturation.
        others = (after.softmax(2) - before.softmax(2)).scatter(2, predicted, 0.0)
        shift = others.abs().sum(2) + others.sum(2).abs()
        score = finite_log(shift.amax(1, keepdim=True), _LEAST_SHIFT)
        # A squeezer that changes nothing leaves rounding noise, which a logarithm would magnify.
        floor = 1e-2 * before.softmax(2).scatter(2, predicted[:, :1], 0.0).sum(2)
        drift = finite_log(torch.linalg.vector_norm(after - before, dim=2), 1e-2)
        lead = after.gather(2, predicted)[..., 0] - after.scatter(2, predicted, -torch.inf).amax(2)
        each = torch.stack(
            [finite_log(shift + floor, _LEAST_SHIFT), drift, lead.asinh().float()], 2
        )
        return torch.cat([score, each.flatten(1)], 1)

    def _squeezed(self, x: Tensor) -> Iterator[Tensor]:
        grey = x.shape[1] == 1
        for name in self.squeezers or (("depth", "median") if grey else get_args(Squeezer)):
            if name == "depth":
                yield straight_through(reduce_depth, x, self.bits or (1 if grey else 5))
            elif name == "median":
                yield median_filter(x, self.median_size)
            else:
                sizes = (self.nlm_window, self.nlm_patch, self.nlm_strength)
                yield straight_through(non_local_means, x, *sizes)
