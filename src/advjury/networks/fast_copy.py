"""This module makes a faster copy of a frozen network, for use where it agrees with the original."""

import copy
import functools
import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from advjury.networks.agreement import FallbackWarning, Network, flaw_of, respond, same_outputs
from advjury.networks.model_checks import Habits, examine
from advjury.support.cuda import arithmetic
from advjury.support.randomness import Draws
from advjury.support.torch_modes import full_precision

T = TypeVar("T")

_PROBES = 3


class Variant(NamedTuple):
    """A variant is the form of a network that serves one kind of input."""

    module: nn.Module
    run: Network
    channels_last: bool
    faithful: frozenset[str]
    """These submodules have the same outputs as the original's."""


class Speedups:
    """This cache keeps a network's variants, and all else that is made from it. A copy is empty."""

    def __init__(self, compile: bool = False) -> None:
        self.compile = compile
        self._lock = threading.RLock()
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Speedups, (self.compile,)

    def clear(self) -> None:
        """Forget every variant, because the network has moved or changed."""
        with self._lock:
            self._cache: dict[Hashable, Any] = {}
            self._modules: list[nn.Module] = []
            self._tensors: list[Tensor] = []
            self._state: tuple[int, int] | None = None

    def variant(self, model: nn.Module, x: Tensor) -> Variant | None:
        """Return `model`'s variant for inputs like `x`, or None where `model` itself has to run."""
        with self._lock:
            if not self._modules or self._modules[0] is not model:
                self.clear()
                self._modules = list(model.modules())
                self._tensors = [*model.parameters(), *model.buffers()]
            if x.ndim != 4 or any(t.requires_grad or t.is_inference() for t in self._tensors):
                return None
            hooks = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in self._modules)
            state = sum(tensor._version for tensor in self._tensors), hooks
            if self._state is None or state[0] != self._state[0]:  # weights changed in place
                self._cache, self._state = {}, state
            if state != self._state:  # a copy would not call the new hooks
                return None
            return self.cached(
                "variant", x, lambda probe: _build(model, self.habits(model, x), probe)
            )

    def habits(self, model: nn.Module, x: Tensor) -> Habits:
        """Return what `model` does, beside giving logits, on inputs like `x`."""
        return self.cached("habits", x, partial(examine, model))

    def compiled(self, model: nn.Module, variant: Variant, x: Tensor) -> Network:
        """Return `variant.run`, under `torch.compile` if that was asked for and agrees with `model`."""
        if not self.compile:
            return variant.run
        return self.cached("compiled", x, partial(compiled, variant.run, model, dtype=x.dtype))

    def cached(self, name: Hashable, x: Tensor, make: Callable[[Tensor], T]) -> T:
        """Return what `make` returned for a few images like `x`, when `name` was first asked for."""
        key = name, x.device, x.dtype, x.shape[1:]
        with self._lock:
            if key not in self._cache:
                with _probing(x.device):
                    # Not the caller's images, or the choice would depend on which batch came first.
                    draws = Draws(torch.arange(_PROBES, device=x.device))
                    self._cache[key] = make(draws.uniform(*x.shape[1:]).to(x.dtype))
            return self._cache[key]


@contextmanager
def _probing(device: torch.device) -> Iterator[None]:
    accelerators = [] if device.type == "cpu" else [device]
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        arithmetic(device, tf32=False),
        full_precision(device),
        torch.random.fork_rng(accelerators, device_type=device.type),  # the model may draw
    ):
        yield


def _build(model: nn.Module, habits: Habits, probe: Tensor) -> Variant:
    """Return the fastest rearrangement that agrees with `model`, or else `model` as it is."""
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if convolves and not habits.quantises_batch and probe.dtype in (torch.float32, torch.float64):
        with suppress(Exception):  # the pass that meets the model's own error will name it
            with _watching(model) as (outputs, pairs):
                expected = respond(partial(habits.run, model), probe)
            for folds, channels_last in ((pairs, True), (pairs, False), ([], True)):
                module, run = _rearranged(model, folds, channels_last)
                with _watching(module) as (new_outputs, _):
                    flaw = flaw_of(partial(habits.run, run), probe, expected)
                if not flaw:
                    names = (outputs.keys() & new_outputs) - {conv for conv, _ in folds}
                    faithful = (n for n in names if same_outputs(new_outputs[n], outputs[n]))
                    return Variant(module, run, channels_last, frozenset(faithful))
    return Variant(model, model, False, frozenset())


