"""This module finds the hidden layers of a classifier whose architecture is unknown."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.errors import InputError, unknown
from advjury.networks.classifier import Classifier
from advjury.networks.fast_copy import recording
from advjury.support.torch_modes import full_precision, input_gradients

_PROBES = 3  # a batch size that no token or channel count is likely to equal
_WIDEST = 2048  # keeps a covariance matrix at 32 MB
_LARGEST_BLOCK = 4  # weighted layers in a bottleneck block with a projection shortcut


class Layout(NamedTuple):
    """A layout names the axes of a layer's output. The defaults are [N, C, ...] and [N, T, C]."""

    channels: int | None = None
    """This is the axis of the channels."""
    class_token: int | None = None
    """This is the one token that the classifier's head reads."""


USUAL = Layout()


class _Layer(NamedTuple):
    """A layer is a submodule that ran and returned one tensor [N, ...]."""

    name: str
    position: int
    """So many linear or convolutional layers had run when this one returned."""
    width: int
    calls: int
    unary: bool
    """The layer's only argument was one tensor [N, ...]."""
    shape: torch.Size
    channels: int | None

    @property
    def depth(self) -> int:
        return self.name.count(".")

    @property
    def holds_tokens(self) -> bool:
        return len(self.shape) == 3 and self.channels is None


class _Trace(NamedTuple):
    usable: dict[str, Layout]
    hidden: list[_Layer]
    """The hidden layers ran once, in this order, after the first weights and before the logits."""


_TRACES: weakref.WeakKeyDictionary[nn.Module, _Trace] = weakref.WeakKeyDictionary()
_TRACING = threading.RLock()


def pooled(output: Tensor, layout: Layout = USUAL) -> Tensor:
    """Return a layer's output as [N, width], averaged over places or tokens, class token first."""
    if output.ndim > 2:
        axis = layout.channels or (2 if output.ndim == 3 else 1)
        if (token := layout.class_token) is None:
            output = output.mean([dim for dim in range(1, output.ndim) if dim != axis])
        else:
            tokens = output.movedim(axis, 2)
            others = (tokens.sum(1) - tokens[:, token]) / (tokens.shape[1] - 1)
            output = torch.cat([tokens[:, token], others], 1)
    elif output.ndim == 1:
        output = output[:, None]
    return F.adaptive_avg_pool1d(output, _WIDEST) if output.shape[1] > _WIDEST else output


def layouts(classifier: Classifier, images: Tensor, names: Sequence[str]) -> list[Layout]:
    """Return the layout of each named layer."""
    return [_trace(classifier, images).usable.get(name, USUAL) for name in names]


def find_layers(classifier: Classifier, images: Tensor, count: int = 5) -> tuple[str, ...]:
    """Return up to `count` hidden layers in the order in which they run, ending with the last one.

    Outer modules, such as a ResNet's stages, come before inner ones, and among equals the layers
    are spread over the network's depth. A plain function has none.
    """
    by_position: dict[int, _Layer] = {}
    # Of convolution, batch norm and ReLU take the last, but not a flattening that follows them.
    latest_first = _trace(classifier, images).hidden[::-1]
    for layer in sorted(latest_first, key=lambda layer: (layer.depth, layer.width)):
        by_position.setdefault(layer.position, layer)
    chosen = sorted(by_position)[-1:]
    while len(chosen) < min(count, len(by_position)):
        gaps = {p: min(abs(p - q) for q in chosen) for p in by_position if p not in chosen}
        chosen.append(max(gaps, key=lambda p: (-by_position[p].depth, gaps[p], p)))
    return tuple(by_position[position].name for position in sorted(chosen))


def find_block(classifier: Classifier, images: Tensor) -> str:
    """Return the last residual block or, in a plain stack, the last hidden layer that has weights."""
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
            f"Layer '{name}' does not run, or does not return one tensor [N, ...]. Set `layers` to "
            f"others, such as {list(find_layers(classifier, images))}."
        )


def _is_weighted(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.ndim > 1


def _is_batch(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape[:1] == (_PROBES,)


def _trace(classifier: Classifier, images: Tensor) -> _Trace:
    """Watch one pass over blank images shaped like `images`, once for each copy of a model."""
    with _TRACING:
        if classifier.model not in _TRACES:
            trace = _traced(classifier, images)  # which may bring the copy up to date
            _TRACES[classifier.model] = trace
        return _TRACES[classifier.model]


def _traced(classifier: Classifier, images: Tensor) -> _Trace:
    layers: dict[str, _Layer] = {}
    position, latest = 0, torch.empty(0, device="cpu")  # the weights that ran last

    def record(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        nonlocal position, latest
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
        modules = classifier.model.named_modules()
        names = [name for name, m in modules if name and not isinstance(m, torch.jit.ScriptModule)]
        with recording(classifier.model, names, record, with_kwargs=True):
            classifier.plain(probe)
    widths = {classes, 1} if classes == 2 else {classes}  # one logit can stand for two classes
    final = [layer for layer in layers.values() if layer.position == position]
    ends_in_logits = any(layer.width in widths for layer in final)
    last = position - ends_in_logits
    hidden = [layer for layer in layers.values() if layer.calls == 1 and 0 < layer.position <= last]
    token_layers = [layer for layer in hidden if layer.holds_tokens]
    token = _class_token(classifier, probe, token_layers[-1].name) if token_layers else None
    usable = {name: Layout(layer.channels) for name, layer in layers.items()}
    for layer in layers.values() if token is not None else ():
        if layer.holds_tokens and layer.shape[1] == token_layers[-1].shape[1]:
            usable[layer.name] = Layout(class_token=token)
    return _Trace(usable, hidden)


def _channel_axis(shape: torch.Size, weight: Tensor, images: torch.Size) -> int | None:
    """Return the channels' axis, or None if it is the usual one. `weight` is the last that ran."""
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
    """Return the first of this layer's tokens to affect the logits, if only one or two do."""
    outputs: list[Tensor] = []
    with suppress(RuntimeError), input_gradients(probe.device):  # it may have no gradient
        x = probe.clone().requires_grad_()
        with recording(classifier.model, [name], lambda *hook_args: outputs.append(hook_args[-1])):
            logits = classifier.plain(x)
        read_tokens = torch.autograd.grad(logits[:, 0].sum(), outputs[0])[0].any(2).any(0).nonzero()
        if 0 < len(read_tokens) <= 2 < outputs[0].shape[1]:
            return int(read_tokens[0])
    return None
