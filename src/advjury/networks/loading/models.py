"""This module makes a classifier from a registry's name, a user's code or an exported file."""

import copy
import importlib
import importlib.util
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advjury.errors import InputError, require, unknown
from advjury.networks.architectures import build_network
from advjury.networks.classifier import Classifier
from advjury.networks.exported import FixedBatches, exported_network
from advjury.networks.loading import hugging_face
from advjury.networks.loading.outputs import Adapter, Holder, Outputs
from advjury.networks.model_checks import copied, plain_tensors
from advjury.networks.model_copies import Borrowed
from advjury.support.imports import import_object, make_imported
from advjury.support.storage import fingerprint


@dataclass(frozen=True)
class ModelSpec:
    """A spec says how to make a classifier, apart from its weights, in plain JSON values.

    Args:
        architecture: Bundled, or a name after `torchvision:`, `timm:` or `hf:`; None for a user's own.
        shape: The images' shape (C, H, W).
        outputs: What the network returns.
        output_key: Where those are in a tuple, mapping or object.
        single_output: One number for each image stands for class 1 of 2.
        code: A hash of a user's own code or exported file.
        init_args: The arguments that a user's class was made with, if they are plain values.
        config: A Hugging Face model's settings.
    """

    architecture: str | None
    shape: Sequence[int]
    classes: int
    mean: list[float] | None = None
    std: list[float] | None = None
    outputs: Outputs = "logits"
    output_key: int | str | None = None
    single_output: bool = False
    code: str | None = None
    init_args: dict[str, Any] | None = None
    config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))  # JSON gives it back as a list

    def network(self) -> nn.Module:
        """Return the untrained network. Nothing is downloaded, and only registries are asked."""
        if self.architecture is None:
            raise InputError(
                "This classifier is your own code or a torch.export file, which is not loaded "
                "automatically, for safety. Pass the model as `model=`, or with --model."
            )
        width = 1 if self.single_output else self.classes
        if self.config is not None:
            return hugging_face.untrained(self.config, width)
        library, _, name = self.architecture.rpartition(":")
        if library == "timm":
            return _timm_network(name, self.shape, width)
        if library == "torchvision":
            return _torchvision_network(name, self.shape, width)
        return build_network(self.architecture, self.shape, width)

    def classifier(self, network: nn.Module, compile: bool = False) -> Classifier:
        """Return a frozen copy of `network` that takes pixels in [0, 1] and returns logits."""
        adapter = Adapter(self.outputs, self.output_key, self.single_output)
        model = adapter.around(unwrapped(network))
        if self.code is None and adapter == Adapter():
            classifier = Classifier(model, self.mean, self.std, compile=compile)
        else:
            classifier = _CodeHashedClassifier(model, self.mean, self.std, compile=compile)
            classifier.beyond_weights = fingerprint(self.code, vars(adapter))
        classifier.gives_logits, classifier.known_code = True, self.architecture is not None
        return classifier.fixed()

    def weights(self, classifier: Classifier) -> dict[str, Tensor]:
        """Return the state dict that `network()`, or the user's own class, loads."""
        model: Any = classifier.model
        while isinstance(model, Borrowed | Holder):
            model = model.inner
        return plain_tensors(model) if isinstance(model, nn.Module) else {}


class _CodeHashedClassifier(Classifier):
    """This classifier's code or output settings can change while its weights stay the same."""

    beyond_weights: str

    def fingerprint(self) -> str:
        return fingerprint(super().fingerprint(), self.beyond_weights)


def unwrapped(network: nn.Module) -> nn.Module:
    """Return the network inside `torch.compile` and the parallel wrappers, ready for any batch size."""
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(network.module)
    if hasattr(network, "_orig_mod"):
        return unwrapped(network.get_submodule("_orig_mod"))
    # `ExportedProgram.module()` replaces `train` by a refusal.
    if isinstance(network, torch.fx.GraphModule) and "train" in vars(network):
        return FixedBatches(network)
    if isinstance(network, torch.jit.ScriptModule):
        with torch.no_grad():  # or its copy's weights would stay tied to it by autograd
            network = copy.deepcopy(network)
        for weight in network.parameters():
            weight.requires_grad_(False)
    return network