def _rearranged(
    model: nn.Module, folds: Sequence[tuple[str, str]], channels_last: bool
) -> tuple[nn.Module, Network]:
    """Return a copy with each pair of convolution and batch norm fused, and how to run it."""
    module = copy.deepcopy(model)
    for conv, norm in folds:
        fused = nn.utils.fuse_conv_bn_eval(module.get_submodule(conv), module.get_submodule(norm))  # type: ignore[type-var, arg-type]
        for name, replacement in ((conv, fused), (norm, nn.Identity())):
            parent, _, child = name.rpartition(".")
            setattr(module.get_submodule(parent), child, replacement)
    run: Network = module.requires_grad_(False).eval()
    if channels_last:
        module.to(memory_format=torch.channels_last)
        run = partial(in_channels_last, module)
    return module, run


def in_channels_last(module: nn.Module, x: Tensor) -> Tensor:
    """Return `module(x)`, with the channels of `x` [N, C, H, W] innermost in memory."""
    # The round trip through a flat shape hands the caller a gradient in the usual layout.
    return module(x.flatten(1).view(x.shape).contiguous(memory_format=torch.channels_last))


@contextmanager
def recording(
    model: nn.Module, names: Sequence[str], record: Callable[..., None], with_kwargs: bool = False
) -> Iterator[None]:
    """Call `record(name, module, inputs, output)` when this thread runs a named submodule."""
    thread = threading.get_ident()

    def hook(name: str, *arguments: Any) -> None:
        if threading.get_ident() == thread:
            record(name, *arguments)

    hooks = []
    try:
        for name in names:
            module = model.get_submodule(name)
            hooks.append(module.register_forward_hook(partial(hook, name), with_kwargs=with_kwargs))
        yield
    finally:
        for handle in hooks:
            handle.remove()


@contextmanager
def _watching(model: nn.Module) -> Iterator[tuple[dict[str, Tensor], list[tuple[str, str]]]]:
    """Collect a pass's output of each submodule, and the convolutions that feed a batch norm alone."""
    outputs: dict[str, Tensor] = {}
    convolved: list[tuple[str, Tensor]] = []
    pairs: list[tuple[str, str]] = []
    calls: Counter[str] = Counter()

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        calls[name] += 1
        if isinstance(output, Tensor):
            outputs[name] = output.detach().clone()
        if len(module._forward_hooks) > 1 or module._forward_pre_hooks or module._backward_hooks:
            return
        if type(module) is nn.Conv2d:
            convolved.append((name, output))
        elif type(module) is nn.BatchNorm2d and module.running_var is not None and inputs:
            pairs.extend((conv, name) for conv, result in convolved if result is inputs[0])

    with recording(model, [name for name, _ in model.named_modules()], record):
        yield outputs, pairs
    uses = Counter(itertools.chain(*pairs))
    pairs[:] = [pair for pair in pairs if all(calls[name] == uses[name] == 1 for name in pair)]


def compiled(run: Network, original: Network, probe: Tensor, dtype: torch.dtype) -> Network:
    """Return `run` under `torch.compile`, or as it is if that fails or disagrees with `original`."""
    compile = functools.cache(lambda: torch.compile(run))

    def padded(x: Tensor) -> Tensor:
        # A size of 1 would compile again.
        batch = torch.cat([x, x.new_zeros(max(0, 2 - len(x)), *x.shape[1:])])
        torch._dynamo.maybe_mark_dynamic(batch, 0)
        return compile()(batch)[: len(x)]

    if flaw := flaw_of(padded, probe, respond(original, probe), dtype):
        warnings.warn(f"The classifier runs uncompiled: {flaw}", FallbackWarning, stacklevel=2)
    return run if flaw else padded
