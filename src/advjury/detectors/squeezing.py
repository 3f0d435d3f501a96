"""Feature Squeezing (Xu et al., 2018) asks whether the prediction survives a coarser image."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from advjury.detectors.base import Detector
from advjury.detectors.gradient_estimates import is_attacked, straight_through
from advjury.detectors.numerics import finite_log
from advjury.detectors.observation import Observation
from advjury.errors import require, unknown
from advjury.support.chunks import pieces
from advjury.support.resampling import magnified

Squeezer = Literal["depth", "median", "nlm", "shift", "zoom"]
_PAPERS = "depth", "median", "nlm"
_ZOOM = 1.1

_LEAST_SHIFT = 1e-40
# Linear RGB to CIE XYZ, with each row divided by the D65 white point.
_TO_XYZ = (
    (0.433953, 0.376219, 0.189828),
    (0.212671, 0.715160, 0.072169),
    (0.017758, 0.109477, 0.872765),
)
# Compressed XYZ to CIELAB on the 8-bit scale, without the offsets, which no difference sees.
_TO_LAB = ((0.0, 116 * 2.55, 0.0), (500.0, -500.0, 0.0), (0.0, 200.0, -200.0))
_KNEE = 6 / 29
_CACHED_PIXELS = 2**16  # what one pass over all shifts can keep in a CPU's cache


class FeatureSqueezing(Detector):
    """Feature squeezing measures how much the prediction changes when the image is simplified.

    The score is maxⱼ ‖p(x) − p(Sⱼx)‖₁ over the squeezers Sⱼ. It needs no fitting. The features are
    [N, 1 + 3·squeezers]. The first is the score's logarithm. Each squeezer adds the logarithms of
    its L1 shift in probabilities and its L2 shift in logits, and the asinh of the lead that the
    predicted class has afterwards. Images are not rounded to 8 bits first, and non-local means only
    approximates OpenCV's. Gradients pass straight through it and the rounding.

    An attack that goes far past the boundary keeps its label when squeezed. Its probabilities then
    move less than a clean image's, so the score misses it, and only the shift in logits shows it.

    Args:
        squeezers: Any of `depth`, `median`, `nlm` (non-local means), `shift` and `zoom`. By default
            the paper's: the first two on grey images, and the first three on colour. The last two
            are not the paper's, and move a perturbation off the pixels it was made for: `shift` by
            one pixel down and right, and `zoom` by enlarging by a tenth. DSS's paper describes its
            baseline as `depth` and `shift`.
        bits: The depth to reduce to; by default 1 on grey images and 5 on colour.
        median_size: The side of the median's window.
        nlm_window, nlm_patch: The odd sides of the search window and of the compared patches.
        nlm_strength: The strength h of non-local means, in 8-bit levels.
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
        require(
            nlm_strength >= 0.1,
            f"nlm_strength is in levels of 255, such as 2, not {nlm_strength:g}.",
        )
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
        per_squeezer = finite_log(shift + floor, _LEAST_SHIFT), drift, lead.asinh().float()
        return torch.cat([score, torch.stack(per_squeezer, 2).flatten(1)], 1)

    def _squeezed(self, x: Tensor) -> Iterator[Tensor]:
        grey = x.shape[1] == 1
        for name in self.squeezers or (_PAPERS[:2] if grey else _PAPERS):
            if name == "depth":
                yield straight_through(reduce_depth, x, self.bits or (1 if grey else 5))
            elif name == "median":
                yield median_filter(x, self.median_size)
            elif name == "shift":
                yield _mirrored(x, (2, 3), 1, 0)[:, :, :-1, :-1]
            elif name == "zoom":
                yield magnified(x.shape[2], _ZOOM, x) @ x @ magnified(x.shape[3], _ZOOM, x).T
            else:
                sizes = (self.nlm_window, self.nlm_patch, self.nlm_strength)
                yield straight_through(non_local_means, x, *sizes)


def reduce_depth(x: Tensor, bits: int) -> Tensor:
    """Round images to 2**bits levels, with ties to even."""
    levels = 2**bits - 1
    return (x * levels).round() / levels


