"""JTLA is joint statistical testing across layers (Raghuram et al., 2021)."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.detectors.gradient_estimates import is_attacked
from advjury.detectors.hidden_layers import LayeredDetector
from advjury.detectors.observation import Observation
from advjury.detectors.state import Fitted
from advjury.errors import require
from advjury.support.chunks import pieces
from advjury.support.torch_modes import with_gradient_of

_INPUT_GRID = 8
_TIE = 1e-9
_SOFTNESS = 0.1  # in cosine similarity
_CHUNK = 64


class JTLA(LayeredDetector):
    """JTLA tests whether an image's neighbours are typical of its predicted class, or of another.

    In each layer, the label counts n of the k cosine-nearest references give the statistic
    T_c = Σⱼ nⱼ·log(nⱼ / kπ_cj). Each layer and each pair of layers gives a p-value, and they are
    fused into q. The score is max over c ≠ ŷ of log q_true(c), minus log q_predicted(ŷ).

    The features [N, 3 + 2·L] are the score and its two terms, then the same two terms for each of
    L layers: the input, the hidden layers and the logits. Their gradient is that of a soft count.
    Pooling and PCA replace the paper's neighbourhood-preserving projection, and a p-value is
    (count + 1) / (size + 1) where the paper floors it at 1e-16.

    Args:
        layers: Names of the classifier's submodules; five are found by default.
        neighbours: The number k of nearest references; by default ⌈N^0.4⌉ for N references.
        dimensions: The most principal components that a layer keeps.
        combine: Fuse p-values by their `harmonic` mean, or by their product (`fisher`).
    """

    reference_split = "reference"

    centre: Tensor
    projection: Tensor
    """The projection [all widths, dimensions] holds each layer's principal axes, zero-padded."""
    bank: Tensor
    """The bank [L, references, dimensions] holds the references' unit vectors."""
    bank_labels: Tensor

    def __init__(
        self,
        layers: Sequence[str] | None = None,
        neighbours: int | None = None,
        dimensions: int = 50,
        combine: Literal["harmonic", "fisher"] = "harmonic",
    ) -> None:
        super().__init__(None, layers)
        require(
            neighbours is None or neighbours >= 1, f"neighbours must be above 0, not {neighbours}."
        )
        require(dimensions >= 2, f"dimensions must be at least 2, not {dimensions}.")
        require(combine in ("harmonic", "fisher"), "combine must be harmonic or fisher.")
        self.neighbours, self.dimensions, self.combine = neighbours, dimensions, combine
        self.by_label, self.by_prediction = _MultinomialTest(), _MultinomialTest()
        self.declare("centre", "projection", "bank", "bank_labels")

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        vectors = self._references(rows, least=(self.neighbours or 2) + 1)
        classes = vectors[-1].shape[1]
        require(
            labels.min() >= 0 and labels.max() < classes,
            f"The labels must lie between 0 and {classes - 1}, as the classifier has {classes} "
            "classes. Check that the data and the classifier have the same classes.",
        )
        axes = [
            torch.linalg.svd(z - z.mean(0), full_matrices=False).Vh[: self.dimensions].T
            for z in vectors
        ]
        self.centre = torch.cat(vectors, 1).mean(0)
        self.projection = torch.cat([F.pad(a, (0, self.dimensions - a.shape[1])) for a in axes])
        self.bank, self.bank_labels = self._embedded(vectors), labels.long().clone()
        neighbours = []
        for start in range(0, len(labels), _CHUNK):  # all pairs at once would take gigabytes
            similarities = self.bank[:, start : start + _CHUNK] @ self.bank.mT
            similarities.diagonal(start, 1, 2).fill_(-torch.inf)  # no image is its own neighbour
            neighbours.append(self._neighbours(similarities))
        self.by_label.fit(torch.cat(neighbours), self.bank_labels, classes)
        self.by_prediction.fit(torch.cat(neighbours), vectors[-1].argmax(1), classes)

    def extract(self, seen: Observation) -> Tensor:
        points = self._embedded(self._queries(seen))
        with torch.no_grad():
            parts = zip(pieces(points, _CHUNK, 1), pieces(seen.logits, _CHUNK), strict=True)
            features = torch.cat([self._test(*part) for part in parts])
        if not is_attacked(seen.images):
            return features
        return with_gradient_of(self._strangeness(points, seen.logits), features)

    def _strangeness(self, points: Tensor, logits: Tensor) -> Tensor:
        """Return a smooth stand-in for each feature: how few near references share the prediction."""
        weights = (points @ self.bank.mT / _SOFTNESS).softmax(2)
        peers = logits.argmax(1, keepdim=True) == self.bank_labels
        layers = -((weights * peers).sum(2).T + 1e-30).log()
        fused = layers.mean(1, keepdim=True)
        return torch.cat([2 * fused, fused, fused, layers.repeat_interleave(2, 1)], 1)

    def _test(self, points: Tensor, logits: Tensor) -> Tensor:
        counts = _counts(self._neighbours(points @ self.bank.mT), logits.shape[1])
        classes = torch.arange(logits.shape[1], device=logits.device)
        predicted = (logits.argmax(1, keepdim=True) == classes)[..., None]
        as_predicted = (self._fused(self.by_prediction(counts)) * predicted).sum(1)
        rivals = self._fused(self.by_label(counts))
        # A class without references has p-values of 1 and must not win by them.
        barred = predicted | ~torch.isin(classes, self.bank_labels)[:, None]
        rival = rivals.where(~barred, rivals.amin(1, keepdim=True)).amax(1)
        terms = torch.stack([rival, -as_predicted], 2)
        return torch.cat([terms[:, 0].sum(1, keepdim=True), terms.flatten(1)], 1).float()

    def _fused(self, p: Tensor) -> Tensor:
        """Return log q, then each single layer's log p, from p-values [N, classes, tests]."""
        harmonic = self.combine == "harmonic"
        fused = -p.reciprocal().mean(2).log() if harmonic else p.log().sum(2)
        return torch.cat([fused[..., None], p[..., : len(self.bank)].log()], 2)

    def _vectors(self, seen: Observation, by_layout: bool = True) -> list[Tensor]:
        has_layers = self.hidden_layers(seen.classifier, seen.images)
        hidden = super()._vectors(seen, by_layout) if has_layers else []
        return [F.adaptive_avg_pool2d(seen.images, _INPUT_GRID).flatten(1), *hidden, seen.logits]

    def _embedded(self, vectors: list[Tensor]) -> Tensor:
        """Return the layers' vectors as unit vectors [L, N, dimensions] of principal components."""
        widths = self.widths.tolist()
        parts = zip(vectors, self.centre.split(widths), self.projection.split(widths), strict=True)
        return F.normalize(torch.stack([(z - centre) @ axes for z, centre, axes in parts]), dim=2)

    def _neighbours(self, similarities: Tensor) -> Tensor:
        """Return the neighbours' labels [N, L, k], from similarities [L, N, references]."""
        k = self.neighbours or math.ceil(len(self.bank_labels) ** 0.4)
        return self.bank_labels[similarities.topk(k).indices].transpose(0, 1)


