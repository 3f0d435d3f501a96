"""The classifier under attack: from a file, a registry, an import path or an object."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advjury.datamodules import foreign
from advjury.datamodules.examining import check_order
from advjury.datamodules.sources import find_file
from advjury.datamodules.splits import Data
from advjury.datamodules.stores import predict
from advjury.errors import InputError, first_line, require
from advjury.networks import Classifier
from advjury.networks.habits import copied
from advjury.networks.loading.hubs import is_published, look_up
from advjury.networks.loading.models import ModelSpec, own_network, unwrapped
from advjury.networks.loading.outputs import Outputs, find_adapter
from advjury.networks.loading.weights import find_weights, load_weights
from advjury.networks.precision import Precision
from advjury.support.identity import identify_network
from advjury.support.settings import plain
from advjury.support.storage import file_hash, fingerprint, read_checkpoint

_PROBES = 3
_CHECKED_IMAGES, _CHECKED_AT_ONCE = 256, 32
_MARKER = 1009  # a number of classes that no other layer has as its width


class Parts(NamedTuple):
    """A network with its weights, and how it becomes a classifier."""

    spec: ModelSpec
    network: nn.Module
    names: Sequence[str] = ()
    """Of its classes, if the weights are published ones."""


@dataclass(frozen=True)
class SavedClassifier:
    """A trained classifier; docs/your-model-and-data.md has examples.

    Args:
        checkpoint: Looked for in the data folder, then in the working folder. One that
            `ClassifierModule` wrote already knows the next three settings.
        architecture: Such as `resnet20`, `torchvision:resnet50`, `timm/resnet18.a1_in1k` or
            `microsoft/resnet-50`. The last three take their published weights if there is no checkpoint.
        mean: Of the normalisation that the network was trained with, for each channel.
        std: Likewise. For a published model, both default to the published ones.
        compile: Run attacks through `torch.compile`.
        model: Instead of `architecture`: an import path, a `.pt2` file or an `nn.Module`.
        init_args: For the class or function that the import path names.
        checkpoint_key: Which network to take from a checkpoint that holds several.
        allow_pickle: Let the checkpoint run code, as a whole pickled model does.
        outputs: `logits` or `probabilities`. By default this is found out.
        output_key: Where those are in a tuple, mapping or object that the model returns.
        min_accuracy: Stop below this clean accuracy. By default, stop near chance.
        precision: Of attacks' searches, as in `Classifier`.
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
            "init_args needs `model` to be a class or an import path. Set that, or leave them out.",
        )

    @property
    def given(self) -> bool:
        """Whether there is nothing to train."""
        return bool(self.checkpoint) or self.model is not None or is_published(self.architecture)

    @property
    def is_downloaded(self) -> bool:
        """Whether it has published weights."""
        named = isinstance(self.model, str) and _names_a_hub(self.model)
        return not self.checkpoint and (named or (self.model is None and self.given))

    def is_ours(self, data: Data) -> bool:
        """Whether `ClassifierModule` wrote its checkpoint."""
        if not str(self.checkpoint).endswith(".ckpt"):
            return False
        content = read_checkpoint(self._path(data), self.allow_pickle)
        return isinstance(content, dict) and "advjury" in content

    def load(self, data: Data) -> Classifier:
        """The frozen classifier, on the CPU.

        `data` takes its number of classes and any missing labels from it, and its default size.
        """
        spec, network, names = self.parts(data)
        classifier = spec.classifier(network, self.compile).cpu()
        classifier.precision = self.precision
        classifier.check(data["test"][:1].floats)
        data.label_by(classifier, spec.classes, names if len(names) == spec.classes else ())
        vars(self)["_loaded"] = data, spec
        return classifier

    def load_beside(self, data: Data) -> tuple[Classifier, ModelSpec]:
        """As a second model for `data`, which goes on following the first. Its accuracy is checked."""
        few = replace(foreign.like(data["calibration"][:4].floats), data_dir=data.data_dir)
        classifier, spec = self.load(few), self.spec(few)
        self.check_accuracy(classifier, data)
        return classifier, spec

    def parts(self, data: Data) -> Parts:
        """The network, not yet frozen. `data` takes its default size."""
        require(self.given, "The classifier needs a `checkpoint`. Train one, or name yours.")
        spec, network, names = self._network(data)
        frozen = spec.classifier(network).cpu()
        x = data["test"][:_PROBES].pixels
        x = x / 255 if x.dtype == torch.uint8 else x
        weights = (value for value in frozen.model.state_dict().values() if torch.is_tensor(value))
        dtype = next((w.dtype for w in weights if w.is_floating_point()), x.dtype)

        @torch.no_grad()
        def run(images: Tensor) -> Any:
            return frozen.model(frozen.normalize(images).to(dtype))

        try:
            adapter = find_adapter(run, x, self.outputs, self.output_key)
            classes = adapter(frozen, None, run(x)).shape[1]
        except InputError:
            raise
        except Exception as error:  # a user's model can raise anything
            raise InputError(
                f"The classifier fails on images of shape {list(data.shape)} "
                f"({first_line(error)}). Set `data.size` and `data.channels` to what it takes."
            ) from error
        return Parts(replace(spec, classes=classes, **vars(adapter)), network, names)

    def spec(self, data: Data) -> ModelSpec:
        """How to make the classifier again."""
        if not self.given:
            architecture = self.architecture or "lenet"
            return ModelSpec(architecture, data.shape, data.classes, self.mean, self.std)
        if vars(self).get("_loaded", [None])[0] is not data:
            self.load(data)
        return vars(self)["_loaded"][1]

    def describe(self) -> dict[str, Any]:
        """The settings as plain values. A module appears as its class."""
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        if isinstance(self.model, nn.Module):
            settings["model"] = f"<{type(self.model).__name__}>"
        return plain(settings)

    def check_accuracy(self, classifier: Classifier, data: Data) -> float:
        """The accuracy on some calibration images, or NaN if they are unlabelled. Too low stops."""
        images = data["calibration"][:_CHECKED_IMAGES]
        if images.store.known_labels is None:
            return math.nan
        batches = images.batches(_CHECKED_AT_ONCE)
        predicted = torch.cat([predict(classifier, batch.images) for batch in batches])
        accuracy = (predicted == images.labels).double().mean().item()
        least = self.min_accuracy
        if least is None:
            if self.given:
                check_order(images.labels, predicted, data.folder_names)
            # What the same predictions would score if dealt at random: unequal classes raise it.
            dealt = (predicted[:, None] == images.labels).double().mean().item()
            chance = 1 / data.classes
            chance = max(chance, dealt) if len(images.labels.unique()) > 1 else chance
            least = chance + 0.15 * (1 - chance)
        cause = "below min_accuracy" if self.min_accuracy is not None else "near chance"
        remedy = "Train it for longer"
        if self.given:
            remedy = "Check the normalisation (`mean`, `std`) and class order (`data.class_names`)"
        require(
            accuracy >= least,
            f"The classifier gets {accuracy:.1%} of {len(images)} clean images right, which is "
            f"{cause}. {remedy}, or set `classifier.min_accuracy: 0` to go on.",
        )
        return accuracy

    def _network(self, data: Data) -> Parts:
        """The trained network, and its spec apart from what its outputs will show."""
        if self.model is None and str(self.checkpoint).lower().endswith(".pt2"):
            return replace(self, model=self.checkpoint, checkpoint=None)._network(data)
        if isinstance(self.model, str) and _names_a_hub(self.model):
            return replace(self, model=None, architecture=self.model)._network(data)
        path = self._path(data) if self.checkpoint else None
        checkpoint: Any = read_checkpoint(path, self.allow_pickle) if path else None
        if self.model is not None:
            return self._own(self.model, checkpoint, path, data)
        whole = checkpoint.get("model") if isinstance(checkpoint, dict) else checkpoint
        if isinstance(whole, nn.Module) and not self.architecture:
            return self._own(whole, None, None, data)

        ours = isinstance(checkpoint, dict) and "advjury" in checkpoint
        saved: Any = checkpoint.get("hyper_parameters", {}) if ours else {}
        architecture, mean, std = (
            getattr(self, name) or saved.get(name) for name in ("architecture", "mean", "std")
        )
        require(architecture, f"'{path}' does not name its network. Set `architecture` or `model`.")
        wishes = _shape_wishes(checkpoint["advjury"].get("shape") if ours else None)
        entry = look_up(str(architecture), path is None) if is_published(architecture) else None
        if entry is not None:
            architecture = entry.architecture
            # Own weights may be for any size. Only torchvision's models insist on three channels.
            fixed = {"channels": 3} if architecture.startswith("torchvision") else {}
            wishes = entry.wishes if path is None or entry.config else fixed
        data.prepare_for(wishes)
        if entry is not None and mean is std is None and len(entry.mean) == data.shape[0]:
            mean, std = entry.mean, entry.std
        spec = ModelSpec(architecture, data.shape, _MARKER, mean, std)
        if entry is not None and entry.config:
            spec = replace(spec, config=entry.config, code=fingerprint(entry.config))
        if path is None:
            assert entry is not None
            return Parts(spec, entry.download(), entry.names)
        spec = replace(spec, classes=self._width(spec, checkpoint, path))
        network = spec.network()
        load_weights(network, checkpoint, path, self.checkpoint_key)
        return Parts(spec, network)

    def _own(self, model: Any, checkpoint: Any, path: Path | None, data: Data) -> Parts:
        code = None
        if isinstance(model, nn.Module):
            network = unwrapped((copied(model) or model) if path else model)
        elif isinstance(model, type):
            network = unwrapped(model(**self.init_args or {}))
        elif os.fspath(model).lower().endswith(".pt2"):
            file = find_file(os.fspath(model), Path(data.data_dir).expanduser())
            network, code = own_network(str(file), self.init_args), file_hash(file)
        else:
            network = unwrapped(own_network(os.fspath(model), self.init_args))
        if path:
            load_weights(network, checkpoint, path, self.checkpoint_key)
        data.prepare_for(_shape_wishes(getattr(network, "exported_shape", None)))
        code = code or identify_network(network, self.init_args)
        stored = self.init_args if plain(self.init_args) == self.init_args else None
        spec = ModelSpec(
            None, data.shape, _MARKER, self.mean, self.std, code=code, init_args=stored
        )
        return Parts(spec, network)

    def _width(self, spec: ModelSpec, checkpoint: Any, path: Path) -> int:
        """The width of the checkpoint's last layer: the labels may not cover every class."""
        expected = spec.network().state_dict()
        state = find_weights(expected, checkpoint, path, self.checkpoint_key)
        heads = (state.get(key) for key, value in expected.items() if value.shape[:1] == (_MARKER,))
        # With no such layer any width will do, since loading is about to list what is missing.
        return next((len(head) for head in heads if torch.is_tensor(head) and head.ndim), 2)

    def _path(self, data: Data) -> Path:
        folder = Path(data.data_dir).expanduser()
        try:
            return find_file(str(self.checkpoint), folder)
        except InputError:
            raise InputError(
                f"The classifier's checkpoint '{self.checkpoint}' is not in '{folder}' or in the "
                "working folder. Train the classifier first, or check the name and --data-dir."
            ) from None


def _names_a_hub(model: str) -> bool:
    """Unlike an import path or a file."""
    return is_published(model) and not re.search(r"\.(py|pt2?|pth|ckpt)$", model.lower())


def _shape_wishes(shape: Any) -> dict[str, Any]:
    return {"channels": shape[0], "size": list(shape[1:])} if shape else {}
