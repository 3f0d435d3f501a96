"""The one interface of all detectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from advjury.detectors.description import Described
from advjury.detectors.heads import FirstFeature, Head, platt
from advjury.detectors.jury import Jury
from advjury.detectors.observation import Observation
from advjury.detectors.state import Fitted
from advjury.networks import Classifier
from advjury.support.chunks import Chunks, pieces
from advjury.support.runtime import check_images, full_precision

_MOST_ROWS = 4096  # a head's activations for a whole suite would not fit in memory


class Detector(Fitted, Described, ABC):
    """images → `features` → `score` (higher is more suspicious) → `probability`.

    A detector does not own the classifier, keeps all fitted state in its `state_dict`, and scores
    each image independently of its batch. Subclasses write `extract` and choose a head. One that
    compares with clean images also sets `reference_split` and writes `reference` and `prepare`.
    `Described` has all that a class can say of itself.
    """

    calibration: Tensor
    """Slope and intercept from score to log-odds."""
    natural_ranks: Tensor
    """Of a veto's member: the `ranks.knots` of its scores on natural images."""
    added_state: ClassVar[Sequence[str]] = ("natural_ranks",)

    def __init__(self, head: Head | None = None) -> None:
        super().__init__()
        self.head = FirstFeature() if head is None else head
        self.declare("calibration", "natural_ranks")
        self.train(False)

    @abstractmethod
    def extract(self, seen: Observation) -> Tensor:
        """Features [N, F], differentiable in the images where the method allows."""

    def hidden_layers(self, classifier: Classifier, images: Tensor) -> Sequence[str]:
        """The layers that `extract` and `reference` read, so that detectors can share a pass."""
        return ()

    def reference(self, seen: Observation, labels: Tensor) -> dict[str, Tensor]:
        """What `prepare` needs from a batch of clean images, as tensors [N, ...]."""
        return {}

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        """Fit the statistics of clean images, from all batches of `reference` joined."""

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever a parent module asks for."""
        return super().train(False)

    def fit_reference(
        self, classifier: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, batch_size: int = 256
    ) -> Self:
        """Show clean images `x` [N, C, H, W] with labels `y` [N] to a detector that needs them."""
        check_images(x)
        jury, wrapped = Jury({"": self}), Classifier.of(classifier)

        def read(rows: Tensor) -> dict[str, Tensor]:
            return jury.reference(wrapped, x[rows], y[rows.to(y.device)])

        jury.prepare(Chunks(batch_size).named(read, torch.arange(len(x), device=x.device)), y)
        return self

    def features(self, classifier: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Features [N, F] of images `x` [N, C, H, W] in [0, 1]."""
        check_images(x)
        jury, wrapped = Jury({"": self}), Classifier.of(classifier)
        chunks = Chunks(max(1, len(x)))
        return chunks.named(lambda own: jury.extract(jury.observe(wrapped, own)), x)[""]

    def fit(self, features: Tensor, adversarial: Tensor) -> Self:
        """Fit the head on features [N, F] and bool labels [N]. An earlier calibration is dropped."""
        with torch.inference_mode(False), full_precision(features.device):
            self.head.fit(features.detach().clone(), adversarial.bool().clone())
            self.calibration = features.new_empty(0)
        return self

    def score(self, features: Tensor) -> Tensor:
        """Float64 scores [N] from features [N, F]."""
        with full_precision(features.device):
            return torch.cat([self.head(part) for part in pieces(features, _MOST_ROWS)])

    def calibrate(self, features: Tensor, adversarial: Tensor) -> Self:
        """Platt scaling on held-out examples, which never changes a ranking."""
        with torch.inference_mode(False), torch.no_grad():
            self.calibration = platt(self.score(features), adversarial)
        return self

    def log_odds(self, features: Tensor) -> Tensor:
        """`probability` as log-odds [N], which do not saturate."""
        scores = self.score(features)
        if self.head.learns and self.calibration.numel() == 0:
            return scores
        self.require_fitted(self.calibration, "Call `calibrate(features, adversarial)` first.")
        return scores * self.calibration[0] + self.calibration[1]

    def probability(self, features: Tensor) -> Tensor:
        """The float64 probability [N] that each image is adversarial."""
        return self.log_odds(features).sigmoid()

    def forward(self, classifier: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Scores [N] of images [N, C, H, W]."""
        return self.score(self.features(classifier, x))

    def redraw(self, seed: int | None = None) -> Self:
        """Switch to other random draws, if it uses any."""
        return self

    @property
    def is_random(self) -> bool:
        """Whether its features depend on draws that an attacker does not know."""
        return type(self).redraw is not Detector.redraw

    def own_state(self) -> dict[str, Tensor]:
        """Its `state_dict` without its members', which are stored under their own names."""
        state = self.state_dict()
        return {
            k: v for k, v in state.items() if not (self.takes_members and k.startswith("members."))
        }
