"""MEAD's four objectives (AGREE, equations 2 to 5) are per image, and are maximised.

With q the softmax at the attacked image, each loss's gradient in the logits is a positive multiple
of q − t for some distribution t. On a confident prediction that difference underflows, so the
gradient is worked out in log space and rescaled per image. Values are the paper's; gradients have
the paper's direction but not its length, which normalised steps never use. Where a value would
underflow too, the log-odds against the label stand in, so that APGD can still tell progress.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.networks.logit_range import ruled_out
from advjury.support.torch_modes import with_gradient_of

Loss = Callable[..., Tensor]
"""A loss maps logits [N, C], labels [N], clean logits and optionally their rounding to [N]."""

ROUNDING = 1e-4  # of a logit, between two float32 passes over the same image
Rounding = float | Tensor

_SATURATED = -36  # log-odds at which a probability rounds to 1 in float64


def ace(logits: Tensor, labels: Tensor, clean: Tensor, rounding: Rounding = ROUNDING) -> Tensor:
    """Return the adversarial cross-entropy, −log q_y (equation 2)."""
    log_q = _log_softmax(logits)
    value = _rising("ace", log_q, labels, log_q)
    return value + _towards(logits, log_q, _log_one_hot(labels, log_q))


def kl(logits: Tensor, labels: Tensor, clean: Tensor, rounding: Rounding = ROUNDING) -> Tensor:
    """Return Σ p log(p / q), with p the clean softmax (equation 3). See `_off_the_plateau`."""
    log_q, log_p = _log_softmax(logits), _log_softmax(clean)
    log_t = _off_the_plateau(log_p, log_q, log_p, rounding)
    return _rising("kl", log_q, labels, log_p) + _towards(logits, log_q, log_t)


def fisher_rao(
    logits: Tensor, labels: Tensor, clean: Tensor, rounding: Rounding = ROUNDING
) -> Tensor:
    """Return 2 arccos Σ √(p q) (equation 4). See `_off_the_plateau`."""
    log_q, log_p = _log_softmax(logits), _log_softmax(clean)
    log_t = _off_the_plateau(_log_root(log_q, log_p), log_q, log_p, rounding)
    return _rising("fr", log_q, labels, log_p) + _towards(logits, log_q, log_t)


def gini(logits: Tensor, labels: Tensor, clean: Tensor, rounding: Rounding = ROUNDING) -> Tensor:
    """Return the Gini impurity, 1 − √Σq² (equation 5)."""
    log_q = _log_softmax(logits)
    value = _rising("gini", log_q, labels, log_q)
    return value + _towards(logits, log_q, (2 * log_q).log_softmax(1))


LOSSES: dict[str, Loss] = {"ace": ace, "kl": kl, "fr": fisher_rao, "gini": gini}


def steering(
    logits: Tensor, labels: Tensor, clean: Tensor, rounding: Tensor, loss_ids: Tensor
) -> Tensor:
    """Return zeros with the gradient of each row's loss. `loss_ids` [N] index `LOSSES`.

    Arms with different losses thus share one step, and one CUDA graph.
    """
    log_q, log_p, loss_ids = _log_softmax(logits), _log_softmax(clean), loss_ids[:, None]
    log_t = torch.where(loss_ids == 1, log_p, _log_root(log_q, log_p))
    log_t = _off_the_plateau(log_t, log_q, log_p, rounding)
    log_t = torch.where(loss_ids == 0, _log_one_hot(labels, log_q), log_t)
    return _towards(logits, log_q, torch.where(loss_ids == 3, (2 * log_q).log_softmax(1), log_t))


def towards(logits: Tensor, targets: Tensor) -> Tensor:
    """Return log q_t, which is minus the cross-entropy of the target."""
    return -ace(logits, targets, logits)


def unscaled(loss: str, logits: Tensor, labels: Tensor, clean: Tensor) -> Tensor:
    """Return one of `LOSSES` with its true gradient, for a sum in which that length matters."""
    return _value(loss, logits.double().log_softmax(1), labels, _log_softmax(clean))


def lead(logits: Tensor, goals: Tensor) -> Tensor:
    """Return max z_k − z_y over k ≠ y, which is above 0 where the prediction is wrong.

    Each of `goals` [N] is a label y or, for a target t, the negative ~t. Its lead is z_t − max z_k.
    """
    index = goals.maximum(~goals)[:, None]
    gap = logits.scatter(1, index, -torch.inf).amax(1) - logits.gather(1, index)[:, 0]
    return torch.where(goals < 0, -gap, gap)


def reached(logits: Tensor, goals: Tensor) -> Tensor:
    """Return whether [N] each prediction is wrong or, for a goal ~t, is t."""
    predicted = logits.argmax(1)
    return torch.where(goals < 0, predicted == ~goals, predicted != goals)


def dlr(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """Return the difference of logits ratio (Croce and Hein, 2020, equations 6 and 7).

    With too few classes for the denominator (3, or 4 with targets) it is the numerator alone.
    Classes that are ruled out do not count.
    """
    logits = logits.double()
    if targets is None:
        gap = lead(logits, labels)
    else:
        gap = (logits.gather(1, targets[:, None]) - logits.gather(1, labels[:, None]))[:, 0]
    return gap / (_dlr_spread(logits, targets is not None) + 1e-12)


def steady_dlr(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """Return `dlr` with each row's gradient scaled to about 1, so that float16 cannot overflow."""
    value = dlr(logits, labels, targets)
    scale = _dlr_spread(logits.detach(), targets is not None) / (1 + value.detach().abs())
    return with_gradient_of(value * scale, value)


