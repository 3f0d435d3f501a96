"""The classifier under attack: from a file, a registry, an import path or an object."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advjury.data.downloads import download_checkpoint, is_address
from advjury.data.sources import Sources, find_file
from advjury.errors import InputError, first_line, require
from advjury.networks import Classifier
from advjury.networks.loading.hubs import is_published, look_up
from advjury.networks.loading.models import ModelSpec, unwrapped, user_network
from advjury.networks.loading.outputs import Outputs, find_adapter
from advjury.networks.loading.saved_settings import (
    check_settings,
    run_loading_hooks,
    saved_arguments,
    storable,
)
from advjury.networks.loading.weights import find_weights, load_weights
from advjury.networks.model_checks import copied
from advjury.networks.precision import Precision
from advjury.support.code_hash import identify_network
from advjury.support.imports import import_object, instance_from
from advjury.support.private_paths import without_credentials
from advjury.support.settings import build, plain
from advjury.support.storage import file_hash, fingerprint, read_checkpoint

OWN_MODEL = "own"
"""The architecture that a checkpoint states for a user's own network."""
_PROBES = 3
_WEIGHTS_FILE = re.compile(r".+\.(ckpt|pt|pth|th|safetensors|bin|tar|pkl)", re.IGNORECASE)
_FOREIGN_FILE = re.compile(r".+\.(onnx|h5|keras|tflite|pb)", re.IGNORECASE)
_MARKER = 1009  # a number of classes that no other layer has as its width


@dataclass(frozen=True)
class ModelConfig:
    """These keys name a classifier that is trained already, under `classifier` or `witness`.

    docs/reference/models-and-data.md has examples.

    Args:
        checkpoint: A file of weights, which is looked for in the data folder and then in the
            working folder. One that `ClassifierModule` wrote already holds `architecture`, `mean`,
            `std`, the image size and plain `init_args`. An address, `https://.../NAME#sha256=HEX`,
            is downloaded into the data folder once, and checked.
        architecture: Such as `resnet20`, `torchvision:resnet50`, `timm/resnet18.a1_in1k` or
            `microsoft/resnet-50`. The last three take their published weights if there is no checkpoint.
        mean, std: The normalisation that the network was trained with: one value, or one for each
            channel. A published model has its published values by default, which `mean: [0]` turns
            off.
        compile: Run attacks through `torch.compile`.
        model: Instead of `architecture`: an import path, a `.pt2` file or an `nn.Module`. If the
            graph of a `.pt2` file depends on a fixed batch size, it runs in padded chunks, and
            detectors cannot read its hidden layers.
        init_args: The arguments of the class or function that `model` names.
        checkpoint_key: Which network to take from a checkpoint that holds several: an entry of the
            file, or a prefix of the weights' names, such as `ema`.
        allow_pickle: Let the checkpoint or `.pt2` file run code, as a whole pickled model does.
        outputs: `logits` or `probabilities`. By default this is found out.
        output_key: The index, key or attribute of the logits, if the model returns a tuple, a
            mapping or an object.
        min_accuracy: Stop the run if the clean accuracy, from 0 to 1, is below this. By default the
            limit is 15% of the way from chance to perfect, which is 0.235 for ten equal classes. 0
            also turns off the check that the labels are in the classifier's order.
        precision: The precision of attacks' searches, as in `Classifier`.
    """

    checkpoint: str | None = None
    architecture: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    compile: bool = False
    model: Any = None
    init_args: dict[str, Any] | None = None
    checkpoint_key: str | None = None
    allow_pickle: bool = False
    outputs: Outputs | None = None
    output_key: int | str | None = None
    min_accuracy: float | None = None
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        valid = self.min_accuracy is None or 0 <= self.min_accuracy <= 1
        require(valid, f"min_accuracy must be from 0 to 1, not {self.min_accuracy}.")
        require(
            isinstance(self.model, nn.Module | type | str | os.PathLike | None),
            "model must be an nn.Module, its class, an import path or a .pt2 file, "
            f"not {type(self.model).__name__}.",
        )
        require(
            not self.init_args or isinstance(self.model, str | type),
            "init_args needs `model` to be a class or an import path. Set `model` so, or leave "
            "`init_args` out.",
        )
        for key in ("architecture", "model"):
            name = os.fspath(v) if isinstance(v := getattr(self, key), str | os.PathLike) else ""
            require(
                not _WEIGHTS_FILE.fullmatch(name),
                f"'{name}' is a file of weights. Give it as `checkpoint`, and its network as "
                "`model: FILE.py:CLASS` or as `architecture`.",
            )
            require(
                not _FOREIGN_FILE.fullmatch(name),
                f"'{name}' is not a PyTorch model, which attacks need. Set `model` to the original "
                "PyTorch class, or to a torch.export file.",
            )

    @property
    def given(self) -> bool:
        """Return whether the settings name any weights."""
        return bool(self.checkpoint) or self.model is not None or is_published(self.architecture)

    @property
    def is_downloaded(self) -> bool:
        """Return whether the weights are published ones."""
        named = isinstance(self.model, str) and _names_a_hub(self.model)
        return not self.checkpoint and (named or (self.model is None and self.given))

    def describe(self) -> dict[str, Any]:
        """Return the settings as plain values. A module appears as its class."""
        shown = (
            f"<{type(self.model).__name__}>" if isinstance(self.model, nn.Module) else self.model
        )
        # The checksum identifies a download. An address's signature is a secret, and expires.
        checkpoint = without_credentials(self.checkpoint)
        return plain(vars(self) | {"model": shown, "checkpoint": checkpoint})


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A frozen classifier, and what its images have to know of it.

    Args:
        preferred: The preprocessing that its weights were made for, as far as that is known.
        class_names: The names of its classes, if the weights are published ones.
        trained_by_advjury: Whether `ClassifierModule` wrote its checkpoint.
    """

    classifier: Classifier
    spec: ModelSpec
    preferred: Mapping[str, Any] = field(default_factory=dict)
    class_names: Sequence[str] = ()
    trained_by_advjury: bool = False


def model_settings(name: str) -> dict[str, str]:
    """Return the settings that one word stands for: a file, an import path or an architecture."""
    if _WEIGHTS_FILE.fullmatch(name) or is_address(name):
        return {"checkpoint": name}
    if name.lower().endswith(".pt2") or re.fullmatch(r".+\.py:[\w.]+", name):
        return {"model": name}
    is_saved_folder = os.path.isfile(Path(name, "config.json"))  # noqa: PTH113 (never raises)
    return {"architecture": f"hf:{name}" if is_saved_folder and not is_published(name) else name}


def model_config(given: Any) -> ModelConfig:
    """Read a `classifier` argument: a checkpoint's path, or the settings of a `ModelConfig`."""
    given = {"checkpoint": str(given)} if isinstance(given, str | Path) else given
    return given if isinstance(given, ModelConfig) else build(ModelConfig, given, "classifier")


