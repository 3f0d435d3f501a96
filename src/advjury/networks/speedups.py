"""A faster copy of a frozen network, which is used only where it gives the same outputs."""

import copy
import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advjury.randomness import Draws
from advjury.runtime import full_precision

Network = Callable[[Tensor], Tensor]

_PROBES = 3
_TOLERANCE = 1e-4  # of the largest output
_TF32_TOLERANCE = 5e-3  # cuDNN may round each factor to 10 bits, with or without folding


class Variant(NamedTuple):
    """The form of a network that serves one kind of input."""

    module: nn.Module
    run: Network
    compiled: Network
    """`run` itself, unless compiling was asked for and worked."""
    faithful: frozenset[str]
    """The submodules whose outputs are those of the original."""


class Speedups:
    """Makes and keeps a network's variants. A copy or a pickle starts empty."""

    def __init__(self, compile: bool = False) -> None:
        self.compile = compile
        self._lock = threading.RLock()
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Speedups, (self.compile,)

    def clear(self) -> None:
        """Forget every variant, because the network has moved or changed."""
        with self._lock:
            self._variants: dict[tuple[Any, ...], Variant] = {}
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
                self._variants, self._state = {}, state
            if state != self._state:  # a copy would not call the new hooks
                return None
            key = x.device, x.dtype, x.shape[1:]
            if key not in self._variants:
                self._variants[key] = _build(model, x, self.compile)
            return self._variants[key]


def _build(model: nn.Module, x: Tensor, compile: bool) -> Variant:
    variant = Variant(model, model, model, frozenset())
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if not convolves and not compile:
        return variant
    accelerators = [] if x.device.type == "cpu" else [x.device]
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        full_precision(x.device),
        torch.random.fork_rng(accelerators, device_type=x.device.type),  # the model may draw
    ):
        # Not the caller's images, or the choice would depend on which batch came first.
        probe = Draws(torch.arange(_PROBES, device=x.device)).uniform(*x.shape[1:]).to(x.dtype)
        if convolves and x.dtype in (torch.float32, torch.float64):
            for fold, channels_last in ((True, True), (True, False), (False, True)):
                with suppress(Exception):  # such as `view` on channels-last; the original remains
                    variant = _rearranged(model, probe, fold, channels_last)
                    break
        return variant._replace(compiled=_compiled(variant.run, probe)) if compile else variant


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
        run = partial(_channels_last, module)
    found, _ = _watch(module, run, probe)
    faithful = {name for name in expected.keys() & found if _agree(found[name], expected[name])}
    if "" not in faithful:
        raise ArithmeticError("the copy's logits differ")
    _gradient(run, probe)
    return Variant(module, run, run, frozenset(faithful - {conv for conv, _ in pairs if fold}))


def _channels_last(module: nn.Module, x: Tensor) -> Tensor:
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
    tolerance = _TF32_TOLERANCE if found.is_cuda else _TOLERANCE
    if found.shape != expected.shape or not found.is_floating_point() or not found.numel():
        return False
    tolerance = max(tolerance, 4 * torch.finfo(found.dtype).eps)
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
    """`run` under `torch.compile`, with CUDA graphs on a GPU; `run` itself if that fails."""

    def padded(x: Tensor) -> Tensor:
        # Each batch size records a CUDA graph of its own, and a size of 1 compiles again.
        size = max(2, 1 << (len(x) - 1).bit_length() if x.is_cuda else len(x))
        batch = torch.cat([x, x.new_zeros(size - len(x), *x.shape[1:])])
        torch._dynamo.maybe_mark_dynamic(batch, 0)
        return compiled(batch)[: len(x)].clone()  # a graph's next run reuses its output

    try:
        compiled = torch.compile(run, mode="reduce-overhead" if probe.is_cuda else None)
        if _agree(_gradient(padded, probe), run(probe)):
            return padded
        cause = "its logits differ"
    except Exception as error:  # compilers raise errors of many kinds
        cause = str(error).strip().partition("\n")[0]
    warnings.warn(f"The classifier runs uncompiled: {cause}", stacklevel=2)
    return run
