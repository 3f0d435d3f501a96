"""An attacker gets a gradient from a user's detector, however its code withholds one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from advjury.detectors.gradient_estimates import estimate_gradient, is_attacked
from advjury.support.torch_modes import per_row, with_gradient_of

Scorer = Callable[[Tensor], Tensor]

_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_CASTS = {"to", "type", "byte", "short", "int", "long"}
_IN_PLACE = {"iadd", "isub", "imul", "itruediv", "idiv", "ipow"}
_COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}


def with_gradient(function: Scorer, x: Tensor, pixels: bool = False) -> Tensor:
    """Return `function(x)` [N, ...] for inputs `x` [N, ...], with a gradient that an attack can follow.

    Torch code is differentiated through `detach`, `no_grad`, rounding and thresholds. Code that leaves
    torch, or whose gradient is still zero, gets `estimate_gradient`, which explains `pixels`.
    """
    return _Recovered.apply(x, function, pixels) if is_attacked(x) else function(x.detach())


class _Recovered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Scorer, pixels: bool) -> Tensor:
        ctx.x, ctx.function, ctx.pixels = x.detach(), function, pixels
        ctx.trace = _Trace(function, x, _SeeThrough(len(x)))
        return function(x.detach()) if ctx.trace.output is None else ctx.trace.output.detach()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        x, function, gradient = ctx.x, ctx.function, ctx.trace.gradient(weights)
        missing = weights.reshape(len(x), -1).any(1) & ~gradient.flatten(1).any(1)
        # The code as it is written may hold a stand-in gradient, which relies on `detach`.
        for mode in (nullcontext(), _SeeThrough()):
            if missing.any():
                retraced = _Trace(function, x, mode).gradient(weights)
                gradient = torch.where(per_row(missing, x), retraced, gradient)
            if ctx.trace.output is None:  # it leaves torch, so this may be a part of the gradient
                break
            missing &= ~gradient.flatten(1).any(1)
        for row in missing.nonzero()[:, 0].tolist():

            def weighted(points: Tensor, row: int = row) -> Tensor:
                return (function(points) * weights[row]).reshape(len(points), -1).sum(1)

            gradient[row] = estimate_gradient(
                weighted, x[row, None], gradient[row, None], ctx.pixels
            )[0]
        return gradient, None, None


class _Trace:
    """This is one call of a function with its graph. The `output` is None if that was not possible."""

    def __init__(self, function: Scorer, x: Tensor, mode: AbstractContextManager[Any]) -> None:
        self.point, self.output = x.detach().requires_grad_(), None
        try:
            with torch.enable_grad(), mode:
                self.output = function(self.point)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # NumPy refuses such tensors; a real fault comes again without the graph
            return

    def gradient(self, weights: Tensor) -> Tensor:
        """Return the gradient of the weighted outputs, with zeros wherever there is no finite one."""
        if self.output is not None and self.output.requires_grad:
            try:
                found = torch.autograd.grad(self.output, self.point, weights, retain_graph=True)
                return found[0].nan_to_num(0, 0, 0)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # code that expects no gradient overwrites what autograd kept
                pass
        return torch.zeros_like(self.point)


class _SeeThrough(TorchFunctionMode):
    """Under this mode, torch code gives the same values and keeps its graph (Athalye et al., 2018).

    A bool or integer tensor cannot hold a gradient, so it gets a twin of floats that does.

    Args:
        images: Soften only the thresholds on one value for each of so many images. The others are
            mostly masks, which a true gradient rightly takes as constant.
    """

    def __init__(self, images: int | None = None) -> None:
        super().__init__()
        self._images = images
        self._twins = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            name, kwargs = getattr(func, "__name__", ""), kwargs or {}
            if args and isinstance(args[0], Tensor) and args[0].requires_grad:
                if name in ("detach", "detach_") or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                    return args[0]
                if name == "requires_grad_" or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
                    return args[0]
                if name in ("tolist", "tensor"):
                    raise RuntimeError("The values leave the graph, as they do through NumPy.")
            if func is torch.autograd.grad:
                kwargs = kwargs | {"create_graph": True, "retain_graph": True}
            exact = func(*args, **kwargs)
            if not isinstance(exact, Tensor) or (soft := self._soft(func, args, kwargs)) is None:
                return exact
            if not soft.requires_grad or soft.shape != exact.shape:
                return exact
            if exact.is_floating_point():
                return with_gradient_of(soft, exact)
            self._twins[exact] = with_gradient_of(soft, exact.to(soft.dtype))
            return exact

    def _soft(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Return a tensor with the gradient that the call's result should have, if not its own."""
        name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
        floats = [self._twins.get(a, a) if isinstance(a, Tensor) else a for a in args]
        if name.endswith("_") or not any(isinstance(a, Tensor) and a.requires_grad for a in floats):
            return None
        if name in _ROUNDINGS | _CASTS:
            return floats[0]
        if name == "sign" or (name in _COMPARISONS and len(args) == 2):
            gap = floats[0] if name == "sign" else _COMPARISONS[name] * (floats[0] - floats[1])
            return _soft_step(gap) if self._images in (None, gap.numel()) else None
        if all(twin is arg for twin, arg in zip(floats, args, strict=True)):
            return None
        if name == "where" and len(args) == 3 and floats[0] is not args[0]:
            jump = torch.as_tensor(args[1] - args[2], device=args[0].device).detach()
            return torch.where(args[0], floats[1], floats[2]) + floats[0] * jump.nan_to_num(0, 0, 0)
        with suppress(RuntimeError, TypeError, IndexError):  # an index, for one, must be whole
            return None if name in _IN_PLACE else func(*floats, **kwargs)
        return None


def _soft_step(gap: Tensor) -> Tensor:
    """Return a sigmoid of `gap` [N, ...], as wide as each row's mean gap so that it is never flat."""
    width = gap.detach().abs()
    if gap.ndim > 1:
        width = per_row(width.flatten(1).mean(1), gap)
    return (gap / width.clamp(min=1e-12)).sigmoid()
