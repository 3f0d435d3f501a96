"""A `Classifier` holds a user's model as a copy, or borrows it."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantizeBase, ObserverBase

from advjury.networks.model_checks import copied


class StaleSnapshotWarning(UserWarning):
    """A model has changed since a `Classifier` copied it."""


def private_copy(model: Callable[[Tensor], Tensor]) -> nn.Module:
    """Return a frozen copy or, where there can be none, `model` borrowed."""
    if not isinstance(model, nn.Module) or (duplicate := copied(model)) is None:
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
def evaluating(model: Borrowed) -> Iterator[None]:
    """Run a block in evaluation mode, and then give each submodule its mode and buffers back."""
    owner = getattr(model.inner, "__self__", None)  # of a method, such as `forward`
    modules = list((owner if isinstance(owner, nn.Module) else model).modules())
    training = [module for module in modules if module.training]
    # Quantisation's observers write to their buffers in any mode.
    writers = (module for module in modules if isinstance(module, ObserverBase | FakeQuantizeBase))
    buffers = [(module._buffers, dict(module._buffers.items())) for module in writers]
    for module in training:
        module.training = False
    for current, originals in buffers:
        for name, tensor in originals.items():
            current[name] = None if tensor is None else tensor.clone()
    try:
        yield
    finally:
        for module in training:
            module.training = True
        for current, originals in buffers:
            for name, tensor in originals.items():
                current[name] = tensor


class Original:
    """This watches the model that was copied, without keeping it alive. Its copies watch nothing."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = None if model is None else weakref.ref(model)
        self._versions = [] if model is None else _versions(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return Original, ()

    def warn_if_changed(self, snapshot: nn.Module) -> None:
        """Warn, once only, if the model's weights differ from those of its `snapshot`."""
        model = None if self._model is None else self._model()
        if model is None:
            return
        pairs: list[Any] = list(zip(_tensors(model), _tensors(snapshot), strict=False))
        # Fused optimisers and writes through `.data` count no version, so the last weights are read.
        if _versions(model) == self._versions:
            pairs = list(zip(model.parameters(), snapshot.parameters(), strict=False))[-2:]
        self._versions = _versions(model)
        if not all(torch.equal(new.detach().to(old), old) for new, old in pairs):
            self._model = None
            message = (
                "The model has changed since `Classifier` copied it, and the attack is on the old "
                "weights. To follow a model as it trains, use `Classifier(model, live=True)`."
            )
            warnings.warn(message, StaleSnapshotWarning, stacklevel=4)


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return (t for t in tensors if t.is_floating_point() and t.layout == torch.strided)


def _versions(model: nn.Module) -> list[tuple[int, int]]:
    return [(id(t), 0 if t.is_inference() else t._version) for t in _tensors(model)]
