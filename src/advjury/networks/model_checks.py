"""This module probes a model once, on a few images, for behaviour that would mislead an attack."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from advjury.errors import first_line, require
from advjury.networks.logit_range import USUAL_RANGE, contrasts, finite_logits, magnitude

_ROUNDING = 1e-3  # of the largest output
NO_GRADIENT = (
    "Make the model differentiable, or use only attacks that need no gradient: square, hop and "
    "spatial."
)
_DYNAMIC_QUANTISATION = "quantized.dynamic"  # in the name of such a layer's Python module
CUDNN_REFUSES = "cudnn RNN"  # in the error for a recurrent layer's gradient in evaluation mode
_patching = threading.RLock()


class Habits(NamedTuple):
    """These are the findings of a model's probe. The defaults are those of a well-behaved model."""

    probabilities: bool = False
    random: bool = False
    mixes_images: bool = False
    """An image's output depends on the others in its batch."""
    quantises_batch: bool = False
    """The model scales its int8 activations to the whole batch, so each image goes through alone.
    Its hidden layers cannot be read."""
    needs_two: bool = False
    """The model fails on one image, as after a bare `squeeze()`."""
    recomputes: bool = False
    """The model uses re-entrant checkpointing, which gives no gradient for the input alone."""

    detached: bool = False
    """The model's outputs have no gradient."""
    backward_error: str = ""
    contrast: float = 1.0
    """Rounding follows this share of a logit's size. It is below 1 if they all have a large offset."""

    @property
    def mendable(self) -> bool:
        """Return whether `run` makes a well-behaved model of it."""
        return not (self.random or self.mixes_images or self.detached or self.backward_error)

    def check(self, gradients: bool, random: bool = False) -> None:
        """Refuse a model whose verdict on an image is not one thing, or that fails on `gradients`."""
        require(
            not (gradients and self.backward_error),
            f"The model cannot be differentiated ({self.backward_error}). {NO_GRADIENT}",
        )
        require(
            random or not self.random,
            "The model's outputs are random, so no attack's success could be judged. Look for "
            "dropout without `training=self.training`, or give its noise a fixed generator. To "
            "attack a random model outside `advjury run`, give the attack `eot=20`, which "
            "averages 20 gradients.",
        )
        require(
            self.random or not self.mixes_images,
            "The model's output for an image depends on the rest of its batch. Look for batch norm "
            "without running statistics, quantisation with one scale for the batch, or a mean or "
            "softmax over the batch's dimension.",
        )

    def require_gradient(self, attack: str) -> None:
        """Refuse a model without the gradient that the `attack` of this name needs."""
        self.check(gradients=True, random=True)
        require(
            not self.detached,
            f"The model's outputs have no gradient, which '{attack}' needs. Look for `no_grad`, "
            f"`detach` or quantised layers. {NO_GRADIENT}",
        )

    def run(self, network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return `network(x)`, working around those of these findings that allow it."""
        if self.quantises_batch and len(x) > 1:
            return torch.cat([self.run(network, image) for image in x.split(1)])
        if self.needs_two and len(x) == 1:
            return self.run(network, torch.cat([x, x]))[:1]
        if self.recomputes:
            with _without_checkpointing():
                return self._replace(recomputes=False).run(network, x)
        outputs = network(x)
        if not isinstance(outputs, Tensor):  # the caller refuses those, or takes its part
            return outputs
        return log_probabilities(outputs) if self.probabilities else finite_logits(outputs)


def log_probabilities(probabilities: Tensor) -> Tensor:
    """Return logits, with a floor far enough above the smallest float for a finite gradient."""
    wide = probabilities.to(torch.promote_types(probabilities.dtype, torch.float32))
    return wide.clamp_min(1e-30).log()


def examine(model: nn.Module, x: Tensor) -> Habits:
    """Try `model` on three or more images `x`. An error is left to the pass that meets it."""
    habits = Habits()
    with suppress(Exception):
        first, again = model(x.clone()), model(x.clone())
        sums_to_one = (first >= 0).all() and (first.float().sum(1) - 1).abs().max() < 1e-2
        habits = Habits(probabilities=bool(sums_to_one), random=_differ(first, again))
        habits = habits._replace(contrast=_contrast(finite_logits(first)))
        # The same number of images, since rounding follows the size of a batch.
        others = model(torch.cat([x[:1], x[1:].flip(-1) / 4]))
        if _differ(first[:1], others[:1]):
            dynamic = any(_DYNAMIC_QUANTISATION in type(m).__module__ for m in model.modules())
            habits = habits._replace(mixes_images=not dynamic, quantises_batch=dynamic)
        habits = habits._replace(needs_two=_fails_alone(model, x[:1], first.shape[1]))
        try:
            return habits._replace(detached=_detached(model, x))
        except RuntimeError as error:
            if "checkpoint" in str(error).lower():
                return habits._replace(recomputes=True)
            if CUDNN_REFUSES in str(error):  # passes then run without cuDNN
                return habits
            return habits._replace(backward_error=first_line(error))
    return habits


@torch.enable_grad()
def _detached(model: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    point = x.clone().requires_grad_()
    total = model(point.clone()).sum()
    return (
        not total.requires_grad or torch.autograd.grad(total, point, allow_unused=True)[0] is None
    )


def _differ(first: Tensor, second: Tensor) -> bool:
    rounding, like = 4 * torch.finfo(first.dtype).eps, finite_logits(first)
    first, second = (contrasts(output, like).nan_to_num(0, 0, 0) for output in (first, second))
    allowed = (_ROUNDING * first.abs().max()).maximum(rounding * magnitude(like).max())
    return bool((first - second).abs().max() > allowed)


def _contrast(logits: Tensor) -> float:
    spread = contrasts(logits).abs().max().clamp(min=1)
    return float((USUAL_RANGE * spread / magnitude(logits).max()).nan_to_num(1).clamp(max=1))


def _fails_alone(model: Callable[[Tensor], Tensor], x: Tensor, classes: int) -> bool:
    with suppress(Exception):
        return model(x.clone()).shape != (1, classes)
    return True


@contextmanager
def _without_checkpointing() -> Iterator[None]:
    """Run a block without checkpointing. Another thread that meets this only uses more memory."""
    with _patching, mock.patch.object(CheckpointFunction, "apply", lambda run, _, *x: run(*x)):
        yield


def copied(model: nn.Module, without: nn.Module | None = None) -> nn.Module | None:
    """Return a deep copy, or None if the model holds something without one, such as a lock.

    The copy has None for the submodule `without`, and none of DDP's wrappers.
    """
    # Weight norm and pruning keep a weight that is worked out from others, which torch will not copy.
    values = (value for module in model.modules() for value in vars(module).values())
    derived = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    copies: dict[int, Any] = {id(t): t.detach().clone() for t in derived} | {id(without): None}
    with suppress(RuntimeError, TypeError):
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                copies[id(module)] = copy.deepcopy(module.module, copies)
        return copy.deepcopy(model, copies)
    return None


def plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the ordinary tensors of a `state_dict`, without quantised weights or extra state."""
    tensors = {n: t for n, t in model.state_dict().items() if isinstance(t, Tensor)}
    return {n: t for n, t in tensors.items() if t.layout == torch.strided and not t.is_quantized}
