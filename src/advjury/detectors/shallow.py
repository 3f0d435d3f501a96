"""AGREE's shallow detectors (section 4.1) are small networks on the classifier's logits."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advjury.detectors.base import Detector, TrainedNetwork
from advjury.detectors.observation import Observation
from advjury.networks import Classifier
from advjury.networks.logit_range import LARGEST_LOGIT, USUAL_RANGE, contrasts, ruled_out

MOST_LOGITS = 100


def shallow_network(classes: int, width: int = 256) -> nn.Module:
    """Return a network from raw logits [..., classes] to log-odds [...], which start at 0.

    Of more than 100 classes it reads the 100 largest logits, in order. The paper has ten.
    """
    last = nn.Linear(width, 1)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    first = _FirstLayer(min(classes, MOST_LOGITS), width)
    return nn.Sequential(first, nn.ReLU(), nn.Linear(width, width), nn.ReLU(), last, nn.Flatten(-2))


class _FirstLayer(nn.Linear):
    def forward(self, logits: Tensor) -> Tensor:
        if self.in_features == MOST_LOGITS < logits.shape[-1]:
            logits = logits.topk(MOST_LOGITS).values
        return super().forward(_trainable(logits))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = state.get(f"{prefix}weight", self.weight)
        if self.in_features == MOST_LOGITS < stored.shape[1]:  # format 1 read them all
            self.in_features = stored.shape[1]
            self.weight.data = self.weight.new_zeros(self.out_features, self.in_features)
        super()._load_from_state_dict(state, prefix, *rest)


def _trainable(logits: Tensor) -> Tensor:
    """Return `logits` [..., K] as they are or, in rows that have a huge one, in the usual range."""
    usual, out = contrasts(logits), ruled_out(logits)
    usual = torch.where(out, usual.masked_fill(out, torch.inf).amin(-1, keepdim=True), usual)
    usual = usual / usual.detach().abs().amax(-1, keepdim=True).div(USUAL_RANGE).clamp(min=1)
    return torch.where(logits.abs().amax(-1, keepdim=True) >= LARGEST_LOGIT, usual, logits)


class Shallow(Detector):
    """A shallow detector is a small network on the logits, trained on attacks with one loss.

    That loss is `ace`, `kl`, `fr` or `gini`, and `ShallowModule` does the training. The only
    feature is the network's log-odds. Of more than 100 logits, it reads the 100 largest.
    """

    tolerates_tf32 = True
    gives_log_odds = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)

    def network_sizes(self) -> list[int]:
        width, classes = next(self.network.parameters()).shape
        return [classes, width]

    @classmethod
    def blank_network(
        cls, sizes: Sequence[int], classifier: Classifier, state: Mapping[str, Tensor]
    ) -> nn.Module:
        network = shallow_network(*sizes)
        first = {k.removeprefix("network."): v for k, v in state.items() if k == "network.0.weight"}
        network.load_state_dict(first, strict=False)  # which gives it the stored width
        return network

    def extract(self, seen: Observation) -> Tensor:
        return self.network(seen.logits.float())[:, None]


_TRAINED = partial(TrainedNetwork, "shallow", "advjury.lightning_modules.ShallowModule")


class ShallowACE(Shallow):
    trained_network = _TRAINED(part="ace")


class ShallowKL(Shallow):
    trained_network = _TRAINED(part="kl")


class ShallowFR(Shallow):
    trained_network = _TRAINED(part="fr")


class ShallowGini(Shallow):
    trained_network = _TRAINED(part="gini")


SHALLOW = {
    "shallow-ace": ShallowACE,
    "shallow-kl": ShallowKL,
    "shallow-fr": ShallowFR,
    "shallow-gini": ShallowGini,
}
