"""This support vector machine is a head that scikit-learn fits and torch evaluates."""

import torch
from torch import Tensor

from advjury.detectors.heads import FIT_FIRST, Head, Logistic, check_examples
from advjury.detectors.numerics import evenly_spaced
from advjury.errors import require
from advjury.support.chunks import pieces

_MOST_PER_CLASS = 2000  # fitting time grows with the square
_CHUNK = 4096


class SVM(Head):
    """This head is Σᵢ aᵢ·tanh(γ⟨sᵢ, x⟩), on features mapped from their fitting range to [−1, 1].

    Both classes weigh equally, and each is thinned evenly to 2,000 examples. Platt scaling on all
    the fitting examples turns the decision value into log-odds.

    Args:
        c: The inverse regularisation strength.
        gamma: The sigmoid kernel's γ.
    """

    centre: Tensor
    radius: Tensor
    support: Tensor
    coefficients: Tensor

    def __init__(self, c: float = 10.0, gamma: float = 0.01) -> None:
        super().__init__()
        require(c > 0 and gamma > 0, f"c and gamma must be above 0, not {c} and {gamma}.")
        self.c, self.gamma = c, gamma
        self.platt = Logistic()
        self.declare("centre", "radius", "support", "coefficients")

    def fit(self, features: Tensor, adversarial: Tensor) -> None:
        from sklearn.svm import SVC  # scoring does not need it

        check_examples(features, adversarial)
        x, y = features.detach().double(), adversarial.bool()
        low, high = x.aminmax(dim=0)
        self.centre, self.radius = (high + low) / 2, torch.where(high > low, (high - low) / 2, 1.0)
        kept = torch.cat([evenly_spaced(side.nonzero()[:, 0], _MOST_PER_CLASS) for side in (~y, y)])
        model = SVC(C=self.c, kernel="sigmoid", gamma=self.gamma, class_weight="balanced")
        model.fit(((x[kept] - self.centre) / self.radius).cpu().numpy(), y[kept].cpu().numpy())
        self.support = x.new_tensor(model.support_vectors_)
        self.coefficients = x.new_tensor(model.dual_coef_[0])
        self.platt.fit(self._decision(x), y)

    def seconds(self, examples: int) -> float:
        return min(examples / (2 * _MOST_PER_CLASS), 1) ** 2

    def forward(self, features: Tensor) -> Tensor:
        self.require_fitted(self.support, FIT_FIRST)
        return self.platt(self._decision(features.double()))

    def _decision(self, x: Tensor) -> Tensor:
        """Return the decision value [N, 1] without the intercept, which Platt scaling absorbs."""
        parts = pieces((x - self.centre) * (self.gamma / self.radius), _CHUNK)
        values = [(part @ self.support.T).tanh() @ self.coefficients for part in parts]
        return torch.cat(values)[:, None]