def _counts(neighbours: Tensor, classes: int) -> Tensor:
    """Return the float64 count [N, L, classes] of each class among the labels [N, L, k]."""
    ones = torch.ones_like(neighbours, dtype=torch.float64)
    return ones.new_zeros(*neighbours.shape[:2], classes).scatter_add(2, neighbours, ones)


def _observed(counts: Tensor) -> Tensor:
    return torch.xlogy(counts, counts / counts.sum(2, keepdim=True)).sum(2)


class _MultinomialTest(Fitted):
    """This test says how typical label counts are of each group of references."""

    groups: Tensor
    """The groups [references] are int64 class indices."""
    log_rates: Tensor
    """The rates [L, groups, classes] are log π."""
    statistics: Tensor
    """The statistics [references, L] are each reference's T within its group."""

    def __init__(self) -> None:
        super().__init__()
        self.declare("groups", "log_rates", "statistics")

    def fit(self, neighbours: Tensor, groups: Tensor, classes: int) -> None:
        """Fit on the references' neighbours' labels [references, L, k] and groups [references]."""
        identity = torch.eye(classes, dtype=torch.float64, device=groups.device)
        cells = (groups[:, None, None] * classes + neighbours).unbind(1)
        totals = torch.stack([layer.flatten().bincount(minlength=classes**2) for layer in cells])
        totals = totals.view(-1, classes, classes) + (0.1 / classes + 0.9 * identity)
        self.groups, self.log_rates = groups.clone(), (totals / totals.sum(2, keepdim=True)).log()
        statistics = []
        for labels, group in zip(neighbours.split(_CHUNK), groups.split(_CHUNK), strict=True):
            counts, expected = _counts(labels, classes), self.log_rates[:, group].transpose(0, 1)
            statistics.append(_observed(counts) - (counts * expected).sum(2))
        self.statistics = torch.cat(statistics)

    def statistic(self, counts: Tensor) -> Tensor:
        """Return the statistic T [N, groups, L]."""
        return _observed(counts)[:, None] - torch.einsum("nlc,lgc->ngl", counts, self.log_rates)

    def forward(self, counts: Tensor) -> Tensor:
        """Return p-values [N, groups, tests], first of the single layers and then of their pairs."""
        _, layers, classes = counts.shape
        beyond = self.statistics >= self.statistic(counts)[:, self.groups] - _TIE
        first, second = torch.triu_indices(layers, layers, 1, device=counts.device)
        beyond = torch.cat([beyond, beyond[..., first] & beyond[..., second]], 2)
        places = self.groups[:, None].expand(beyond.shape)
        tally = beyond.new_zeros(beyond.shape[0], classes, beyond.shape[2], dtype=torch.float32)
        sizes = (torch.arange(classes, device=counts.device)[:, None] == self.groups).sum(1, True)
        return (tally.scatter_add(1, places, beyond.float()).double() + 1) / (sizes + 1)
