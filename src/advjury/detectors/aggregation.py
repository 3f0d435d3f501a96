"""This module has AGREE (equation 10) in closed form, its reference solver, and simpler rules.

Equation 10 is the capacity of a channel with two outputs, so only the smallest probability a and
the largest b carry weight. With H the binary entropy, logit(q) = (H(a) − H(b)) / (b − a).
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.errors import InputError, require, unknown
from advjury.support.torch_modes import as_tensor

Solver = Literal["closed-form", "slsqp"]

_TINY = 1e-300  # stands in for a probability of zero, where the true gradient is infinite


def agree(probabilities: Any, solver: Solver = "closed-form") -> Tensor:
    """Return the aggregate probability [...] of K detectors' probabilities [..., K].

    The closed form is exact and differentiable, with finite gradients at 0, 1 and equal members.
    `solver="slsqp"` solves each image with SciPy, as the paper does, and has no gradient.
    Probabilities very near 1 collapse into ties; `agree_log_odds` does not.
    """
    members = _checked(probabilities, solver)
    if solver == "slsqp":
        return (_slsqp_weights(members) * members).sum(-1).detach().to(members.dtype)
    low, high = members.amin(-1).double(), members.amax(-1).double()
    logs = ((p + _TINY).log() for p in (low, high, 1 - low, 1 - high))
    q = F.logsigmoid(_capacity_log_odds(*logs)).exp()
    # Exactly within [a, b], and equal to them where they meet, but with the formula's gradient.
    return (q.clamp(low, high).detach() + (q - q.detach())).to(members.dtype)


def agree_log_odds(log_odds: Any) -> Tensor:
    """Return `agree` as float64 log-odds [...] from log-odds [..., K]. It never saturates."""
    members = as_tensor(log_odds).double().clamp(-1e300, 1e300)
    _require_members(members)
    low, high = members.amin(-1), members.amax(-1)
    return _capacity_log_odds(*(F.logsigmoid(z) for z in (low, high, -low, -high)))


def agree_weights(probabilities: Any, solver: Solver = "closed-form") -> Tensor:
    """Return the weight [..., K] that AGREE gives each detector (equation 10 of its paper).

    Detectors that tie for the lowest or the highest probability share its weight.
    """
    checked = _checked(probabilities, solver)
    if solver == "slsqp":
        return _slsqp_weights(checked).to(checked.dtype)
    members = checked.double()
    low, high = members.amin(-1, keepdim=True), members.amax(-1, keepdim=True)
    apart = high - low > 1e-9 * high
    share = (agree(members)[..., None] - low) / torch.where(apart, high - low, 1)
    share = torch.where(apart, share, 0.5)
    lowest, highest = (members == low).double(), (members == high).double()
    weights = (1 - share) * F.normalize(lowest, 1, -1) + share * F.normalize(highest, 1, -1)
    return weights.to(checked.dtype)


def _capacity_log_odds(a: Tensor, b: Tensor, not_a: Tensor, not_b: Tensor) -> Tensor:
    """Return the closed form from the logarithms of a, b, 1 − a and 1 − b, free of cancellation."""
    return b - not_a + (_ratio(b - a) - _ratio(not_a - not_b))


def _ratio(d: Tensor) -> Tensor:
    """Return d / (eᵈ − 1) for d ≥ 0."""
    safe = d.clamp(1e-6, 700)
    return torch.where(d < 1e-6, 1 - d / 2, safe / torch.expm1(safe))


def _slsqp_weights(probabilities: Tensor) -> Tensor:
    """Return weights that maximise the mutual information, far more tightly than the paper does."""
    rows = probabilities.detach().cpu().double().reshape(-1, probabilities.shape[-1]).numpy()
    weights = np.array([slsqp(row, ftol=1e-15, maxiter=1000) for row in rows])
    return torch.from_numpy(weights).reshape(probabilities.shape).to(probabilities.device)


def slsqp(members: np.ndarray, **options: float) -> np.ndarray:
    """Return equation 10's weights [K] for one image, by SciPy's SLSQP with these `options`."""
    from scipy.optimize import minimize
    from scipy.special import entr

    entropies = entr(members) + entr(1 - members)

    def negative_information(weights: np.ndarray) -> float:
        q = np.clip(weights @ members, 0, 1)
        return weights @ entropies - entr(q) - entr(1 - q)

    return minimize(
        negative_information,
        np.full(len(members), 1 / len(members)),
        method="SLSQP",
        bounds=[(0, 1)] * len(members),
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
        options=options,
    ).x


def _mean(log_odds: Tensor) -> Tensor:
    return F.logsigmoid(log_odds).logsumexp(-1) - F.logsigmoid(-log_odds).logsumexp(-1)


def _trimmed(log_odds: Tensor) -> Tensor:
    """Return AGREE without the lowest and the highest member, so that no single one decides."""
    require(
        log_odds.shape[-1] >= 3,
        "A trimmed AGREE needs three or more detectors. Add some to its `members`.",
    )
    return agree_log_odds(log_odds.sort(-1).values[..., 1:-1])


RULES: dict[str, Callable[[Tensor], Tensor]] = {
    "agree": agree_log_odds,
    "trimmed": _trimmed,
    "mean": _mean,
    "max": lambda log_odds: log_odds.amax(-1),
}
"""Each rule maps the members' log-odds [..., K] to log-odds [...]."""


def _checked(probabilities: Any, solver: str) -> Tensor:
    if solver not in ("closed-form", "slsqp"):
        raise unknown("solver", solver, ("closed-form", "slsqp"))
    members = as_tensor(probabilities)
    members = members if members.is_floating_point() else members.double()
    _require_members(members)
    if members.numel():
        low, high = torch.stack(torch.aminmax(members.detach())).tolist()
        require(not math.isnan(low), "Some probabilities are NaN. Check the detectors.")
        if low < 0 or high > 1:
            raise InputError(
                f"Probabilities must lie in [0, 1], but range from {low:.6g} to {high:.6g}. "
                "Calibrate raw scores first, or give log-odds to `agree_log_odds`."
            )
    return members


def _require_members(members: Tensor) -> None:
    if members.ndim == 0 or members.shape[-1] == 0:
        raise InputError(
            f"AGREE needs shape [..., K] with the detectors last, not {list(members.shape)}."
        )
