"""This module notices that a user's model has changed since it was copied, or last attacked."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

# For a model's last trainable weights: their first mark, or None once they have had another.
_FIRST_MARKS = WeakTensorKeyDictionary()
_DEEPEST = 4  # a function, the function that it calls, an object that this names, and its model


class Original:
    """This watches the `model` that a classifier copied. Its own copies watch nothing.

    Args:
        classifier: It is left out of the model, which may hold it.
    """

    def __init__(self, model: nn.Module | None = None, classifier: nn.Module | None = None) -> None:
        self.model, self._classifier = model, classifier
        self._pauses: list[None] = []
        self._outline: list[Any] = []
        self._comparable: dict[int, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Original, ()

    def note(self, copy: nn.Module, compare: bool = False) -> None:
        """Take `copy` as up to date. With `compare`, find the tensors that its mode has altered."""
        self._outline = self._outlined()
        pairs = enumerate(self._pairs(copy))
        self._comparable = {n: _version(p[1]) for n, p in pairs if not compare or _equal(*p)}

    def differs(self, copy: nn.Module, thorough: bool) -> bool:
        """Return whether the model has changed since `copy` was noted.

        Fused optimisers and writes through `.data` count no version, so values are read too: all
        if `thorough`, and otherwise the last weights.
        """
        if self.model is None or self._pauses or torch.compiler.is_compiling():
            return False
        if self._outlined() != self._outline:
            return True
        pairs = enumerate(self._pairs(copy))
        untouched = [pair for n, pair in pairs if self._comparable.get(n) == _version(pair[1])]
        compared = untouched if thorough else [p for p in untouched if p[0].requires_grad][-2:]
        return not all(itertools.starmap(_equal, compared))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run a block in which the model is known not to change, and so is not looked at."""
        self._pauses.append(None)
        try:
            yield
        finally:
            self._pauses.pop()

    def _modules(self) -> list[nn.Module]:
        skipped: Any = {self._classifier}
        return [] if self.model is None else [m for _, m in self.model.named_modules(skipped)]

    def _pairs(self, copy: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(_tensors(self._modules()), _tensors(list(copy.modules())), strict=False)

    def _outlined(self) -> list[Any]:
        """Return the identities and versions of the layers, tensors and hooks, and plain attributes."""
        modules = self._modules()
        outline: list[Any] = [(id(module), type(module)) for module in modules]
        outline += [(id(tensor), _version(tensor)) for tensor in _tensors(modules)]
        for module in modules:
            outline += [*module._forward_hooks, *module._forward_pre_hooks]
            for name, value in vars(module).items():
                if isinstance(value, Tensor):
                    outline.append((id(value), _version(value)))
                elif isinstance(value, int | float | str) and name != "training":
                    outline.append(value)
                elif isinstance(value, list | tuple):
                    outline += [part for part in value if isinstance(part, int | float)]
                elif callable(value):
                    outline.append(id(value))
        return outline


def training_mark(model: Callable[[Tensor], Tensor] | None) -> float | None:
    """Return a number that follows the weights, once they have changed between calls. Else None."""
    trainable: list[Tensor] = []
    for module in modules_behind(model):
        weights = list(itertools.filterfalse(nn.parameter.is_lazy, module.parameters()))
        # Some training loops freeze the whole model around their attack.
        trainable += ([weight for weight in weights if weight.requires_grad] or weights)[-2:]
    if not trainable:
        return None
    mark = sum(float(weight.detach().double().square().sum()) for weight in trainable)
    if _FIRST_MARKS.setdefault(trainable[-1], mark) == mark:
        return None
    _FIRST_MARKS[trainable[-1]] = None
    return mark


def modules_behind(model: Any) -> list[nn.Module]:
    """Return the module itself, or those that a function, method or callable object holds."""
    level, found = [model], dict[int, nn.Module]()
    for _ in range(_DEEPEST):
        found |= {id(thing): thing for thing in level if isinstance(thing, nn.Module)}
        level = list({id(part): part for thing in level for part in _held_by(thing)}.values())
    return list(found.values())


def _held_by(thing: Any) -> list[Any]:
    """Return what a function names, or an object's attributes. Libraries are not searched."""
    if isinstance(thing, nn.Module | Tensor | type) or inspect.ismodule(thing):
        return []
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if inspect.ismethod(thing):
        return [thing.__self__]
    if not inspect.isfunction(thing):
        return list(getattr(thing, "__dict__", {}).values())
    named = [*(thing.__defaults__ or ()), *map(thing.__globals__.get, thing.__code__.co_names)]
    for cell in thing.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            named.append(cell.cell_contents)
    return named


def _tensors(modules: list[nn.Module]) -> Iterator[Tensor]:
    held = (t for m in modules for t in (*m._parameters.values(), *m._buffers.values()))
    return (t for t in held if t is not None and t.layout == torch.strided and not t.is_quantized)


def _version(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def _equal(new: Tensor, old: Tensor) -> bool:
    return nn.parameter.is_lazy(new) or torch.equal(new.detach().to(old), old)
