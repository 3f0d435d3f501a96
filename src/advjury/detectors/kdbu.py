"""KDBU combines kernel density and Bayesian uncertainty (Feinman et al., 2017)."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from advjury.detectors.base import Redrawable
from advjury.detectors.heads import Logistic
from advjury.detectors.hidden_layers import LayeredDetector, is_sparse
from advjury.detectors.numerics import evenly_spaced, finite_log, squared_distances
from advjury.detectors.observation import Observation
from advjury.errors import require

_HELD_OUT = 500


class KDBU(Redrawable, LayeredDetector):
    """KDBU suspects images that lie far from their predicted class, or have unstable predictions.

    KDBU (kernel density and Bayesian uncertainty) reads the last hidden layer z's density in the
    predicted class, and dropout's variance. The features [N, 2] go to logistic regression. The
    first is log(1 − log K), where K is the mean of exp(−‖z − zᵢ‖² / 2h²) over the class's training
    images; it falls as the paper's density rises. The second is the logarithm of the softmax's
    variance, averaged over classes. With fewer than three images for each class, all classes are
    treated as one.

    The paper needs a classifier that was trained with dropout. Here dropout acts on z alone, and
    reaches the logits through a least-squares map. That map is the classifier's own last layer
    whenever that layer is linear in z, and no further classifier pass is needed.

    Args:
        layers: Submodules whose pooled outputs, joined, are z; by default the last hidden layer.
        bandwidth: The kernel's width h; by default the one with the best leave-one-out likelihood.
        dropout: The share of z that each sample drops.
        samples: How many dropout masks are drawn.
        seed: The seed of the masks, which are the same for every image.
        c: The inverse regularisation strength of the logistic regression that scores the features.
    """

    head_settings = ("c",)
    reference_split = "train"
    automatic_layers = 1
    models_classes = True

    bank: Tensor
    bank_labels: Tensor
    bandwidth: Tensor
    readout: Tensor
    """The readout [width, classes] maps a change in z to the change in logits."""

    def __init__(
        self,
        layers: Sequence[str] | None = None,
        bandwidth: float | None = None,
        dropout: float = 0.5,
        samples: int = 50,
        seed: int = 0,
        c: float = 1.0,
    ) -> None:
        super().__init__(Logistic(c), layers)
        require(bandwidth is None or bandwidth > 0, f"bandwidth must be above 0, not {bandwidth}.")
        require(0 < dropout < 1, f"dropout must lie between 0 and 1, such as 0.5, not {dropout}.")
        require(samples >= 2, f"samples must be at least 2, not {samples}.")
        self.given_bandwidth = bandwidth
        self.dropout, self.samples, self.seed = dropout, samples, seed
        self.declare("bank", "bank_labels", "bandwidth", "readout")

    def reference(self, seen: Observation, labels: Tensor) -> dict[str, Tensor]:
        return super().reference(seen, labels) | {"logits": seen.logits}

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        z = torch.cat(self._references(rows, least=2), 1)
        labels = torch.full_like(labels, -1) if is_sparse(labels) else labels
        self.bank, self.bank_labels = z.float(), labels.clone()
        self.readout = torch.linalg.pinv(z - z.mean(0), rtol=1e-5) @ rows["logits"].double()
        self.bandwidth = z.new_tensor([self.given_bandwidth or _likeliest_bandwidth(z, labels)])

    def extract(self, seen: Observation) -> Tensor:
        z = torch.cat(self._queries(seen), 1)
        peers = seen.logits.argmax(1, keepdim=True) == self.bank_labels
        peers = peers | ~peers.any(1, keepdim=True)  # a class without images borrows all others'
        exponents = squared_distances(z, self.bank.double()) / (-2 * self.bandwidth**2)
        log_kernel = exponents.where(peers, -torch.inf).logsumexp(1) - peers.sum(1).double().log()

        kept = self._draws(z.device).uniform(self.samples, z.shape[1])[0] >= self.dropout
        change = (z[:, None] * (kept.double() / (1 - self.dropout) - 1)) @ self.readout
        variance = (seen.logits[:, None] + change).softmax(2).var(1, correction=0).mean(1)
        return torch.stack([finite_log(-log_kernel, 1.0), finite_log(variance, 1e-30)], 1)


def _likeliest_bandwidth(z: Tensor, labels: Tensor) -> float:
    """Search around √(squared distance to the nearest peer / width), the optimum for sparse data."""
    held_out = evenly_spaced(torch.arange(len(z), device=z.device), _HELD_OUT)
    distances = squared_distances(z[held_out], z)
    # Copies of an image are left out with it, or they would draw the bandwidth to zero.
    peers = (labels[held_out, None] == labels) & (distances > 1e-10 * distances.mean())
    distances = distances.where(peers, torch.inf)[peers.any(1)]
    require(
        len(distances),
        "KDBU needs two different images of some class. Pass more images, or set `bandwidth`.",
    )
    distances = distances.topk(int(peers.sum(1).max()), largest=False).values
    start = float((distances[:, 0].mean() / z.shape[1]).sqrt())

    def likelihood(h: float) -> float:
        return float((distances / (-2 * h**2)).logsumexp(1).mean()) - z.shape[1] * math.log(h)

    return max((start * 2 ** (step / 4) for step in range(-2, 25)), key=likelihood)