def load_model(config: ModelConfig, sources: Sources) -> LoadedModel:
    """Load a classifier onto the CPU. If it states no size, it takes that of the `sources`."""
    model, _ = load_with_network(config, sources)
    model.classifier.check(sources.sample(1, model.preferred))
    return model


def load_with_network(config: ModelConfig, sources: Sources) -> tuple[LoadedModel, nn.Module]:
    """Return the model, and also the unfrozen network that it is a copy of."""
    require(
        config.given,
        "The classifier needs a `checkpoint`. Train the classifier first, or set `checkpoint` to "
        "your file of weights.",
    )
    if config.model is None and str(config.checkpoint).lower().endswith(".pt2"):
        config = replace(config, model=config.checkpoint, checkpoint=None)
    if isinstance(config.model, str) and _names_a_hub(config.model):
        config = replace(config, model=None, architecture=config.model)
    path = find_checkpoint(config.checkpoint, sources.data_dir) if config.checkpoint else None
    checkpoint: Any = read_checkpoint(path, config.allow_pickle) if path else None
    ours = isinstance(checkpoint, dict) and "advjury" in checkpoint
    pickled = checkpoint.get("model") if isinstance(checkpoint, dict) else checkpoint
    if config.model is None and isinstance(pickled, nn.Module) and not config.architecture:
        config, path = replace(config, model=pickled), None

    load = _named_network if config.model is None else _users_network
    network, spec, preferred, names = load(config, sources, checkpoint, path)
    spec = _with_outputs(config, spec, network, sources.sample(_PROBES, preferred))
    classifier = spec.classifier(network, config.compile).cpu()
    classifier.precision = config.precision
    names = names if len(names) == spec.classes else ()
    ours = ours and path is not None and path.suffix == ".ckpt"
    return LoadedModel(classifier, spec, preferred, names, ours), network


def _named_network(
    config: ModelConfig, sources: Sources, checkpoint: Any, path: Path | None
) -> tuple[nn.Module, ModelSpec, dict[str, Any], Sequence[str]]:
    """Return a registry's network, with its spec, its preferred preprocessing and its class names."""
    ours = isinstance(checkpoint, dict) and "advjury" in checkpoint
    saved: Any = checkpoint.get("hyper_parameters", {}) if ours else {}
    architecture, mean, std = (
        getattr(config, name) or saved.get(name) for name in ("architecture", "mean", "std")
    )
    require(
        architecture not in (None, "", OWN_MODEL),
        f"'{path}' holds weights, but not their network. Beside `checkpoint`, set its class as "
        "`classifier.model=FILE.py:CLASS`, or a name as `classifier.architecture`.",
    )
    preferred = _preferring(checkpoint["advjury"].get("shape") if ours else None)
    normalised = mean is not None or std is not None
    entry = (
        look_up(str(architecture), path is None, normalised) if is_published(architecture) else None
    )
    if entry is not None:
        architecture = entry.architecture
        # A user's weights may be for any size. Only torchvision's models insist on three channels.
        fixed = {"channels": 3} if architecture.startswith("torchvision") else {}
        preferred = entry.wishes if path is None or entry.config else fixed | preferred
    shape = sources.preprocessing(preferred).shape
    if entry is not None and mean is std is None and len(entry.mean) == shape[0]:
        mean, std = entry.mean, entry.std
    spec = ModelSpec(architecture, shape, _MARKER, mean, std)
    if entry is not None and entry.config:
        spec = replace(spec, config=entry.config, code=fingerprint(entry.config))
    if path is None:
        assert entry is not None
        return entry.download(), spec, preferred, entry.names

    # The checkpoint's last layer gives the number of classes, since the labels may not cover all.
    expected = spec.network().state_dict()
    state = find_weights(expected, checkpoint, path, config.checkpoint_key)
    heads = (state.get(key) for key, value in expected.items() if value.shape[:1] == (_MARKER,))
    # With no such layer any width will do, since loading is about to list what is missing.
    width = next((len(head) for head in heads if torch.is_tensor(head) and head.ndim), 2)
    network = replace(spec, classes=width).network()
    load_weights(network, checkpoint, path, config.checkpoint_key)
    return network, spec, preferred, ()


