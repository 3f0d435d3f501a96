"""Heads turn a detector's features into its score."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from advjury.detectors.state import Fitted
from advjury.errors import InputError, require

FIT_FIRST = "Call `fit(features, adversarial)` first, or load a fitted state."
_SMALLEST_SLOPE = 1e-3


class Head(Fitted, ABC):
    """A head maps features [N, F] to float64 scores [N]. One that learns returns log-odds."""

    learns: ClassVar[bool] = True
    clean_only: ClassVar[bool] = False
    """The head learns from clean images alone, and not from their harmless changes."""

    @property
    def needs_attacks(self) -> bool:
        """Return whether the head learns from attacked images, and not from natural ones alone."""
        return self.learns

    @property
    def is_fitted(self) -> bool:
        buffers = list(self.buffers())
        return not buffers or any(buffer.numel() for buffer in buffers)

    @abstractmethod
    def fit(self, features: Tensor, adversarial: Tensor) -> None:
        """Fit afresh, deterministically, on features [N, F] and bool labels [N]."""

    def seconds(self, examples: int) -> float:
        """Return roughly how long `fit` takes, if that is worth another process; otherwise 0."""
        return 0


def fitted_state(
    head: Head, features: Tensor, adversarial: Tensor
) -> dict[str, Tensor] | InputError:
    """Fit a head in a worker, and return its state, or an error for the caller to raise in turn."""
    try:
        head.fit(features, adversarial)
    except InputError as error:
        return error
    return head.state_dict()


class FirstFeature(Head):
    """This head serves detectors whose first feature already is their score."""

    learns: ClassVar[bool] = False

    def fit(self, features: Tensor, adversarial: Tensor) -> None:
        """There is nothing to fit."""

    def forward(self, features: Tensor) -> Tensor:
        return features[:, 0].double()


class Logistic(Head):
    """This head is logistic regression on standardised features, with both classes weighted alike.

    Args:
        c: The inverse strength of the L2 penalty, as scikit-learn's `C`.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, c: float = 1.0) -> None:
        super().__init__()
        require(c > 0, f"c must be above 0, not {c}.")
        self.c = c
        self.declare("weight", "bias")

    def fit(self, features: Tensor, adversarial: Tensor) -> None:
        from sklearn.linear_model import LogisticRegression  # scoring does not need it

        check_examples(features, adversarial)
        x = features.detach().cpu().double()
        mean, std = standardisation(x)
        model = LogisticRegression(
            C=self.c, class_weight="balanced", solver="newton-cholesky", tol=1e-8
        ).fit(((x - mean) / std).numpy(), adversarial.bool().cpu().numpy())
        weight = torch.from_numpy(model.coef_[0]) / std
        self.weight = weight.to(features.device)
        self.bias = (float(model.intercept_[0]) - weight @ mean)[None].to(features.device)

    def forward(self, features: Tensor) -> Tensor:
        self.require_fitted(self.weight, FIT_FIRST)
        return (features.double() * self.weight).sum(1) + self.bias


def platt(scores: Tensor, adversarial: Tensor) -> Tensor:
    """Return the slope and intercept from float64 `scores` [N] to log-odds, for equally likely classes.

    The slope is kept positive, so that no ranking changes. Scores that point the wrong way are not
    flipped; their probability stays close to one half.
    """
    line = Logistic()
    line.fit(scores[:, None], adversarial)
    min_slope = _SMALLEST_SLOPE / scores.std().clamp(min=1e-12)
    if line.weight[0] >= min_slope:
        return torch.cat([line.weight, line.bias])
    return torch.stack([min_slope, -min_slope * scores.mean()])


def standardisation(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and standard deviation; 1 for a constant column."""
    std, mean = torch.std_mean(features, 0, correction=0)
    return mean, torch.where(std > 1e-12 * mean.abs().clamp(min=1), std, 1.0)


def check_examples(features: Tensor, adversarial: Tensor) -> None:
    """Refuse examples that no head could learn from."""
    if features.ndim != 2 or adversarial.shape != features.shape[:1]:
        raise InputError(
            "Fitting needs features [N, F] and labels [N], not "
            f"{list(features.shape)} and {list(adversarial.shape)}."
        )
    require(features.isfinite().all(), "Some features are NaN or infinite. Check the classifier.")
    positives = int(adversarial.bool().sum())
    if positives in (0, len(adversarial)):
        raise InputError(
            f"Fitting needs natural and adversarial examples, but {positives} of "
            f"{len(adversarial)} are adversarial. Use more images (`data.fit`) or a larger budget "
            "(`eps`)."
        )
