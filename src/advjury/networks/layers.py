"""Finding the hidden layers of a classifier whose architecture is unknown."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.errors import InputError, unknown
from advjury.networks.classifier import Classifier
from advjury.networks.speedups import recording
from advjury.support.runtime import full_precision, input_gradients

_PROBES = 3  # a batch size that no token or channel count is likely to equal
_WIDEST = 2048  # keeps a covariance matrix at 32 MB
_LARGEST_BLOCK = 4  # weighted layers in a bottleneck block with a projection shortcut


class Layout(NamedTuple):
    """Where a layer's output keeps what. The defaults are maps [N, C, ...] and tokens [N, T, C]."""

    channels: int | None = None
    """Their axis."""
    class_token: int | None = None
    """The one token that the classifier's head reads."""


USUAL = Layout()


class _Layer(NamedTuple):
    """A submodule that ran and returned one tensor [N, ...]."""

    name: str
    position: int
    """How many linear or convolutional layers had run when it returned."""
    width: int
    calls: int
    unary: bool
    """Its only argument was one tensor [N, ...]."""
    shape: torch.Size
    channels: int | None

    @property
    def depth(self) -> int:
        return self.name.count(".")


class _Trace(NamedTuple):
    usable: dict[str, Layout]
    hidden: list[_Layer]
    """Those that ran once, after the first weighted layer and before the logits, in order."""


_TRACES: weakref.WeakKeyDictionary[Classifier, _Trace] = weakref.WeakKeyDictionary()
_TRACING = threading.RLock()


def pooled(output: Tensor, layout: Layout = USUAL) -> Tensor:
    """A layer's output as [N, width], averaged over places or tokens. A class token comes first."""
    if output.ndim > 2:
        axis = layout.channels or (2 if output.ndim == 3 else 1)
        if (token := layout.class_token) is None:
            output = output.mean([own for own in range(1, output.ndim) if own != axis])
        else:
            tokens = output.movedim(axis, 2)
            others = (tokens.sum(1) - tokens[:, token]) / (tokens.shape[1] - 1)
            output = torch.cat([tokens[:, token], others], 1)
    elif output.ndim == 1:
        output = output[:, None]
    return F.adaptive_avg_pool1d(output, _WIDEST) if output.shape[1] > _WIDEST else output


def layouts(classifier: Classifier, images: Tensor, names: Sequence[str]) -> list[Layout]:
    """Those of the named layers."""
    return [_trace(classifier, images).usable.get(name, USUAL) for name in names]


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
    with _TRACING:
        if classifier not in _TRACES:
            _TRACES[classifier] = _traced(classifier, images)
        return _TRACES[classifier]


def _traced(classifier: Classifier, images: Tensor) -> _Trace:
    model, thread = classifier.model, threading.get_ident()
    layers: dict[str, _Layer] = {}
    position, latest = 0, torch.empty(0, device="cpu")  # the weights that ran last

    def record(name: str, module: nn.Module, args: Any, *rest: Any) -> None:
        nonlocal position, latest
        if threading.get_ident() != thread:  # which may meet this hook half added or half removed
            return
        kwargs, output = rest
        if _is_weighted(module):
            position, latest = position + 1, cast(Tensor, module.weight)
        if _is_batch(output):
            calls = layers[name].calls + 1 if name in layers else 1
            unary = len(args) == 1 and not kwargs and _is_batch(args[0])
            axis = _channel_axis(output.shape, latest, images.shape)
            width = pooled(output, Layout(axis)).shape[1]
            layers[name] = _Layer(name, position, width, calls, unary, output.shape, axis)

    probe = images.new_full((_PROBES, *images.shape[1:]), 0.5)
    with torch.no_grad(), full_precision(probe.device):
        classes = classifier(probe).shape[1]
        hooks = [
            module.register_forward_hook(partial(record, name), with_kwargs=True)
            for name, module in model.named_modules()
            if name and not isinstance(module, torch.jit.ScriptModule)
        ]
        try:
            classifier.plain(probe)
        finally:
            for hook in hooks:
                hook.remove()
    heads = {classes, 1} if classes == 2 else {classes}  # one logit can stand for two classes
    ends_in_logits = any(x.position == position and x.width in heads for x in layers.values())
    last = position - ends_in_logits
    hidden = [x for x in layers.values() if x.calls == 1 and 0 < x.position <= last]
    tokens = [x for x in hidden if len(x.shape) == 3 and x.channels is None]
    token = _class_token(classifier, probe, tokens[-1].name) if tokens else None
    usable = {name: Layout(x.channels) for name, x in layers.items()}
    for layer in layers.values() if token is not None else ():
        if (
            len(layer.shape) == 3
            and layer.channels is None
            and layer.shape[1] == tokens[-1].shape[1]
        ):
            usable[layer.name] = Layout(class_token=token)
    return _Trace(usable, hidden)


def _channel_axis(shape: torch.Size, weight: Tensor, images: torch.Size) -> int | None:
    """None if it is the usual one. `weight` is that of the last linear or convolutional layer."""
    linear, width = weight.ndim == 2, len(weight)
    if len(shape) == 3:
        made_first = shape[1] == width and (weight.ndim == 3 or shape[2] != width)
        return 1 if made_first and not linear else None
    if len(shape) != 4:
        return None

    def misfit(height: int, across: int) -> float:  # as a map of the image, in pixels
        return abs(height * images[3] - across * images[2]) // max(images[2:])

    first, last = misfit(shape[2], shape[3]), misfit(shape[1], shape[2])
    if (first == 0) != (last == 0):
        # A map that is pooled along one side has other proportions than the image.
        return 3 if last == 0 and (linear or shape[3] == width != shape[1]) else None
    return 3 if shape[3] == width and (linear or shape[1] != width) else None


def _class_token(classifier: Classifier, probe: Tensor, name: str) -> int | None:
    """The first of the one or two tokens in this layer that have any effect on the logits."""
    outputs: list[Tensor] = []
    with suppress(RuntimeError), input_gradients(probe.device):  # it may have no gradient
        x = probe.clone().requires_grad_()
        with recording(classifier.model, [name], lambda *seen: outputs.append(seen[-1])):
            logits = classifier.plain(x)
        read = torch.autograd.grad(logits[:, 0].sum(), outputs[0])[0].any(2).any(0).nonzero()
        if 0 < len(read) <= 2 < outputs[0].shape[1]:
            return int(read[0])
    return None
