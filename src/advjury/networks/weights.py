"""Loading weights as people save them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from advjury.errors import InputError

_CONTAINERS = ("state_dict", "model")
_PREFIXES = ("module.", "_orig_mod.", "network.", "model.")


def load_weights(network: nn.Module, checkpoint: Any, source: Path) -> None:
    """Load a bare or nested state dict, with or without wrappers' prefixes, strictly."""
    state = checkpoint
    for key in _CONTAINERS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not any(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"'{source}' holds no weights. Save `model.state_dict()` in it.")

    expected = network.state_dict()
    while not expected.keys() & state.keys():
        prefix = next((p for p in _PREFIXES if all(k.startswith(p) for k in state)), None)
        if prefix is None:
            break
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    # Batch norm's counter is younger than many published checkpoints, and unused in evaluation.
    state = {k: v for k, v in expected.items() if k.endswith("num_batches_tracked")} | dict(state)

    check_weights(expected, state, source)
    network.load_state_dict(state)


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
