"""AGREE's shallow detectors (section 4.1): small networks on the classifier's logits."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from advjury.detectors.base import Detector
from advjury.detectors.description import TrainedNetwork
from advjury.detectors.observation import Observation
from advjury.networks import Classifier


def shallow_network(classes: int, width: int = 256) -> nn.Module:
    """Raw, unsorted logits [..., classes] → log-odds [...]. It starts at probability one half."""
    last = nn.Linear(width, 1)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    hidden = [nn.Linear(classes, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, last, nn.Flatten(-2))


class Shallow(Detector):
    """One network that `ShallowModule` trained. Its only feature is its own log-odds."""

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
        return shallow_network(*sizes)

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
