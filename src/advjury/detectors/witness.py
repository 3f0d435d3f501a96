"""A witness is a robust second classifier, which votes on the first one's label."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advjury.detectors.base import Detector, TrainedNetwork
from advjury.detectors.observation import Observation
from advjury.errors import InputError
from advjury.networks import Classifier
from advjury.networks.loading.models import ModelSpec, given_network
from advjury.networks.trainable_copy import Replica
from advjury.support.settings import build


class Witness(Detector):
    """A witness is a second, adversarially trained classifier, whose disagreement is suspicious.

    The score is the witness's log-odds against the classifier's label c, log Σₖ≠c e^(wₖ − w_c). A
    small change fools the classifier but not an adversarially trained network, so the two disagree.
    A large one fools both. The features [N, 2] are the score, and the gap between the witness's two
    largest logits w. It needs no fitting, and leaves the classifier as it is.

    Args:
        network: Maps pixels in [0, 1] to logits of the classifier's classes; see `WitnessModule`.
    """

    trained_network = TrainedNetwork("witness", "advjury.lightning_modules.WitnessModule")

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network if isinstance(network, Classifier) else Classifier(network).fixed()

    def second_classifier(self) -> Classifier:
        return self.network

    def network_sizes(self) -> list[Any]:
        replica = self.network.model
        assert isinstance(replica, Replica)
        return [replica.shape, replica.spec and dataclasses.asdict(replica.spec)]

    def network_code(self) -> nn.Module | None:
        spec = getattr(self.network.model, "spec", None)
        return self.network.model if spec and spec.architecture is None else None

    @classmethod
    def blank_network(
        cls,
        sizes: Sequence[Any],
        classifier: Classifier,
        state: Mapping[str, Tensor],
        code: Any = None,
    ) -> nn.Module:
        if isinstance(code, Replica):
            return code
        spec = sizes[1] and build(ModelSpec, sizes[1], "the guard's witness")
        if spec:
            network = spec.network() if code is None else given_network(code, spec)
            classifier = spec.classifier(network)
        return Replica(classifier, tuple(sizes[0]), spec)

    def extract(self, seen: Observation) -> Tensor:
        logits, labels = self.network(seen.images).double(), seen.logits.argmax(1, keepdim=True)
        if logits.shape[1] != seen.logits.shape[1]:
            raise InputError(
                f"The witness has {logits.shape[1]} classes, and the classifier "
                f"{seen.logits.shape[1]}. Under `witness`, name a network with the classifier's "
                "classes."
            )
        gap = -logits.topk(2).values.diff()
        return torch.cat([log_odds_against(logits, labels), gap], 1).float()


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """Return log Σₖ≠c e^(wₖ − w_c) [N, 1] for the `logits` w [N, K] and the `labels` c [N, 1]."""
    return logits.scatter(1, labels, -torch.inf).logsumexp(1, True) - logits.gather(1, labels)
