"""A universal attack learns one pattern on some images, and then lays it on any other."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.base import Attack, Bounded
from advjury.attacks.engine.inputs import classes_of, targets_of
from advjury.attacks.engine.objectives import CHEAP, aim, read_loss
from advjury.attacks.engine.problem import Problem
from advjury.attacks.engine.running import predict
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.support.chunks import Chunks
from advjury.support.randomness import Draws, derive_seed, seeded
from advjury.support.storage import fingerprint
from advjury.support.torch_modes import check_images, input_gradients

_MOMENTUM = 0.9


@dataclass(frozen=True, kw_only=True)
class Patterned(Attack):
    """This attack can use one pattern for all images. `fit` learns it, and calls only apply it.

    So an image's result never depends on the batch that it arrives in. The pattern is a tensor
    [C, H, W], which `pattern` returns and `with_pattern` takes.

    A run learns the pattern on the `fit` split or, if that is empty, on `calibration`. Each
    attacked split gets another pattern, so no detector is tested on one that it was fitted on.
    `AttackedDataModule` learns one for training and one for evaluation.

    Args:
        loss: `ce`, `dlr`, `margin`, or a function as for `FGSM`.
        steps: How many steps it takes, which for a universal pattern are on one batch each.
        examples: The most images that a universal pattern is learnt on.
        batch_size: How many of them each step takes.
    """

    takes_target: ClassVar[bool] = True
    seeks_boundary: ClassVar[bool] = False
    needs_gradient: ClassVar[bool] = True
    tolerates_bfloat16: ClassVar[bool] = True

    loss: Any = "ce"
    steps: int = 100
    examples: int = 500
    batch_size: int = 32
    _pattern: Tensor | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("steps", "examples", "batch_size")
        object.__setattr__(self, "loss", read_loss(self.loss, CHEAP))
        require(
            not (self.is_universal and isinstance(self.target, str)),
            "A universal attack leads all images to one class, so `target` cannot be "
            f"{self.target}. Name a class by its index.",
        )

    @property
    def is_universal(self) -> bool:
        """Return whether one pattern serves all images."""
        return True

    @property
    def needs_fitting(self) -> bool:
        """Return whether the attack is universal, and has yet to learn its pattern."""
        return self.is_universal and self._pattern is None

    @property
    def pattern(self) -> Tensor:
        """Return the learnt pattern [C, h, w]. It is NaN if no gradient was of any use."""
        if self._pattern is None:
            raise InputError(
                f"The attack '{self.family}' has learnt no pattern yet, the one perturbation that "
                "it applies to all images. Fit it first, as in `attack = attack.fit(classifier, "
                "x)`."
            )
        return self._pattern

    def with_pattern(self, pattern: Tensor) -> Self:
        """Return this attack with a `pattern` [C, h, w] that was learnt before."""
        require(self.is_universal, "This attack takes no pattern. Set `universal` to true.")
        return replace(self, _pattern=pattern.detach().cpu())

    @property
    def inputs(self) -> dict[str, Any]:
        learnt = {} if self._pattern is None else {"pattern": fingerprint(self._pattern)}
        return super().inputs | learnt

    @property
    def reads_logits(self) -> bool:
        return False

    @property
    def fitting_passes(self) -> float:
        """Return what `fit` costs in all, in forward passes of one image."""
        return 2 * self.steps * min(self.batch_size, self.examples)

    def fit(
        self, classifier: Callable[[Tensor], Tensor], x: Tensor, y: Tensor | None = None
    ) -> Self:
        """Return this attack with a pattern that is learnt on the first `examples` of the images.

        Args:
            x: Images [N, C, H, W] in [0, 1]. The attack is stronger on these than on others.
            y: Labels [N]; by default the predictions.
        """
        require(self.is_universal, "This attack learns no pattern. Set `universal` to true.")
        check_images(x)
        require(len(x), "A pattern needs images to be learnt on. Give at least one.")
        require(y is None or len(y) == len(x), f"Give one label for each of the {len(x)} images.")
        model = Classifier.of(classifier) if self.surrogate is None else self.surrogate
        require(
            isinstance(model, Classifier),
            "Outside `advjury run`, a surrogate must be a module. Load the model, and pass it as "
            "`surrogate=`.",
        )
        x, y = x[: self.examples], None if y is None else y[: self.examples]
        seed = derive_seed(self.draw_labels)
        model = model if self.surrogate is None else model.to(x.device)
        with input_gradients(x.device), torch.no_grad(), model.held(), seeded(seed, x.device):
            problem = self._posed(model, x, y)
            with problem.searcher.arithmetic(x.device):
                return self.with_pattern(self._learn(problem))

    def search(self, problem: Problem) -> Tensor:
        x, pattern = problem.x, self.pattern.to(problem.x)
        require(
            pattern.shape == self._pattern_shape(x),
            f"The learnt pattern {list(pattern.shape)} does not suit images {list(x.shape[1:])}. "
            "Fit the attack on images of this shape.",
        )
        problem.stalls.index_add_(0, problem.places, pattern.isnan().any().long().expand(len(x)))
        return self._laid(pattern.expand(len(x), -1, -1, -1), x, problem.draws)

    @abstractmethod
    def _pattern_shape(self, x: Tensor) -> tuple[int, ...]:
        """Return the pattern's (C, h, w) for images like `x` [N, C, H, W]."""

    @abstractmethod
    def _first_pattern(self, x: Tensor, draws: Draws) -> Tensor:
        """Return a random pattern [1, C, h, w] for one image `x`."""

    @abstractmethod
    def _laid(self, patterns: Tensor, x: Tensor, draws: Draws) -> Tensor:
        """Return the images `x`, each with its one of the `patterns` [N, C, h, w]."""

    @abstractmethod
    def _stepped(self, pattern: Tensor, slope: Tensor, share: float) -> Tensor:
        """Return `pattern` [1, C, h, w] within its budget, after a `share` of a step up `slope`."""

    def _labels_and_targets(
        self, classifier: Classifier, x: Tensor, y: Tensor | None, target: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        require(
            not self.is_universal or (isinstance(target, int | None) and target == self.target),
            "A universal attack's target is decided when it is learnt. Give `target` as a setting "
            "of the attack's constructor, not in the call.",
        )
        return super()._labels_and_targets(classifier, x, y, target)

    def _posed(self, model: Classifier, x: Tensor, y: Tensor | None) -> Problem:
        x = x.detach().to(torch.promote_types(x.dtype, torch.float32), copy=True).clamp_(0, 1)
        model.check(x, gradients=True, random=self.eot > 1)
        logits, rows = predict(model, x), torch.arange(len(x), device=x.device)
        y = logits.argmax(1) if y is None else classes_of(y, logits)
        return Problem(
            classifier=model,
            x=x,
            y=y,
            logits=logits,
            ids=rows,
            draws=Draws(rows).fork(self.draw_labels),
            chunks=Chunks(max(1, model.pass_size(x) // self.eot)),
            stalls=torch.zeros_like(rows),
            places=rows,
            searcher=model.searcher(x, not self.uses_user_code),
            targets=None if self.target is None else targets_of(self.target, x, y, logits, 0),
            eot=self.eot,
        )

    def _learn(self, problem: Problem) -> Tensor:
        """Climb the batches' mean gradient with momentum, in steps that shrink along a cosine."""
        pattern = self._first_pattern(problem.x[:1], problem.draws[:1].fork("start"))
        velocity = torch.zeros_like(pattern)
        informed = torch.zeros_like(problem.y[0], dtype=torch.bool)
        for step, rows in enumerate(itertools.islice(self._batches(problem), self.steps)):
            part = problem[rows].fork("step", step)
            with torch.enable_grad():
                shared = pattern.detach().requires_grad_()
                images = self._laid(shared.expand(len(part), -1, -1, -1), part.x, part.draws)
            gradient = part.gradient(images, aim(self.loss, part))[1]
            slope = torch.autograd.grad(images, shared, gradient)[0]
            informed |= slope.any()
            velocity = _MOMENTUM * velocity + norms.unit(slope, "1")
            share = (1 + math.cos(math.pi * step / self.steps)) / 2
            pattern = self._stepped(pattern, velocity, share)
        return pattern[0].where(informed, torch.nan)

    def _batches(self, problem: Problem) -> Iterator[Tensor]:
        """Yield the rows of each step without end, in a new order for each epoch."""
        count = math.ceil(len(problem) / self.batch_size)
        for epoch in itertools.count():
            order = problem.draws.fork("order", epoch).uniform().argsort(stable=True)
            yield from order.tensor_split(count)


@dataclass(frozen=True, kw_only=True)
class Universal(Patterned, Bounded):
    """This attack adds one perturbation to all images (Moosavi-Dezfooli et al., 2017).

    The paper sums DeepFool's steps. Here it is learnt by stochastic gradient ascent.

    Args:
        step_size: The first step's length in the attack's norm; `eps / 4` by default.
    """

    family: ClassVar[str] = "universal"

    step_size: float | None = None

    @property
    def effort(self) -> str:
        return f"{self.steps} steps on up to {self.examples} images"

    def _pattern_shape(self, x: Tensor) -> tuple[int, ...]:
        return x.shape[1:]

    def _first_pattern(self, x: Tensor, draws: Draws) -> Tensor:
        return self.eps * norms.random_direction(x, self.norm, draws)

    def _laid(self, patterns: Tensor, x: Tensor, draws: Draws) -> Tensor:
        return (x + patterns).clamp(0, 1)

    def _stepped(self, pattern: Tensor, slope: Tensor, share: float) -> Tensor:
        length = self.eps / 4 if self.step_size is None else self.step_size
        ahead = pattern + share * length * norms.ascent(slope, self.norm)
        if self.norm == "inf":
            return ahead.clamp(-self.eps, self.eps)
        return norms.unit(ahead, self.norm) * norms.size(ahead, self.norm).clamp(max=self.eps)
