"""Finding the hidden layers of a classifier whose architecture is unknown."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.errors import InputError, unknown
from advjury.networks.classifier import Classifier
from advjury.support.runtime import full_precision

_PROBES = 3  # a batch size that no token or channel count is likely to equal
_WIDEST = 2048  # keeps a covariance matrix at 32 MB
_LARGEST_BLOCK = 4  # weighted layers in a bottleneck block with a projection shortcut


class _Layer(NamedTuple):
    """A submodule that ran and returned one tensor [N, ...]."""

    name: str
    position: int
    """How many linear or convolutional layers had run when it returned."""
    width: int
    calls: int
    unary: bool
    """Its only argument was one tensor [N, ...]."""

    @property
    def depth(self) -> int:
        return self.name.count(".")


class _Trace(NamedTuple):
    usable: set[str]
    hidden: list[_Layer]
    """Those that ran once, after the first weighted layer and before the logits, in order."""


_TRACES: weakref.WeakKeyDictionary[Classifier, _Trace] = weakref.WeakKeyDictionary()


def pooled(output: Tensor) -> Tensor:
    """A layer's output as [N, width]: maps [N, C, ...] and tokens [N, T, C] are averaged."""
    if output.ndim > 3:
        output = output.mean(tuple(range(2, output.ndim)))
    elif output.ndim == 3:
        output = output.mean(1)
    elif output.ndim == 1:
        output = output[:, None]
    return F.adaptive_avg_pool1d(output, _WIDEST) if output.shape[1] > _WIDEST else output


def find_layers(classifier: Classifier, images: Tensor, count: int = 5) -> tuple[str, ...]:
    """Up to `count` hidden layers in the order in which they run, ending with the last one.

    Outer modules, such as a ResNet's stages, come before inner ones, and among equals the layers
    are spread over the network's depth. A plain function has none.
    """
    places: dict[int, _Layer] = {}
    # Of convolution, batch norm and ReLU take the last, but not a flattening that follows them.
    latest_first = _trace(classifier, images).hidden[::-1]
    for layer in sorted(latest_first, key=lambda x: (x.depth, x.width)):
        places.setdefault(layer.position, layer)
    chosen = sorted(places)[-1:]
    while len(chosen) < min(count, len(places)):
        gaps = {p: min(abs(p - q) for q in chosen) for p in places if p not in chosen}
        chosen.append(max(gaps, key=lambda p: (-places[p].depth, gaps[p], p)))
    return tuple(places[position].name for position in sorted(chosen))


def find_block(classifier: Classifier, images: Tensor) -> str:
    """The last residual block or, in a plain stack, the last hidden layer that has weights."""
    hidden = _trace(classifier, images).hidden
    blocks, layers = [], []
    for layer in hidden:
        if layer.unary and layer.position == hidden[-1].position:
            module = classifier.model.get_submodule(layer.name)
            weighted = sum(map(_is_weighted, module.modules()))
            if _is_weighted(module):
                layers.append(layer.name)
            elif 0 < weighted <= _LARGEST_BLOCK and not isinstance(module, nn.Sequential):
                blocks.append(layer.name)
    if not blocks and not layers:
        raise InputError(
            "Found no hidden block in the classifier. Name a submodule that maps one tensor to "
            "one tensor with `block=...`."
        )
    return (blocks or layers)[0]


def check_layers(classifier: Classifier, images: Tensor, names: Sequence[str]) -> None:
    """Refuse names that are not submodules which return one tensor [N, ...]."""
    for name in names:
        if name in _trace(classifier, images).usable:
            continue
        modules = [known for known, _ in classifier.model.named_modules() if known]
        if name not in modules:
            raise unknown("layer", name, modules)
        raise InputError(
            f"Layer '{name}' does not run, or does not return one tensor [N, ...]. Name others, "
            f"such as {list(find_layers(classifier, images))}."
        )


def _is_weighted(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.ndim > 1


def _is_batch(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape[:1] == (_PROBES,)


def _trace(classifier: Classifier, images: Tensor) -> _Trace:
    """Watch one pass over blank images shaped like `images`, once for each classifier."""
    if classifier in _TRACES:
        return _TRACES[classifier]
    model, thread = classifier.model, threading.get_ident()
    layers: dict[str, _Layer] = {}
    position = 0

    def record(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        nonlocal position
        if threading.get_ident() != thread:
            return
        position += _is_weighted(module)
        if _is_batch(output):
            calls = layers[name].calls + 1 if name in layers else 1
            unary = len(args) == 1 and not kwargs and _is_batch(args[0])
            layers[name] = _Layer(name, position, pooled(output).shape[1], calls, unary)

    probe = images.new_full((_PROBES, *images.shape[1:]), 0.5)
    tensors = itertools.chain(model.parameters(), model.buffers(), [probe])
    dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
    with torch.no_grad(), full_precision(probe.device):
        classes = classifier(probe).shape[1]
        hooks = [
            module.register_forward_hook(partial(record, name), with_kwargs=True)
            for name, module in model.named_modules()
            if name and not isinstance(module, torch.jit.ScriptModule)
        ]
        try:
            model(classifier.normalize(probe).to(dtype))
        finally:
            for hook in hooks:
                hook.remove()
    heads = {classes, 1} if classes == 2 else {classes}  # one logit can stand for two classes
    ends_in_logits = any(x.position == position and x.width in heads for x in layers.values())
    last = position - ends_in_logits
    hidden = [x for x in layers.values() if x.calls == 1 and 0 < x.position <= last]
    trace = _TRACES[classifier] = _Trace(set(layers), hidden)
    return trace
