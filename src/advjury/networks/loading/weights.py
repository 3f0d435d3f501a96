"""This module loads weights in the forms in which people save them."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from advjury.errors import InputError, require

_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module")
_USUAL_PREFIXES = ("", "network.", "model.", "net.")
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def load_weights(network: nn.Module, checkpoint: Any, source: Path, key: str | None = None) -> None:
    """Load a bare or nested state dict, with or without wrappers' prefixes, strictly."""
    expected = network.state_dict()
    state = find_weights(expected, checkpoint, source, key)
    check_weights(expected, state, source)
    network.load_state_dict(state)


def find_weights(
    expected: Mapping[str, Any], checkpoint: Any, source: Path, key: str | None = None
) -> dict[str, Any]:
    """Return a checkpoint's weights, under the names in `expected` where they have one.

    `module.` and `_orig_mod.` are ignored anywhere in a name, and so is one prefix that all the
    network's weights share. Only a Lightning checkpoint may hold other weights beside those.

    Args:
        key: The entry, or the prefix of the names, that picks one of several networks.
    """
    state = _unnested(checkpoint if key is None else _chosen(checkpoint, key, source), source)
    if "n_averaged" not in expected:  # the counter of torch's AveragedModel
        state.pop("n_averaged", None)
    if expected.keys() != state.keys():
        # Beside its network, a LightningModule saves its losses and metrics.
        lightning = isinstance(checkpoint, Mapping) and "pytorch-lightning_version" in checkpoint
        state = _renamed(expected, state, source, lightning)
    # Batch norm's counter is younger than many published checkpoints, and unused in evaluation.
    return {k: v for k, v in expected.items() if k.endswith("num_batches_tracked")} | state


def _holds_weights(value: Any) -> bool:
    values = value.values() if isinstance(value, Mapping) else ()
    return isinstance(value, nn.Module) or any(isinstance(v, Tensor) for v in values)


def _unnested(state: Any, source: Path) -> dict[str, Any]:
    if isinstance(state, nn.Module):
        return dict(state.state_dict())
    entries = state if isinstance(state, Mapping) else {}
    for name in _CONTAINERS:
        if isinstance(entries.get(name), Mapping | nn.Module):
            return _unnested(entries[name], source)
    nested = [name for name, value in entries.items() if _holds_weights(value)]
    require(
        len(nested) < 2,
        f"'{source}' holds several sets of weights ({', '.join(map(str, nested))}). "
        "Name one with `checkpoint_key`.",
    )
    if nested:
        return _unnested(entries[nested[0]], source)
    require(_holds_weights(state), f"'{source}' holds no weights. Save `model.state_dict()` in it.")
    return {str(name): value for name, value in entries.items()}


def _chosen(checkpoint: Any, key: str, source: Path) -> Any:
    if isinstance(checkpoint, Mapping) and key in checkpoint:
        return checkpoint[key]
    state, prefix = _unnested(checkpoint, source), f"{key.rstrip('.')}."
    chosen = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
    known = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in state))[:8])
    require(chosen, f"'{source}' has no '{key}'. Set `checkpoint_key` to one of {known}.")
    return chosen


def _renamed(
    expected: Mapping[str, Any], state: dict[str, Any], source: Path, drop_others: bool
) -> dict[str, Any]:
    names = {_WRAPPERS.sub("", name): name for name in expected}
    bare = {_WRAPPERS.sub("", name): value for name, value in state.items()}
    if len(names) < len(expected) or len(bare) < len(state):  # `module` is a layer's own name
        names, bare = {name: name for name in expected}, state
    matches = Counter(
        name[:start]
        for name in bare
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in names
    )
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    usual = [prefix for prefix in _USUAL_PREFIXES if prefix in best]
    if not usual and len(best) > 1 and matches[best[0]] > len(names) / 2:
        raise InputError(
            f"'{source}' holds several networks ({', '.join(p.rstrip('.') for p in best[:4])}). "
            "Name one with `checkpoint_key`."
        )
    prefix = (usual or best or [""])[0]
    inside = {k.removeprefix(prefix): v for k, v in bare.items() if k.startswith(prefix)}
    others = {} if drop_others else {k: v for k, v in bare.items() if not k.startswith(prefix)}
    return others | {names.get(name, name): value for name, value in inside.items()}


def check_weights(expected: Mapping[str, Tensor], state: Mapping[str, Any], source: object) -> None:
    """Refuse a state dict that does not fit, listing the keys. An empty tensor takes any shape."""
    faults = {
        "missing": [key for key in expected if key not in state],
        "unexpected": [key for key in state if key not in expected],
        "of another shape": [
            key
            for key, value in expected.items()
            if key in state and value.numel() and getattr(state[key], "shape", None) != value.shape
        ],
    }
    listed = "; ".join(
        f"{len(keys)} {fault} ({', '.join(keys[:4])}{', ...' if keys[4:] else ''})"
        for fault, keys in faults.items()
        if keys
    )
    if listed:
        raise InputError(
            f"The weights in '{source}' do not fit the network: {listed}. "
            "Check the architecture, and that the data has its channels and classes."
        )
