"""A `Classifier` holds a user's model as a copy, or borrows it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from advjury.networks.model_changes import modules_behind
from advjury.networks.model_checks import copied

# By a borrowed model's id: how many blocks are using it, and what gives it back after the last.
_users: Counter[int] = Counter()
_returns: dict[int, ExitStack] = {}
_lending = threading.RLock()


def private_copy(model: Callable[[Tensor], Tensor], without: nn.Module | None = None) -> nn.Module:
    """Return a frozen copy `without` that submodule or, where there can be none, `model` borrowed."""
    if not isinstance(model, nn.Module) or (duplicate := copied(model, without)) is None:
        return Borrowed(model)
    for parameter in duplicate.parameters():
        parameter.requires_grad_(False).grad = None
    for module in duplicate.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them in one block, which a copy splits
    return duplicate


class Borrowed(nn.Module):
    """This wraps a function or an uncopied module, which is in evaluation mode only while it runs."""

    def __init__(self, inner: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.inner = inner

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, x: Tensor) -> Tensor:
        with evaluating(self):
            return self.inner(x)


@contextmanager
def evaluating(borrowed: Borrowed) -> Iterator[None]:
    """Run a block in evaluation mode, and then give each submodule its mode and buffers back."""
    given = getattr(borrowed.inner, "__self__", borrowed.inner)  # of a method, such as `forward`
    with ExitStack() as stack:
        with _lending:
            for model in modules_behind(borrowed.inner):
                # A function may name a `Classifier`, which looks after its own model.
                if model is given or id(model) in _users or _is_in_training(model):
                    stack.enter_context(_lent(model))
        yield


def _is_in_training(model: nn.Module) -> bool:
    return any(m.training or isinstance(m, DistributedDataParallel) for m in model.modules())


@contextmanager
def _lent(model: nn.Module) -> Iterator[None]:
    with _lending:
        if not _users[id(model)]:
            with ExitStack() as stack:
                for change in (_in_evaluation_mode, _with_spare_buffers, _without_collectives):
                    stack.enter_context(change(list(model.modules())))
                _returns[id(model)] = stack.pop_all()
        _users[id(model)] += 1
    try:
        yield
    finally:
        with _lending:
            _users[id(model)] -= 1
            if not _users[id(model)]:
                del _users[id(model)]
                _returns.pop(id(model)).close()


@contextmanager
def _in_evaluation_mode(modules: list[nn.Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    try:
        _set_modes(modules, [False] * len(modules))
        yield
    finally:
        _set_modes(modules, modes)


def _set_modes(modules: list[nn.Module], modes: list[bool]) -> None:
    """Set the modes, parents first, through `train`, in which models clear caches or merge weights."""
    for module, mode in zip(modules, modes, strict=True):
        if module.training != mode:
            with suppress(NotImplementedError), torch.inference_mode(False):  # of an exported graph
                module.train(mode)
            module.training = mode


@contextmanager
def _with_spare_buffers(modules: list[nn.Module]) -> Iterator[None]:
    """Let a block write to copies of the buffers, as quantisation's observers do in any mode."""
    with torch.inference_mode(False), torch.no_grad():
        swaps = [
            (module._buffers, name, buffer, buffer.clone())
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
    for buffers, name, _, spare in swaps:
        buffers[name] = spare
    try:
        yield
    finally:
        for buffers, name, buffer, spare in swaps:
            # One that was replaced by another shape is a cache, whose size the model remembers.
            if (now := buffers[name]) is spare or getattr(now, "shape", None) == buffer.shape:
                buffers[name] = buffer


@contextmanager
def _without_collectives(modules: list[nn.Module]) -> Iterator[None]:
    """Let a block pass through DDP's wrappers, whose own passes would wait for the other ranks."""
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    for wrapper in wrappers:
        vars(wrapper)["forward"] = wrapper.module
    try:
        yield
    finally:
        for wrapper in wrappers:
            vars(wrapper).pop("forward", None)  # two lent models may share it
