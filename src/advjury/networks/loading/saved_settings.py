"""This module rebuilds a user's model with the settings that its checkpoint was saved with."""

import argparse
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from advjury.errors import InputError, first_line
from advjury.support.settings import plain

_OF_TRAINING = re.compile(
    r"(.*_)?(lr|learning_rate|weight_decay|momentum|batch_size|epochs|workers|optimi[sz]er"
    r"|(max|total|warmup|train|training|decay)_steps|scheduler|dropout|smoothing|pretrained|seed|dir"
    r")(_.*)?"
)


def saved_arguments(factory: Any, checkpoint: Any) -> dict[str, Any]:
    """Return the arguments for a class or function that a Lightning checkpoint holds.

    A LightningModule gets those that `load_from_checkpoint` would give it. Nothing is imported.
    """
    if isinstance(factory, nn.Module) or not (callable(factory) and (saved := _saved(checkpoint))):
        return {}
    parameters = inspect.signature(factory).parameters
    named = {
        name
        for name, arg in parameters.items()
        if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)
    }
    if (whole := checkpoint.get("hparams_name")) in named and "advjury" not in checkpoint:
        return {whole: _Settings(saved)}
    if "advjury" in checkpoint or hasattr(factory, "load_from_checkpoint"):
        takes_all = any(arg.kind is arg.VAR_KEYWORD for arg in parameters.values())
        return {name: value for name, value in saved.items() if takes_all or name in named}
    return {k: v for k, v in saved.items() if k in named and not _OF_TRAINING.fullmatch(k)}


def storable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that are plain values, without the paths of this machine."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple | dict):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        is_text = isinstance(value, str) and not PurePath(value).is_absolute()
        return is_text or isinstance(value, int | float | None)

    return {name: plain(value) for name, value in arguments.items() if is_plain(value)}


def run_loading_hooks(network: Any, checkpoint: Any, path: Path) -> None:
    """Let a LightningModule restore what it keeps in its checkpoint beside its weights."""
    is_lightnings = isinstance(checkpoint, Mapping) and "pytorch-lightning_version" in checkpoint
    if not is_lightnings or "advjury" in checkpoint or not hasattr(network, "load_from_checkpoint"):
        return
    try:
        network.configure_model()
        network.on_load_checkpoint(checkpoint)
    except Exception as error:  # a user's hooks can raise anything
        raise InputError(
            f"The model's hooks fail on '{path}' ({first_line(error)}). Load the checkpoint "
            "yourself, and pass the loaded model as `model` without a `checkpoint`."
        ) from error


def check_settings(
    network: nn.Module, checkpoint: Any, chosen: Collection[str], run: Callable[[nn.Module], Any]
) -> None:
    """Refuse a ready-made module whose outputs differ from those under the saved settings.

    Args:
        chosen: The settings that the user gave on purpose.
        run: Returns a network's outputs on a few images.
    """
    current = getattr(network, "hparams", {})
    if (
        not (_saved(checkpoint) and isinstance(current, Mapping))
        or checkpoint.get("hparams_name") in chosen
    ):
        return
    differing = [
        f"{name}={value!r:.40}"
        for name, value in _saved(checkpoint).items()
        if name in current and name not in chosen and not _OF_TRAINING.fullmatch(name)
        if plain(current[name]) != plain(value)
    ]
    if not differing:
        return
    try:
        rebuilt = type(network)(**saved_arguments(type(network), checkpoint))
        rebuilt.load_state_dict(network.state_dict())
        torch.testing.assert_close(tree_leaves(run(rebuilt)), tree_leaves(run(network)))
    except Exception:  # the outputs differ, or nothing shows that they do not
        raise InputError(
            "The checkpoint was saved with other hyperparameters than the model has: "
            f"{', '.join(differing[:5])}. Make the model with the saved values, or name its class "
            "as `model`."
        ) from None


class _Settings(dict[str, Any]):
    """Saved settings that were one argument. The checkpoint does not say if it was a Namespace."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _saved(checkpoint: Any) -> dict[str, Any]:
    if not isinstance(checkpoint, Mapping):
        return {}
    if "advjury" in checkpoint:  # its hyperparameters are those of the training
        saved = checkpoint["advjury"].get("init_args")
    else:
        saved = checkpoint.get("hyper_parameters")
    saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
    entries = saved.items() if isinstance(saved, Mapping) else ()
    # Lightning's command line adds import paths under private names.
    return {k: v for k, v in entries if isinstance(k, str) and not k.startswith("_")}
