"""LiBRe is lightweight Bayesian refinement (Deng et al., 2021)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from advjury.detectors.base import Detector, TrainedNetwork
from advjury.detectors.numerics import finite_log
from advjury.detectors.observation import Observation
from advjury.networks import Classifier
from advjury.networks.candidates import CandidateNetwork


class LiBRe(Detector):
    """LiBRe measures how much the candidates of a fine-tuned copy's last block disagree.

    The score is the unbiased variance of the block's output across candidates, averaged over its
    elements. The features [N, 2] are its logarithm, and the same relative to the output's mean
    square. The paper replaces the classifier by the tuned network; here the classifier stays, and
    the copy only detects.

    Tuning uses one weight decay for all weights, and draws the noise's radius for each image. The
    authors give no recipe for small images.

    Args:
        network: The copy that `LiBReModule` tuned.
    """

    tolerates_tf32 = True
    trained_network = TrainedNetwork("libre", "advjury.lightning_modules.LiBReModule")

    def __init__(self, network: CandidateNetwork) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)

    @classmethod
    def blank_network(
        cls, sizes: Sequence[int], classifier: Classifier, state: Mapping[str, Tensor]
    ) -> nn.Module:
        tuned = {key.removeprefix("network."): value for key, value in state.items() if "." in key}
        return CandidateNetwork.from_state(classifier, tuned)

    def extract(self, seen: Observation) -> Tensor:
        outputs = self.network(seen.images)[1].flatten(2)
        mean = outputs.mean(0)
        variance = (outputs - mean).square().sum(0).mean(1) / (len(outputs) - 1)
        score = finite_log(variance)
        return torch.stack([score, score - finite_log(mean.square().mean(1))], 1)
