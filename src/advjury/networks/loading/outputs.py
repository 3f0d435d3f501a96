"""This module turns whatever a model returns into logits [N, classes]."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from advjury.errors import InputError, require
from advjury.networks.model_checks import log_probabilities

Outputs = Literal["logits", "probabilities"]
Key = int | str | None

_USUAL_KEYS = ("logits", "logit", "out", "output", "scores", "probabilities", "probs", "pred")


@dataclass(frozen=True)
class Adapter:
    """An adapter is a forward hook that makes logits. Its fields are `ModelSpec`'s of that name."""

    outputs: Outputs = "logits"
    output_key: Key = None
    single_output: bool = False

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Tensor:
        scores = heads(output)[0] if self.output_key is None else _pick(output, self.output_key)
        if self.single_output:
            scores = scores.reshape(-1, 1)
            both = (-scores / 2, scores / 2) if self.outputs == "logits" else (1 - scores, scores)
            scores = torch.cat(both, 1)
        return log_probabilities(scores) if self.outputs == "probabilities" else scores

    def around(self, network: nn.Module) -> nn.Module:
        """Return `network` with this adapter, under the same layer and weight names, as a new module."""
        if self == Adapter():
            return network
        if isinstance(network, torch.jit.ScriptModule | torch.fx.GraphModule):
            # The first takes no hook, and a copy drops the other's.
            twin: nn.Module = Holder(network)
        else:
            twin = object.__new__(type(network))
            vars(twin).update(vars(network), _forward_hooks=OrderedDict(network._forward_hooks))
        twin.register_forward_hook(self)
        return twin


class Holder(nn.Module):
    """A holder carries a hook for a network that cannot."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Any:
        return self.inner(x)


def find_adapter(
    run: Callable[[Tensor], Any], x: Tensor, outputs: Outputs | None, key: Key
) -> Adapter:
    """Return the adapter for `run`'s output on `x` [N, C, H, W]. A setting of None is detected."""
    output = run(x)
    key = _find_key(output, len(x)) if key is None else key
    scores = _pick(output, key)
    require(
        _is_scores(scores, len(x)),
        f"The model must return floats [N, classes], but gives {_outline(scores)} for {len(x)} "
        "images. Wrap the model in a module that returns its logits.",
    )
    largest = scores.reshape(len(x), -1).amax(1)  # −∞ may rule other classes out
    require(largest.isfinite().all(), "The model returns NaN or infinity. Check weights and `std`.")
    single = scores.numel() == len(x)
    bounded = _is_bounded(scores)
    if outputs is None and bounded and single:
        # A logit may lie in [0, 1] by chance, but only a sigmoid stays there on huge inputs.
        huge = _pick(run(1000 * (x - x.mean())), key)
        outputs = "probabilities" if _is_bounded(huge.nan_to_num(0.5)) else "logits"
    elif outputs is None:
        sums_to_one = bounded and (scores.float().sum(1) - 1).abs().max() < 0.01
        outputs = "probabilities" if sums_to_one else "logits"
    require(
        bounded or outputs == "logits",
        f"The model's outputs range from {scores.min():.4g} to {scores.max():.4g}, so they are not "
        "probabilities. Set `outputs: logits`.",
    )
    return Adapter(outputs, key, single)


def heads(output: Any, classes: int | None = None) -> list[Any]:
    """Return the main output of a network in training mode, and then any auxiliary ones like it.

    The main one has a usual name, or else is the first that is [N, `classes`].
    """
    parts = {} if isinstance(output, Tensor) else _parts(output)
    named_first = sorted(parts, key=lambda key: key not in _USUAL_KEYS)
    found = [parts[key] for key in named_first if isinstance(parts[key], Tensor)]
    found = [part for part in found if _is_scores(part, len(part) if part.ndim else 0)]
    found = [part for part in found if part.shape[1:] == (classes,)] or found
    return [part for part in found if part.shape == found[0].shape] or [output]


def _parts(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return {key: getattr(output, key) for key in _USUAL_KEYS if hasattr(output, key)}


def _find_key(output: Any, count: int) -> Key:
    if isinstance(output, Tensor):
        return None
    parts = _parts(output)
    fitting = [key for key, value in parts.items() if _is_scores(value, count)]
    for key in _USUAL_KEYS:
        if key in fitting:
            return key
    # Of (logits, features) and (features, logits) neither is the rule, so nothing is guessed.
    if len(fitting) != 1:
        outline = ", ".join(f"{key}: {_outline(value)}" for key, value in parts.items())
        raise InputError(
            f"The model returns a {type(output).__name__} ({outline or 'no logits'}). "
            "Set `output_key` to the position or name of its logits."
        )
    return fitting[0]


def _pick(output: Any, key: Key) -> Any:
    if key is None:
        return output
    try:
        if isinstance(output, Tensor):
            raise KeyError(key)
        by_name = isinstance(key, str) and not isinstance(output, Mapping)
        return getattr(output, str(key)) if by_name else output[key]
    except (AttributeError, LookupError, TypeError):
        known = ", ".join(map(str, _parts(output)))
        remedy = f"Set `output_key` to one of {known}" if known else "Leave `output_key` out"
        raise InputError(f"The model's output has no part {key!r}. {remedy}.") from None


def _is_scores(value: Any, count: int) -> bool:
    floats = isinstance(value, Tensor) and value.is_floating_point()
    return floats and value.ndim in (1, 2) and len(value) == count


def _is_bounded(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _outline(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__
