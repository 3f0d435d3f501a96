"""AGREE's shallow detectors (section 4.1): small networks on the classifier's logits."""

from torch import Tensor, nn

from advjury.detectors.base import Detector
from advjury.detectors.observation import Observation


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

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)

    def extract(self, seen: Observation) -> Tensor:
        return self.network(seen.logits.float())[:, None]
