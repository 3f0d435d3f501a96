"""Novelty measures how unlike clean images an image's features are. It is fitted on no attack."""

import math
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from advjury.detectors.base import Detector
from advjury.detectors.fusion import Joined, Squashing
from advjury.detectors.heads import FIT_FIRST
from advjury.errors import require

_IMAGES_PER_FEATURE = 5  # that each Gaussian needs


class Novelty(Joined):
    """Novelty is the negative log-density of the members' features, under clean images' Gaussians.

    It catches large perturbations, of any kind. The features are transformed as in `Fusion`.

    Args:
        members: The detectors whose features are joined: in an experiment their names or a preset,
            and in Python a mapping from names to detectors. Their own scores are not used.
        components: How many Gaussians at most. Few images get fewer.
        ridge: Added to each variance, in units of a feature's own.
    """

    default_members = "witnessed"

    def __init__(
        self, members: Mapping[str, Detector], components: int = 4, ridge: float = 0.01
    ) -> None:
        require(components >= 1 and ridge > 0, "components must be at least 1, and ridge above 0.")
        super().__init__(members, Density(components, ridge))


class Density(Squashing):
    """This head is −log Σₖ πₖ N(z; μₖ, Σₖ), fitted by EM to the natural examples alone."""

    centres: Tensor
    """The centres [K, F] are the Gaussians' means."""
    whitening: Tensor
    """The whitening matrices W [K, F, F] have WWᵀ = Σ⁻¹."""
    offsets: Tensor
    """The offsets [K] are the logarithms of each weighted Gaussian at its centre."""

    def __init__(self, components: int, ridge: float) -> None:
        super().__init__()
        self.components, self.ridge = components, ridge
        self.declare("centres", "whitening", "offsets")

    @property
    def needs_attacks(self) -> bool:
        return False

    def fit(self, features: Tensor, adversarial: Tensor) -> None:
        from sklearn.exceptions import ConvergenceWarning  # scoring does not need these
        from sklearn.mixture import GaussianMixture
        from threadpoolctl import threadpool_limits

        x = features.detach()[~adversarial].cpu().double()
        require(
            len(x) >= 2, f"novelty needs two or more clean images, not {len(x)}. Enlarge data.fit."
        )
        require(x.isfinite().all(), "Some features are NaN or infinite. Check the classifier.")
        self._fit_scales(x)
        images, width = x.shape
        count = min(self.components, max(1, images // (_IMAGES_PER_FEATURE * width)))
        # With hardly more images than features, a covariance has directions that only seem empty.
        ridge = max(self.ridge, (width / images) ** 2)
        mixture = GaussianMixture(count, reg_covar=ridge, random_state=0)
        with (
            threadpool_limits(1),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        ):
            mixture.fit(self._inputs(x).numpy())
        self.centres = torch.from_numpy(mixture.means_)
        self.whitening = torch.from_numpy(mixture.precisions_cholesky_)
        volumes = self.whitening.diagonal(0, 1, 2).log().sum(1) - width / 2 * math.log(2 * math.pi)
        self.offsets = torch.from_numpy(mixture.weights_).log() + volumes
        self.to(features.device)

    def forward(self, features: Tensor) -> Tensor:
        self.require_fitted(self.centres, FIT_FIRST)
        whitened = (self._inputs(features.double()) - self.centres[:, None]) @ self.whitening
        return -(self.offsets[:, None] - whitened.square().sum(2) / 2).logsumexp(0)
