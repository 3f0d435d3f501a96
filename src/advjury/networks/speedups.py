"""A faster copy of a frozen network, which is used only where it gives the same outputs."""

import copy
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

from advjury.errors import first_line
from advjury.support.arithmetic import arithmetic
from advjury.support.randomness import Draws
from advjury.support.runtime import full_precision

Network = Callable[[Tensor], Tensor]
T = TypeVar("T")

_PROBES = 3
_TOLERANCE = 1e-4  # of the largest output


class Variant(NamedTuple):
    """The form of a network that serves one kind of input."""

    module: nn.Module
    run: Network
    channels_last: bool
    faithful: frozenset[str]
    """The submodules whose outputs are those of the original."""


class Speedups:
    """Keeps a network's variants, and all else that is made from it. A copy starts empty."""

    def __init__(self, compile: bool = False) -> None:
        self.compile = compile
        self._lock = threading.RLock()
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Speedups, (self.compile,)

    def clear(self) -> None:
        """Forget every variant, because the network has moved or changed."""
        with self._lock:
            self._kept: dict[Hashable, Any] = {}
            self._modules: list[nn.Module] = []
            self._tensors: list[Tensor] = []
            self._state: tuple[int, int] | None = None

    def variant(self, model: nn.Module, x: Tensor) -> Variant | None:
        """`model`'s variant for inputs like `x`, or None where `model` itself has to run."""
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
                self._kept, self._state = {}, state
            if state != self._state:  # a copy would not call the new hooks
                return None
            return self.kept("variant", x, partial(_build, model))

    def compiled(self, variant: Variant, x: Tensor) -> Network:
        """`variant.run`, under `torch.compile` if that was asked for and works."""
        if not self.compile:
            return variant.run
        return self.kept("compiled", x, partial(_compiled, variant.run))

    def kept(self, name: Hashable, x: Tensor, make: Callable[[Tensor], T]) -> T:
        """What `make` returned for a few images like `x`, when `name` was first asked for."""
        key = name, x.device, x.dtype, x.shape[1:]
        with self._lock:
            if key not in self._kept:
                with _probing(x.device):
                    # Not the caller's images, or the choice would depend on which batch came first.
                    draws = Draws(torch.arange(_PROBES, device=x.device))
                    self._kept[key] = make(draws.uniform(*x.shape[1:]).to(x.dtype))
            return self._kept[key]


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


def _build(model: nn.Module, probe: Tensor) -> Variant:
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if convolves and probe.dtype in (torch.float32, torch.float64):
        for fold, channels_last in ((True, True), (True, False), (False, True)):
            with suppress(Exception):  # such as `view` on channels-last; the original remains
                return _rearranged(model, probe, fold, channels_last)
    return Variant(model, model, False, frozenset())


def _rearranged(model: nn.Module, probe: Tensor, fold: bool, channels_last: bool) -> Variant:
    expected, pairs = _watch(model, model, probe)
    module = copy.deepcopy(model)
    for conv, norm in pairs if fold else ():
        fused = nn.utils.fuse_conv_bn_eval(module.get_submodule(conv), module.get_submodule(norm))  # type: ignore[type-var, arg-type]
        for name, replacement in ((conv, fused), (norm, nn.Identity())):
            parent, _, child = name.rpartition(".")
            setattr(module.get_submodule(parent), child, replacement)
    run: Network = module.requires_grad_(False).eval()
    if channels_last:
        module.to(memory_format=torch.channels_last)
        run = partial(in_channels_last, module)
    found, _ = _watch(module, run, probe)
    faithful = {name for name in expected.keys() & found if _agree(found[name], expected[name])}
    if "" not in faithful:
        raise ArithmeticError("the copy's logits differ")
    _gradient(run, probe)
    folded = {conv for conv, _ in pairs if fold}
    return Variant(module, run, channels_last, frozenset(faithful - folded))


def in_channels_last(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, with the channels of `x` [N, C, H, W] innermost in memory."""
    # The round trip through a flat shape hands the caller a gradient in the usual layout.
    return module(x.flatten(1).view(x.shape).contiguous(memory_format=torch.channels_last))


@contextmanager
def recording(
    model: nn.Module, names: Sequence[str], record: Callable[..., None]
) -> Iterator[None]:
    """Call `record(name, module, inputs, output)` when this thread runs a named submodule."""
    thread = threading.get_ident()

    def hook(name: str, *arguments: Any) -> None:
        if threading.get_ident() == thread:
            record(name, *arguments)

    hooks = []
    try:
        for name in names:
            hooks.append(model.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield
    finally:
        for handle in hooks:
            handle.remove()


def _watch(
    model: nn.Module, run: Network, probe: Tensor
) -> tuple[dict[str, Tensor], list[tuple[str, str]]]:
    """Each submodule's output, and the convolutions that feed straight into a batch norm."""
    outputs: dict[str, Tensor] = {}
    convolved: list[tuple[str, Tensor]] = []
    pairs: list[tuple[str, str]] = []
    calls: Counter[str] = Counter()

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        calls[name] += 1
        if isinstance(output, Tensor):
            outputs[name] = output.clone()
        if len(module._forward_hooks) > 1 or module._forward_pre_hooks or module._backward_hooks:
            return
        if type(module) is nn.Conv2d:
            convolved.append((name, output))
        elif type(module) is nn.BatchNorm2d and module.running_var is not None and inputs:
            pairs.extend((conv, name) for conv, result in convolved if result is inputs[0])

    with recording(model, [name for name, _ in model.named_modules()], record):
        run(probe.clone())
    uses = Counter(itertools.chain(*pairs))
    return outputs, [pair for pair in pairs if all(calls[n] == uses[n] == 1 for n in pair)]


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not found.is_floating_point() or not found.numel():
        return False
    tolerance = max(_TOLERANCE, 4 * torch.finfo(found.dtype).eps)
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


@torch.enable_grad()
def _gradient(run: Network, probe: Tensor) -> Tensor:
    """The logits, after a backward pass has been shown to run."""
    probe = probe.clone().requires_grad_()
    logits = run(probe.clone())
    if logits.requires_grad:
        torch.autograd.grad(logits.sum(), probe)
    return logits.detach()


def _compiled(run: Network, probe: Tensor) -> Network:
    """`run` under `torch.compile`; `run` itself if that fails."""

    def padded(x: Tensor) -> Tensor:
        # A size of 1 would compile again.
        batch = torch.cat([x, x.new_zeros(max(0, 2 - len(x)), *x.shape[1:])])
        torch._dynamo.maybe_mark_dynamic(batch, 0)
        return compiled(batch)[: len(x)]

    try:
        compiled = torch.compile(run)
        if _agree(_gradient(padded, probe), run(probe)):
            return padded
        cause = "its logits differ"
    except Exception as error:  # compilers raise errors of many kinds
        cause = first_line(error)
    warnings.warn(f"The classifier runs uncompiled: {cause}", stacklevel=2)
    return run
