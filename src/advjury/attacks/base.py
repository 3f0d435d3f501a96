"""What every attack shares: checked inputs, gradients, seeded draws and an enforced budget."""

import dataclasses
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.finish import finished
from advjury.attacks.problem import Problem
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.networks.precision import Searcher
from advjury.support.arithmetic import arithmetic
from advjury.support.chunks import Chunks
from advjury.support.identity import identify
from advjury.support.limits import check_limits
from advjury.support.randomness import Draws
from advjury.support.runtime import check_images, input_gradients, per_row
from advjury.support.settings import parse_number

_PASSES_PER_BLOCK = 16  # a search holds its state for so many chunks at a time
# Passes times the bytes that each keeps. Compiling takes a minute, and saves 1 µs for every 4 MB.
_REPAYS_COMPILING = 2.4e14


class _Usual(float):
    """A default that can be told from the same number, given."""


USUAL_EPS: float = _Usual(8 / 255)
"""As an attack's default `eps`: the usual budget in its norm, for 32×32 colour images."""
_USUAL_BUDGETS = {"inf": 8 / 255, "2": 0.5, "1": 12.0}


class StalledAttackWarning(UserWarning):
    """An attack failed after zero or non-finite gradients, which is no evidence of robustness."""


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
    seeks_boundary: ClassVar[bool] = True
    """Its search asks what is misclassified, so float32 has to confirm a lower precision's answer."""
    needs_float32: ClassVar[bool] = False
    """It never searches in a lower precision."""
    needs_gradient: ClassVar[bool] = False
    """It cannot work without the classifier's gradient."""

    seed: int = 0

    @abstractmethod
    def search(self, problem: Problem) -> Tensor:
        """Candidates shaped like `problem.x`. Autograd is off outside `problem.gradient`."""

    @property
    def stack_key(self) -> Hashable:
        """Attacks with the same key, unless it is None, can go to `search_stacked` together."""
        return None

    @classmethod
    def search_stacked(cls, arms: Sequence[Self], problem: Problem) -> Tensor:
        """As `search`, where `problem` holds the same images once for each of `arms`, in turn."""
        (arm,) = arms
        return arm.search(problem)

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
        """Roughly what one image costs, in forward passes. A gradient counts as two.

        For attacks that stop at success it is a guess for an undefended classifier.
        """
        return 1

    def describe(self) -> dict[str, Any]:
        """The settings as a suite would give them."""
        fields = (f for f in dataclasses.fields(self) if not f.name.startswith("_"))
        return {"attack": self.family} | {f.name: getattr(self, f.name) for f in fields}

    @property
    def inputs(self) -> dict[str, Any]:
        """Hashes of what else decides its images, beside the settings and the classifier."""
        return {} if self._bundled else {"code": identify(self)}

    @property
    def _bundled(self) -> bool:
        return type(self).__module__.startswith("advjury.")

    @property
    def uses_own_code(self) -> bool:
        """Whether it is a user's, and so is also known by what it does."""
        return not self._bundled

    def __call__(self, classifier: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        """Attack images `x` [N, C, H, W] in [0, 1] with labels `y` [N]; return a tensor like `x`."""
        classifier = Classifier.of(classifier)
        images, stalled = self.run(classifier, x, y)
        if stalled.any():
            predicted = predict(classifier, images).argmax(1)
            count = int((stalled & (predicted == torch.as_tensor(y, device=x.device))).sum())
            if count:
                message = (
                    f"{type(self).__name__} failed on {count} of {len(x)} images after zero or "
                    "non-finite gradients. That is not robustness: try an attack without gradients."
                )
                warnings.warn(message, StalledAttackWarning, stacklevel=2)
        return images

    def run(
        self,
        classifier: Classifier,
        x: Tensor,
        y: Tensor,
        logits: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> Outcome:
        """As a call, but reuses the clean `logits` and returns stalls instead of warning.

        `ids` [N] are the images' places in their data set, 0 to N − 1 by default.
        """
        return run_stacked([self], classifier, x, y, logits, ids)[0]

    def _enforce(self, candidates: Tensor, x: Tensor) -> Tensor:
        finite = candidates.flatten(1).isfinite().all(1)
        candidates = torch.where(per_row(finite, x), candidates, x)
        norm, eps = self.ball
        if norm is None or eps is None:
            return candidates.clamp(0, 1)
        return norms.confine(candidates, x, norm, eps)

    def _require_positive(self, *names: str) -> None:
        for name in names:
            require(getattr(self, name) != 0, f"{name} must be above 0. Raise it or leave it out.")

    def __post_init__(self) -> None:
        """Accept `8/255` for any float and `Linf` for a norm; refuse negative numbers."""
        usual = vars(self).get("eps") is USUAL_EPS
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if name == "norm":
                value = norms.parse_norm(value)
            elif re.search(r"\bfloat\b", str(field.type)):
                value = parse_number(value, name)
                require(value >= 0, f"{name} must not be negative, but is {value:g}.")
            elif field.type in (int, int | None):
                whole = isinstance(value, int) and not isinstance(value, bool) and value >= 0
                require(whole, f"{name} must be a whole number, 0 or more, not {value!r}.")
            object.__setattr__(self, name, value)
        if usual:
            object.__setattr__(self, "eps", _USUAL_BUDGETS[vars(self)["norm"]])
        if self._bundled:
            check_limits(vars(self))
        norm, eps = self.ball
        if norm == "inf" and eps is not None and eps > 1:
            raise InputError(f"eps={eps:g} exceeds the pixel range [0, 1]. Write {eps:g}/255.")


@torch.no_grad()
def predict(classifier: Classifier, x: Tensor) -> Tensor:
    """The logits [N, classes] of any number of images, in float32: what judges an attack."""
    with arithmetic(x.device, tf32=False):
        return Chunks(classifier.pass_size(x)).map(lambda rows: (classifier(x[rows]),), len(x))[0]


def run_stacked(
    arms: Sequence[Attack],
    classifier: Classifier,
    x: Tensor,
    y: Tensor,
    logits: Tensor | None = None,
    ids: Tensor | None = None,
    trusted: bool = False,
) -> list[Outcome]:
    """`Attack.run` for one attack, or for several with the same `stack_key` in one search.

    `trusted` images and labels are not checked, which would make the host wait for a GPU.
    """
    if not trusted:
        check_images(x)
    if len(x) == 0:
        return [Outcome(x.detach().clone(), x.new_zeros(0, dtype=torch.bool)) for _ in arms]
    with input_gradients(x.device), torch.no_grad():
        precision = torch.promote_types(x.dtype, torch.float32)
        clean = x.detach().to(precision, copy=True).contiguous().clamp_(0, 1)
        classifier.check(clean, arms[0].needs_gradient)
        searcher, size = _searcher(arms, classifier, clean), classifier.pass_size(clean)
        clean_logits = (
            _clean_logits(arms[0], classifier, searcher, clean) if logits is None else logits
        )
        labels = y.clone() if trusted else _labels(y, clean_logits)
        sources = torch.arange(len(x), device=x.device) if ids is None else ids.to(x.device)
        draws = [Draws.for_images(clean, sorted(arm.describe().items())) for arm in arms]

        def work(rows: slice) -> tuple[Tensor, ...]:
            block = clean[rows]
            places = torch.arange(len(arms) * len(block), device=x.device)
            problem = Problem(
                classifier=classifier,
                x=torch.cat([block] * len(arms)),
                y=labels[rows].repeat(len(arms)),
                logits=clean_logits[rows].repeat(len(arms), 1),
                ids=sources[rows].repeat(len(arms)),
                draws=Draws(torch.cat([stream.keys[rows] for stream in draws])),
                chunks=Chunks(size),
                stalls=torch.zeros_like(places),
                places=places,
                searcher=searcher,
            )
            with searcher.arithmetic(x.device):
                found = arms[0].search_stacked(arms, problem)
            images = []
            for index, arm in enumerate(arms):
                own = slice(index * len(block), (index + 1) * len(block))
                part = arm._enforce(found[own], block)
                part = finished(arm, problem[own], part) if searcher.rough else part
                images.append(_round_inwards(part, block, x.dtype))
            return *images, *(problem.stalls > 0).split(len(block))

        results = Chunks(max(1, _PASSES_PER_BLOCK * size // len(arms))).map(work, len(x))
    return list(map(Outcome, results[: len(arms)], results[len(arms) :]))


def _searcher(arms: Sequence[Attack], classifier: Classifier, x: Tensor) -> Searcher:
    searcher = classifier.searcher(x)
    if arms[0].needs_float32:
        return searcher.exact()
    passes = max(classifier.planned_passes, len(x) * sum(arm.passes for arm in arms))
    long = passes * searcher.needs.footprint >= _REPAYS_COMPILING
    return dataclasses.replace(searcher, long=long)


def _clean_logits(arm: Attack, classifier: Classifier, searcher: Searcher, x: Tensor) -> Tensor:
    """On a GPU a pass in float32 costs as much as eight steps, so only a judgement gets one."""
    if arm.seeks_boundary or not searcher.rough:
        return predict(classifier, x)
    network = searcher.network or classifier
    with searcher.arithmetic(x.device):
        return Chunks(classifier.pass_size(x)).map(lambda rows: (network(x[rows]),), len(x))[0]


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
