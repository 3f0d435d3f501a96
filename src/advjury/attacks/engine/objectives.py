"""This module turns an attack's `loss` into the objective that its steps raise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from advjury.attacks import losses
from advjury.attacks.engine.problem import Aim, Objective, Problem
from advjury.errors import InputError, first_line, unknown
from advjury.support.imports import import_object

NAMES = ("ce", "dlr", "margin", *losses.LOSSES)
CHEAP = ("ce", "ace", "dlr", "margin")
"""These losses need no clean logits. Only they, and a user's, have a targeted form."""


def read_loss(loss: Any, names: tuple[str, ...] = NAMES) -> Any:
    """Return one of `names`, or a user's function, which may be given by its import path."""
    if isinstance(loss, str) and loss not in names and {".", ":"} & set(loss):
        loss = import_object(loss)
    if not callable(loss) and loss not in names:
        raise unknown("loss", loss, names)
    return loss


def canonical(loss: Any) -> Any:
    """Return the loss under the name that `LOSSES` has for it: `ce` is MEAD's `ace`."""
    return "ace" if loss == "ce" else loss


def aim(loss: Any, problem: Problem) -> Objective:
    """Return the objective for a name or for a function `(logits, y) -> [N]`.

    Towards a target, that is minus the loss with the target as the label.
    """
    loss, targets = canonical(loss), problem.targets
    if callable(loss):
        return _CustomLoss(loss, problem.y if targets is None else targets, targets is not None)
    if loss in ("dlr", "margin"):
        dlr = losses.steady_dlr if problem.searcher.rough else losses.dlr
        return Aim(dlr if loss == "dlr" else losses.lead, (problem.goals,))
    if targets is None:
        return Aim(losses.LOSSES[loss], (problem.y, problem.logits, problem.rounding))
    return Aim(losses.towards, (targets,))


@dataclass(frozen=True)
class _CustomLoss:
    """This wraps a user's loss. It is no `Aim`, since a graph would freeze the values it reads."""

    function: Callable[[Tensor, Tensor], Tensor]
    classes: Tensor
    lowered: bool

    def __call__(self, images: Tensor, logits: Tensor, rows: slice) -> Tensor:
        classes = self.classes[rows]
        try:
            value = self.function(logits, classes)
        except (RuntimeError, IndexError) as error:
            if "size" not in str(error) and "shape" not in str(error):
                raise
            raise InputError(
                f"The loss fails on logits {list(logits.shape)} ({first_line(error)}). A loss is "
                "called on parts of the batch, so it cannot hold a tensor with a row for each "
                "image. For TRADES, use `loss='kl'`."
            ) from error
        if not isinstance(value, Tensor) or value.shape != classes.shape:
            returned = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"The loss must give one value for each image, not {returned}. Use `reduction='none'`."
            )
        return -value if self.lowered else value
