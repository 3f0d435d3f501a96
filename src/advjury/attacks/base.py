"""Every attack shares checked inputs, gradients, seeded draws and an enforced budget."""

import copy
import dataclasses
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from advjury.attacks import norms
from advjury.attacks.engine.inputs import check_target, classes_of, mask_of, targets_of
from advjury.attacks.engine.problem import Problem
from advjury.attacks.engine.running import Outcome, predict, run_stacked
from advjury.attacks.losses import reached
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.networks.model_changes import training_mark
from advjury.support.code_hash import identify
from advjury.support.imports import is_bundled
from advjury.support.limits import check_limits, check_pixels
from advjury.support.native_numbers import native
from advjury.support.randomness import derive_seed
from advjury.support.settings import parse_number, plain
from advjury.support.torch_modes import check_images, input_gradients, per_row

# A bare model is copied for a call with so many passes of each image or, on a CPU, of all together.
_REPAYS_COPYING, _REPAYS_COPYING_ON_CPU = 100, 300
_USUAL_BUDGETS = {"inf": 8 / 255, "2": 0.5, "1": 12.0}  # for 32×32 colour images
# By norm: a step is in the wrong unit if it is over so many budgets long, and over this length too.
_LONGEST_STEPS = {"inf": (2, 0.1), "2": (5, 1), "1": (5, 1)}


def optional(default: Any) -> Any:
    """Return a field that enters keys and random draws only where it differs from `default`."""
    return dataclasses.field(default=default, metadata={"optional": True})


