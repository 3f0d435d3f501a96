"""This detector measures distances to each class's Gaussian in hidden layers (Lee et al., 2018)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from advjury.detectors.heads import Logistic
from advjury.detectors.hidden_layers import LayeredDetector, is_sparse
from advjury.detectors.numerics import finite_log, squared_distances
from advjury.detectors.observation import Observation
from advjury.errors import require
from advjury.support.limits import check_pixels
from advjury.support.torch_modes import input_gradients

_NULL_VARIANCE = 1e-10  # relative to the largest; below it lies float32's rounding


class Mahalanobis(LayeredDetector):
    """This detector measures how far an image's hidden features lie from the nearest class mean.

    It fits logistic regression to each layer's D = min over c of ½(z − μ_c)ᵀ P (z − μ_c). z is the
    layer's spatial mean, and P the pseudo-inverse of the pooled within-class covariance of the
    training images. The features are log D [N, layers], where the paper takes −D. The paper tunes
    the input step for each attack; here it is a setting, and off by default. With fewer images than
    a layer is wide, the directions that they do not span get their least variance. With fewer than
    three images for each class, all classes are treated as one.

    Args:
        layers: Names of the classifier's submodules; five are found by default.
        step: The size m of the input step, for pixels in [0, 1]. For each layer, the image first
            moves by −m·sign(∇D), unclipped. That costs one more forward and backward pass for each
            layer.
        c: The inverse regularisation strength of the logistic regression that scores the features.
    """

    head_settings = ("c",)
    reference_split = "train"
    models_classes = True

    whitening: Tensor
    """This holds each layer's matrix W [width, width] with WWᵀ = P, flattened and joined."""
    centres: Tensor
    """The centres [classes, all widths] are the class means, whitened."""

    def __init__(
        self, layers: Sequence[str] | None = None, step: float = 0.0, c: float = 1.0
    ) -> None:
        super().__init__(Logistic(c), layers)
        require(step >= 0, f"step must be 0 or more, such as 0.001, not {step}.")
        check_pixels("step", step)
        self.step = step
        self.declare("whitening", "centres")

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        labels = torch.zeros_like(labels) if is_sparse(labels) else labels
        present, groups = labels.unique(return_inverse=True)
        whitening, centres = [], []
        for z in self._references(rows, least=len(present) + 1):
            means = torch.stack([z[labels == label].mean(0) for label in present])
            residuals = z - means[groups]
            variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(z))
            if len(z) - len(present) < z.shape[1]:
                variances = _filled(variances, len(z) - len(present))
            alive = variances > _NULL_VARIANCE * variances[-1].clamp(min=0)
            matrix = axes * torch.where(alive, variances.rsqrt(), 0.0)
            whitening.append(matrix.flatten())
            centres.append(means @ matrix)
        self.whitening, self.centres = torch.cat(whitening), torch.cat(centres, 1)

    def extract(self, seen: Observation) -> Tensor:
        vectors = self._stepped(seen) if self.step else self._queries(seen)
        return finite_log(torch.stack([self._distance(*pair) for pair in enumerate(vectors)], 1))

    def _distance(self, layer: int, z: Tensor) -> Tensor:
        widths = self.widths.tolist()
        matrix = self.whitening.split([width**2 for width in widths])[layer]
        centres = self.centres.split(widths, 1)[layer]
        if z.requires_grad:  # autograd refuses a state that was fitted under inference mode
            matrix, centres = matrix.clone(), centres.clone()
        return squared_distances(z @ matrix.reshape(widths[layer], -1), centres).amin(1) / 2

    def _stepped(self, seen: Observation) -> list[Tensor]:
        """Return each layer's vector after that layer's own input step."""
        with input_gradients(seen.images.device):
            x = seen.images.detach().clone().requires_grad_()
            gradients = [
                torch.autograd.grad(self._distance(layer, z).sum(), x, retain_graph=True)[0]
                for layer, z in enumerate(self._queries(Observation(seen.classifier, x)))
            ]
        moved = (seen.images - self.step * ((gradient >= 0) * 2 - 1) for gradient in gradients)
        return [
            self._queries(Observation(seen.classifier, images))[layer]
            for layer, images in enumerate(moved)
        ]


def _filled(variances: Tensor, rank: int) -> Tensor:
    """Raise rising `variances` to the least of the last `rank`, as new images vary everywhere."""
    measured = variances[-rank:]
    measured = measured[measured > _NULL_VARIANCE * measured[-1]]
    return variances.clamp(min=measured[0]) if len(measured) else variances
