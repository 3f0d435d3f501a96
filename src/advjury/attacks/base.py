"""What every attack shares: checked inputs, gradients, seeded draws and an enforced budget."""

import dataclasses
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.randomness import Draws
from advjury.runtime import check_images, input_gradients, per_row
from advjury.settings import parse_number

Objective = Callable[[Tensor, Tensor], Tensor]
"""(images [N, C, H, W], their logits [N, classes]) -> the value [N] to maximise."""


class StalledAttackWarning(UserWarning):
    """An attack failed after zero or non-finite gradients, which is no evidence of robustness."""


@dataclass
class Problem:
    """The images to attack, with what a search needs to know about them."""

    classifier: Classifier
    x: Tensor
    """[N, C, H, W], float32 or better."""
    y: Tensor
    """[N]."""
    logits: Tensor
    """[N, classes] at `x`."""
    draws: Draws
    stalled: Tensor
    """[N] bool, set by `gradient`."""

    def gradient(self, point: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
        """The objective [N], its finite gradient and the logits at `point`, all detached."""
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            logits = self.classifier(point)
            value = objective(point, logits)
            if value.requires_grad:
                (gradient,) = torch.autograd.grad(value.sum(), point, materialize_grads=True)
            else:
                gradient = torch.zeros_like(point)
        largest = norms.size(gradient, "inf")
        self.stalled |= (largest == 0) | ~largest.isfinite()
        return value.detach(), gradient.nan_to_num(0, 0, 0), logits.detach()


class Outcome(NamedTuple):
    """An attack's images [N, C, H, W], and which of them [N] met a useless gradient."""

    images: Tensor
    stalled: Tensor


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """Settings of an attack. Subclasses write `search`.

    Random draws depend on `seed`, the other settings and each image's pixels, and on nothing else.
    """

    family: ClassVar[str]
    """The attack's name in suites."""

    seed: int = 0

    @abstractmethod
    def search(self, problem: Problem) -> Tensor:
        """Candidates shaped like `problem.x`. Autograd is off outside `problem.gradient`."""

    @property
    def ball(self) -> tuple[str | None, float | None]:
        """The norm that measures this attack, and its budget; None where it has none."""
        return getattr(self, "norm", None), getattr(self, "eps", None)

    @property
    def effort(self) -> str:
        """The steps or queries allowed, as text for result tables."""
        return ""

    @property
    def passes(self) -> float:
        """Roughly what one image costs, in forward passes. A gradient counts as two."""
        return 1

    def describe(self) -> dict[str, Any]:
        """The settings as a suite would give them."""
        fields = dataclasses.fields(self)
        return {"attack": self.family} | {f.name: getattr(self, f.name) for f in fields}

    def __call__(self, classifier: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        """Attack images `x` [N, C, H, W] in [0, 1] with labels `y` [N]; return a tensor like `x`."""
        classifier = Classifier.of(classifier)
        images, stalled = self.run(classifier, x, y)
        if stalled.any():
            with torch.no_grad():
                count = int((classifier(images[stalled]).argmax(1) == y[stalled]).sum())
            if count:
                message = (
                    f"{type(self).__name__} failed on {count} of {len(x)} images after zero or "
                    "non-finite gradients. That is not robustness: try an attack without gradients."
                )
                warnings.warn(message, StalledAttackWarning, stacklevel=2)
        return images

    def run(
        self, classifier: Classifier, x: Tensor, y: Tensor, logits: Tensor | None = None
    ) -> Outcome:
        """As a call, but reuses the clean `logits` and returns stalls instead of warning."""
        check_images(x)
        if len(x) == 0:
            return Outcome(x.detach().clone(), torch.zeros(0, dtype=torch.bool, device=x.device))
        with input_gradients(x.device), torch.no_grad():
            precision = torch.promote_types(x.dtype, torch.float32)
            clean = x.detach().to(precision, copy=True).clamp_(0, 1)
            logits = classifier(clean) if logits is None else logits.clone()
            draws = Draws.for_images(clean, sorted(self.describe().items()))
            stalled = torch.zeros(len(x), dtype=torch.bool, device=x.device)
            problem = Problem(classifier, clean, _labels(y, logits), logits, draws, stalled)
            images = self._enforce(self.search(problem), clean)
            return Outcome(_round_inwards(images, clean, x.dtype), problem.stalled)

    def _enforce(self, candidates: Tensor, x: Tensor) -> Tensor:
        finite = candidates.flatten(1).isfinite().all(1)
        candidates = torch.where(per_row(finite, x), candidates, x)
        norm, eps = self.ball
        if norm is None or eps is None:
            return candidates.clamp(0, 1)
        return norms.confine(candidates, x, norm, eps)

    def __post_init__(self) -> None:
        """Accept `8/255` for any float and `Linf` for a norm; refuse negative numbers."""
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if name == "norm":
                value = norms.parse_norm(value)
            elif re.search(r"\bfloat\b", str(field.type)):
                value = parse_number(value, name)
                require(value >= 0, f"{name} must not be negative, but is {value:g}.")
            elif field.type is int:
                whole = isinstance(value, int) and not isinstance(value, bool) and value >= 0
                require(whole, f"{name} must be a whole number, 0 or more, not {value!r}.")
            object.__setattr__(self, name, value)
        norm, eps = self.ball
        if norm == "inf" and eps is not None and eps > 1:
            raise InputError(f"eps={eps:g} exceeds the pixel range [0, 1]. Write {eps:g}/255.")


def _labels(y: Tensor, logits: Tensor) -> Tensor:
    count, classes = logits.shape
    y = torch.as_tensor(y, device=logits.device)
    if y.shape != (count,) or y.is_floating_point():
        raise InputError(
            f"Labels must be {count} class indices, one for each image, "
            f"not {y.dtype} of shape {list(y.shape)}."
        )
    low, high = torch.stack(torch.aminmax(y)).tolist()
    if low < 0 or high >= classes:
        raise InputError(
            f"Labels range from {low} to {high}, but the model has {classes} classes. "
            f"Number them from 0 to {classes - 1}."
        )
    return y.to(torch.long, copy=True)


def _round_inwards(images: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to a coarser `dtype` without moving any pixel further from `x`."""
    if images.dtype == dtype:
        return images
    rounded = images.to(dtype)
    further = (rounded - x).abs() > (images - x).abs()
    return torch.where(further, torch.nextafter(rounded, x.to(dtype)), rounded)