class StalledAttackWarning(UserWarning):
    """An attack failed after zero or non-finite gradients, which is no evidence of robustness."""


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """An attack holds its settings. Subclasses write `search`.

    Random draws depend on `seed`, the other settings and each image's pixels. Once a model has
    changed between two calls, as in adversarial training, they depend on its weights too.

    A search counts an image as fooled only once a wrong class leads by 1e-5 of the largest logit,
    or by more in a lower precision, so that rounding in another batch cannot undo the success.

    Args:
        target: A class, `random` or `least-likely`, which an image has to reach to count as fooled.
            The losses `kl`, `fr` and `gini`, the attacks `penalised` and `matching`, functions and
            files have no targeted form. A loss of your own is lowered, with the target as its
            label.
        eot: For a model that uses randomness, how many passes each gradient or query is averaged
            over (expectation over transformation). The model's draws follow from `seed` and the
            batch.
        surrogate: The model that the images are made on, in place of the one that judges them: a
            module or, in a suite, the settings of `classifier:`. An attack that stops at success,
            such as APGD, stops when the surrogate is fooled, so prefer MI-, DI- or TI-FGSM.
        seed: The seed of the attack's random draws.
    """

    family: ClassVar[str]
    """The family is the attack's name in suites."""
    seeks_boundary: ClassVar[bool] = True
    """If true, the search asks what is misclassified, so float32 has to confirm the answer."""
    needs_float32: ClassVar[bool] = False
    """If true, the attack never searches in a lower precision."""
    tolerates_bfloat16: ClassVar[bool] = False
    """If true, the search was measured to lose nothing in bfloat16. No user's code counts so."""
    needs_gradient: ClassVar[bool] = False
    """If true, the attack cannot work without the classifier's gradient."""

    takes_target: ClassVar[bool] = False
    """If true, the search follows `problem.targets`."""
    takes_mask: ClassVar[bool] = True
    """If true, the search reaches the classifier only through the problem, which has the mask."""

    seed: int = 0
    target: int | str | None = optional(None)
    eot: int = optional(1)
    surrogate: Any = optional(None)

    @abstractmethod
    def search(self, problem: Problem) -> Tensor:
        """Return candidates shaped like `problem.x`. Autograd is off outside `problem.gradient`."""

    @property
    def stack_key(self) -> Hashable:
        """Return a key that attacks share if they can go to `search_stacked` together, or None."""
        return None

    @classmethod
    def search_stacked(cls, arms: Sequence[Self], problem: Problem) -> Tensor:
        """Search for all `arms` at once. `problem` holds the same images once for each, in turn."""
        (arm,) = arms
        return arm.search(problem)

    @property
    def ball(self) -> tuple[str | None, float | None]:
        """Return the norm that measures this attack, and its budget. Either may be None."""
        return getattr(self, "norm", None), getattr(self, "eps", None)

    @property
    def effort(self) -> str:
        """Return the steps or queries allowed, as text for result tables."""
        return f"{self.steps} steps" if hasattr(self, "steps") else ""

    @property
    def passes(self) -> float:
        """Return roughly what one image costs, in forward passes. A gradient counts as two.

        For attacks that stop at success it is a guess for an undefended classifier.
        """
        return 1

    @property
    def reads_logits(self) -> bool:
        """Return whether the search needs `problem.logits`, which cost a pass."""
        return True

    @property
    def options(self) -> dict[str, Any]:
        """Return the `optional` settings that are in use."""
        fields = (f for f in dataclasses.fields(self) if f.metadata.get("optional"))
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def describe(self) -> dict[str, Any]:
        """Return the settings as a suite would give them."""
        fields = (f for f in dataclasses.fields(self) if not f.name.startswith("_"))
        settings = {f.name: getattr(self, f.name) for f in fields if not f.metadata.get("optional")}
        settings |= self.options
        if self.surrogate is not None:
            settings["surrogate"] = True  # `inputs` says which
        if self._user_loss:
            settings["loss"] = plain(settings["loss"])
        return {"attack": self.family} | settings

    @property
    def draw_labels(self) -> list[tuple[str, Any]]:
        """Return the settings that seed the draws. More restarts begin alike, so never do worse."""
        skipped = {"restarts"} & self.options.keys()
        return sorted(pair for pair in self.describe().items() if pair[0] not in skipped)

    @property
    def inputs(self) -> dict[str, Any]:
        """Return hashes of the user's code and the surrogate, which also decide the images."""
        code = self._user_loss if is_bundled(type(self)) else self
        inputs = {} if code is None else {"code": identify(code)}
        if isinstance(self.surrogate, Classifier):
            inputs["surrogate"] = self.surrogate.fingerprint()
        return inputs

    @property
    def _user_loss(self) -> Any:
        return loss if callable(loss := vars(self).get("loss")) else None

    @property
    def uses_user_code(self) -> bool:
        """Return whether the attack runs a user's code, whose outputs are then hashed too."""
        return not is_bundled(type(self)) or self._user_loss is not None

    def __call__(
        self,
        classifier: Callable[[Tensor], Tensor],
        x: Tensor,
        y: Tensor | None = None,
        *,
        target: Any = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Attack images `x` [N, C, H, W] in [0, 1]; return a tensor like `x`.

        Args:
            classifier: A bare model is attacked as it now is, and left as it was.
            y: Labels [N]; by default the predictions.
            target: Replaces the setting. It may also be a class for each image [N].
            mask: True where the images may change. It is broadcast to their shape.
        """
        check_images(x)
        if isinstance(classifier, Classifier):
            mark = classifier.training_mark()
        else:
            mark, classifier = training_mark(classifier), self._wrapped(classifier, x)
        if len(x) == 0:
            return x.detach().clone()
        # Otherwise an image would start from the same point in every epoch of training.
        attack = self if mark is None else self.seeded(mark)
        with classifier.held():
            return attack._attacked(classifier, x, y, target, mask)

    def seeded(self, *labels: object) -> Self:
        """Return the same attack with other random draws."""
        attack = copy.copy(self)  # `dataclasses.replace` would call a subclass's own `__init__`
        object.__setattr__(attack, "seed", derive_seed(self.seed, *labels))
        return attack

    def _wrapped(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Classifier:
        """Return a bare model's classifier, which is a copy only where this call repays one."""
        on_cpu = x.is_cpu and len(x) * self.passes >= _REPAYS_COPYING_ON_CPU
        repays = on_cpu or self.passes >= _REPAYS_COPYING
        return Classifier(model).fixed() if repays else Classifier.following(model)

    def _attacked(
        self, classifier: Classifier, x: Tensor, y: Tensor | None, target: Any, mask: Tensor | None
    ) -> Tensor:
        target = self.target if target is None else target
        y, targets, logits = self._labels_and_targets(classifier, x.detach(), y, target)
        mask = None if mask is None else mask_of(mask, x)
        outcomes = run_stacked([self], classifier, x, y, logits, targets=targets, mask=mask)
        images, stalled = outcomes[0]
        if stalled.any():
            goals = torch.as_tensor(y, device=x.device).long() if targets is None else ~targets
            if count := int((stalled & ~reached(predict(classifier, images), goals)).sum()):
                message = (
                    f"{type(self).__name__} failed on {count} of {len(x)} images after zero or "
                    "non-finite gradients. That is not robustness: try an attack without gradients."
                )
                warnings.warn(message, StalledAttackWarning, stacklevel=2)
        return images

    def _labels_and_targets(
        self, classifier: Classifier, x: Tensor, y: Tensor | None, target: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the labels and targets [N], and the clean logits if those needed them."""
        if y is not None and target is None:
            return y, None, None
        with input_gradients(x.device):
            logits = predict(classifier, x.to(torch.promote_types(x.dtype, torch.float32)))
        y = logits.argmax(1) if y is None else classes_of(y, logits)
        return y, None if target is None else targets_of(target, x, y, logits, self.seed), logits

    def targets_for(self, x: Tensor, y: Tensor, logits: Tensor) -> Tensor | None:
        """Return the classes [N] that `target` means for these labels and clean logits."""
        return None if self.target is None else targets_of(self.target, x, y, logits, self.seed)

    def run(
        self,
        classifier: Classifier,
        x: Tensor,
        y: Tensor,
        logits: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> Outcome:
        """Attack as a call does, but reuse the clean `logits` and return stalls without warning.

        `ids` [N] are the images' places in their data set, 0 to N − 1 by default.
        """
        return run_stacked([self], classifier, x, y, logits, ids)[0]

    def _check_target_and_mask(self, targeted: bool, masked: bool = False) -> None:
        require(
            not targeted or self.takes_target,
            f"The attack '{self.family}' has no targeted form. Leave `target` out.",
        )
        require(
            not targeted or getattr(self, "loss", None) not in ("kl", "fr", "gini"),
            f"The loss '{vars(self).get('loss')}' has no targeted form. Use ce, dlr or margin.",
        )
        require(
            not masked or self.takes_mask,
            f"The attack '{self.family}' takes no mask. Leave `mask` out, or use PGD.",
        )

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
        for field in dataclasses.fields(self):
            name, value = field.name, native(getattr(self, field.name))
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
            elif field.type is bool:
                require(value in (True, False), f"{name} must be true or false, not {value!r}.")
            object.__setattr__(self, name, value)
        if is_bundled(type(self)):
            check_limits(vars(self))
        if self.target is not None:
            check_target(self.target)
            self._check_target_and_mask(targeted=True)
        self._require_positive("eot")
        if callable(self.surrogate):
            object.__setattr__(self, "surrogate", Classifier.of(self.surrogate))
        norm, eps = self.ball
        if norm == "inf" and eps is not None and eps > 1:
            raise InputError(f"eps={eps:g} exceeds the pixel range [0, 1]. Write {eps:g}/255.")
        if is_bundled(type(self)) or isinstance(self, Bounded):
            self._check_step_size()

    def _check_step_size(self) -> None:
        (norm, eps), step = self.ball, getattr(self, "step_size", None)
        if not isinstance(step, float):
            return
        if norm not in ("1", "2") and step > 1:
            check_pixels("step_size", step)
        if eps and norm in _LONGEST_STEPS:
            budgets, length = _LONGEST_STEPS[norm]
            require(
                step <= max(budgets * eps, length),
                f"step_size={step:g} is far longer than eps={eps:.4g}. Both are for pixels in [0, "
                f"1]: if step_size is in levels of 255, write {step:g}/255.",
            )


@dataclass(frozen=True, kw_only=True)
class Bounded(Attack):
    """A bounded attack always has a budget, and searches the ball of that radius.

    Args:
        norm: The norm that limits the change: `inf`, `2` or `1`.
        eps: The largest change in that norm, for pixels in [0, 1]. By default 8/255 for `inf`, 0.5
            for `2` and 12 for `1`.
    """

    takes_target: ClassVar[bool] = True

    norm: str = "inf"
    eps: float = cast(float, None)  # a number once the attack is made

    def __post_init__(self) -> None:
        if self.eps is None:
            object.__setattr__(self, "eps", _USUAL_BUDGETS[norms.parse_norm(self.norm)])
        super().__post_init__()
