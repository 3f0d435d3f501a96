"""LID is local intrinsic dimensionality (Ma et al., 2018)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from advjury.detectors.heads import Logistic
from advjury.detectors.hidden_layers import LayeredDetector
from advjury.detectors.numerics import evenly_spaced, finite_log, squared_distances
from advjury.detectors.observation import Observation
from advjury.errors import require


class LID(LayeredDetector):
    """LID measures the local intrinsic dimensionality of hidden features, which attacks raise.

    It fits logistic regression to LID = −k / Σᵢ log(rᵢ / r_k) over the k nearest clean images. The
    features are log LID [N, layers], on spatial means as in Lee et al. (2018). The paper takes the
    neighbours from the clean originals of the batch under test, which leaks the label. Here they
    come from a fixed bank of other images.

    Args:
        layers: Names of the classifier's submodules; five are found by default.
        neighbours: The number k of nearest images.
        references: The most images that the bank keeps.
        c: The inverse regularisation strength of the logistic regression that scores the features.
    """

    head_settings = ("c",)
    reference_split = "reference"

    bank: Tensor
    """The bank [references, all widths] holds the clean images' vectors."""

    def __init__(
        self,
        layers: Sequence[str] | None = None,
        neighbours: int = 20,
        references: int = 100,
        c: float = 1.0,
    ) -> None:
        super().__init__(Logistic(c), layers)
        require(
            2 <= neighbours <= references,
            f"neighbours must lie between 2 and references ({references}), not {neighbours}.",
        )
        self.neighbours, self.references = neighbours, references
        self.declare("bank")

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        vectors = torch.cat(self._references(rows, least=2), 1)
        self.bank = evenly_spaced(vectors, self.references).float()

    def extract(self, seen: Observation) -> Tensor:
        vectors = self._queries(seen)
        count = min(self.neighbours, len(self.bank))
        spreads = []
        for z, bank in zip(vectors, self.bank.double().split(self.widths.tolist(), 1), strict=True):
            nearest = squared_distances(z, bank).topk(count, largest=False).values + 1e-30
            ratios = (nearest / nearest[:, -1:]).clamp(min=1e-10)  # a copy is at distance zero
            spreads.append(-ratios.log().mean(1) / 2)
        return -finite_log(torch.stack(spreads, 1), 1e-8)