def median_filter(x: Tensor, size: int) -> Tensor:
    """Filter images [N, C, H, W] as SciPy does: mirrored edges, and the upper of two medians."""
    x = _mirrored(x, (2, 3), size // 2, (size - 1) // 2)
    if size == 2:  # the second largest of four, without sorting
        high, low = (_extreme(x[:, :, 1:], x[:, :, :-1], sign) for sign in (1, -1))
        high = _extreme(high[..., 1:], high[..., :-1], -1)
        return _extreme(high, _extreme(low[..., 1:], low[..., :-1], 1), 1)
    return x.unfold(2, size, 1).unfold(3, size, 1).flatten(4).kthvalue(size**2 // 2 + 1).values


def non_local_means(x: Tensor, window: int, patch: int, strength: float) -> Tensor:
    """Average each pixel's `window`, weighted by exp(−mean squared patch difference / strength²).

    `strength` is in 8-bit levels. Colour is filtered in CIELAB, lightness apart from the other two.
    """
    count = max(1, _CACHED_PIXELS // x.shape[2:].numel()) if x.is_cpu else max(1, x.shape[0])
    filtered = []
    for images in pieces(x, count):
        planes = images.float().permute(1, 2, 3, 0)  # with the batch last, shifts stay contiguous
        if len(planes) == 3:
            groups = (_to_lab(planes) / strength).split([1, 2])
            planes = _from_lab(torch.cat([_average(g, window, patch) for g in groups]) * strength)
        else:
            planes = _average(planes * (255 / strength), window, patch) * (strength / 255)
        filtered.append(planes.permute(3, 0, 1, 2))
    return torch.cat(filtered).clamp(0, 1).to(x.dtype).contiguous()


def _average(planes: Tensor, window: int, patch: int) -> Tensor:
    """Return the non-local means of strength 1 of `planes` [C, H, W, N]."""
    channels, height, width, _ = planes.shape
    reach, rim = window // 2, patch // 2
    padded = _mirrored(planes, (1, 2), reach + rim, reach + rim).contiguous()

    def shifted(row: int, column: int) -> Tensor:
        return padded[:, row : row + height + 2 * rim, column : column + width + 2 * rim]

    total, mass = padded.new_zeros(planes.shape), padded.new_zeros(planes.shape[1:])
    for row, column in itertools.product(range(window), repeat=2):
        other = shifted(row, column)
        distance = _added((other - shifted(reach, reach)).square().unbind())
        distance = _added(tuple(distance[k : k + height] for k in range(patch)))
        distance = _added(tuple(distance[:, k : k + width] for k in range(patch)))
        # The floor keeps the weights clear of subnormal numbers, which are slow.
        weight = (distance / -(channels * patch**2)).clamp_(min=-30).exp_()
        total.addcmul_(weight, other[:, rim : rim + height, rim : rim + width])
        mass += weight
    return total / mass


def _extreme(a: Tensor, b: Tensor, sign: int) -> Tensor:
    """Return the elementwise maximum if `sign` is 1, and the minimum if it is -1."""
    if is_attacked(a):  # the same values and gradients, without torch's slow masks in the backward
        return b.lerp(a, (a.detach() - b.detach()).sign_().mul_(sign / 2).add_(0.5))
    return a.maximum(b) if sign > 0 else a.minimum(b)


def _added(terms: tuple[Tensor, ...]) -> Tensor:
    return sum(terms[1:], terms[0])


def _mirrored(x: Tensor, dims: tuple[int, int], before: int, after: int) -> Tensor:
    """Pad by mirroring with the edge repeated, also beyond the image's own size."""
    for dim in dims:
        side = x.shape[dim]
        places = torch.arange(-before, side + after, device=x.device) % (2 * side)
        head, _, tail = places.minimum(2 * side - 1 - places).split([before, side, after])
        # Only the rims are gathered, which is far slower than copying.
        x = torch.cat([x.index_select(dim, head), x, x.index_select(dim, tail)], dim)
    return x


def _to_lab(rgb: Tensor) -> Tensor:
    xyz = torch.tensordot(rgb.new_tensor(_TO_XYZ), rgb, 1)
    root = xyz.clamp(min=_KNEE**3) ** (1 / 3)
    compressed = torch.where(xyz > _KNEE**3, root, xyz / (3 * _KNEE**2) + 4 / 29)
    return torch.tensordot(rgb.new_tensor(_TO_LAB), compressed, 1)


def _from_lab(lab: Tensor) -> Tensor:
    compressed = torch.tensordot(lab.new_tensor(_TO_LAB).inverse(), lab, 1)
    xyz = torch.where(compressed > _KNEE, compressed**3, 3 * _KNEE**2 * (compressed - 4 / 29))
    return torch.tensordot(lab.new_tensor(_TO_XYZ).inverse(), xyz, 1)