def _users_network(
    config: ModelConfig, sources: Sources, checkpoint: Any, path: Path | None
) -> tuple[nn.Module, ModelSpec, dict[str, Any], Sequence[str]]:
    """Return what `_named_network` does, for a user's code or exported file."""
    model, init_args, code, saved = config.model, config.init_args, None, {}
    if isinstance(model, nn.Module):
        network = unwrapped((copied(model) or model) if path else model)
    elif not isinstance(model, type) and os.fspath(model).lower().endswith(".pt2"):
        file = find_file(os.fspath(model), sources.data_dir)
        network, code = user_network(str(file), init_args, config.allow_pickle), file_hash(file)
    else:
        name = model.__name__ if isinstance(model, type) else os.fspath(model)
        factory = model if isinstance(model, type) else import_object(name)
        saved = saved_arguments(factory, checkpoint)
        network = unwrapped(instance_from(factory, name, nn.Module, saved | (init_args or {})))
    if path:
        run_loading_hooks(network, checkpoint, path)
        load_weights(network, checkpoint, path, config.checkpoint_key)
    about = checkpoint.get("advjury", {}) if isinstance(checkpoint, dict) else {}
    preferred = _preferring(getattr(network, "exported_shape", about.get("shape")))
    mean, std = config.mean, config.std
    if about and about.get("module") != type(network).__name__:  # the module normalised for it
        trained = checkpoint.get("hyper_parameters", {})
        mean, std = mean or trained.get("mean"), std or trained.get("std")
    spec = ModelSpec(None, sources.preprocessing(preferred).shape, _MARKER, mean, std)

    @torch.no_grad()
    def run(module: nn.Module) -> Any:
        frozen = spec.classifier(module).cpu()
        return frozen.model(frozen.normalize(sources.sample(_PROBES, preferred)))

    check_settings(network, checkpoint, {*saved, *(init_args or ())}, run)
    code = code or identify_network(network, init_args)
    stored = init_args if plain(init_args) == init_args else None
    stored = (storable(saved) | (stored or {})) if saved else stored
    return network, replace(spec, code=code, init_args=stored), preferred, ()


def _with_outputs(config: ModelConfig, spec: ModelSpec, network: nn.Module, x: Tensor) -> ModelSpec:
    """Complete `spec` from what the network returns for the images `x` [N, C, H, W]."""
    frozen = spec.classifier(network).cpu()
    weights = (value for value in frozen.model.state_dict().values() if torch.is_tensor(value))
    dtype = next((w.dtype for w in weights if w.is_floating_point()), x.dtype)

    @torch.no_grad()
    def run(images: Tensor) -> Any:
        return frozen.model(frozen.normalize(images).to(dtype))

    try:
        adapter = find_adapter(run, x, config.outputs, config.output_key)
        return replace(spec, classes=adapter(frozen, None, run(x)).shape[1], **vars(adapter))
    except InputError:
        raise
    except Exception as error:  # a user's model can raise anything
        raise InputError(
            f"The classifier fails on images of shape {list(spec.shape)} ({first_line(error)}). "
            "Set `data.size` and `data.channels` to what the classifier takes."
        ) from error


def find_checkpoint(name: str, data_dir: Path) -> Path:
    """Return a checkpoint's file. One that is named by a web address is downloaded first."""
    if is_address(str(name)):
        return download_checkpoint(name, data_dir)
    require(
        not Path(name, "config.json").is_file(),
        f"'{name}' is a Hugging Face folder. Give it as `architecture: hf:{name}`.",
    )
    try:
        return find_file(str(name), data_dir)
    except InputError:
        raise InputError(
            f"The checkpoint '{name}' is not in '{data_dir}' or in the working folder. Train the "
            "network first, or check the name and --data-dir."
        ) from None


def _names_a_hub(model: str) -> bool:
    """Return whether `model` is a published name, rather than an import path or a file."""
    return is_published(model) and not re.search(r"\.(py|pt2?|pth|ckpt)$", model.lower())


def _preferring(shape: Any) -> dict[str, Any]:
    return {"channels": shape[0], "size": list(shape[1:])} if shape else {}
