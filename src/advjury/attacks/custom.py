"""This module wraps other people's attacks as arms of a suite."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from advjury.attacks.base import Attack
from advjury.attacks.engine.problem import Problem
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.support.code_hash import identify
from advjury.support.imports import import_object
from advjury.support.randomness import derive_seed, seeded
from advjury.support.settings import parse_number, plain


@dataclass(frozen=True, kw_only=True)
class Custom(Attack):
    """This attack runs any callable, on copies of the classifier and the images.

    Torch's, NumPy's and Python's generators are seeded from `seed` and the batch, and restored
    afterwards. So, unlike the built-in attacks, its draws depend on the rest of the batch.

    Args:
        function: One of these, or its import path:
            a callable `(model, x, y) -> x_adv`, or a class whose instances are one;
            a class that is built from the model and called with `(x, y)`, as in torchattacks;
            an instance of such a class, which attacks the model that it already holds.
        init_args: Keyword arguments for the class, or for each call of anything else.
        norm, eps: If given, the budget that results are confined to. A function or class with
            an argument `eps` gets it, unless `init_args` has another.
    """

    family: ClassVar[str] = "custom"
    needs_float32: ClassVar[bool] = True
    takes_mask: ClassVar[bool] = False

    function: Any
    init_args: dict[str, Any] | None = None
    norm: str | None = None
    eps: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.eps is None or self.norm, "eps needs a norm. Add `norm: inf`, 2 or 1.")
        function = self._resolved_function()
        require(
            callable(function),
            f"An attack must be callable as (model, x, y), but {self.function!r:.60} is not.",
        )
        if inspect.isclass(function) or inspect.isfunction(function):
            try:
                inspect.signature(function).bind_partial(**self._arguments())
            except TypeError as error:
                raise InputError(f"{_qualified_name(function)} {error}. Check init_args.") from None
        # An installed function counts by name, but the values that it closes over are settings.
        is_function = inspect.isfunction(function)
        enclosed = inspect.getclosurevars(function).nonlocals if is_function else None
        # Taken now, since an attack object may keep notes on itself as it runs.
        object.__setattr__(self, "_contents", identify([function, enclosed, self.init_args]))

    @property
    def effort(self) -> str:
        return _qualified_name(self._resolved_function())

    @property
    def passes(self) -> float:
        return 100

    @property
    def uses_user_code(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        settings = {"function": self.effort, "init_args": plain(self.init_args)}
        return super().describe() | settings | {"contents": vars(self)["_contents"]}

    def search(self, problem: Problem) -> Tensor:
        x, normalize = problem.x, problem.classifier.normalize
        statistics = (normalize.mean, normalize.std) if normalize.active else ()
        model = Classifier(problem.classifier.model, *statistics).fixed()
        with seeded(derive_seed(problem.draws.keys.tolist()), x.device), torch.enable_grad():
            attacked = self._bound(model)(x.clone(), problem.y.clone())
        if isinstance(attacked, np.ndarray):
            attacked = torch.from_numpy(attacked.copy())
        is_tensor = isinstance(attacked, Tensor)
        if not is_tensor or attacked.shape != x.shape or not attacked.is_floating_point():
            got = f"{attacked.dtype} {list(attacked.shape)}" if is_tensor else type(attacked)
            raise InputError(
                f"{self.effort} must return float images of shape {list(x.shape)}, not {got}. Wrap "
                "your attack in a function that does."
            )
        attacked = attacked.detach().to(x)
        # They are replaced by the clean image, which must not pass for robustness.
        problem.stalls += ~attacked.flatten(1).isfinite().all(1)
        return attacked

    def _resolved_function(self) -> Any:
        return import_object(self.function) if isinstance(self.function, str) else self.function

    def _arguments(self) -> dict[str, Any]:
        def number(name: str, value: Any) -> Any:
            fraction = isinstance(value, str) and re.fullmatch(r"[\d.]+ ?/ ?[\d.]+", value)
            return parse_number(value, name) if fraction else value

        function = self._resolved_function()
        named = inspect.isclass(function) or inspect.isfunction(function)
        takes = self.eps is not None and named and "eps" in inspect.signature(function).parameters
        given = ({"eps": self.eps} if takes else {}) | (self.init_args or {})
        return {name: number(name, value) for name, value in given.items()}

    def _bound(self, model: nn.Module) -> Callable[[Tensor, Tensor], Any]:
        function, arguments = self._resolved_function(), self._arguments()
        if inspect.isclass(function):
            factory: Any = function
            method = factory.forward if issubclass(factory, nn.Module) else factory.__call__
            if _count_positional(method) == 3:  # self, x and y
                return factory(model, **arguments)
            function, arguments = factory(**arguments), {}
        call = function.forward if isinstance(function, nn.Module) else function
        holds_a_model = _count_positional(call) == 2
        return functools.partial(function, *([] if holds_a_model else [model]), **arguments)


def as_attack(arm: Any) -> Attack:
    """Return `arm` itself if it is an `Attack`, and otherwise wrapped in `Custom`."""
    return arm if isinstance(arm, Attack) else Custom(function=arm)


def _count_positional(function: Callable[..., Any]) -> int:
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def _qualified_name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"
