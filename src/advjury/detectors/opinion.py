"""A second opinion is a frozen, published network of another family, which votes on the label."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.detectors.base import Detector, TrainedNetwork
from advjury.detectors.heads import FIT_FIRST, Head
from advjury.detectors.observation import Observation
from advjury.detectors.witness import log_odds_against
from advjury.networks import Classifier
from advjury.networks.published_encoder import PublishedEncoder

_FEWEST_PHOTOS = 3  # of a class that the head learns
_LENGTH = 20  # of the features, which sets how strongly the head is regularised
_MANY_PHOTOS, _NEIGHBOURS, _FEWEST_AGREEING = 100, 10, 3  # for telling the classifier's mistakes


class Opinion(Detector):
    """A second opinion is a published network of another family, whose disagreement is suspicious.

    The score is that network's log-odds against the classifier's label. An attack that was made for
    the classifier rarely carries over to another family. The network is not robust, so an attacker
    who knows it gets through. If it has the classifier's classes, the score is its one feature.
    Otherwise the features [N, 1 + D] are the label and the network's description of the image, from
    which `LabelHead` learns the classes. Neither needs an attack.

    Args:
        network: A `PublishedEncoder`.
    """

    trained_network = TrainedNetwork("opinion", None)
    lends_features: ClassVar[bool] = False

    def __init__(self, network: nn.Module) -> None:
        assert isinstance(network, PublishedEncoder)
        super().__init__(None if network.classes else LabelHead())
        self.network = Classifier(network).fixed()
        self.network.gives_logits = True
        self._sizes = [
            network.name,
            network.side,
            network.shape,
            network.classes,
            network.enlarging,
        ]

    def network_sizes(self) -> list[Any]:
        return self._sizes

    @classmethod
    def blank_network(
        cls, sizes: Sequence[Any], classifier: Classifier, state: Mapping[str, Tensor]
    ) -> nn.Module:
        name, side, shape, classes, *enlarging = sizes
        return PublishedEncoder(name, side, shape, classes, False, *enlarging)

    def extract(self, seen: Observation) -> Tensor:
        outputs, labels = self.network(seen.images), seen.logits.argmax(1, keepdim=True)
        if not self.head.learns:
            return log_odds_against(outputs.double(), labels).float()
        return torch.cat([labels.to(outputs.dtype), F.normalize(outputs)], 1)

    def vote(self, images: Tensor, classes: int) -> Tensor:
        outputs = self.network(images)
        if not isinstance(self.head, LabelHead):
            return outputs
        known = self.head.classes[:, None] == torch.arange(classes, device=images.device)
        # A class that the head does not know is the easiest to get past it, and so comes out highest.
        return self.head.logits(F.normalize(outputs)).log_softmax(1).float() @ known.float()


class LabelHead(Head):
    """This head learns the classifier's labels of clean images by logistic regression.

    Its features [N, 1 + D] are a label and a unit vector. It knows only the classes that have
    images, and gives any other label the median score of those images, so as not to reject it.

    A class needs three images. In a class of 100 or more, images whose label few of their
    neighbours share are left out, since those are mostly the classifier's mistakes.
    """

    clean_only: ClassVar[bool] = True

    classes: Tensor
    weight: Tensor
    bias: Tensor
    typical: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.declare("classes", "weight", "bias", "typical")

    @property
    def needs_attacks(self) -> bool:
        return False

    def fit(self, features: Tensor, adversarial: Tensor) -> None:
        from sklearn.linear_model import LogisticRegression  # scoring does not need these
        from threadpoolctl import threadpool_limits

        rows = features.detach()[~adversarial].cpu().double()
        rows = rows[torch.isin(rows[:, 0], _learnable(rows[:, 0], rows[:, 1:]))]
        rows = rows[~_mislabelled(rows[:, 0], rows[:, 1:])]
        self.classes, self.typical = rows[:, 0].unique(), rows.new_zeros(1)
        if len(self.classes) < 2:  # it abstains on every label
            self.classes = rows.new_full((2,), -1)
            self.weight, self.bias = rows.new_zeros(2, rows.shape[1] - 1), rows.new_zeros(2)
        else:
            model = LogisticRegression(class_weight="balanced", max_iter=1000)
            with threadpool_limits(1):
                model.fit((_LENGTH * rows[:, 1:]).numpy(), rows[:, 0].long().numpy())
            first = len(self.classes) - len(model.coef_)  # of two classes, one has no row
            self.weight = F.pad(_LENGTH * torch.from_numpy(model.coef_), (0, 0, first, 0))
            self.bias = F.pad(torch.from_numpy(model.intercept_), (first, 0))
            self.typical = self(rows).median()[None]
        self.to(features.device)

    def logits(self, vectors: Tensor) -> Tensor:
        """Return the logits [N, K] of the known `classes` for unit `vectors` [N, D]."""
        self.require_fitted(self.classes, FIT_FIRST)
        return vectors.double() @ self.weight.T + self.bias

    def forward(self, features: Tensor) -> Tensor:
        logits, matches = self.logits(features[:, 1:]), features[:, :1].double() == self.classes
        against = log_odds_against(logits, matches.int().argmax(1, keepdim=True))[:, 0]
        return torch.where(matches.any(1), against, self.typical)


def _learnable(labels: Tensor, vectors: Tensor) -> Tensor:
    """Return the labels that have a few images, at least half of them nearest to another of theirs.

    Otherwise the classifier's mistakes could stand for a class, whose real images would be rejected.
    """
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).argmax(1)
    classes, places, counts = labels.unique(return_inverse=True, return_counts=True)
    agreeing = torch.zeros_like(counts).index_add_(0, places, (labels[nearest] == labels).long())
    return classes[(counts >= _FEWEST_PHOTOS) & (2 * agreeing >= counts)]


def _mislabelled(labels: Tensor, vectors: Tensor) -> Tensor:
    """Return which images [N] of well-filled classes share their label with few of their neighbours.

    Those are mostly the classifier's mistakes, which the head would otherwise learn to confirm.
    """
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).topk(min(_NEIGHBOURS, len(labels))).indices
    _, places, counts = labels.unique(return_inverse=True, return_counts=True)
    agreeing = (labels[nearest] == labels[:, None]).sum(1)
    return (counts[places] >= _MANY_PHOTOS) & (agreeing < _FEWEST_AGREEING)