def _dlr_spread(logits: Tensor, targeted: bool) -> Tensor:
    ranks = 4 if targeted else 3
    if logits.shape[1] < ranks:
        return logits.new_ones(len(logits))
    top = logits.topk(ranks).values
    return torch.where(ruled_out(top).any(1), 1, top[:, 0] - top[:, 2:].mean(1))


def _rising(loss: str, log_q: Tensor, labels: Tensor, log_p: Tensor) -> Tensor:
    odds = _log_odds_against(log_q, labels)
    return torch.where(odds < _SATURATED, odds, _value(loss, log_q, labels, log_p))


def _value(loss: str, log_q: Tensor, labels: Tensor, log_p: Tensor) -> Tensor:
    if loss == "ace":
        return F.softplus(_log_odds_against(log_q, labels), threshold=40)
    if loss == "kl":
        return (log_p.exp() * (log_p - log_q)).sum(1)
    if loss == "fr":  # the arc cosine has no finite slope at 1
        return 2 * ((log_p + log_q) / 2).exp().sum(1).clamp(max=1 - 1e-16).acos()
    return -torch.expm1((2 * log_q).logsumexp(1) / 2)


def _off_the_plateau(log_t: Tensor, log_q: Tensor, log_p: Tensor, rounding: Rounding) -> Tensor:
    """Steer KL and Fisher-Rao to the side on which the prediction can change.

    Both have a minimum, and so no gradient, at the clean image. They also rise, but only to a
    plateau, where the prediction grows more confident. So until confidence in the clean prediction
    has fallen, the step is that of its cross-entropy. The authors leave the side to chance.
    """
    predicted = log_p.argmax(1)
    fallen = _log_odds_against(log_q, predicted) > _log_odds_against(log_p, predicted) + rounding
    return torch.where(fallen[:, None], log_t, _log_one_hot(predicted, log_q))


def _towards(logits: Tensor, log_q: Tensor, log_t: Tensor) -> Tensor:
    """Return zeros [N], with a gradient in `logits` along q − t."""
    top = log_q.argmax(1, keepdim=True)
    log_q, log_t = log_q.scatter(1, top, -torch.inf), log_t.scatter(1, top, -torch.inf)
    scale = torch.maximum(log_q, log_t).amax(1, keepdim=True)
    direction = (log_q - scale).exp() - (log_t - scale).exp()
    # The entries sum to zero, which gives the top one without subtracting two numbers near 1.
    direction = direction.scatter(1, top, -direction.sum(1, keepdim=True))
    direction = direction * (direction.abs() > 1e-20)  # denormal numbers slow a CPU down
    return (direction * (logits - logits.detach())).sum(1)


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.detach().double().log_softmax(1)


def _log_root(log_q: Tensor, log_p: Tensor) -> Tensor:
    return ((log_p + log_q) / 2).log_softmax(1)


def _log_one_hot(classes: Tensor, like: Tensor) -> Tensor:
    return torch.full_like(like, -torch.inf).scatter(1, classes[:, None], 0.0)


def _log_odds_against(log_q: Tensor, classes: Tensor) -> Tensor:
    index = classes[:, None]
    return log_q.scatter(1, index, -torch.inf).logsumexp(1) - log_q.gather(1, index)[:, 0]