def import_timm() -> Any:
    """Return the timm module, which is slow to import."""
    try:
        return importlib.import_module("timm")
    except ImportError:
        raise InputError("timm models need timm. Run `pip install timm`.") from None


def timm_config(name: str) -> Any:
    """Return the registry's entry for `ARCHITECTURE` or `ARCHITECTURE.TAG`."""
    timm = import_timm()
    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        raise _unknown_model("timm", name, timm.list_models())
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise _unknown_model("timm", name, tagged) from None


def torchvision_weights(name: str) -> Any:
    """Return the registry's entry for `ARCHITECTURE` or `ARCHITECTURE.WEIGHTS`."""
    from torchvision import models  # slow to import

    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise _unknown_model("torchvision", architecture, models.list_models(models))
    known = models.get_model_weights(architecture).__members__
    if (tag.upper() or "DEFAULT") not in known:
        raise unknown(f"weights of {architecture}", tag, known)
    return known[tag.upper() or "DEFAULT"]


def _unknown_model(library: str, name: str, known: list[str]) -> InputError:
    error = unknown(f"{library} model", name, known)
    if len(str(error)) < 200:
        return error
    return InputError(
        f"Unknown {library} model '{name}'. The library's `list_models()` gives the names."
    )


def _timm_network(name: str, shape: Sequence[int], classes: int) -> nn.Module:
    size = {"img_size": tuple(shape[1:])} if timm_config(name).fixed_input_size else {}
    return import_timm().create_model(name, num_classes=classes, in_chans=shape[0], **size)


def _torchvision_network(name: str, shape: Sequence[int], classes: int) -> nn.Module:
    from torchvision.models import get_model

    torchvision_weights(name)
    architecture, _, tag = name.partition(".")
    options: dict[str, Any] = {"image_size": shape[1]} if architecture.startswith("vit_") else {}
    if architecture in ("googlenet", "inception_v3"):
        options = {"init_weights": False}
        if tag:  # as torchvision builds them around its own weights
            options |= {"transform_input": True, "aux_logits": architecture == "inception_v3"}
    return get_model(architecture, num_classes=classes, **options)


def user_network(
    path_or_import: str, init_args: Mapping[str, Any] | None = None, allow_pickle: bool = False
) -> nn.Module:
    """Return a `.pt2` file's network, or the one that an import path names or makes."""
    if path_or_import.lower().endswith(".pt2"):
        require(not init_args, "A torch.export file takes no `init_args`. Leave them out.")
        return exported_network(Path(path_or_import).expanduser(), allow_pickle)
    return make_imported(path_or_import, nn.Module, init_args)


def given_network(factory: Any, spec: ModelSpec) -> nn.Module:
    """Return a user's network from a module, a `.pt2` file, a class, a function or an import path.

    A class or function gets those of the run's `init_args` that it takes.
    """
    if isinstance(factory, str | Path):
        if str(factory).lower().endswith(".pt2"):
            return user_network(str(factory))
        factory = import_object(str(factory))
    if isinstance(factory, nn.Module):
        return copied(factory) or factory
    try:
        signature = inspect.signature(factory)
        takes_all = any(arg.kind is arg.VAR_KEYWORD for arg in signature.parameters.values())
        stored = (spec.init_args or {}).items()
        init_args = {k: v for k, v in stored if takes_all or k in signature.parameters}
        signature.bind(**init_args)
    except TypeError as error:
        raise InputError(
            f"Cannot make the model: {error}. Pass an instance, or a function without arguments."
        ) from None
    network = factory(**init_args)
    if not isinstance(network, nn.Module):
        raise InputError(f"The model is a {type(network).__name__}. Name an nn.Module.")
    return network
